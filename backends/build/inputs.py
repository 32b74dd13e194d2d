"""The state of the files and folders that a build depended on.

An input is `[path, stamp, state]`. The state is what matters: a file's content, or which of the names that the build
looked for a folder holds, since a new file there could hide the one that was used. The stamp is a short cut: while
`stat` gives the same one, the state has not changed.
"""

from __future__ import annotations

import functools
import hashlib
import os
import stat
import time
from collections.abc import Container, Iterable, Sequence

from knobs.core.digests import Stamp, file_digest, stamp

Input = Sequence[str]
ABSENT = "absent"


def describe(
    paths: Iterable[str], names: frozenset[str], started_ns: int, in_full: Container[str]
) -> list[Input] | None:
    """Describe `paths`, or return None if one changed during the build, which may have read either version.

    Those `in_full` count by their content even if they are shared libraries.
    """
    inputs: list[Input] = []
    touched: set[str] = set()
    ways: set[str] = set()
    real = functools.cache(os.path.realpath)  # Hundreds of headers lie in a few folders.
    for path in paths:
        try:
            before = stamp(path)
            short_cut = _text(before) if before.is_settled() else ""
            inputs.append((path, short_cut, _state(path, before, names, path in in_full)))
            if stat.S_ISDIR(before.mode):  # a new file here may hide the one that was read
                touched.update(os.path.join(path, name) for name in names.intersection(os.listdir(path)))
        except OSError:
            inputs.append((path, "", ABSENT))
            continue
        folder, name = os.path.split(path)
        ways.add(os.path.abspath(path))
        ways.add(real(path) if os.path.islink(path) else os.path.normpath(os.path.join(real(folder), name)))
    roots = {"/", "//"}
    ways -= roots
    while ways:  # A link or a folder on the way to a file can be swapped too.
        touched |= ways
        ways = set(map(os.path.dirname, ways)) - roots
    return None if any(_was_replaced(path, started_ns) for path in touched) else inputs


def _was_replaced(path: str, since_ns: int) -> bool:
    """Return whether `path` has changed since `since_ns`. A folder that only gained or lost files has not."""
    try:
        found = os.lstat(path)
    except OSError:
        return False
    only_its_names = stat.S_ISDIR(found.st_mode) and found.st_ctime_ns == found.st_mtime_ns
    return since_ns < found.st_ctime_ns <= time.time_ns() and not only_its_names


def changes(inputs: Iterable[Input], names: Iterable[str]) -> list[tuple[str, str]]:
    """Return the inputs that are no longer as described, each with its present state."""
    changed = []
    wanted = frozenset(names)
    for path, short_cut, described in inputs:
        try:
            status = stamp(path)
            if _text(status) == short_cut:
                continue
            state = _state(path, status, wanted, in_full=" " not in described and described != ABSENT)
        except OSError:
            state = ABSENT
        if state != described:
            changed.append((path, state))
    return changed


def _text(status: Stamp) -> str:
    """Return the short cut for a stamp, as it is stored with an input."""
    return f"{status.inode} {status.size} {status.changed_ns}"


def _state(path: str, status: Stamp, names: frozenset[str], in_full: bool) -> str:
    """Return the text that stands for a file's content, or for which of `names` a folder holds."""
    if stat.S_ISDIR(status.mode):
        return hashlib.sha256(os.fsencode("/".join(sorted(names.intersection(os.listdir(path)))))).hexdigest()[:32]
    if not stat.S_ISREG(status.mode):
        return "special"
    if not in_full and (path.endswith(".so") or ".so." in os.path.basename(path)):
        # None of a shared library's code is copied into the module, and libcuda is about 100 MB.
        return f"{status.size} {status.modified_ns}"
    return file_digest(path)[:32]
