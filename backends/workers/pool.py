"""The one pool: calls a function in a worker process, so that a crash or a hang costs only that call.

Workers start at the first need and end when idle. Callers are threads, and bound their own number.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from knobs.backends.workers.processes import Answer, Hung, Lost, Server, Unavailable, Worker
from knobs.core import registry

__all__ = ["Answer", "Hung", "Lost", "Pool", "Unavailable", "close", "is_running", "shared"]

IDLE_SECONDS = 10.0


class Pool:
    """A set of worker processes. `variables` is the environment in which they import Triton."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        self._variables = variables
        self._lock = threading.Lock()
        self._server: Server | None = None
        self._idle: list[tuple[Hashable, Worker]] = []
        self._calls = 0
        self._last_used = 0.0
        self._closed = threading.Event()
        _pools.add(self)

    @property
    def running(self) -> bool:
        """Whether the process that forks workers has been started, and the pool not closed since."""
        return self._server is not None

    def call(
        self,
        function: Callable[..., Any],
        *arguments: object,
        timeout: float,
        kind: Hashable = None,
        check: Callable[[], None] = lambda: None,
        begin: Callable[[], None] = lambda: None,
        advise: Callable[[Any], object] = lambda question: None,
    ) -> Answer:
        """Call `function` in a worker, and return its answer. A worker serves calls of only one `kind`.

        `check` is called while waiting, and raises to give the call up. `begin` is called once a worker is ready.
        `advise` answers what the function asks through `connection.ask_the_caller`.
        """
        worker = None
        spent = True
        with self._lock:
            self._calls += 1
        try:
            worker = self._take(kind, check)
            check()
            begin()
            request = (f"{function.__module__}:{function.__name__}", arguments)
            answer, spent = worker.call(request, timeout, check, advise)
            return answer
        finally:
            with self._lock:
                self._calls -= 1
                self._last_used = time.monotonic()
                if worker and not spent:
                    self._idle.append((kind, worker))
            if worker and spent:
                worker.stop()

    def _take(self, kind: Hashable, check: Callable[[], None]) -> Worker:
        """Return an idle worker of this kind, or a new worker."""
        try:
            with self._lock:
                while self._idle:
                    its_kind, worker = self._idle.pop()
                    if its_kind == kind and not worker.is_dead():
                        return worker
                    worker.stop()
                server = self._running_server()
            return Worker(server, check)
        except OSError as error:
            raise Unavailable(f"no process can be started: {error}") from None

    def start(self) -> None:
        """Start the process that forks workers, ahead of the first call. That call reports any fault."""
        with self._lock, contextlib.suppress(OSError, Unavailable):
            self._last_used = time.monotonic()
            self._running_server()

    def _running_server(self) -> Server:
        """Return the process that forks workers, and start it if need be. The caller holds the lock."""
        server = self._server
        if server is None:
            server = self._server = Server(self._variables)
            self._closed = threading.Event()
            self._start_watching(server)
        return server

    def _start_watching(self, server: Server) -> None:
        """Start the thread that runs `_watch`. If that fails, close the pool and raise `Unavailable`."""
        try:
            threading.Thread(target=self._watch, args=(server, self._closed), name="knobs", daemon=True).start()
        except RuntimeError as error:
            self._close()
            raise Unavailable(str(error)) from None

    def _watch(self, server: Server, closed: threading.Event) -> None:
        """Wait for the server to start, and close the pool once it has been idle for `IDLE_SECONDS`."""
        server.await_start()
        while not closed.wait(IDLE_SECONDS / 10):
            with self._lock:
                if not self._calls and time.monotonic() - self._last_used > IDLE_SECONDS:
                    self._close()

    def close(self) -> None:
        """End every worker. A later call starts new ones."""
        with self._lock:
            self._close()

    def _close(self) -> None:
        """End the server and the idle workers. The caller holds the lock."""
        self._closed.set()
        server, self._server = self._server, None
        if server is not None:
            server.close()
        while self._idle:
            self._idle.pop()[1].stop()

    def disown(self) -> None:
        """Drop the workers without ending them, in a forked child."""
        if self._server is not None:
            self._server.disown()


_pools: weakref.WeakSet[Pool] = weakref.WeakSet()
_shared: dict[tuple[str | None, ...], Pool] = {}


def shared(variables: Mapping[str, str]) -> Pool:
    """Return the process's pool for this environment.

    There is a pool for each set of the variables that C++ reads: Triton keeps some from its import, LLVM from first
    use.
    """
    native = tuple(variables.get(slot.knob.key) for slot in registry.slots() if slot.knob.native)
    return _shared.get(native) or _shared.setdefault(native, Pool(variables))


def is_running() -> bool:
    """Return whether any of the shared pools has started its process."""
    return any(pool.running for pool in list(_shared.values()))


@atexit.register
def close() -> None:
    """End the workers of all shared pools."""
    while _shared:
        _shared.popitem()[1].close()


def _disown() -> None:
    """Drop every pool in a forked child, and leave its workers to the parent."""
    while _pools:
        _pools.pop().disown()
    _shared.clear()


os.register_at_fork(after_in_child=_disown)
