"""`knobs run --summary`: stays as the program's parent, and says at its end what it compiled, reused and saved."""

from __future__ import annotations

import os
import resource
import signal
import tempfile
from collections.abc import Callable, Iterator
from typing import NoReturn

from knobs.backends.cache.local import counters
from knobs.backends.cache.local.store import Store
from knobs.cli import output

_PASSED_ON = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
_AWAITED = {*_PASSED_ON, signal.SIGCHLD}


def run_and_sum_up(start: Callable[[dict[str, str]], NoReturn], variables: dict[str, str]) -> NoReturn:
    """Run the program in a child, print its summary, and exit as it did. `start` replaces the child by it."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # ignored, it would discard the status
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
    with tempfile.TemporaryDirectory(prefix="knobs-summary-", ignore_cleanup_errors=True) as folder:
        child = os.fork()
        if not child:
            try:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
                start(variables | {counters.JOB_FOLDER: folder})
            except BaseException as error:
                os._exit(error.code if isinstance(error, SystemExit) and isinstance(error.code, int) else 1)
        status = _wait(child)
        if status not in (126, 127):
            for line in _lines(counters.of_folder(Store(folder))):
                output.echo(output.Styled("knobs: ", "dim"), line, err=True)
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


def _lines(counts: counters.Stats) -> Iterator[str]:
    """Yield the lines of the summary."""

    def total(verb: str, amounts: dict[str, int], time: str) -> str:
        parts = ", ".join(f"{label}: {count}" for label, count in amounts.items())
        return f"{verb} {sum(amounts.values())}{time} ({parts})" if amounts else f"{verb} nothing"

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
