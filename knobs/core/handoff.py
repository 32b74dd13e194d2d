"""Tells child processes which of their variables hold a settings file's value, and from which line.

`KNOBS_FROM_FILES` is JSON: `{"version": 1, "variables": {NAME: [CRC-32 of its text, "file:line"]}}`. A variable whose
text has changed since, or a newer version of the note, counts as plain environment.

`KNOBS_LOCKED` has the values that a file has locked, which hold in a child whatever its variables say:
`{"version": 1, "variables": {NAME: [text, "file:line" of the value, "file:line" of the lock]}}`.

In both, the text of a secret is its handle; see `secret_store.py`.
"""

from __future__ import annotations

import os

from knobs.core import environ
from knobs.core.errors import warn
from knobs.core.lean import TYPE_CHECKING
from knobs.core.mirrors import mirrors
from knobs.core.state import Write

if TYPE_CHECKING:
    from collections.abc import Container

VARIABLE = "KNOBS_FROM_FILES"
_KEY = VARIABLE.encode()
LOCKS_VARIABLE = "KNOBS_LOCKED"

# The variables that show a file's value now: their text, and where it was written.
shown: dict[bytes, tuple[bytes, str]] = {}
locks: dict[bytes, tuple[bytes, str, str]] = {}
_INHERITED = object()
_MAX_BYTES = 100_000  # a longer variable would keep children from starting


def note(key: bytes, entry: tuple[bytes, str] | None) -> None:
    """Tell children that a variable shows a file's value, or with `None` that it no longer does."""
    if shown.get(key) == entry:
        return
    import json
    import zlib

    if entry is None:
        del shown[key]
    else:
        shown[key] = entry
    variables = {os.fsdecode(name): [zlib.crc32(text), where] for name, (text, where) in sorted(shown.items())}
    written = json.dumps({"version": 1, "variables": variables}).encode()
    environ.put(_KEY, written if variables and len(written) <= _MAX_BYTES else None)


def note_lock(key: bytes, write: Write | None) -> None:
    """Tell children whether a variable is locked. `write` is the write that decides its value."""
    entry = None
    if write and write.locked_at and write.mirrored:
        entry = (write.text or b"", str(write.location), write.locked_at)
    if locks.get(key) == entry:
        return
    if entry is None:
        del locks[key]
    else:
        locks[key] = entry
    environ.put(LOCKS_VARIABLE.encode(), locks_as_text().encode() or None)


def locks_as_text(without: Container[bytes] = ()) -> str:
    """Return the text for `KNOBS_LOCKED`, leaving out the variables in `without`; blank if no lock is left."""
    import json

    kept = sorted(each for each in locks.items() if each[0] not in without)
    variables = {os.fsdecode(name): [os.fsdecode(text), *locations] for name, (text, *locations) in kept}
    return json.dumps({"version": 1, "variables": variables}) if variables else ""


def _inherit_locks(text: str) -> None:
    """Read the parent's `KNOBS_LOCKED`."""
    import json

    try:
        received = json.loads(text)
        if received["version"] != 1:
            raise ValueError("it was written by a newer knobs")
        for name, (value, where, locked_at) in received["variables"].items():
            locks[os.fsencode(name)] = (os.fsencode(value), str(where), str(locked_at))
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        warn(f"{LOCKS_VARIABLE} cannot be read ({error}), so the parent's locks do not hold here.")


def claim(key: bytes, writer: object) -> tuple[bytes, str] | None:
    """Hand the file value that the parent left in a variable to its knob."""
    writers = mirrors[key][2] if key in mirrors else {}
    if _INHERITED not in writers:
        return None
    writers[writer] = writers.pop(_INHERITED)  # in place: to a snapshot, nothing has changed
    return shown.get(key)


def _inherit(text: bytes) -> None:
    """Read the parent's `KNOBS_FROM_FILES`."""
    import json
    import zlib

    try:
        received = json.loads(text)
        if received["version"] != 1:
            return
        for name, (checksum, where) in received["variables"].items():
            key = os.fsencode(name)
            raw = environ.data.get(key)
            if raw is not None and checksum == zlib.crc32(raw):
                mirrors[key] = (raw, None, {_INHERITED: raw})
                shown[key] = (raw, str(where))
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        pass  # The values still arrive; they only explain themselves as environment.


if _KEY in environ.data:
    _inherit(environ.data[_KEY])
inherited_locks = environ.getenv(LOCKS_VARIABLE)
if inherited_locks:
    _inherit_locks(inherited_locks)
