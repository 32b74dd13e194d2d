"""Remembers, across processes, small values that are slow to work out."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress

from knobs.backends import log
from knobs.backends.cache.local import cache_folders
from knobs.backends.cache.local.store import Store
from knobs.backends.disk import files
from knobs.backends.disk.deadlines import reraise_interruption
from knobs.core.digests import stamp
from knobs.namespaces import cache

_FOLDER = "memo-v1"
_KEPT = 1024
_LONGEST_WAIT = 5.0


def remembered(label: str, paths: Sequence[str], compute: Callable[[], str]) -> str:
    """Return `compute()`, or what it gave an earlier process for this label while the files were as they are now."""
    try:
        stamps = list(map(stamp, paths))
    except OSError:
        return compute()
    state = [(os.fspath(p), s.size, s.inode, s.modified_ns, s.changed_ns) for p, s in zip(paths, stamps, strict=True)]
    name = hashlib.sha256(repr((label, state)).encode()).hexdigest()
    store = cache_folders.shared_store()  # also under cache.per_process: these files check themselves
    value = _recall(store, name)
    if value is not None:
        return value
    if not all(each.is_settled() for each in stamps):
        return compute()
    with ExitStack() as stack:
        try:  # ranks that start together work it out once
            if not cache.per_process:
                lock = store.lock(f".memo-{name}")
                stack.enter_context(lock.held(min(cache.lock_timeout, _LONGEST_WAIT)))
                files.refresh(store.state(_FOLDER))
                if lock.waited:
                    log.info("waited %.2f s for another process to work out %s", lock.waited, label)
        except OSError as error:
            reraise_interruption(error)
        value = _recall(store, name)
        if value is None:
            value = compute()
            with suppress(OSError):
                if list(map(stamp, paths)) == stamps:
                    _keep(store, name, value)
        return value


def recall(label: str) -> str | None:
    """Return what some process has given to `keep` for this label, if that is still there."""
    return _recall(cache_folders.shared_store(), hashlib.sha256(label.encode()).hexdigest())


def keep(label: str, value: str) -> None:
    """Store a value that depends on nothing but its label. A failure is silent, since it costs only time."""
    with suppress(OSError):
        _keep(cache_folders.shared_store(), hashlib.sha256(label.encode()).hexdigest(), value)


def _keep(store: Store, name: str, value: str) -> None:
    """Write a value with its digest, and delete the oldest values past `_KEPT`."""
    data = value.encode(errors="surrogateescape")
    store.write_state(f"{_FOLDER}/{name}", _seal(name, data) + b"\n" + data)
    files.keep_newest(store.state(_FOLDER), _KEPT)


def _recall(store: Store, name: str) -> str | None:
    """Return the stored value of this name from `store` or a layer, if one has it intact."""
    for source in (store, *cache_folders.layers()):
        seal, _, data = source.read_state(f"{_FOLDER}/{name}").partition(b"\n")
        if seal == _seal(name, data):
            return data.decode(errors="surrogateescape")
    return None


def _seal(name: str, data: bytes) -> bytes:
    """Return the digest that shows a stored value to be whole."""
    return hashlib.sha256(name.encode() + data).hexdigest().encode()
