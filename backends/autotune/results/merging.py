"""A file of results that any number of processes add to, with none losing another's.

A writer takes a lock, reads the file, and replaces it in one step. Its results are left `pending` if it cannot get the
lock soon, or if the file is too large to be written again for each.
"""

from __future__ import annotations

import atexit
import functools
import os
import threading
from contextlib import suppress

from knobs.backends import log
from knobs.backends.autotune.results import document, pending
from knobs.backends.autotune.results.document import Unreadable
from knobs.backends.autotune.results.model import Indexed, Results
from knobs.backends.disk import files
from knobs.backends.disk.formats import NewerFormat
from knobs.backends.disk.locks import Lock
from knobs.core.digests import Stamp, while_unchanged
from knobs.core.errors import KnobError, warn_once
from knobs.namespaces import cache

STORE_FILE = "autotune_configs.json"
LONGEST_WAIT = 5.0
_SMALL = 32  # results; up to here, a file is written again for each new one

_parsed: dict[str, tuple[Stamp, Indexed]] = {}
_to_fold_at_exit: dict[str, int] = {}  # by file, the process that has left results beside it


def parts(path: str, *, strict: bool = False) -> list[Indexed]:
    """The results in `path`, and then those of each pending file. A later part overrides an earlier. Change none.

    Unless `strict`, a missing file is an empty one, and so, with a warning, is a damaged file of the store.
    """
    path = os.path.realpath(path)
    waiting = pending.read(path)  # first, since a writer deletes these only after the file has their results
    if len(_parsed) > 64:
        _parsed.clear()
    try:
        results = while_unchanged(_parsed, path, lambda _: Indexed(_load(path, strict)))
        if not results:  # it may be damaged, which is an error only to a strict reader
            _parsed.pop(path, None)
    except FileNotFoundError:
        if strict and not waiting:
            raise
        results = Indexed()
    return [results, *waiting.values()]


def read(path: str, *, strict: bool = False) -> Results:
    """All of `parts` together."""
    return {address: result for part in parts(path, strict=strict) for address, result in part.items()}


def add(path: str, results: Results) -> None:
    """As `merge`, at a cost that does not grow with the file. That has them at the latest when this process exits."""
    path = os.path.realpath(path)
    in_file, *waiting = map(len, parts(path))
    if in_file <= max(_SMALL, sum(waiting)):
        merge(path, results)
    else:
        pending.add(path, results, functools.partial(_write, path))
        _to_fold_at_exit[path] = os.getpid()


@atexit.register
def _fold() -> None:
    for path, process in _to_fold_at_exit.items():
        with suppress(OSError, KnobError, NewerFormat, MemoryError):  # Readers find them all the same.
            if process == os.getpid() and pending.read(path):
                merge(path, {})


def merge(path: str, results: Results) -> bool:
    """Add `results` to `path`, replacing those at the same addresses. False if they had to be left pending."""
    path = os.path.realpath(path)
    folder = os.path.dirname(path)
    os.makedirs(folder, exist_ok=True)
    lock, exiting = Lock(pending.beside(path, "lock")), not threading.main_thread().is_alive()
    with lock.held(0 if exiting else min(LONGEST_WAIT, cache.lock_timeout)) as held:
        if lock.waited:
            log.info("waited %.2f s for another process to save %s", lock.waited, path)
        waiting = pending.read(path)
        before = _to_merge_with(path, held) if held or results else None
        if not held:
            if results:
                pending.add(path, results, functools.partial(_write, path))
            return False
        after = dict(before or {})
        for more in (*waiting.values(), results):
            after |= more
        if after != before:
            _write(path, after, path)
        for name in waiting:
            files.delete(name)
        files.sweep(folder)
    return True


def _load(path: str, strict: bool) -> Results:
    try:
        return document.loads(files.read_file(path), path)
    except Unreadable as error:
        if strict or os.path.basename(path) != STORE_FILE:
            raise
        warn_once(
            ("autotune-damaged", path),
            f"Ignoring the autotune results in {path}: {error}. Its kernels are tuned again, and the next save "
            f"moves it to {STORE_FILE}.damaged.",
        )
        return {}


def _to_merge_with(path: str, held: bool) -> Results | None:
    """What the file holds; `None` if there is nothing to keep. Raises for one that is not ours to replace."""
    try:
        data = files.read_file(path)
    except FileNotFoundError:
        return None
    try:
        return document.loads(data, path) if data.strip() else None
    except Unreadable:
        if os.path.basename(path) != STORE_FILE:
            raise
    if held:
        os.replace(path, f"{path}.damaged")
    return None


def _write(path: str, results: Results, to: str) -> None:
    """`to` is `path`, or a pending file of it."""
    data = document.dumps(results).encode()
    if len(data) > files.MAX_FILE_SIZE or document.is_too_large(data):
        raise files.NotPlainFile(f"it would pass {files.MAX_FILE_SIZE} bytes or {document.MAX_VALUES} values")
    with files.replacing(to, os.path.dirname(path), access_of=path) as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())  # hours of tuning may be in this one file
