"""Digests of files that a knob names, remembered while the file stays as it is."""

from __future__ import annotations

import hashlib
import os
import time

_known: dict[str, tuple[tuple[int, ...], str]] = {}
_LARGE = 256 << 10
_SETTLED_NS = 50_000_000  # A file system's clock ticks coarsely: a file this fresh could change again unnoticed.


def stamp(path: str) -> tuple[int, ...]:
    """What changes whenever the file at `path` is written or replaced."""
    found = os.stat(path)
    return found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def hash_file(path: str) -> str:
    """The SHA-256 of a file's content, read now."""
    digest = hashlib.sha256()
    descriptor = os.open(path, os.O_RDONLY)  # for a build's hundreds of headers, this takes half the time of `open`
    try:
        while chunk := os.read(descriptor, 1 << 16):
            digest.update(chunk)
    finally:
        os.close(descriptor)
    return digest.hexdigest()


hash_large_file = hash_file  # After `install()`, one that remembers across processes.


def file_digest(path: str) -> str:
    """The SHA-256 of a file's content, read again only once the file has changed."""
    current = stamp(path)
    known = _known.get(path)
    if known is not None and known[0] == current:
        return known[1]
    settled = time.time_ns() - current[-1] > _SETTLED_NS
    digest = hash_large_file(path) if current[2] > _LARGE else hash_file(path)
    if settled:
        _known[path] = (current, digest)
    return digest


def content_digest(path: str) -> str:
    """A digest of a file, or of the names and files below a folder; "missing" if it cannot be read."""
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
