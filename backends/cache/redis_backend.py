"""Servers in the shape that `TRITON_REMOTE_CACHE_BACKEND` asks for."""

from __future__ import annotations

from collections.abc import Iterable

from knobs.backends.cache.entry import GROUP, Damaged, parse_json


class RemoteCacheBackend:
    """Triton recognises a backend by a base class of this name."""


class RedisBackend(RemoteCacheBackend):
    """Files in the Redis server that the `redis` knobs name, digested and signed. A failing server is a miss."""

    _group_was_served = False

    def __init__(self, key: str) -> None:
        from knobs.backends.cache.remote import redis_server

        self._key, self._server = key, redis_server()

    def get(self, filenames: Iterable[str]) -> dict[str, bytes]:
        names = list(filenames)
        found = {
            name: data for name, data in self._server.get_blobs(self._key, names).items() if _is_usable(name, data)
        }
        # Triton's RemoteCacheManager asks for a group's members next, and older releases accept a part of them.
        members, self._group_was_served = self._group_was_served, any(name.startswith(GROUP) for name in found)
        return {} if members and len(found) < len(names) else found

    def put(self, filename: str, data: bytes) -> None:
        self._server.put_blob(self._key, filename, data)


class ForgivingBackend(RedisBackend):
    """Someone else's backend class, with its values as they are. A failure or a stall of it is a miss."""

    def __init__(self, key: str, backend: type) -> None:
        from knobs.backends.cache.remote import class_server

        self._key, self._server = key, class_server(backend, sealed=False)


def _is_usable(name: str, data: bytes) -> bool:
    try:
        return not name.startswith(GROUP) or isinstance(parse_json(data, name).get("child_paths"), list)
    except Damaged:
        return False
