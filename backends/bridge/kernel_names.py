"""Tells `knobs bisect` the name of each kernel, before a compile or a launch of it can end the process."""

from __future__ import annotations

from contextlib import suppress

from knobs.backends.bridge.patching import Patches
from knobs.backends.kernels.compiling import Compile, Listener
from knobs.core.environ import getenv

VARIABLE = "KNOBS_BISECT_KERNELS"


def apply(patches: Patches) -> None:
    if getenv(VARIABLE):
        patches.listen(_Names)


class _Names(Listener):
    def __init__(self, call: Compile) -> None:
        super().__init__(call)
        with suppress(OSError, AttributeError), open(getenv(VARIABLE) or "", "a", encoding="utf-8") as file:
            file.write(f"{call.src.name}\n")
