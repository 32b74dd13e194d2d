"""A file of results that any number of processes add to, with none losing another's.

A writer takes a lock, reads the file, and replaces it in one step. One that cannot get the lock soon leaves its
results in a pending file beside it, which readers include and the next writer folds in.
"""

from __future__ import annotations

import os
import re
import threading
import time
from contextlib import suppress

from knobs.backends import log
from knobs.backends.autotune import document
from knobs.backends.autotune.document import Unreadable
from knobs.backends.autotune.results import Results
from knobs.backends.disk import files
from knobs.backends.disk.locks import Lock
from knobs.core.digests import Stamp, while_unchanged
from knobs.core.errors import warn_once
from knobs.namespaces import cache

STORE_FILE = "autotune_configs.json"
LONGEST_WAIT = 5.0

_parsed: dict[str, tuple[Stamp, Results]] = {}


def read(path: str, *, strict: bool = False) -> Results:
    """The results in `path` and those pending beside it. Do not change what is returned.

    Unless `strict`, a missing file is an empty one, and so, with a warning, is a damaged file of the store.
    """
    path = os.path.realpath(path)
    pending = _pending(path)  # first, since a writer deletes these only after the file has their results
    if len(_parsed) > 64:
        _parsed.clear()
    try:
        results = while_unchanged(_parsed, path, lambda _: _load(path, strict))
        if not results:  # it may be damaged, which is an error only to a strict reader
            _parsed.pop(path, None)
    except FileNotFoundError:
        if strict and not pending:
            raise
        results = {}
    for more in pending.values():
        results = results | more
    return results


def merge(path: str, results: Results) -> bool:
    """Add `results` to `path`, replacing those at the same addresses. False if they had to be left pending."""
    path = os.path.realpath(path)
    folder = os.path.dirname(path)
    os.makedirs(folder, exist_ok=True)
    lock, exiting = Lock(_beside(path, "lock")), not threading.main_thread().is_alive()
    with lock.held(0 if exiting else min(LONGEST_WAIT, cache.lock_timeout)) as held:
        if lock.waited:
            log.info("waited %.2f s for another process to save %s", lock.waited, path)
        pending = _pending(path)
        before = _to_merge_with(path, held)
        if not held:
            name = f"{time.time_ns():020}-{files.unique_name()}.pending"
            _write(path, results, to=_beside(path, name))
            return False
        after = dict(before or {})
        for more in (*pending.values(), results):
            after |= more
        if after != before:
            _write(path, after, to=path)
        for name in pending:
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


def _write(path: str, results: Results, *, to: str) -> None:
    data = document.dumps(results).encode()
    if len(data) > files.MAX_FILE_SIZE or document.is_too_large(data):
        raise files.NotPlainFile(f"it would pass {files.MAX_FILE_SIZE} bytes or {document.MAX_VALUES} values")
    with files.replacing(to, os.path.dirname(path)) as file:
        with suppress(OSError):
            os.fchmod(file.fileno(), os.stat(path).st_mode & 0o777)
        file.write(data)
        file.flush()
        os.fsync(file.fileno())  # hours of tuning may be in this one file


def _beside(path: str, suffix: str) -> str:
    folder, name = os.path.split(path)
    return os.path.join(folder, f".{name}.{suffix}")


def _pending(path: str) -> dict[str, Results]:
    """Oldest first."""
    folder, start = os.path.split(_beside(path, ""))
    own, found = re.compile(rf"{re.escape(start)}[^.]*\.pending"), {}
    for name in sorted(filter(own.fullmatch, files.names_in(folder))):
        with suppress(OSError, Unreadable):
            found[os.path.join(folder, name)] = document.loads(files.read_file(os.path.join(folder, name)))
    return found
