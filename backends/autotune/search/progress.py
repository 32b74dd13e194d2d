"""Shows one line of progress on a terminal, once the process has been tuning for a few seconds."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator

from knobs.backends.autotune.search.contest import Contest
from knobs.core import environ
from knobs.core.printable import printable
from knobs.namespaces import autotuning

QUIET_SECONDS = 3.0
_REDRAW_SECONDS = 0.2
_PAUSE_SECONDS = 10.0  # A model tunes one kernel after another. After this long without one, the count begins again.
_ERASE = "\r\x1b[K"

_drawing = threading.Lock()
_seconds = 0.0  # of tuning, since the count began
_tunings = 0
_last_ended = 0.0


@contextlib.contextmanager
def shown(contest: Contest) -> Iterator[None]:
    """Show how far the tuning in the block has come, and erase the line at its end."""
    global _seconds, _tunings, _last_ended
    terminal = _terminal() if autotuning.progress else None
    if terminal is None or not _drawing.acquire(blocking=False):
        yield
        return
    began, ended = time.monotonic(), threading.Event()
    if began - _last_ended > _PAUSE_SECONDS:
        _seconds, _tunings = 0.0, 0
    thread = threading.Thread(target=_draw, args=(terminal, contest, began, ended), name="knobs", daemon=True)
    try:
        with contextlib.suppress(RuntimeError):  # The process may have no more threads.
            thread.start()
        yield
    finally:
        ended.set()
        if thread.is_alive():
            thread.join()
        _last_ended = time.monotonic()
        _seconds, _tunings = _seconds + _last_ended - began, _tunings + 1
        _drawing.release()


def _terminal() -> int | None:
    """Return the descriptor of standard error, if that is a terminal on which this process alone should draw."""
    if environ.getenv("TERM") == "dumb" or (environ.getenv("LOCAL_RANK") or "0") != "0":
        return None
    try:
        descriptor = sys.stderr.fileno()
        return descriptor if sys.stderr.isatty() and os.tcgetpgrp(descriptor) == os.getpgrp() else None
    except (AttributeError, OSError, ValueError):
        return None


def _draw(terminal: int, contest: Contest, began: float, ended: threading.Event) -> None:
    """Redraw the line until the tuning has `ended`. The cursor stays at its start, so other output replaces it."""
    has_drawn = False
    with contextlib.suppress(OSError):
        while not ended.wait(_REDRAW_SECONDS):
            seconds = _seconds + time.monotonic() - began
            if seconds >= QUIET_SECONDS:
                width = os.get_terminal_size(terminal).columns or 80
                os.write(terminal, f"{_ERASE}{_line(contest, seconds)[: width - 1]}\r".encode())
                has_drawn = True
        if has_drawn:
            os.write(terminal, _ERASE.encode())


def _line(contest: Contest, seconds: float) -> str:
    count = len(contest.order)
    compiled, timed = min(contest.compiled, count), len(contest.timings)
    return printable(
        f"knobs: tuning for {seconds:.0f} s, kernel {_tunings + 1}: {compiled} of {count} compiled, {timed} timed, "
        f"{contest.call.function.__name__}"
    )
