"""The tiers behind the folders: Redis or any class named by `cache.remote_manager_class`, and then a bucket.

Another kind of server is a `Transport`, a knob, and a line in `named_servers` and in `storage.configured_servers`.
"""

from __future__ import annotations

import os

from knobs.backends.cache.remote.server import Server
from knobs.backends.cache.remote.transports import ClassTransport, RedisTransport
from knobs.core import environ
from knobs.namespaces import cache, redis

_REDIS_CLASSES = {
    "knobs.backends.cache.redis_backend.RedisBackend",
    "triton.runtime.cache.RedisRemoteCacheBackend",  # Triton's own cannot be constructed; ours replaces it
}
_CLOUD_VARIABLES = (b"AWS_", b"GOOGLE_", b"AZURE_")

_servers: dict[object, Server] = {}


def _after_fork() -> None:
    for server in _servers.values():
        server.after_fork()


os.register_at_fork(after_in_child=_after_fork)


def servers() -> list[Server]:
    """Return the servers that a job uses, nearest first."""
    return [server for server in named_servers() if server.admit()]


def named_servers() -> list[Server]:
    """Return the servers that the knobs name, nearest first, even if they may not be used."""
    backend, found = cache.remote_manager_class, []
    if backend is not None and f"{backend.__module__}.{backend.__qualname__}" not in _REDIS_CLASSES:
        found.append(class_server(backend))
    elif backend is not None or redis.url:
        found.append(redis_server())
    url = cache.remote
    return [*found, _bucket_server(url)] if url else found


def _bucket_server(url: str) -> Server:
    """Return the one server for this URL and the present credentials."""
    from knobs.backends.cache.remote.bucket import BucketTransport

    address = url, frozenset(each for each in environ.data.copy().items() if each[0].startswith(_CLOUD_VARIABLES))
    return _servers.get(address) or _servers.setdefault(address, Server(BucketTransport(url)))


def class_server(backend: type, *, sealed: bool = True) -> Server:
    """Return the one server for a class with the interface of Triton's `RemoteCacheBackend`."""
    known = _servers.get((backend, sealed))
    return known or _servers.setdefault((backend, sealed), Server(ClassTransport(backend), sealed=sealed))


def redis_server() -> Server:
    """Return the Redis server that the knobs name. Each has one object, and so one connection pool."""
    # Beside a URL, host and port are not even read: Kubernetes sets TRITON_REDIS_PORT=tcp://... for such a service.
    url, timeout = redis.url, redis.timeout
    address = (url, "", 0, timeout) if url else (None, redis.host, redis.port, timeout)
    return _servers.get(address) or _servers.setdefault(address, Server(RedisTransport(*address)))
