"""Lets threads parse kernels at once, which compiling an autotuner's candidates side by side makes them do."""

from __future__ import annotations

import sys

from knobs.backends.bridge.patching import Patches
from knobs.backends.kernels.sources import among_threads


def apply(patches: Patches) -> None:
    classes = sys.modules["triton.runtime.jit"].JITFunction.__mro__
    patches.wrap(next((each for each in classes if "parse" in vars(each)), classes[0]), "parse", among_threads)
