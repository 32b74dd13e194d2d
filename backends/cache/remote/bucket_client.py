"""Starts the process that talks to a bucket, and sends it requests."""

from __future__ import annotations

import importlib.util
import os
import pickle
import re
import socket
import struct
import sys
import threading
import time
from collections.abc import Generator
from contextlib import closing, suppress
from typing import Any

from knobs.backends import python_child
from knobs.backends.cache.remote import uploads
from knobs.backends.disk.deadlines import within
from knobs.core.errors import KnobError
from knobs.core.transfer import environment_without_secrets
from knobs.namespaces import cache, redis

_SCRIPT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "bucket_process.py")
_PROGRAM = f"import runpy; runpy.run_path({_SCRIPT!r}, run_name='__main__')"  # It needs none of our modules.
_START_SECONDS = 20.0


class BucketError(Exception):
    """What a request raised. `kind` is the name of its class, and `text` all that it said, which may hold secrets."""

    def __init__(self, kind: str, text: str) -> None:
        self.kind, self.text = kind, text
        super().__init__(re.sub(r"\?\S+", "", _safe_message(kind, text))[:300])


def _safe_message(kind: str, text: str) -> str:
    """Return the part of an error's text that gives its cause, and quotes neither our request nor a credential."""
    if kind == "PanicException":  # Its text may quote a credential.
        return "no request can be formed. The endpoint must start with http:// or https://, and a key be one line"
    said, _, trace = text.partition("\n\nDebug source:")
    status = re.search(r"status code: (\d+[\w ]*)", said)
    if status:  # The rest of the body may quote our request.
        return ", ".join([status[1], *re.findall(r"<(?:Code|Message)>([^<\n]*)", said)])
    causes = re.findall(r'(?:message|error): (?:"(.*)"|(\w+)\(\s*(\w+))', trace)
    if causes:
        return f"{re.split(r' in [0-9.]+.?s| - ', said)[0]}: {', '.join(filter(None, causes[-1]))}"
    return said


class Client:
    """Sends requests to the process that talks to one bucket, and starts that when it is needed."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._control: socket.socket | None = None
        self.after_fork()

    def after_fork(self) -> None:
        self._starting = threading.Lock()

    def __del__(self) -> None:
        if self._control is not None:
            self._control.close()

    def start(self) -> socket.socket:
        """Return the socket of a process that is ready, starting one if none lives."""
        with self._starting:
            if self._control is not None:
                with suppress(BlockingIOError):
                    self._control.recv(1, socket.MSG_DONTWAIT)  # It never sends, so this is its end.
                    self._control.close()
                    self._control = None
            self._control = self._control or self._spawn()
            return self._control

    def _spawn(self) -> socket.socket:
        """Start the process, wait until it is ready, and return its socket. Raises `KnobError` without obstore."""
        if not self._url.startswith("file:") and importlib.util.find_spec("obstore") is None:
            raise KnobError("the obstore package is missing; pip install obstore")
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        ours.setblocking(True)  # whatever socket.setdefaulttimeout() says
        theirs.setblocking(True)
        try:
            with theirs:
                python_child.start(
                    _PROGRAM,
                    [theirs.fileno(), self._url, _patience()],
                    variables=environment_without_secrets(),
                    descriptors=[theirs.fileno()],
                    is_bare=True,
                    is_detached=True,
                )
            ready = _answers(ours, "ready", (), _START_SECONDS)
            within(_START_SECONDS, lambda: next(ready), "the process that talks to it did not start")
        except BaseException:
            ours.close()
            raise
        return ours

    def answers(self, method: str, *arguments: object) -> Generator[Any]:
        """Send a request, and yield its answers."""
        return _answers(self.start(), method, arguments, _patience())

    def ask(self, method: str, *arguments: object) -> Any:
        """Send a request, and return its first answer."""
        with closing(self.answers(method, *arguments)) as answers:
            return next(answers)


def _patience() -> float:
    """Return the seconds that one request may take."""
    return max(redis.timeout, cache.transfer_timeout)


def _answers(control: socket.socket, method: str, arguments: tuple[object, ...], seconds: float) -> Generator[Any]:
    """Send a request on a socket of its own, and yield its answers, each within `seconds`."""
    deadline = uploads.deadline.get()
    if deadline is not None:
        seconds = max(deadline - time.monotonic(), 1e-6)
    connection, theirs = socket.socketpair()
    with connection, theirs, connection.makefile("rb") as answers:
        try:
            rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", theirs.fileno())
            control.sendmsg([b"."], [rights], socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
            theirs.close()
            connection.settimeout(seconds)
            connection.sendall(pickle.dumps((method, arguments)), socket.MSG_NOSIGNAL)
            while True:
                kind, answer = pickle.load(answers)
                if kind is not None:
                    raise BucketError(kind, answer)
                yield answer
        except TimeoutError:
            raise TimeoutError(f"no answer within {cache.transfer_timeout:g} s (cache.transfer_timeout)") from None
        except (EOFError, ConnectionError, pickle.UnpicklingError):
            raise ConnectionError(f"the process that talks to it ({sys.executable}) has ended") from None
