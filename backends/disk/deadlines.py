"""Waits that always have an end."""

from __future__ import annotations

import contextvars
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

T = TypeVar("T")


def _wait(wait: Callable[[float], object], seconds: float) -> None:
    """Call `wait(seconds)`. Every wait passes through here, so that `reraise_interruption` can recognise it."""
    wait(seconds)


def reraise_interruption(error: BaseException) -> None:
    """Raise `error` again if a signal's handler raised it during a wait. No wait fails by itself.

    Call this in an `except` around a wait: a test's timeout, which may well be an `OSError`, is no fault to get past.
    """
    trace = error.__traceback__
    while trace is not None:
        if trace.tb_frame.f_code is _wait.__code__:
            raise error
        trace = trace.tb_next


def attempts(deadline: float, longest_pause: float = 0.05) -> Iterator[int]:
    """Yield 0 at once, then 1, 2, ... after ever longer pauses, until `time.monotonic()` reaches `deadline`."""
    start, number = time.monotonic(), 0
    yield number
    while True:
        now = time.monotonic()
        if now >= deadline:
            return
        _wait(time.sleep, min(max((now - start) / 8, longest_pause / 16), longest_pause, deadline - now))
        number += 1
        yield number


def in_background(work: Callable[[], object]) -> threading.Thread:
    """Start a thread that sees the caller's `local` knobs, and does not keep the process alive."""
    thread = threading.Thread(target=contextvars.copy_context().run, args=(work,), name="knobs", daemon=True)
    thread.start()
    return thread


def within(seconds: float, call: Callable[[], T], too_late: str) -> T:
    """Return `call()`, run in a thread. After `seconds`, leave that behind and raise `TimeoutError(too_late)`."""
    results: list[T] = []
    errors: list[BaseException] = []

    def work() -> None:
        try:
            results.append(call())
        except BaseException as error:
            errors.append(error)

    _wait(in_background(work).join, seconds)
    if results:
        return results[0]
    raise errors[0] if errors else TimeoutError(too_late)
