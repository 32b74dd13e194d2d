"""The one pool: calls a function in a worker process, so that a crash or a hang costs only that call.

Workers start at the first need and end when idle. Callers are threads, and bound their own number.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Hashable, Mapping
from multiprocessing.connection import Pipe
from typing import IO, Any, NamedTuple

from knobs.backends import log
from knobs.backends.workers.server import FORK
from knobs.core import registry

IDLE_SECONDS = 10.0
_START_SECONDS = 300.0  # `import triton` from a busy network disk
_POLL_SECONDS = 0.02

_PROGRAM = f"""
import sys; sys.path[:] = sys.argv[2:]
import knobs; knobs.install()
from {__package__}.server import main; main()
"""


class Unavailable(Exception):
    """No worker could be started. That says nothing of the call."""


class Lost(Exception):
    """The worker crashed or hung in the call."""


class Hung(Lost):
    pass


class Answer(NamedTuple):
    result: Any
    stdout: str
    stderr: str


def _search_path() -> list[str]:
    """Ours, but the program's own folders go last, so that a file there cannot hide one of Python's modules."""
    own = {os.path.abspath(""), os.path.dirname(os.path.abspath(sys.argv[0] if sys.argv else ""))}
    return sorted(map(os.path.abspath, [*sys.path, ""]), key=own.__contains__)


def _scratch() -> IO[bytes]:
    return tempfile.TemporaryFile(buffering=0)


def _taken(file: IO[bytes]) -> str:
    file.seek(0)
    text = file.read().decode(errors="replace")
    file.truncate(file.seek(0))  # The worker shares this position.
    return text


def _last_line(file: IO[bytes]) -> list[str]:
    return [line[:2000] for line in _taken(file).strip().splitlines()[-1:]]


class _Server:
    def __init__(self, variables: Mapping[str, str]) -> None:
        self.control, theirs = socket.socketpair()
        self.control.settimeout(_START_SECONDS)
        self._turn, self._output, self._fault = threading.Lock(), _scratch(), ""
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-u", "-c", _PROGRAM, str(theirs.fileno()), *_search_path()],
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the program.
            )
        log.info("started process %d, which forks the workers that compile", self.process.pid)

    def ask(self, request: int, *descriptors: int) -> int:
        with self._turn:
            if not self._fault:
                with contextlib.suppress(OSError, ValueError):
                    socket.send_fds(self.control, [b"%d" % request], descriptors)
                    return int(self.control.recv(32))
                self._fault = ": ".join(["the process that starts workers has ended", *_last_line(self._output)])
            raise Unavailable(self._fault)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.control.shutdown(socket.SHUT_RDWR)
        with self._turn:
            self._fault = "the pool is closed"
            self.control.close()
            self._output.close()
        try:
            self.process.wait(0.2)
        except subprocess.TimeoutExpired:  # It is still importing. Its workers, if any, end with their sockets.
            self.process.kill()
            self.process.wait()


class _Worker:
    def __init__(self, server: _Server) -> None:
        self._server, self._outputs = server, (_scratch(), _scratch())
        self.connection, theirs = Pipe()
        with theirs:
            self._pid = server.ask(FORK, theirs.fileno(), *(file.fileno() for file in self._outputs))

    def call(self, request: object, timeout: float, check: Callable[[], None]) -> tuple[Answer, bool]:
        """The answer, and whether the worker is spent."""
        deadline = time.monotonic() + timeout
        try:
            self.connection.send(request)
            while not self.connection.poll(_POLL_SECONDS):
                check()
                if time.monotonic() > deadline:
                    raise Hung(f"it took more than {timeout:g} s")
            result, spent = self.connection.recv()
        except (EOFError, ConnectionError):
            check()
            last, status = _last_line(self._outputs[1]), self.stop()
            how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            raise Lost(": ".join([f"the compiling process ended ({how})", *last])) from None
        return Answer(result, *map(_taken, self._outputs)), spent

    def stop(self) -> int:
        """Its exit status. The cache loses nothing to a killed process."""
        status = 0
        if not self.connection.closed:
            with contextlib.suppress(Unavailable):
                status = self._server.ask(self._pid)
            for each in (self.connection, *self._outputs):
                each.close()
        return status


class Pool:
    """`variables` is the environment in which its workers import Triton."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        self._variables = variables
        self._lock = threading.Lock()
        self._server: _Server | None = None
        self._idle: list[tuple[Hashable, _Worker]] = []
        self._calls, self._last_used = 0, 0.0
        self._closed = threading.Event()

    @property
    def running(self) -> bool:
        return self._server is not None

    def call(
        self,
        function: Callable[..., Any],
        *arguments: object,
        timeout: float,
        kind: Hashable = None,
        check: Callable[[], None] = lambda: None,
    ) -> Answer:
        """A worker serves calls of one `kind`. `check` is called while waiting, and raises to give the call up."""
        worker, spent = None, True
        with self._lock:
            self._calls += 1
        try:
            worker = self._take(kind)
            check()
            answer, spent = worker.call((f"{function.__module__}:{function.__name__}", arguments), timeout, check)
            return answer
        finally:
            with self._lock:
                self._calls, self._last_used = self._calls - 1, time.monotonic()
                if worker and not spent:
                    self._idle.append((kind, worker))
            if worker and spent:
                worker.stop()

    def _take(self, kind: Hashable) -> _Worker:
        try:
            with self._lock:
                while self._idle:
                    its_kind, worker = self._idle.pop()
                    if its_kind == kind and not worker.connection.poll():  # Only a dead one has something to say.
                        return worker
                    worker.stop()
                if self._server is None:
                    self._server, self._closed = _Server(self._variables), threading.Event()
                    threading.Thread(target=self._watch, args=(self._closed,), name="knobs", daemon=True).start()
                server = self._server
            return _Worker(server)
        except OSError as error:
            raise Unavailable(f"no process can be started: {error}") from None

    def _watch(self, closed: threading.Event) -> None:
        while not closed.wait(IDLE_SECONDS / 10):
            with self._lock:
                if not self._calls and time.monotonic() - self._last_used > IDLE_SECONDS:
                    self._close()

    def close(self) -> None:
        """End every worker. A later call starts new ones."""
        with self._lock:
            self._close()

    def _close(self) -> None:
        self._closed.set()
        server, self._server = self._server, None
        if server is not None:
            server.close()
        while self._idle:
            self._idle.pop()[1].stop()

    def disown(self) -> None:
        """For a forked child, whose copy of the socket would keep the workers alive after their parent."""
        if self._server is not None:
            self._server.control.close()
            self._server.process.returncode = 0


_shared: dict[tuple[str | None, ...], Pool] = {}


def shared(variables: Mapping[str, str]) -> Pool:
    """One for each set of the variables that C++ reads: Triton keeps some from its import, LLVM from first use."""
    native = tuple(variables.get(slot.knob.key) for slot in registry.slots() if slot.knob.native)
    return _shared.get(native) or _shared.setdefault(native, Pool(variables))


def is_running() -> bool:
    return any(pool.running for pool in list(_shared.values()))


@atexit.register
def close() -> None:
    while _shared:
        _shared.popitem()[1].close()


def _disown() -> None:
    while _shared:
        _shared.popitem()[1].disown()


os.register_at_fork(after_in_child=_disown)
