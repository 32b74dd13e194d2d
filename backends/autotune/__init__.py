"""Results of `@triton.autotune` that persist, travel, and agree on every rank.

`picks` is what a kernel remembers by key. When a key has no pick, `choosing` takes one from `results/` or
`presets/`, or has `search/` find one. `distributed/` is how ranks talk, `manual` has the functions that a program
calls, and `calls` says what the bridge must provide.
"""

from typing import TYPE_CHECKING

__all__ = ["load", "path", "save", "sync"]

if TYPE_CHECKING:
    from knobs.backends.autotune.manual import load, path, save, sync
else:

    def __getattr__(name):
        """Import the public functions at their first use, since every program with Triton imports this package."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from knobs.backends.autotune import manual

        return getattr(manual, name)
