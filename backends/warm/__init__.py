"""Records the kernel variants that a program uses, compiles them without a GPU, and loads them before their launch."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from concurrent.futures import Future

    from knobs.backends.warm.preloading.preloader import Preloaded

__all__ = ["preload"]


def preload(record: str | os.PathLike[str], *, winners: bool = False) -> Future[Preloaded]:
    """Fetch or compile a record's variants in the background, and load them on the current device.

    With `winners`, an autotuned kernel's other candidates are left out. This runs code that the record holds.
    """
    from knobs.backends.adapters import triton
    from knobs.core import state

    state.using()
    triton.code_generator()  # It imports what a first launch would.
    from knobs.backends.warm.loads import begin

    return begin(os.fspath(record), winners, at_launch=False).future
