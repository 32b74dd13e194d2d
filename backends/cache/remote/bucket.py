"""Object storage as a transport: `entries/KEY/NAME` and `leases/KEY.NAME` under the URL of `cache.remote`."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import quote, unquote

from knobs.backends.cache.remote.bucket_client import BucketError, Client
from knobs.backends.cache.remote.transports import Listed, Transport
from knobs.backends.disk import files

_MAX_VALUE = files.MAX_FILE_SIZE + files.MAX_FILE_SIZE // 64
_MAX_LEASE = 256
_LONGEST_LEASE = 86400
_ABSENT = ("FileNotFoundError", "NotFoundError")
_UNMET = ("AlreadyExistsError", "FileExistsError", "PreconditionError", *_ABSENT)


class _Object(NamedTuple):
    """An object as it was read from the bucket."""

    data: bytes
    """The object's bytes, or none if it is too large."""
    written: float
    revision: dict[str, str]
    """The condition for a put that replaces this very object."""


class BucketTransport(Transport):
    """Moves values and leases to and from a bucket. It deletes leases, and never a value."""

    knob = "cache.remote"
    has_leases = can_list = is_far = True

    def __init__(self, url: str) -> None:
        self.name = f"at {url} (cache.remote)"
        scheme, _, location = url.partition("://")
        if scheme == "file":
            bucket, prefix = "/", os.path.normpath(unquote(location))
        else:
            bucket, _, prefix = location.partition("/")
        self._prefix = "".join(f"{part}/" for part in prefix.split("/") if part)
        self._client = Client(f"{scheme}://{bucket}")

    def prepare(self) -> None:
        self._client.start()

    def after_fork(self) -> None:
        self._client.after_fork()

    def _value_path(self, key: str, name: str) -> str:
        return f"{self._prefix}entries/{_quoted(key)}/{_quoted(name)}"

    def _lease_path(self, key: str, name: str) -> str:
        return f"{self._prefix}leases/{_quoted(key)}.{_quoted(name)}"

    def _read(self, path: str, limit: int) -> _Object | None:
        """Return the object at `path`, or None if there is none. A missing bucket raises."""
        try:
            return _Object(*self._client.ask("get", path, limit))
        except BucketError as error:
            if error.kind not in _ABSENT or re.search("NoSuchBucket|ContainerNotFound", error.text):
                raise
        return None

    def get(self, key: str, names: Sequence[str]) -> dict[str, object]:
        found = {name: self._read(self._value_path(key, name), _MAX_VALUE) for name in names}
        return {name: each.data for name, each in found.items() if each is not None}

    def put(self, key: str, name: str, data: bytes) -> None:
        self._client.ask("put", self._value_path(key, name), data, "overwrite")

    def listing(self) -> Iterator[Listed]:
        top = f"{self._prefix}entries/"
        for page in self._client.answers("pages", top):
            if not page:
                return
            for path, size, written in page:
                key, _, name = path.removeprefix(top).partition("/")
                if name and "/" not in name:
                    yield Listed(unquote(key), unquote(name), size, written)

    def lease(self, key: str, name: str, token: bytes, seconds: float) -> bool:
        """Try to take the lease. It holds its token and its length, and counts from when it was last written."""
        try:
            return self._take(self._lease_path(key, name), _lease(token, seconds))
        except BucketError as error:
            if not self.is_refusal(error):
                raise
        return True  # Without conditions every machine compiles. If all writes are refused, the upload will say so.

    def _take(self, path: str, content: bytes) -> bool:
        """Create the lease, or replace one that has ended. Return whether it is ours."""
        try:
            if self._put_if(path, content, "create"):
                return True
            held = self._read(path, _MAX_LEASE)
        except BucketError as error:
            # Google's store takes one write a second to an object, so it is busy whenever many wait for one lease.
            held = self._read(path, _MAX_LEASE) if self.is_busy(error) else None
            if held is None:
                raise
        if held is None:
            return False
        if held.data == content:  # a request of ours that was repeated
            return True
        return _has_ended(held) and self._put_if(path, content, held.revision)

    def _put_if(self, path: str, data: bytes, condition: object) -> bool:
        """Write an object if `condition` holds, and return whether it did."""
        try:
            self._client.ask("put", path, data, condition)
        except BucketError as error:
            if error.kind not in _UNMET:
                raise
            return False
        return True

    def extend(self, key: str, name: str, token: bytes, seconds: float) -> None:
        """Renew or end the lease, if it is still ours. Losing the race between the two requests costs one compile."""
        path = self._lease_path(key, name)
        held = self._read(path, _MAX_LEASE)
        if held is not None and held.data.partition(b" ")[0] == token:
            if seconds:
                self._client.ask("put", path, _lease(token, seconds), "overwrite")
            else:
                self._end(path)

    def _end(self, path: str) -> None:
        """Delete a lease, or mark it as ended if we may not delete."""
        try:
            self._client.ask("delete", path)
        except BucketError as error:
            if not self.is_refusal(error):
                raise
            if error.kind not in _ABSENT:  # Nobody has to let a job delete.
                self._client.ask("put", path, b"ended", "overwrite")

    def is_refusal(self, error: Exception) -> bool:
        if not isinstance(error, BucketError) or self.is_busy(error):
            return False
        return not re.search(r"HTTP error|status code: 50[024]", error.text)

    def is_busy(self, error: Exception) -> bool:
        return isinstance(error, BucketError) and re.search(r"status code: (408|429|503)", error.text) is not None

    def explain(self, error: Exception) -> str:
        return str(error)


def _quoted(name: str) -> str:
    return re.sub(r"[^\w.-]", lambda match: quote(match[0], safe=""), name)


def _lease(token: bytes, seconds: float) -> bytes:
    """Return the content of a lease's object."""
    return b"%s %.3f" % (token, seconds)


def _has_ended(lease: _Object) -> bool:
    """Return whether a lease has run out, or its holder has died.

    The bucket's times are cut to whole seconds. A clock that is far off, either way, only repeats a compile.
    """
    with suppress(ValueError):
        token, seconds = lease.data.decode().split(" ")
        if 0 < float(seconds) <= _LONGEST_LEASE:
            return files.is_abandoned(token, idle=0) or abs(time.time() - lease.written) > float(seconds) + 1
    return True
