"""A worker's end of its socket: it answers pickled calls, and may ask its caller a question in the middle of one."""

from __future__ import annotations

import contextlib
import os
import pickle
import pkgutil
import socket
import struct
from typing import Any

HEADER = struct.Struct("Q")
"""The size of the pickle that follows, to or from a worker."""

QUESTION, RESULT, LAST_RESULT = range(3)
"""What a worker's message is. With its last result, it asks to be replaced."""

# Triton's compiler keeps some memory from each compile. Past this much, a worker asks to be replaced.
MAX_GROWTH = 256 << 20

_caller: socket.socket  # in a worker


def serve(connection: socket.socket) -> None:
    """Answer pickled calls until the connection closes."""
    global _caller
    _caller = connection
    first_size = 0
    with contextlib.suppress(EOFError):
        while True:
            function, arguments = _receive()
            result = pkgutil.resolve_name(function)(*arguments)
            first_size = first_size or _resident()
            _send(LAST_RESULT if _resident() - first_size > MAX_GROWTH else RESULT, result)


def ask_the_caller(question: object) -> Any:
    """Send a question from the middle of a call in a worker, and return the caller's answer."""
    _send(QUESTION, question)
    return _receive()


def _send(kind: int, content: object) -> None:
    """Send the caller one message of this kind."""
    data = pickle.dumps((kind, content))
    _caller.sendall(HEADER.pack(len(data)) + data)


def _receive() -> Any:
    """Wait for the caller's next message, and return it. Raises `EOFError` once the connection has closed."""
    header = _caller.recv(HEADER.size, socket.MSG_WAITALL)
    if not header:
        raise EOFError
    with _caller.makefile("rb") as stream:  # The caller sends nothing more until it has an answer.
        return pickle.loads(stream.read(*HEADER.unpack(header)))


def _resident() -> int:
    """Return this process's resident memory in bytes."""
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
