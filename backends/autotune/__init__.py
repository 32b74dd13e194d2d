"""Results of `@triton.autotune` that persist, travel, and agree on every rank.

`choosing` answers a kernel that has no pick in memory: from the `session`, from the `store`, or by tuning, alone or
`together`. `naming` and `configuration` give a result its address, `document` is the format, `ranks` the protocol.
"""

from knobs.backends.autotune.manual import load, path, save, sync

__all__ = ["load", "path", "save", "sync"]
