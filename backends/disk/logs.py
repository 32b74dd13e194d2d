"""Files that many processes add lines to. One appending write needs no lock, and survives `kill -9`."""

from __future__ import annotations

import os
from contextlib import suppress

from knobs.backends.disk import files
from knobs.backends.disk.locks import Lock


def append(path: str, line: bytes) -> int:
    """Add to a log, and return its new size."""
    fd = files.create(path, os.O_WRONLY | os.O_APPEND)
    try:
        os.write(fd, line)
        return os.lseek(fd, 0, os.SEEK_CUR)
    finally:
        os.close(fd)


def take(path: str, scratch: str, limit: int) -> bytes:
    """Empty a log, and return what it held; nothing if that was more than `limit` bytes."""
    taken = os.path.join(scratch, files.unique_name())
    os.makedirs(scratch, exist_ok=True)
    with suppress(FileNotFoundError):
        os.rename(path, taken)
    lines = files.read_or_empty(taken, limit)
    files.delete(taken)
    return lines


def rotate(path: str, older: str, size: int) -> None:
    """Rename a log of more than `size` bytes to `older`. Of writers who try at once, one does."""
    with Lock(f"{path}.lock").held() as ours:
        if ours and os.path.getsize(path) > size:
            os.replace(path, older)
