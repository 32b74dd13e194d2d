"""A server as a tier. Whatever it does, a job's call here returns within `redis.timeout` and does not raise."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import cast

from knobs.backends import log
from knobs.backends.cache import signing
from knobs.backends.cache.entry import Damaged
from knobs.backends.cache.local import counters
from knobs.backends.cache.remote import uploads
from knobs.backends.cache.remote.transports import Listed, Transport
from knobs.backends.cache.tiers import Item, Release, T, Tier
from knobs.backends.disk import files
from knobs.backends.disk.deadlines import attempts, in_background, reraise_interruption, within
from knobs.backends.disk.formats import NewerFormat
from knobs.backends.timeline import spans
from knobs.core.errors import KnobError, warn_once
from knobs.namespaces import cache, redis, unsigned

RETRY_AFTER = 30.0
"""Seconds for which a server is left alone after a failure."""

_PROBE = "A" * 52, ["__entry__"]


class ServerError(KnobError):
    """A server has failed a command."""


class Server(Tier):
    """Sealed values and leases, on a server that may fail."""

    label = "remote"

    def __init__(self, transport: Transport, *, sealed: bool = True) -> None:
        """Wrap a transport. Values that are not `sealed` are stored as they are, with no digest or signature."""
        self.transport, self._sealed = transport, sealed
        self._down = False
        self._retry_at = 0.0
        self._prober: threading.Thread | None = None
        self._write_again_at = 0.0
        self._last_asked: tuple[str, Sequence[str]] = _PROBE
        self._newer: set[tuple[str, str]] = set()
        self._refused: set[str] = set()
        self._leased: dict[tuple[str, str], int] = {}
        """The thread that holds each of our leases, and must not wait for it."""

    def after_fork(self) -> None:
        self._leased.clear()
        self.transport.after_fork()

    def refusal(self) -> str | None:
        """Return why this server must not be used with the present knobs, or None."""
        is_refused = unsigned.is_refused(self.transport.knob)
        return f"The remote cache {self.transport.name} {unsigned.REFUSAL}" if is_refused else None

    def admit(self) -> bool:
        """Return whether a job may use this server. Warn once if not."""
        refusal = self.refusal()
        if refusal is not None:
            warn_once(f"cache-remote-unsigned:{self.transport.name}", refusal)
        return refusal is None

    def get_blobs(self, key: str, names: Sequence[str], limit: int = files.MAX_FILE_SIZE) -> dict[str, bytes]:
        """Return those of the named blobs that the server has and that pass their checks, in one round trip."""
        if not self._down:
            self._last_asked = key, names
        blobs = self.call(lambda: self.transport.get(key, names)) or {}
        found = {}
        for name in names:
            blob = blobs.get(name)
            if blob is not None:
                try:
                    as_it_is = not self._sealed and isinstance(blob, bytes | str)
                    found[name] = cast(bytes, blob) if as_it_is else signing.unseal(key, name, blob, limit)
                except (Damaged, NewerFormat) as error:
                    self._refuse(key, name, error)
        return found

    def put_blob(self, key: str, name: str, data: bytes) -> None:
        """Store a blob, unless the server cannot be written or has one of a newer format."""
        if not self.writable() or (key, name) in self._newer or len(data) >= files.MAX_FILE_SIZE:
            return

        def send() -> None:
            if self.writable():
                blob = signing.seal(key, name, data) if self._sealed else data
                self.call(lambda: self.transport.put(key, name, blob), writing=True)

        self.later(key, send)

    def later(self, key: str, work: Callable[[], object]) -> None:
        """Do work that writes: now, or for a far server in the background, after the key's earlier writes."""
        if self.transport.is_far:
            uploads.start(key, work)
        else:
            work()

    def is_down(self) -> bool:
        """Return whether the server has failed, and has not answered since."""
        return self._down

    def was_refused(self, key: str) -> bool:
        """Return whether a value of this key came back and failed its checks."""
        return key in self._refused

    def get(self, item: Item[T]) -> T | None:
        data = self.get_blobs(item.key, [item.name], item.max_size).get(item.name)
        try:
            return None if data is None else item.unpack(data)
        except (Damaged, NewerFormat) as error:
            self._refuse(item.key, item.name, error)
            return None

    def put(self, item: Item[T], value: T) -> None:
        if self.writable():
            data = item.pack(value)
            if len(data) < item.max_size:
                self.put_blob(item.key, item.name, data)

    def claim(self, item: Item[T], deadline: float, arrived: Callable[[], bool]) -> Release | None:
        """Wait for the value's lease and return the function that ends it; or `None` to go on without one."""
        address = item.key, f"__lease__{item.name.removeprefix('__entry__')}"
        if not self.transport.has_leases or self._leased.get(address) == threading.get_ident():
            return None
        token, seconds, start = files.unique_name().encode(), redis.lease, time.monotonic()
        answered = start

        def take() -> bool:
            """Try for the lease.

            A server that asks us to slow down is asked again, for as long as one request may take.
            """
            nonlocal answered
            try:
                is_ours = self.transport.lease(*address, token, seconds)
            except Exception as error:
                if self.transport.is_busy(error) and time.monotonic() - answered < redis.timeout:
                    return False
                raise
            answered = time.monotonic()
            return is_ours

        for attempt in attempts(deadline, longest_pause=1 if self.transport.is_far else 0.25):  # noqa: B007
            if not self.writable():
                return None
            taken = self.call(take, writing=True)
            if taken is not False or arrived():
                break
        else:
            if cache.lock_timeout:
                text = f"shows another machine compiling {item.key} past cache.lock_timeout. Going on without it."
                self._warn("lease", text)
        if attempt:
            spans.add_past(spans.WAIT, "for another machine", time.monotonic() - start)
            counters.add("seconds waiting", time.monotonic() - start)
            log.info("waited %.2f s for another machine to finish %s", time.monotonic() - start, item.key)
        return self._keep_lease(address, token, seconds) if taken else None

    def _keep_lease(self, address: tuple[str, str], token: bytes, seconds: float) -> Release:
        """Renew a lease while this process lives, up to `cache.lock_timeout`. Return the function that ends it."""
        released, pid, until = threading.Event(), os.getpid(), time.monotonic() + cache.lock_timeout
        self._leased[address] = threading.get_ident()

        def renew() -> None:
            while not released.wait(seconds / 3) and time.monotonic() < until:
                with suppress(Exception):
                    self.transport.extend(*address, token, seconds)

        def end() -> None:
            released.set()
            self.call(lambda: self.transport.extend(*address, token, 0), writing=True)

        def release() -> None:
            if pid == os.getpid():
                self._leased.pop(address, None)
                if not sys.is_finalizing():
                    self.later(address[0], end)  # once the value is there for those who wait

        with suppress(RuntimeError):  # no thread to be had: the lease simply runs out
            in_background(renew)
        return release

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        """Turn any error in the block into a `ServerError` that names the server."""
        try:
            yield
        except Exception as error:
            cause = self.transport.explain(error).rstrip(".")
            raise ServerError(f"The remote cache {self.transport.name} failed: {cause}.") from None

    def ping(self) -> None:
        """Ask the server something now. Raises `KnobError`."""
        with self._reporting():
            self._timed(lambda: self.transport.get(*_PROBE))

    def demand(self, request: Callable[[], T]) -> T:
        """Return the result of a command's request, or raise `KnobError`. A command has more time than a job."""
        with self._reporting():
            self.transport.prepare()
            if self.transport.is_far:
                return request()
            seconds = cache.transfer_timeout
            return within(seconds, request, f"no answer within {seconds:g} s (cache.transfer_timeout)")

    def listing(self) -> Iterator[Listed]:
        """Yield every value on the server. Raises `KnobError`."""
        self.demand(lambda: self.transport.get(*_PROBE))  # a listing does not tell a missing bucket from an empty one
        with self._reporting():
            yield from self.transport.listing()

    def _timed(self, request: Callable[[], T]) -> T:
        """Return the result of `request`, or raise `TimeoutError` after `redis.timeout`.

        It runs in a thread: socket timeouts do not cover name look-ups, a trickle of bytes or someone else's backend.
        """
        self.transport.prepare()
        if uploads.deadline.get() is not None:
            return request()
        return within(redis.timeout, request, f"no answer within {redis.timeout:g} s (redis.timeout)")

    def call(self, request: Callable[[], T], *, writing: bool = False) -> T | None:
        """Return the result of a job's request, or None if the server fails or is known to be down."""
        if self._down:
            self._probe()
            return None
        try:
            return self._timed(request)
        except Exception as error:
            reraise_interruption(error)
            counters.add("remote faults")
            cause = f"{self.transport.explain(error).rstrip('.')}."
            if writing and self.transport.is_refusal(error):
                self._write_again_at = time.monotonic() + RETRY_AFTER
                self._warn("refuses", f"refuses writes: {cause} New kernels stay local. If meant, set redis.read_only.")
            else:
                self._down, self._retry_at = True, time.monotonic() + RETRY_AFTER
                self._warn("down", f"failed: {cause} Going on with the local cache until it answers again.")
            return None

    def _probe(self) -> None:
        """See whether the server is back, without making anyone wait for the answer."""

        def probe() -> None:
            with suppress(Exception):
                uploads.deadline.set(None)
                self.transport.get(*self._last_asked)  # in a cluster, this goes to the node that failed
                self._down = False

        if time.monotonic() >= self._retry_at and not (self._prober and self._prober.is_alive()):
            self._retry_at = time.monotonic() + RETRY_AFTER
            with suppress(RuntimeError):
                self._prober = in_background(probe)

    def writable(self) -> bool:
        """Return whether a job may write now: the server is up, has not just refused a write, and is not read-only."""
        return not (self._down or redis.read_only) and time.monotonic() >= self._write_again_at

    def _refuse(self, key: str, name: str, error: Exception) -> None:
        """Count and warn of a value that failed its checks. One of a newer format is then never overwritten."""
        if isinstance(error, NewerFormat):
            self._newer.add((key, name))
        if key not in self._refused:
            self._refused.add(key)
            counters.add("remote faults")
        self._warn("junk", f"returned a value for {key} that is ignored: {error}.")

    def _warn(self, kind: str, text: str) -> None:
        """Log a fault of the server, and warn the first time for each `kind`."""
        log.info("the remote cache %s %s", self.transport.name, text)
        warn_once(f"cache-remote-{kind}:{self.transport.name}", f"The remote cache {self.transport.name} {text}")
