"""Runs the command, and says what its end means."""

from __future__ import annotations

import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from knobs.core.errors import KnobError

PASSES, FAILS, UNKNOWN = "passes", "fails", "cannot tell"
_CANNOT_TELL = 125
_GRACE = 5.0
_TAIL_BYTES, _TAIL_LINES = 4000, 15


class Outcome(NamedTuple):
    """How the command ended."""

    verdict: str
    how: str
    seconds: float
    output: str
    """The last lines that it printed."""


class Command:
    """The command under test. `folder` is an empty one for its output, which the caller removes."""

    def __init__(self, argv: Sequence[str], repeat: int, timeout: float | None, folder: str) -> None:
        self._argv, self._repeat, self._timeout = argv, repeat, timeout
        self._log, self.kernels_file = os.path.join(folder, "output"), os.path.join(folder, "kernels")
        open(self.kernels_file, "x").close()

    def kernels(self) -> list[str]:
        """Return the kernels of all runs so far, in the order of their first use.

        The bridge adds them to `kernels_file`.
        """
        with open(self.kernels_file, encoding="utf-8", errors="replace") as file:
            return list(dict.fromkeys(file.read().split()))

    def judge(self, variables: Mapping[str, str]) -> Outcome:
        """Run the command `repeat` times, and return how it ends. One failure among the repeats is a failure."""
        outcomes = []
        for _ in range(self._repeat):
            outcomes.append(self._run(variables))
            if outcomes[-1].verdict == FAILS:
                break
        telling = [each for each in outcomes if each.verdict != UNKNOWN] or outcomes
        return telling[-1]._replace(seconds=sum(each.seconds for each in outcomes))

    def _run(self, variables: Mapping[str, str]) -> Outcome:
        """Run the command once, and return how it ended.

        A timeout or a signal counts as a failure. Raises `KnobError` if the command cannot be started.
        """
        started, status = time.monotonic(), None
        with open(self._log, "wb+") as log:
            try:
                process = subprocess.Popen(
                    self._argv, env=variables, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
                )
            except OSError as error:
                raise KnobError(
                    f"{self._argv[0]!r} cannot be run: {error.strerror}. Check its name and PATH."
                ) from None
            try:
                with suppress(subprocess.TimeoutExpired):
                    status = process.wait(self._timeout)
            finally:
                if status is None:
                    _end(process)
            log.seek(max(0, os.fstat(log.fileno()).st_size - _TAIL_BYTES))
            tail = "\n".join(log.read(_TAIL_BYTES).decode(errors="replace").splitlines()[-_TAIL_LINES:])
        if status is None:
            how, verdict = "timed out", FAILS
        elif status < 0:
            how, verdict = str(signal.strsignal(-status)), FAILS
        else:
            how, verdict = f"exit {status}", {0: PASSES, _CANNOT_TELL: UNKNOWN}.get(status, FAILS)
        return Outcome(verdict, how, time.monotonic() - started, tail)


def _end(process: subprocess.Popen[bytes]) -> None:
    """End a process and its children.

    SIGTERM comes first, so that torchrun can end its ranks, which have sessions of their own.
    """
    try:
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal.SIGTERM)
            process.wait(_GRACE)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
