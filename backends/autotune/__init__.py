"""Results of `@triton.autotune` that persist, travel, and agree on every rank.

`choosing` answers a kernel that has none of its `picks` for a key: from the `session` or the `store`, or else by
`searching`. That is `guessing`, `racing`, or timing `together`, over `backups`, and then `checking`; all write what
they find into one `contest`. `naming` and `configuration` give a result its address, `document` is the format,
`ranks` the protocol.
"""

from typing import TYPE_CHECKING

__all__ = ["load", "path", "save", "sync"]

if TYPE_CHECKING:
    from knobs.backends.autotune.manual import load, path, save, sync
else:

    def __getattr__(name):
        """Import these at their first use, since every program with Triton imports this package."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from knobs.backends.autotune import manual

        return getattr(manual, name)
