"""What preloading may learn of a device, and when it may use one. Nothing here creates a GPU context."""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any

from knobs.backends import python_child
from knobs.backends.adapters import torch
from knobs.backends.build.errors import BuildError
from knobs.backends.build.libcuda import find_libcuda
from knobs.backends.kernels import targets
from knobs.core.environ import snapshot
from knobs.namespaces import runtime

POLL_SECONDS = 0.02
_PATIENCE = 30.0

# In another process, since one that has called `cuInit` can no longer fork workers that use the GPU.
_CAPABILITY = """
import ctypes, sys
cuda, major, minor = ctypes.CDLL(sys.argv[1]), ctypes.c_int(), ctypes.c_int()
ask = lambda number, what: cuda.cuDeviceGetAttribute(ctypes.byref(number), what, 0)
sys.exit(cuda.cuInit(0) or ask(major, 75) or ask(minor, 76) or print(major.value * 10 + minor.value))
"""

turn = threading.RLock()
"""Held during each load. Taking it waits for the one under way."""

_captures: weakref.WeakSet[Any] = weakref.WeakSet()
_exiting = False

os.register_at_fork(after_in_child=turn._at_fork_reinit)  # type: ignore[attr-defined]


@atexit.register
def _stop_loading() -> None:
    """Wait for the load under way and allow no more, since the driver must not be torn down under one."""
    global _exiting
    _exiting = True
    if turn.acquire(timeout=_PATIENCE):
        turn.release()


def capture_begins(graph: Any) -> None:
    """Hold loads back until this graph's capture has ended, and wait for the one under way."""
    _captures.add(graph)
    with turn:
        pass


def capture_ended(graph: Any) -> None:
    """Let loads go on, unless another graph is still being captured."""
    _captures.discard(graph)


@contextlib.contextmanager
def between_captures() -> Iterator[None]:
    """Run the block while no graph is being captured and nothing else is being loaded."""
    while True:
        with turn:
            if not _captures and not _exiting:
                yield
                break
        time.sleep(POLL_SECONDS)
    time.sleep(0.0005)  # The lock is not fair, and a launch may be waiting for it.


def likely_target(recorded: list[str]) -> str | None:
    """Return the target that the program will probably use, without making a context. `None` if unknown."""
    if runtime.backend == "cpu":
        return "cpu"
    with contextlib.suppress(BuildError, OSError, ValueError):
        arguments = [find_libcuda()]
        _, said = python_child.run(_CAPABILITY, arguments, variables=snapshot(), timeout=_PATIENCE, is_bare=True)
        return targets.name_of("cuda", int(said))
    amd = [name for name in recorded if targets.backend_of(name) == "hip"]
    return amd[0] if len(amd) == 1 else None


def in_use(current: bool) -> Any | None:
    """Return a device on which the program has a context: this thread's `current` one, or else the only such."""
    if runtime.backend == "cpu":
        return "cpu"
    cuda = torch.started_cuda()
    if cuda is None:
        return None
    asked = [cuda.current_device()] if current else range(cuda.device_count())
    found = list(filter(torch.has_context, asked))
    return found[0] if len(found) == 1 else None
