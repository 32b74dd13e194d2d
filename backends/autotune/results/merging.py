"""A file of results that any number of processes add to, with none losing another's.

A writer takes a lock, reads the file, and replaces it in one step. If it cannot get the lock soon, or if the file is
too large to be written again for each result, it leaves its results in a hidden *pending* file beside the file, for a
later writer to fold in. A pending file never changes.
"""

from __future__ import annotations

import atexit
import os
import re
import threading
import time
from contextlib import suppress

from knobs.backends import log
from knobs.backends.autotune.results import document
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

_READ_ATTEMPTS = 5

_parsed: dict[str, tuple[Stamp, Indexed]] = {}
_parsed_pending: dict[str, dict[str, Indexed]] = {}  # by the file of results, and then by the pending file
_own_pending: dict[tuple[int, int, str], list[tuple[str, Results]]] = {}  # by process, thread and file; oldest first
_to_fold_at_exit: dict[str, int] = {}  # by file, the process that has left results beside it


def parts(path: str, *, strict: bool = False) -> list[Indexed]:
    """Return the results in `path`, and then in each pending file. A later part overrides an earlier one.

    The caller must not change them. Unless `strict`, a missing file counts as empty, and so, with a warning, does a
    damaged file of the store.
    """
    path = os.path.realpath(path)
    waiting = _read_pending(path)  # first, since a writer deletes these only after the file has their results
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
    """Return all of `parts` together."""
    return {address: result for part in parts(path, strict=strict) for address, result in part.items()}


def add(path: str, results: Results) -> None:
    """Add `results` to `path`, at a cost that does not grow with the file. They may stay pending until exit."""
    path = os.path.realpath(path)
    in_file, *waiting = map(len, parts(path))
    if in_file <= max(_SMALL, sum(waiting)):
        merge(path, results)
    else:
        _add_pending(path, results)
        _to_fold_at_exit[path] = os.getpid()


@atexit.register
def _fold() -> None:
    """Fold the pending results of this process into their files."""
    for path, process in _to_fold_at_exit.items():
        with suppress(OSError, KnobError, NewerFormat, MemoryError):  # Readers find them all the same.
            if process == os.getpid() and _read_pending(path):
                merge(path, {})


def merge(path: str, results: Results) -> bool:
    """Add `results` to `path`, replacing any at the same addresses. Return `False` if they were left pending."""
    path = os.path.realpath(path)
    folder = os.path.dirname(path)
    os.makedirs(folder, exist_ok=True)
    lock = Lock(_hidden_beside(path, "lock"))
    exiting = not threading.main_thread().is_alive()
    with lock.held(0 if exiting else min(LONGEST_WAIT, cache.lock_timeout)) as held:
        if lock.waited:
            log.info("waited %.2f s for another process to save %s", lock.waited, path)
        waiting = _read_pending(path)
        before = _to_merge_with(path, held) if held or results else None
        if not held:
            if results:
                _add_pending(path, results)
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
    """Return what the file holds, or `None` if there is nothing to keep. Raises if it must not be replaced."""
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
    """Write `results` to `to`, which is `path` or one of its pending files."""
    data = document.dumps(results).encode()
    if len(data) > files.MAX_FILE_SIZE or document.is_too_large(data):
        raise files.NotPlainFile(f"it would pass {files.MAX_FILE_SIZE} bytes or {document.MAX_VALUES} values")
    with files.replacing(to, os.path.dirname(path), access_of=path) as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())  # hours of tuning may be in this one file


def _hidden_beside(path: str, suffix: str) -> str:
    folder, name = os.path.split(path)
    return os.path.join(folder, f".{name}.{suffix}")


def _read_pending(path: str) -> dict[str, Indexed]:
    """Return the results in each pending file of `path`, the oldest first."""
    folder, start = os.path.split(_hidden_beside(path, ""))
    pattern = re.compile(rf"{re.escape(start)}[^.]*\.pending")
    known = _parsed_pending.get(path, {})
    for _ in range(_READ_ATTEMPTS):  # A file that has gone since it was listed may be part of a newer file.
        names = [os.path.join(folder, name) for name in sorted(filter(pattern.fullmatch, files.names_in(folder)))]
        found = {}
        for name in names:
            with suppress(OSError, Unreadable):
                found[name] = known.get(name) or Indexed(document.loads(files.read_file(name)))
        if all(name in found or os.path.lexists(name) for name in names):
            break
    if found:
        _parsed_pending[path] = found
    else:
        _parsed_pending.pop(path, None)
    return found


def _add_pending(path: str, results: Results) -> None:
    """Leave `results` in a new pending file. It absorbs this thread's earlier files that are no larger."""
    owner = (os.getpid(), threading.get_ident(), path)
    own = [each for each in _own_pending.get(owner, ()) if os.path.lexists(each[0])]
    absorbed = []
    while own and len(own[-1][1]) <= len(results):
        name, earlier = own.pop()
        absorbed.append(name)
        results = earlier | results
    name = _hidden_beside(path, f"{time.time_ns():020}-{files.unique_name()}.pending")
    _write(path, results, name)
    _own_pending[owner] = [*own, (name, results)]
    _parsed_pending[path] = _parsed_pending.get(path, {}) | {name: Indexed(results)}
    for name in absorbed:
        files.delete(name)
