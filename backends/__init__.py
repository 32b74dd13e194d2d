"""What acts on Triton: the bridge, the cache, the builder, the CPU backend and the tools built on them."""

from __future__ import annotations

from knobs.core.lean import TYPE_CHECKING

if not TYPE_CHECKING:

    def __getattr__(name):
        """Load `knobs.backends.cache` and its siblings on first use."""
        from importlib import import_module, util

        if name.startswith("_") or util.find_spec(f"{__name__}.{name}") is None:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return import_module(f"{__name__}.{name}")
