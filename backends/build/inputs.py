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

from knobs.core.digests import Stamp, hash_file, stamp

Input = Sequence[str]
ABSENT = "absent"


def record(paths: Iterable[str], names: frozenset[str], started_ns: int) -> list[Input] | None:
    """Describe `paths`, or return None if a file changed during the build, which may have read either version."""
    inputs: list[Input] = []
    for path in paths:
        try:
            before = stamp(path)
            short_cut = _text(before) if before.is_settled() else ""
            state, after = _state(path, before, names), stamp(path)
        except OSError:
            inputs.append((path, "", ABSENT))
            continue
        if stat.S_ISREG(after.mode) and started_ns < after.changed_ns <= time.time_ns():
            return None
        inputs.append((path, short_cut, state))
    return inputs


def changes(inputs: Iterable[Input], names: Iterable[str]) -> list[tuple[str, str]]:
    """The inputs that are no longer as recorded, each with its present state."""
    changed = []
    wanted = frozenset(names)
    for path, short_cut, recorded in inputs:
        try:
            if _text(status := stamp(path)) == short_cut:
                continue
            state = _state(path, status, wanted)
        except OSError:
            state = ABSENT
        if state != recorded:
            changed.append((path, state))
    return changed


def _text(status: Stamp) -> str:
    return f"{status.inode} {status.size} {status.changed_ns}"


def _state(path: str, status: Stamp, names: frozenset[str]) -> str:
    if stat.S_ISDIR(status.mode):
        return hashlib.sha256(os.fsencode("/".join(sorted(names.intersection(os.listdir(path)))))).hexdigest()[:32]
    if not stat.S_ISREG(status.mode):
        return "special"
    if path.endswith(".so") or ".so." in os.path.basename(path):
        # None of a shared library's code is copied into the module, and libcuda is about 100 MB.
        return f"{status.size} {status.modified_ns}"
    return hash_file(path)[:32]
