"""Waiting, always with an end."""

from __future__ import annotations

import contextvars
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

T = TypeVar("T")


def _wait(wait: Callable[[float], object], seconds: float) -> None:
    """Every wait passes through here. None fails by itself, so what it raises came from a signal's handler."""
    wait(seconds)


def reraise_interruption(error: BaseException) -> None:
    """For an `except` around a wait: a test's timeout, which may well be an `OSError`, is no fault to get past."""
    trace = error.__traceback__
    while trace is not None:
        if trace.tb_frame.f_code is _wait.__code__:
            raise error
        trace = trace.tb_next


def attempts(deadline: float, longest_pause: float = 0.05) -> Iterator[int]:
    """Yield 0 at once, then 1, 2, ... after ever longer pauses, until `time.monotonic()` reaches `deadline`."""
    start, number = time.monotonic(), 0
    yield number
    while (now := time.monotonic()) < deadline:
        _wait(time.sleep, min(max((now - start) / 8, longest_pause / 16), longest_pause, deadline - now))
        yield (number := number + 1)


def in_background(work: Callable[[], object]) -> threading.Thread:
    """Start a thread that sees the caller's `local` knobs, and does not keep the process alive."""
    thread = threading.Thread(target=contextvars.copy_context().run, args=(work,), name="knobs", daemon=True)
    thread.start()
    return thread


def within(seconds: float, call: Callable[[], T], too_late: str) -> T:
    """`call()` in a thread that is left behind after `seconds`, with `TimeoutError(too_late)`."""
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
