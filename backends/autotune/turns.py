"""One thread at a time tunes a kernel: Triton keeps the copies for `restore_value` on the kernel itself."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from knobs.backends.adapters import triton
from knobs.core.errors import KnobError
from knobs.namespaces import autotuning

_locks: weakref.WeakKeyDictionary[Any, threading.RLock] = weakref.WeakKeyDictionary()
os.register_at_fork(after_in_child=_locks.clear)


@contextmanager
def turn(tuner: triton.Autotuner, name: str) -> Iterator[None]:
    lock = _locks.setdefault(tuner, threading.RLock())
    if not lock.acquire(timeout=autotuning.timeout):
        raise KnobError(
            f"Another thread has been tuning {name} for {autotuning.timeout:g} s. If it needs longer, raise "
            "autotuning.timeout."
        )
    try:
        yield
    finally:
        lock.release()
