"""Whether a file is unchanged, and digests of files, remembered while they are."""

from __future__ import annotations

import hashlib
import os
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

T = TypeVar("T")

# A file system's clock ticks coarsely, so a file that changed fewer seconds ago could change again unnoticed.
SETTLED_AFTER = 2.0
"""For a stamp that is stored, where a mistake would last, and reach other machines."""
_SETTLED_IN_MEMORY = 0.05
_LARGE = 256 << 10


class Stamp(NamedTuple):
    """The status of a file, which changes at every write or replacement.

    No program can set `changed_ns`, so no edit can hide.
    """

    device: int
    inode: int
    mode: int
    size: int
    modified_ns: int
    changed_ns: int

    def is_settled(self, *, stored: bool = True) -> bool:
        """Whether any later change would give another stamp. Ask before reading the file."""
        return time.time_ns() - self.changed_ns >= 1e9 * (SETTLED_AFTER if stored else _SETTLED_IN_MEMORY)


def stamp(path: str) -> Stamp:
    """Return the present stamp of the file at `path`. Raises `OSError`."""
    found = os.stat(path)
    return Stamp(found.st_dev, found.st_ino, found.st_mode, found.st_size, found.st_mtime_ns, found.st_ctime_ns)


def while_unchanged(known: dict[str, tuple[Stamp, T]], path: str, read: Callable[[Stamp], T]) -> T:
    """Return what `read` makes of the file at `path`. The result is kept in `known` until the file changes."""
    current = stamp(path)
    last = known.get(path)
    if last is not None and last[0] == current:
        return last[1]
    settled = current.is_settled(stored=False)
    value = read(current)
    if settled:
        known[path] = (current, value)
    return value


def hash_file(path: str) -> str:
    """Read a file and return the SHA-256 of its content."""
    digest = hashlib.sha256()
    descriptor = os.open(path, os.O_RDONLY)  # for a build's hundreds of headers, this takes half the time of `open`
    try:
        chunk = os.read(descriptor, 1 << 16)
        while chunk:
            digest.update(chunk)
            chunk = os.read(descriptor, 1 << 16)
    finally:
        os.close(descriptor)
    return digest.hexdigest()


hash_large_file = hash_file  # `install()` replaces it by a function that remembers across processes.
_known: dict[str, tuple[Stamp, str]] = {}


def file_digest(path: str) -> str:
    """Return the SHA-256 of a file's content. The file is read again only once it has changed."""
    return while_unchanged(_known, path, lambda now: hash_large_file(path) if now.size > _LARGE else hash_file(path))


def content_digest(path: str) -> str:
    """Return a digest of a file, or of the names and files below a folder; "missing" if it cannot be read."""
    try:
        if os.path.isfile(path):
            return file_digest(path)
        if os.path.isdir(path):
            files = sorted(
                os.path.join(top, name) for top, _, names in os.walk(path, followlinks=True) for name in names
            )
            listed = [(os.path.relpath(file, path), content_digest(file)) for file in files]
            return hashlib.sha256(ascii(listed).encode()).hexdigest()
    except OSError:
        pass
    return "missing"
