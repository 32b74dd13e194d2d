"""Results that wait in hidden files beside a file of results, until a writer folds them in.

Such a file never changes. A process merges its own whenever two are equally large, so it keeps only a few.
"""

from __future__ import annotations

import os
import re
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from knobs.backends.autotune.results import document
from knobs.backends.autotune.results.document import Unreadable
from knobs.backends.autotune.results.model import Indexed, Results
from knobs.backends.disk import files

_ATTEMPTS = 5

_parsed: dict[str, dict[str, Indexed]] = {}  # by the file of results, and then by the pending file
_own: dict[tuple[int, int, str], list[tuple[str, Results]]] = {}  # by process, thread and file; the oldest first


def beside(path: str, suffix: str) -> str:
    folder, name = os.path.split(path)
    return os.path.join(folder, f".{name}.{suffix}")


def read(path: str) -> dict[str, Indexed]:
    """The results in each pending file of `path`, the oldest first."""
    folder, start = os.path.split(beside(path, ""))
    pattern, known = re.compile(rf"{re.escape(start)}[^.]*\.pending"), _parsed.get(path, {})
    for _ in range(_ATTEMPTS):  # One that has gone since it was listed may be part of a newer one.
        names = [os.path.join(folder, name) for name in sorted(filter(pattern.fullmatch, files.names_in(folder)))]
        found = {}
        for name in names:
            with suppress(OSError, Unreadable):
                found[name] = known.get(name) or Indexed(document.loads(files.read_file(name)))
        if all(name in found or os.path.lexists(name) for name in names):
            break
    if found:
        _parsed[path] = found
    else:
        _parsed.pop(path, None)
    return found


def add(path: str, results: Results, write: Callable[[Results, str], None]) -> None:
    """Leave `results` beside `path`. `write` puts results into the file that it is given."""
    owner = (os.getpid(), threading.get_ident(), path)
    own, merged = [each for each in _own.get(owner, ()) if os.path.lexists(each[0])], []
    while own and len(own[-1][1]) <= len(results):
        name, earlier = own.pop()
        merged.append(name)
        results = earlier | results
    write(results, name := beside(path, f"{time.time_ns():020}-{files.unique_name()}.pending"))
    _own[owner] = [*own, (name, results)]
    _parsed[path] = _parsed.get(path, {}) | {name: Indexed(results)}
    for name in merged:
        files.delete(name)
