"""Results of `@triton.autotune` that persist, travel, and agree on every rank.

`choosing` answers a kernel that has none of its `picks` for a key: from the `session` or the `store`, or else by
`searching`. That is `guessing`, `racing`, or timing `together`, and `checking` where it is asked for; all write what
they find into one `contest`. `naming` and `configuration` give a result its address, `document` is the format,
`ranks` the protocol.
"""

from knobs.backends.autotune.manual import load, path, save, sync

__all__ = ["load", "path", "save", "sync"]
