"""Runs compiles in worker processes, so that one which crashes or hangs costs only its own variant."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from multiprocessing.connection import Pipe, wait
from typing import NamedTuple

from knobs.backends.warm.record import Line
from knobs.backends.warm.report import FAILED, Outcome

# The working folder goes last on the path, so that a file there cannot hide one of Python's own modules.
_PROGRAM = f"""
import sys; sys.path.sort(key=lambda folder: not folder)
import knobs; knobs.install()
from {__package__}.worker import main; main()
"""


class Task(NamedTuple):
    target: str
    line: int
    definition: Line
    variant: Line


class _Worker:
    def __init__(self, target: str) -> None:
        self.target = target
        self.connection, theirs = Pipe()
        self._output = tempfile.TemporaryFile("ab+", buffering=0)  # noqa: SIM115
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, target, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # so that its ptxas or C compiler can be ended with it
            )

    def start(self, task: Task, timeout: float) -> None:
        self.task, self.deadline = task, time.monotonic() + timeout
        self._output.truncate(0)
        with contextlib.suppress(ConnectionError):  # `finish` reports it
            self.connection.send_bytes(json.dumps([task.definition, task.variant]).encode())

    def finish(self, timeout: float) -> tuple[Outcome, bool]:
        """The outcome, and whether the worker is spent."""
        if not self.connection.poll():
            return Outcome(FAILED, f"it took more than {timeout:g} s; raise --timeout", []), True
        try:
            outcome, spent = json.loads(self.connection.recv_bytes())
            return Outcome(*outcome), spent
        except (EOFError, OSError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(5)
            status = self._process.returncode or 0
            how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            self._output.seek(max(os.fstat(self._output.fileno()).st_size - 2000, 0))
            last = self._output.read().decode(errors="replace").strip().splitlines()[-1:]
            return Outcome(FAILED, ": ".join([f"the compiling process ended ({how})", *last]), []), True

    def stop(self) -> None:
        """The cache loses nothing to a killed process, and Python is slow to exit once it has loaded Triton."""
        self.connection.close()
        if self._process.returncode is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        self._output.close()


def run(tasks: Iterable[Task], jobs: int, timeout: float) -> Iterator[tuple[Task, Outcome]]:
    """Tasks are taken one at a time. A worker serves one target, so those of a target should come together."""
    busy: list[_Worker] = []
    idle: list[_Worker] = []

    def collect() -> Iterator[tuple[Task, Outcome]]:
        patience = min(worker.deadline for worker in busy) - time.monotonic()
        ready = wait([worker.connection for worker in busy], min(max(patience, 0), 3600))
        for worker in [each for each in busy if each.connection in ready or each.deadline <= time.monotonic()]:
            outcome, spent = worker.finish(timeout)
            busy.remove(worker)
            if spent:
                worker.stop()
            else:
                idle.append(worker)
            yield worker.task, outcome

    try:
        for task in tasks:
            while len(busy) >= jobs:
                yield from collect()
            while idle and idle[-1].target != task.target:
                idle.pop().stop()
            busy.append(idle.pop() if idle else _Worker(task.target))
            busy[-1].start(task, timeout)
        while busy:
            yield from collect()
    finally:
        for worker in (*busy, *idle):
            worker.stop()
