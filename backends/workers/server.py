"""The process that imports Triton once and forks the workers. It compiles nothing, and never touches a GPU.

It answers each request with one number, and ends with all its workers when its socket closes, however the parent ended.
"""

from __future__ import annotations

import contextlib
import gc
import os
import signal
import socket
import sys
import traceback

from knobs.backends.adapters import triton
from knobs.backends.kernels import replacements
from knobs.backends.timeline import spans
from knobs.backends.workers.connection import serve

FORK = 0
"""A request that comes with a socket and two files for output, and gets a pid. Any other is the pid to stop."""


def main() -> None:
    """Serve requests to fork or stop a worker, on the socket whose descriptor is the first argument."""
    control = socket.socket(fileno=int(sys.argv[1]))
    control.set_inheritable(False)
    del sys.argv[1:]  # A kernel's module may parse them.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    spans.become_a_worker()
    _load()
    workers = set()
    try:
        control.send(b"0")
        while True:
            request, descriptors, _, _ = socket.recv_fds(control, 32, 3)
            if not request:
                break
            pid = int(request)
            if pid == FORK:
                answer = _fork(control, *descriptors)
                workers.add(answer)
            else:
                workers.remove(pid)
                answer = _stop(pid)
            control.send(b"%d" % answer)
    finally:
        for pid in workers:
            _stop(pid)
        os._exit(0)  # Python is slow to exit once it has loaded Triton.


def _load() -> None:
    """Do the imports and searches that every worker would otherwise do for itself."""
    triton.package()
    import knobs.backends.workers.worker  # noqa: F401

    triton.own_key()
    replacements.in_front_end()
    replacements.in_later_stages("cuda")
    gc.freeze()


def _fork(control: socket.socket, connection: int, stdout: int, stderr: int) -> int:
    """Start a worker that serves `connection` and prints to the two files. Return its pid."""
    pid = os.fork()
    if pid == 0:
        try:
            control.close()
            os.set_inheritable(connection, False)
            os.dup2(stdout, 1)
            os.dup2(stderr, 2)
            serve(socket.socket(fileno=connection))
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    os.setpgid(pid, pid)  # so that its ptxas or C compiler can be ended with it
    for descriptor in (connection, stdout, stderr):
        os.close(descriptor)
    return pid


def _stop(pid: int) -> int:
    """Kill a worker, and return its exit status. It is reaped only here, so its pid cannot have been reused."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
