"""Lets tests see real compiles."""

from __future__ import annotations

from collections.abc import Callable

from knobs.backends.bridge.patching import Patches
from knobs.backends.kernels.compiling import Listener

# Called with a kernel's name when its compile gets past every cache.
observers: list[Callable[[str], None]] = []


def apply(patches: Patches) -> None:
    patches.listen(Counter)


class Counter(Listener):
    def looked_up(self, name: str, found: bool, compiles: bool) -> None:
        for observer in tuple(observers) if compiles else ():
            observer(getattr(self.call.src, "name", name.removesuffix(".json")))
