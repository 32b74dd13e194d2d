"""Keeps a job's kernels within reach of its start folder (`start_dir.py`) when the program moves `cache.dir`.

The job writes where the program says, and leaves a note of that folder in the start folder, which commands follow. It
reads the start folder only if a command has filled that: a program may have named an empty folder to start cold.
"""

from __future__ import annotations

import hashlib
import os
from contextlib import suppress

from knobs.backends import log, start_dir
from knobs.backends.cache.local.store import Store
from knobs.backends.disk import files

_NOTES = "moved-v1"
_FILLED = "filled"
_KEPT = 256

_noted: set[tuple[str, str]] = set()
_reads_all = False


def note(current: Store) -> None:
    """Note `current`, which is `cache.dir`, in the start folder if the program has moved there. It never fails."""
    start = start_dir.if_moved()
    if start is None or (start, current.root) in _noted:
        return
    _noted.add((start, current.root))
    store, path = Store(start), os.fsencode(current.root)
    try:
        os.makedirs(current.root, exist_ok=True)
        owner = os.stat(current.root).st_uid
        store.write_state(f"{_NOTES}/{hashlib.sha256(path).hexdigest()[:32]}", b"%d %s" % (owner, path))
        _trim(store)
    except OSError as error:
        log.info("cannot note in %s that cache.dir has moved to %s: %s", start, current.root, error)


def _trim(store: Store) -> None:
    """Keep the number of notes within bounds. Those of folders that are gone go first."""
    names = files.names_in(store.state(_NOTES))
    if len(names) > _KEPT:
        for name in names:
            if _folder_in(store, name) is None:
                files.delete(store.state(f"{_NOTES}/{name}"))
        files.keep_newest(store.state(_NOTES), _KEPT)


def _folder_in(store: Store, name: str) -> str | None:
    """Return a note's folder, unless it is gone or has another owner now, as a temporary one may."""
    owner, _, path = store.read_state(f"{_NOTES}/{name}").partition(b" ")
    with suppress(OSError, ValueError):
        if os.stat(path).st_uid == int(owner) and os.path.isdir(path) and os.access(path, os.R_OK | os.X_OK):
            return os.fsdecode(path)
    return None


def destinations(start: Store) -> list[Store]:
    """Return the folders to which jobs have moved from `start`, the latest first."""
    names = sorted(files.names_in(start.state(_NOTES)), key=lambda name: files.age(start.state(f"{_NOTES}/{name}")))
    folders = (_folder_in(start, name) for name in names)
    return [Store(folder) for folder in folders if folder and folder != start.root]


def mark_as_filled(store: Store) -> None:
    """Note that a command has brought entries here for jobs to find, wherever they move."""
    with suppress(OSError):  # The command has met the same fault.
        if not os.path.exists(store.state(_FILLED)):
            store.write_state(_FILLED, b"")


def read_all_from_now_on() -> None:
    """Make look-ups also search every folder that jobs have moved to.

    Preloading needs that: it fetches kernels before the program has moved to the folder that has them.
    """
    global _reads_all
    _reads_all = True


def also_read(current: Store) -> list[Store]:
    """Return the folders that a job searches after `current`, which is `cache.dir`, and its layers."""
    start = Store(start_dir.if_moved() or current.root)
    if _reads_all:
        return [store for store in (start, *destinations(start)) if store.root != current.root]
    return [start] if start.root != current.root and os.path.exists(start.state(_FILLED)) else []
