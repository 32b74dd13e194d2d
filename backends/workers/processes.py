"""The parent's ends of the sockets to the process that forks workers, and to a worker. Every wait has a deadline."""

from __future__ import annotations

import array
import contextlib
import os
import pickle
import select
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Mapping
from typing import IO, Any, NamedTuple

from knobs.backends import log, python_child
from knobs.backends.workers.connection import HEADER, LAST_RESULT, QUESTION
from knobs.backends.workers.server import FORK

_START_SECONDS = 300.0  # `import triton` from a busy network disk
_ANSWER_SECONDS = 30.0  # to fork a worker, or to kill one
_POLL_SECONDS = 0.02

_PROGRAM = f"import knobs; knobs.install(); from {__package__}.server import main; main()"


class Unavailable(Exception):
    """No worker could be started. That says nothing of the call."""


class Lost(Exception):
    """The worker crashed or hung in the call."""


class Hung(Lost):
    """The worker did not answer within the call's timeout."""


class Answer(NamedTuple):
    """What a call returned, and what it printed."""

    result: Any
    stdout: str
    stderr: str


def _drain(file: IO[bytes]) -> str:
    """Return the text that a process has written to a file, and empty the file."""
    file.seek(0)
    text = file.read().decode(errors="replace")
    file.truncate(file.seek(0))  # The worker shares this position.
    return text


def _last_line(file: IO[bytes]) -> list[str]:
    """Drain a file, and return its last line as a list of one or none."""
    return [line[:2000] for line in _drain(file).strip().splitlines()[-1:]]


def _sockets(timeout: float) -> tuple[socket.socket, socket.socket]:
    """Return a connected pair: the parent's end, which has this timeout, and the child's, which blocks."""
    parent_end, child_end = socket.socketpair()
    parent_end.settimeout(timeout)
    child_end.settimeout(None)  # whatever the program has made the default
    return parent_end, child_end


class Server:
    """The parent's handle on the process that forks workers. `server.py` is that process."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        self._control, child_end = _sockets(_START_SECONDS)
        self._lock = threading.Lock()
        self._output = python_child.scratch_file()
        self._fault = ""
        self.started = threading.Event()
        with child_end:
            ends = [child_end.fileno()]
            self._process = python_child.start(
                _PROGRAM, ends, variables=variables, output=self._output, descriptors=ends
            )
        log.info("started process %d, which forks the workers that compile", self._process.pid)

    def await_start(self) -> None:
        """Wait until the process has imported Triton or has failed, and then set `started`."""
        with self._lock, contextlib.suppress(Unavailable):
            self._answer(lambda: None)
            self._control.settimeout(_ANSWER_SECONDS)
        self.started.set()

    def ask(self, request: int, *descriptors: int) -> int:
        """Send a request with file descriptors, and return the number that answers it. Raises `Unavailable`."""
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))]
        with self._lock:
            return self._answer(lambda: self._control.sendmsg([b"%d" % request], rights, socket.MSG_NOSIGNAL))

    def _answer(self, send: Callable[[], object]) -> int:
        """Call `send`, and return the number that answers. After one fault, every call raises `Unavailable`."""
        if not self._fault:
            try:
                send()
                return int(self._control.recv(32))
            except (OSError, ValueError) as error:
                what = "does not answer" if isinstance(error, TimeoutError) else "has ended"
                self._fault = ": ".join([f"the process that starts workers {what}", *_last_line(self._output)])
        raise Unavailable(self._fault)

    def close(self) -> None:
        """End the process and its workers, by closing its socket and then by killing it."""
        with contextlib.suppress(OSError):
            self._control.shutdown(socket.SHUT_RDWR)
        with self._lock:
            self._fault = "the pool is closed"
            self._control.close()
            self._output.close()
        for seconds in (0.2, _ANSWER_SECONDS):  # It may still be importing.
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(seconds)
            self._process.kill()

    def disown(self) -> None:
        """Close a forked child's copy of the socket, which would keep the workers alive after their parent."""
        self._control.close()
        self._process.returncode = 0


class Worker:
    """The parent's handle on one worker process."""

    def __init__(self, server: Server, check: Callable[[], None]) -> None:
        while not server.started.wait(_POLL_SECONDS):
            check()
        self._server = server
        self._outputs = (python_child.scratch_file(), python_child.scratch_file())
        self._socket, child_end = _sockets(_POLL_SECONDS)
        try:
            with child_end:
                self._pid = server.ask(FORK, child_end.fileno(), *(file.fileno() for file in self._outputs))
        except Unavailable:
            self._close()
            raise

    def is_dead(self) -> bool:
        """Return whether an idle worker has ended. Only then is its socket readable between calls."""
        waiting = select.poll()
        waiting.register(self._socket, select.POLLIN)
        return bool(waiting.poll(0))

    def call(
        self, request: object, timeout: float, check: Callable[[], None], advise: Callable[[Any], object]
    ) -> tuple[Answer, bool]:
        """Send a request. Return the answer, and whether the worker asks to be replaced. Raises `Lost`.

        `advise` answers the worker's questions meanwhile.
        """
        deadline = time.monotonic() + timeout

        def patiently(step: Callable[..., Any], *arguments: object) -> Any:
            while True:
                with contextlib.suppress(TimeoutError):
                    return step(*arguments)
                check()
                if time.monotonic() > deadline:
                    raise Hung(f"it took more than {timeout:g} s")

        def receive(size: int) -> bytearray:
            data = bytearray()
            while len(data) < size:
                more = patiently(self._socket.recv, min(size - len(data), 1 << 20))
                if not more:
                    raise EOFError
                data += more
            return data

        def exchange(message: object) -> Any:
            data = pickle.dumps(message)
            unsent = memoryview(HEADER.pack(len(data)) + data)
            while unsent:
                unsent = unsent[patiently(self._socket.send, unsent, socket.MSG_NOSIGNAL) :]
            return pickle.loads(receive(*HEADER.unpack(receive(HEADER.size))))

        try:
            kind, content = exchange(request)
            while kind == QUESTION:
                kind, content = exchange(advise(content))
        except (EOFError, ConnectionError):
            check()
            last = _last_line(self._outputs[1]) or _last_line(self._outputs[0])
            status = self.stop()
            how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            raise Lost(": ".join([f"the compiling process ended ({how})", *last])) from None
        return Answer(content, *map(_drain, self._outputs)), kind == LAST_RESULT

    def stop(self) -> int:
        """Kill the worker, and return its exit status. The cache loses nothing to a killed process."""
        if self._socket.fileno() < 0:
            return 0
        try:
            return self._server.ask(self._pid)
        except Unavailable:
            if not self.is_dead():  # So the pid is still its own.
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(self._pid, signal.SIGKILL)
            return 0
        finally:
            self._close()

    def _close(self) -> None:
        for each in (self._socket, *self._outputs):
            each.close()
