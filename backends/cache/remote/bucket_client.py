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
        said, _, trace = text.partition("\n\nDebug source:")
        if kind == "PanicException":  # Its text may quote a credential.
            said = "no request can be formed. The endpoint must start with http:// or https://, and a key be one line"
        elif answer := re.search(r"status code: (\d+[\w ]*)", said):  # The rest of the body may quote our request.
            said = ", ".join([answer[1], *re.findall(r"<(?:Code|Message)>([^<\n]*)", said)])
        elif causes := re.findall(r'(?:message|error): (?:"(.*)"|(\w+)\(\s*(\w+))', trace):
            said = f"{re.split(r' in [0-9.]+.?s| - ', said)[0]}: {', '.join(filter(None, causes[-1]))}"
        super().__init__(re.sub(r"\?\S+", "", said)[:300])


class Client:
    def __init__(self, url: str) -> None:
        self._url = url
        self._door: socket.socket | None = None
        self.after_fork()

    def after_fork(self) -> None:
        self._starting = threading.Lock()

    def __del__(self) -> None:
        if self._door is not None:
            self._door.close()

    def start(self) -> socket.socket:
        """The socket of a process that is ready."""
        with self._starting:
            if self._door is not None:
                with suppress(BlockingIOError):
                    self._door.recv(1, socket.MSG_DONTWAIT)  # It never sends, so this is its end.
                    self._door.close()
                    self._door = None
            self._door = self._door or self._spawn()
            return self._door

    def _spawn(self) -> socket.socket:
        if not self._url.startswith("file:") and importlib.util.find_spec("obstore") is None:
            raise KnobError("the obstore package is missing; pip install 'triton-knobs[s3]'")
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
        return _answers(self.start(), method, arguments, _patience())

    def ask(self, method: str, *arguments: object) -> Any:
        with closing(self.answers(method, *arguments)) as answers:
            return next(answers)


def _patience() -> float:
    return max(redis.timeout, cache.transfer_timeout)


def _answers(door: socket.socket, method: str, arguments: tuple[object, ...], seconds: float) -> Generator[Any]:
    if (deadline := uploads.deadline.get()) is not None:
        seconds = max(deadline - time.monotonic(), 1e-6)
    line, theirs = socket.socketpair()
    with line, theirs, line.makefile("rb") as answers:
        try:
            rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", theirs.fileno())
            door.sendmsg([b"."], [rights], socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
            theirs.close()
            line.settimeout(seconds)
            line.sendall(pickle.dumps((method, arguments)), socket.MSG_NOSIGNAL)
            while True:
                kind, answer = pickle.load(answers)
                if kind is not None:
                    raise BucketError(kind, answer)
                yield answer
        except TimeoutError:
            raise TimeoutError(f"no answer within {cache.transfer_timeout:g} s (cache.transfer_timeout)") from None
        except (EOFError, ConnectionError, pickle.UnpicklingError):
            raise ConnectionError(f"the process that talks to it ({sys.executable}) has ended") from None
