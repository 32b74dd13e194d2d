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
from knobs.backends.workers.server import FORK, HEADER

_START_SECONDS = 300.0  # `import triton` from a busy network disk
_ANSWER_SECONDS = 30.0  # to fork a worker, or to kill one
_POLL_SECONDS = 0.02

_PROGRAM = f"import knobs; knobs.install(); from {__package__}.server import main; main()"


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


def _taken(file: IO[bytes]) -> str:
    file.seek(0)
    text = file.read().decode(errors="replace")
    file.truncate(file.seek(0))  # The worker shares this position.
    return text


def _last_line(file: IO[bytes]) -> list[str]:
    return [line[:2000] for line in _taken(file).strip().splitlines()[-1:]]


def _sockets(timeout: float) -> tuple[socket.socket, socket.socket]:
    ours, theirs = socket.socketpair()
    ours.settimeout(timeout)
    theirs.settimeout(None)  # whatever the program has made the default
    return ours, theirs


class Server:
    def __init__(self, variables: Mapping[str, str]) -> None:
        self._control, theirs = _sockets(_START_SECONDS)
        self._turn, self._output, self._fault = threading.Lock(), python_child.scratch_file(), ""
        self.started = threading.Event()
        with theirs:
            ends = [theirs.fileno()]
            self._process = python_child.start(
                _PROGRAM, ends, variables=variables, output=self._output, descriptors=ends
            )
        log.info("started process %d, which forks the workers that compile", self._process.pid)

    def await_start(self) -> None:
        """Sets `started`, also if it fails."""
        with self._turn, contextlib.suppress(Unavailable):
            self._answer(lambda: None)
            self._control.settimeout(_ANSWER_SECONDS)
        self.started.set()

    def ask(self, request: int, *descriptors: int) -> int:
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))]
        with self._turn:
            return self._answer(lambda: self._control.sendmsg([b"%d" % request], rights, socket.MSG_NOSIGNAL))

    def _answer(self, send: Callable[[], object]) -> int:
        if not self._fault:
            try:
                send()
                return int(self._control.recv(32))
            except (OSError, ValueError) as error:
                what = "does not answer" if isinstance(error, TimeoutError) else "has ended"
                self._fault = ": ".join([f"the process that starts workers {what}", *_last_line(self._output)])
        raise Unavailable(self._fault)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._control.shutdown(socket.SHUT_RDWR)
        with self._turn:
            self._fault = "the pool is closed"
            self._control.close()
            self._output.close()
        for seconds in (0.2, _ANSWER_SECONDS):  # It may still be importing.
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(seconds)
            self._process.kill()

    def disown(self) -> None:
        """For a forked child, whose copy of the socket would keep the workers alive after their parent."""
        self._control.close()
        self._process.returncode = 0


class Worker:
    def __init__(self, server: Server, check: Callable[[], None]) -> None:
        while not server.started.wait(_POLL_SECONDS):
            check()
        self._server, self._outputs = server, (python_child.scratch_file(), python_child.scratch_file())
        self._socket, theirs = _sockets(_POLL_SECONDS)
        try:
            with theirs:
                self._pid = server.ask(FORK, theirs.fileno(), *(file.fileno() for file in self._outputs))
        except Unavailable:
            self._close()
            raise

    def is_dead(self) -> bool:
        """Between calls, only a dead one has something to say."""
        waiting = select.poll()
        waiting.register(self._socket, select.POLLIN)
        return bool(waiting.poll(0))

    def call(self, request: object, timeout: float, check: Callable[[], None]) -> tuple[Answer, bool]:
        """The answer, and whether the worker is spent."""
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
                if not (more := patiently(self._socket.recv, min(size - len(data), 1 << 20))):
                    raise EOFError
                data += more
            return data

        try:
            unsent = memoryview(HEADER.pack(len(data := pickle.dumps(request))) + data)
            while unsent:
                unsent = unsent[patiently(self._socket.send, unsent, socket.MSG_NOSIGNAL) :]
            result, spent = pickle.loads(receive(*HEADER.unpack(receive(HEADER.size))))
        except (EOFError, ConnectionError):
            check()
            last, status = _last_line(self._outputs[1]) or _last_line(self._outputs[0]), self.stop()
            how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            raise Lost(": ".join([f"the compiling process ended ({how})", *last])) from None
        return Answer(result, *map(_taken, self._outputs)), spent

    def stop(self) -> int:
        """Its exit status. The cache loses nothing to a killed process."""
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
