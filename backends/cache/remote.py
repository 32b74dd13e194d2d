"""The tier behind the local folder: Redis, or any class named by `cache.remote_manager_class`.

Whatever the server does, a call here returns within `redis.timeout` and does not raise.
"""

from __future__ import annotations

import contextvars
import json
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from knobs.backends.cache import files, signing
from knobs.backends.cache.entry import Damaged, Entry, NewerFormat, Record, parse_json
from knobs.backends.cache.locks import attempts
from knobs.backends.cache.transports import ClassTransport, RedisTransport, Transport
from knobs.core.errors import KnobError, warn_once
from knobs.namespaces import cache, redis

T = TypeVar("T")

RETRY_AFTER = 30.0
"""Seconds for which a server is left alone after a failure."""

_ENTRY = "__entry__"
_PROBE_KEY = "A" * 52
_LEASE = "__lease__"
_REDIS_CLASSES = {
    "knobs.backends.cache.redis_backend.RedisBackend",
    "triton.runtime.cache.RedisRemoteCacheBackend",  # Triton's own cannot be constructed; ours takes its place
}

_tiers: dict[object, Tier] = {}
_leased: dict[tuple[str, str], int] = {}


def _after_fork() -> None:
    _leased.clear()
    for known in _tiers.values():
        known.transport.after_fork()


os.register_at_fork(after_in_child=_after_fork)


def tier() -> Tier | None:
    """The remote tier that the knobs ask for, if any."""
    backend = cache.remote_manager_class
    if backend is None:
        return redis_tier() if redis.url else None
    if f"{backend.__module__}.{backend.__qualname__}" in _REDIS_CLASSES:
        return redis_tier()
    return _tiers.get(backend) or _tiers.setdefault(backend, Tier(ClassTransport(backend)))


def redis_tier() -> Tier:
    """One tier, and so one connection pool, for each server that the knobs name."""
    # Beside a URL, host and port are not even read: Kubernetes sets TRITON_REDIS_PORT=tcp://... for such a service.
    url, timeout = redis.url, redis.timeout
    server = (url, "", 0, timeout) if url else (None, redis.host, redis.port, timeout)
    return _tiers.get(server) or _tiers.setdefault(server, Tier(RedisTransport(*server)))


def ping() -> str | None:
    """Ask the remote tier something now. Returns its name, or None if there is none; raises `KnobError`."""
    if (remote := tier()) is None:
        return None
    transport = remote.transport
    try:
        transport.prepare()
        _within(redis.timeout, lambda: transport.get(_PROBE_KEY, [_ENTRY]))
    except Exception as error:
        raise KnobError(f"The remote cache {transport.name} failed: {transport.explain(error)}") from None
    return f"remote cache {transport.name}"


def _in_background(work: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=contextvars.copy_context().run, args=(work,), name="knobs-remote", daemon=True)
    thread.start()
    return thread


def _within(seconds: float, call: Callable[[], T]) -> T:
    """Socket timeouts do not cover name look-ups, a trickle of bytes or someone else's backend. A thread does."""
    results: list[T] = []
    errors: list[Exception] = []

    def work() -> None:
        try:
            results.append(call())
        except Exception as error:
            errors.append(error)

    _in_background(work).join(seconds)
    if results:
        return results[0]
    raise errors[0] if errors else TimeoutError(f"no answer within {seconds:g} s (redis.timeout)")


class Tier:
    """Sealed blobs and whole entries on a server that may fail."""

    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        self._down = False
        self._retry_at = 0.0
        self._prober: threading.Thread | None = None
        self._write_again_at = 0.0
        self._last_asked: tuple[str, Sequence[str]] = _PROBE_KEY, [_ENTRY]
        self._newer: set[tuple[str, str]] = set()

    def get(self, key: str, names: Sequence[str]) -> dict[str, bytes]:
        """Those of the named blobs that the server has and that pass their checks, in one round trip."""
        if not self._down:
            self._last_asked = key, names
        blobs = self.call(lambda: self.transport.get(key, names)) or {}
        found = {}
        for name in names:
            if blobs.get(name) is not None:
                try:
                    found[name] = signing.unseal(key, name, blobs[name])
                except (Damaged, NewerFormat) as error:
                    self._refuse(key, name, error)
        return found

    def put(self, key: str, name: str, data: bytes) -> None:
        if self._writable() and (key, name) not in self._newer and len(data) < files.MAX_FILE_SIZE:
            blob = signing.seal(key, name, data)
            self.call(lambda: self.transport.put(key, name, blob), writing=True)

    def fetch(self, key: str, record: str) -> Entry | None:
        name = _ENTRY + record
        data = self.get(key, [name]).get(name)
        try:
            return None if data is None else _unpack(key, record, data)
        except (Damaged, NewerFormat) as error:
            self._refuse(key, name, error)
            return None

    def publish(self, entry: Entry) -> None:
        """An entry is one value, so the server has all of it or none."""
        if self._writable():
            self.put(entry.key, _ENTRY + entry.record, _pack(entry))

    def fetch_or_lease(self, key: str, record: str, deadline: float) -> tuple[Entry | None, Lease | None]:
        """After a miss: wait for the machine that is making the entry, or become that machine."""
        transport = self.transport
        if not isinstance(transport, RedisTransport) or _leased.get((key, record)) == threading.get_ident():
            return None, None
        token, seconds = files.unique_name().encode(), redis.lease
        for _ in attempts(deadline, longest_pause=0.25):
            if not self._writable():
                return None, None
            taken = self.call(lambda: transport.lease(key, _LEASE + record, token, seconds), writing=True)
            lease = Lease(self, transport, key, record, token, seconds) if taken else None
            try:
                entry = self.fetch(key, record)  # also with the lease: its last holder may just have delivered
            except BaseException:
                if lease is not None:
                    lease.release()
                raise
            if entry is not None or lease is not None or taken is None:
                return entry, lease
        if cache.lock_timeout:
            self._warn("lease", f"shows another machine compiling {key} past cache.lock_timeout. Going on without it.")
        return None, None

    def call(self, request: Callable[[], T], *, writing: bool = False) -> T | None:
        """The result of `request`, or None if the server fails or is known to be down."""
        if self._down:
            self._probe()
            return None
        try:
            self.transport.prepare()
            return _within(redis.timeout, request)
        except Exception as error:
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
                self.transport.get(*self._last_asked)  # in a cluster, this goes to the node that failed
                self._down = False

        if time.monotonic() >= self._retry_at and not (self._prober and self._prober.is_alive()):
            self._retry_at = time.monotonic() + RETRY_AFTER
            with suppress(RuntimeError):
                self._prober = _in_background(probe)

    def _writable(self) -> bool:
        return not (self._down or redis.read_only) and time.monotonic() >= self._write_again_at

    def _refuse(self, key: str, name: str, error: Exception) -> None:
        if isinstance(error, NewerFormat):
            self._newer.add((key, name))
        self._warn("junk", f"returned a value for {key} that is ignored: {error}.")

    def _warn(self, kind: str, text: str) -> None:
        warn_once(f"cache-remote-{kind}:{self.transport.name}", f"The remote cache {self.transport.name} {text}")


class Lease:
    """The right to make an entry. It is renewed while its holder lives, up to `cache.lock_timeout`."""

    def __init__(
        self, tier: Tier, transport: RedisTransport, key: str, record: str, token: bytes, seconds: float
    ) -> None:
        self._tier, self._address, self._pid = tier, (key, record), os.getpid()
        self._extend: Callable[[float], None] = lambda by: transport.extend(key, _LEASE + record, token, by)
        self._released = threading.Event()
        _leased[self._address] = threading.get_ident()
        until = time.monotonic() + cache.lock_timeout

        def renew() -> None:
            while not self._released.wait(seconds / 3) and time.monotonic() < until:
                with suppress(Exception):
                    self._extend(seconds)

        with suppress(RuntimeError):  # no thread to be had: the lease simply runs out
            _in_background(renew)

    def release(self) -> None:
        if self._pid == os.getpid():
            self._released.set()
            _leased.pop(self._address, None)
            if not sys.is_finalizing():
                self._tier.call(lambda: self._extend(0), writing=True)


def _pack(entry: Entry) -> bytes:
    contents = entry.contents()
    sizes = json.dumps({name: len(data) for name, data in contents.items()})
    return b"".join([sizes.encode(), b"\n", *contents.values()])


def _unpack(key: str, record: str, data: bytes) -> Entry:
    header, _, body = data.partition(b"\n")
    sizes: dict[str, Any] = parse_json(header, "its table of contents")
    contents, offset = {}, 0
    for name, size in sizes.items():
        if type(size) is not int or size < 0:
            raise Damaged("its table of contents is not valid")
        contents[name] = body[offset : offset + size]
        offset += size
    if record not in contents:
        raise Damaged(f"{record} is missing")
    return Record(key, record, contents[record]).load(lambda name, _: contents[name], notes=True)
