"""A process that compiles for one target. Its arguments are that target and a socket."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from multiprocessing.connection import Connection

from knobs.backends.warm.replay import Replayer

# Triton's compiler keeps some memory from each compile. Past this much, the process asks to be replaced.
MAX_GROWTH = 64 << 20


def _resident() -> int:
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def serve(target: str, connection: Connection) -> None:
    replayer, first = Replayer(target), 0
    with contextlib.suppress(EOFError, ConnectionError, KeyboardInterrupt):
        while True:
            outcome = replayer.warm(*json.loads(connection.recv_bytes()))
            first = first or _resident()
            connection.send_bytes(json.dumps([outcome, _resident() - first > MAX_GROWTH]).encode())


def main() -> None:
    name, socket = sys.argv[1], int(sys.argv[2])
    del sys.argv[1:]  # A kernel's module may parse them.
    os.set_inheritable(socket, False)
    serve(name, Connection(socket))
