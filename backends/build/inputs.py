"""The state of the files and folders that a build depended on.

An input is `[path, stamp, state]`. The state is what matters: a file's content, or which of the names that the build
looked for a folder holds, since a new file there could hide the one that was used. The stamp is a short cut: while
`stat` gives the same one, the state has not changed.
"""

from __future__ import annotations

import hashlib
import os
import stat
import time
from collections.abc import Iterable, Sequence

from knobs.core.digests import hash_file

Input = Sequence[str]

# A file that changed this recently could change again without its times moving, on a file system with a coarse clock.
_SETTLED_NS = 2_000_000_000
ABSENT = "absent"


def record(paths: Iterable[str], names: frozenset[str], started_ns: int) -> list[Input] | None:
    """Describe `paths`, or return None if a file changed during the build, which may have read either version."""
    inputs: list[Input] = []
    for path in paths:
        try:
            before = os.stat(path)
            state = _state(path, before, names)
            after = os.stat(path)
        except OSError:
            inputs.append((path, "", ABSENT))
            continue
        if stat.S_ISREG(after.st_mode) and started_ns < after.st_ctime_ns <= time.time_ns():
            return None
        inputs.append((path, _settled_stamp(before), state))
    return inputs


def changes(inputs: Iterable[Input], names: Iterable[str]) -> list[tuple[str, str]]:
    """The inputs that are no longer as recorded, each with its present state."""
    changed = []
    wanted = frozenset(names)
    for path, stamp, recorded in inputs:
        try:
            status = os.stat(path)
            if _stamp(status) == stamp:
                continue
            state = _state(path, status, wanted)
        except OSError:
            state = ABSENT
        if state != recorded:
            changed.append((path, state))
    return changed


def _stamp(status: os.stat_result) -> str:
    return f"{status.st_ino} {status.st_size} {status.st_ctime_ns}"


def _settled_stamp(status: os.stat_result) -> str:
    return _stamp(status) if time.time_ns() - status.st_ctime_ns > _SETTLED_NS else ""


def _state(path: str, status: os.stat_result, names: frozenset[str]) -> str:
    if stat.S_ISDIR(status.st_mode):
        return hashlib.sha256(os.fsencode("/".join(sorted(names.intersection(os.listdir(path)))))).hexdigest()[:32]
    if not stat.S_ISREG(status.st_mode):
        return "special"
    if path.endswith(".so") or ".so." in os.path.basename(path):
        # None of a shared library's code is copied into the module, and libcuda is about 100 MB.
        return f"{status.st_size} {status.st_mtime_ns}"
    return hash_file(path)[:32]
