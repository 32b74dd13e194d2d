"""Counts the busy workers of all of a user's processes on this host, so that together they fill its cores only once.

A worker holds a core by binding a socket to that core's name. Such a name is no file, and ends with its process.
"""

from __future__ import annotations

import contextlib
import errno
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator

from knobs.backends.workers import width

_POLL_SECONDS = 0.02

_held: set[socket.socket] = set()
_spare = threading.Lock()  # One worker of each process needs no core, so none waits for a process that is stopped.


@contextlib.contextmanager
def hold_a_core(check: Callable[[], None]) -> Iterator[None]:
    """Wait for a free core, and hold it for the block. `check` is called while waiting, and may raise."""
    cores = sorted(os.sched_getaffinity(0))[: width.of_the_host()]
    with contextlib.ExitStack() as stack:
        while not (any(_take(core, stack) for core in cores) or _take_the_spare(stack)):
            check()
            time.sleep(_POLL_SECONDS)
        yield


def _take(core: int, stack: contextlib.ExitStack) -> bool:
    """Try to hold a core until `stack` closes. Return whether that worked."""
    try:
        with contextlib.ExitStack() as attempt:
            name = attempt.enter_context(socket.socket(socket.AF_UNIX))
            _held.add(name)
            attempt.callback(_held.discard, name)
            name.bind(f"\0triton-knobs core {core} of user {os.getuid()}")
            stack.push(attempt.pop_all())
    except OSError as error:
        return error.errno != errno.EADDRINUSE  # Where there are no such names, nothing is counted.
    return True


def _take_the_spare(stack: contextlib.ExitStack) -> bool:
    """Try to hold this process's one turn that needs no core, until `stack` closes. Return whether that worked."""
    is_taken = _spare.acquire(blocking=False)
    if is_taken:
        stack.callback(_spare.release)
    return is_taken


def _forget_in_child() -> None:
    """Release, in a forked child, the cores that its parent holds."""
    global _spare
    _spare = threading.Lock()
    while _held:
        _held.pop().close()


os.register_at_fork(after_in_child=_forget_in_child)
