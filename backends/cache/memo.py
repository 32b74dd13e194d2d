"""Remembering, across processes, a value that is slow to work out from files that rarely change."""

from __future__ import annotations

import hashlib
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from knobs.backends.cache import files, places
from knobs.backends.cache.store import Store
from knobs.namespaces import cache

SETTLED_AFTER = 2.0
"""A file changed more recently than this could change again without its time stamps showing it."""

_FOLDER = "memo-v1"
_KEPT = 1024
_LONGEST_WAIT = 5.0


def remembered(label: str, paths: Sequence[str], compute: Callable[[], str]) -> str:
    """`compute()`, or what it gave an earlier process for this label while the files were exactly as they are now.

    A file counts as changed when its size, inode, modification time or change time differs. No program can set the
    last, so an edit that restores the modification time is noticed too.
    """
    try:
        state, changed_at = _state(paths)
    except OSError:
        return compute()
    name = hashlib.sha256(repr((label, state)).encode()).hexdigest()
    store = places.shared_store()  # also under cache.per_process: these files check themselves
    if (value := _recall(store, name)) is not None:
        return value
    if time.time() - changed_at < SETTLED_AFTER:
        return compute()
    lock = store.lock(f".memo-{name}")
    try:
        with suppress(OSError):  # ranks that start together work it out once
            if not cache.per_process:
                lock.acquire(time.monotonic() + min(cache.lock_timeout, _LONGEST_WAIT))
        if (value := _recall(store, name)) is None:
            value = compute()
            with suppress(OSError):
                if _state(paths)[0] == state:
                    data = value.encode(errors="surrogateescape")
                    store.write_state(f"{_FOLDER}/{name}", _seal(name, data) + b"\n" + data)
                    files.keep_newest(store.state(_FOLDER), _KEPT)
        return value
    finally:
        lock.release()


def _recall(store: Store, name: str) -> str | None:
    for source in (store, *places.layers()):
        with suppress(OSError):
            seal, _, data = files.read_file(source.state(f"{_FOLDER}/{name}"), 1 << 20).partition(b"\n")
            if seal == _seal(name, data):
                return data.decode(errors="surrogateescape")
    return None


def _seal(name: str, data: bytes) -> bytes:
    return hashlib.sha256(name.encode() + data).hexdigest().encode()


def _state(paths: Sequence[str]) -> tuple[list[tuple[str, int, int, int, int]], float]:
    statuses = [(os.fspath(path), os.stat(path)) for path in paths]
    state = [(path, status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns) for path, status in statuses]
    return state, max((status.st_ctime for _, status in statuses), default=0.0)
