"""Stays as the parent of a program, for the options of `knobs run` that report at its end."""

from __future__ import annotations

import os
import resource
import signal
import sys
from collections.abc import Callable
from typing import NoReturn

from knobs.cli import output

Start = Callable[[dict[str, str]], NoReturn]
"""Replaces this process by the program, which gets these variables."""

_PASSED_ON = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
_AWAITED = {*_PASSED_ON, signal.SIGCHLD}


def run_in_a_child(start: Start, variables: dict[str, str]) -> int:
    """Run the program, passing signals on to it. Return its exit status, or minus the signal that ended it."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # ignored, it would discard the status
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
    child = os.fork()
    if not child:
        try:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            start(variables)
        except BaseException as error:
            os._exit(error.code if isinstance(error, SystemExit) and isinstance(error.code, int) else 1)
    while True:
        ended, status = os.waitpid(child, os.WNOHANG)
        if ended:
            return os.waitstatus_to_exitcode(status)
        info = signal.sigwaitinfo(_AWAITED)
        if info.si_signo in _PASSED_ON and info.si_code <= 0:  # The terminal's signals reach the program anyway.
            os.kill(child, info.si_signo)


def say(line: str) -> None:
    """Print a line of the report. If standard error is closed or full, the exit status must stay the program's."""
    if sys.stderr is not None:
        try:
            output.echo(output.Styled("knobs: ", "dim"), line, err=True)
        except OSError:
            sys.stderr = None  # or Python fails to flush it at exit, and ends with 120


def exit_with(status: int) -> NoReturn:
    """End this process as a child with this status has ended."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core file would be the program's
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-status})
        signal.raise_signal(-status)
    raise SystemExit(status)
