"""Servers in the shape that `TRITON_REMOTE_CACHE_BACKEND` asks for."""

from __future__ import annotations

from collections.abc import Iterable

from knobs.backends.cache.entry import GROUP, Damaged, parse_json
from knobs.namespaces import cache


class RemoteCacheBackend:
    """A base class with the name by which Triton recognises a backend."""


class RedisBackend(RemoteCacheBackend):
    """Files in the Redis server that the `redis` knobs name, digested and signed. A failing server is a miss."""

    _group_was_served = False
    _suffix = ""  # of each file's name on the server

    def __init__(self, key: str) -> None:
        from knobs.backends.cache.remote import redis_server

        self._key, self._server = key, redis_server()

    def get(self, filenames: Iterable[str]) -> dict[str, bytes]:
        """Return those of the files that the server has and that pass their checks. Of a group, return all or none."""
        if not self._server.admit():
            return {}
        names = {name + self._suffix: name for name in filenames}
        blobs = self._server.get_blobs(self._key, list(names))
        found = {names[stored]: data for stored, data in blobs.items() if _is_usable(names[stored], data)}
        # Triton's RemoteCacheManager asks for a group's members next, and older releases accept a part of them.
        members, self._group_was_served = self._group_was_served, any(name.startswith(GROUP) for name in found)
        return {} if members and len(found) < len(names) else found

    def put(self, filename: str, data: bytes) -> None:
        """Store a file on the server, if that may be used. A failure is only a warning."""
        if self._server.admit():
            self._server.put_blob(self._key, filename + self._suffix, data)


class ForgivingBackend(RedisBackend):
    """Someone else's backend class. A failure or a stall of it is a miss.

    Without a signing key its values are stock Triton's. Signed ones have other names, since stock cannot read them.
    """

    def __init__(self, key: str, backend: type) -> None:
        from knobs.backends.cache.remote import class_server

        is_signed = bool(cache.signing_key)
        self._key, self._server = key, class_server(backend, sealed=is_signed)
        self._suffix = ".signed" if is_signed else ""


def _is_usable(name: str, data: bytes) -> bool:
    """Return whether Triton can use this value. A group's must list its files."""
    try:
        return not name.startswith(GROUP) or isinstance(parse_json(data, name).get("child_paths"), list)
    except Damaged:
        return False
