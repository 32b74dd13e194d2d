"""Redis in the shape that `TRITON_REMOTE_CACHE_BACKEND` asks for."""

from __future__ import annotations

from collections.abc import Iterable

from knobs.backends.cache.entry import GROUP


class RemoteCacheBackend:
    """Triton recognises a backend by a base class of this name."""


class RedisBackend(RemoteCacheBackend):
    """Files in the Redis server that the `redis` knobs name, digested and signed. A failing server is a miss."""

    def __init__(self, key: str) -> None:
        from knobs.backends.cache.remote import redis_server

        self._key = key
        self._server = redis_server()
        self._group_was_served = False

    def get(self, filenames: Iterable[str]) -> dict[str, bytes]:
        names = list(filenames)
        found = self._server.get_blobs(self._key, names)
        # Triton's RemoteCacheManager asks for a group's members next, and older releases accept a part of them.
        members, self._group_was_served = self._group_was_served, any(name.startswith(GROUP) for name in found)
        return {} if members and len(found) < len(names) else found

    def put(self, filename: str, data: bytes) -> None:
        self._server.put_blob(self._key, filename, data)
