"""`knobs run --summary` and `--trace`: stays as the program's parent, and reports on the job at its end."""

from __future__ import annotations

import os
import resource
import signal
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from typing import NoReturn

from knobs.backends.timeline import FILE, JOB_FOLDER, breakdown, chrome, spans
from knobs.cli import output
from knobs.core.errors import KnobError

_PASSED_ON = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
_AWAITED = {*_PASSED_ON, signal.SIGCHLD}
_COSTLIEST = 5
_NEGLIGIBLE = 0.005  # seconds, which would show as 0.00


def run_and_sum_up(
    start: Callable[[dict[str, str]], NoReturn], variables: dict[str, str], *, summary: bool, trace: str | None
) -> NoReturn:
    """Run the program in a child, report on it, and exit as it did. `start` replaces the child by the program."""
    if trace is not None:
        chrome.check(trace)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # ignored, it would discard the status
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
    with tempfile.TemporaryDirectory(prefix="knobs-summary-", ignore_cleanup_errors=True) as folder:
        timeline = os.path.join(folder, FILE)
        open(timeline, "wb").close()
        began = time.monotonic_ns()
        child = os.fork()
        if not child:
            try:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
                start(variables | {JOB_FOLDER: folder})
            except BaseException as error:
                os._exit(error.code if isinstance(error, SystemExit) and isinstance(error.code, int) else 1)
        status = _wait(child)
        recorded = spans.read(timeline)
        if summary and status not in (126, 127):
            for line in (*_time_lines(breakdown.of(recorded, began)), *_count_lines(folder)):
                output.echo(output.Styled("knobs: ", "dim"), line, err=True)
        if trace is not None:
            try:
                chrome.write(trace, recorded, began)
            except KnobError as error:  # The status stays the program's.
                output.warning(str(error))
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core file would be the program's
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-status})
        signal.raise_signal(-status)
    raise SystemExit(status)


def _wait(child: int) -> int:
    """Wait for the child, passing signals on to it. Return its exit status, or minus the signal that ended it."""
    while True:
        ended, status = os.waitpid(child, os.WNOHANG)
        if ended:
            return os.waitstatus_to_exitcode(status)
        info = signal.sigwaitinfo(_AWAITED)
        if info.si_signo in _PASSED_ON and info.si_code <= 0:  # The terminal's signals reach the program anyway.
            os.kill(child, info.si_signo)


def _time_lines(found: breakdown.Breakdown | None) -> Iterator[str]:
    """Yield the lines that say where the start went. Their times add up to the total, also as they are rounded."""
    if found is None:
        return
    total = f"{found.total:.2f}"
    yield f"{total} s until the last compile or load"
    details = {breakdown.IMPORTS: _costliest(found.modules, 3), breakdown.GRAPHS: _costliest(found.functions, 3)}
    so_far, shown_so_far = 0.0, 0.0
    for part, seconds in found.parts.items():
        so_far += seconds
        shown = round(so_far, 2) - shown_so_far
        shown_so_far += shown
        if seconds:
            detail = f" ({details[part]})" if details.get(part) else ""
            yield f"  {abs(shown):{len(total)}.2f} s {seconds / found.total:4.0%}  {part}{detail}"
    kernels = _costliest(found.kernels, _COSTLIEST)
    if kernels:
        yield f"the costliest kernels: {kernels}"


def _costliest(seconds_by_name: Mapping[str, float], count: int) -> str:
    """Return the `count` names that took longest, each with its time."""
    ranked = sorted(seconds_by_name.items(), key=lambda item: -item[1])
    return ", ".join(f"{name} {seconds:.2f} s" for name, seconds in ranked[:count] if name and seconds >= _NEGLIGIBLE)


def _count_lines(folder: str) -> Iterator[str]:
    """Yield the lines that say what was compiled, reused and tuned."""
    from knobs.backends.cache.local import counters  # only now, so that the program starts sooner
    from knobs.backends.cache.local.store import Store

    counts = counters.of_folder(Store(folder))

    def total(verb: str, amounts: dict[str, int], took: str) -> str:
        parts = ", ".join(f"{label}: {count}" for label, count in amounts.items())
        return f"{verb} {sum(amounts.values())}{took} ({parts})" if amounts else f"{verb} nothing"

    def timed(words: str, seconds: float) -> str:
        return f"{words} {output.duration(seconds)}" if seconds else ""

    compiles = {reason: count for reason, count in counts.misses.items() if reason != "not tuned"}
    yield total("compiled", compiles, timed(" in", counts.seconds_compiling))
    yield total("reused", counts.hits, timed(" and saved", counts.seconds_saved))
    yield timed("tuned for", counts.seconds_tuning) or "tuned nothing"
    if counts.seconds_waiting:
        yield f"{timed('waited', counts.seconds_waiting)} for the compiles of others"
    if counts.remote_faults:
        yield f"the remote tier failed {counts.remote_faults} time(s)"
