"""Remembers why an entry is gone, in a table of 1 MiB in which a later key may overwrite an earlier one."""

from __future__ import annotations

import hashlib
import os
from contextlib import suppress

from knobs.backends.cache.local.store import Store
from knobs.backends.disk import files

ABSENT, EVICTED, DAMAGED, UNREADABLE = "absent", "evicted", "damaged", "unreadable"
NOT_ADOPTED, DIFFERS = "not adopted", "differs"  # The entry is there, and `trust.py` objects to it.

_TABLE = "removed-v1"
_ROWS = 1 << 17
_ROW_SIZE = 8
_MARKS = {EVICTED: b"e", DAMAGED: b"d", ABSENT: b"\0"}


def _row(key: str) -> tuple[int, bytes]:
    """Return the offset of a key's row in the table, and the bytes that identify the key there."""
    digest = hashlib.sha256(key.encode()).digest()
    return int.from_bytes(digest[:4], "big") % _ROWS * _ROW_SIZE, digest[4 : 3 + _ROW_SIZE]


def note_removal(store: Store, key: str, reason: str) -> None:
    """Note why the key's entry was removed. It never fails."""
    offset, tag = _row(key)
    with suppress(OSError), open(files.create(store.state(_TABLE), os.O_WRONLY), "wb", buffering=0) as table:
        os.pwrite(table.fileno(), tag + _MARKS[reason], offset)


def why_gone(store: Store, key: str) -> str:
    """Return why the key's entry was removed, or `ABSENT` if that is not known."""
    offset, tag = _row(key)
    with suppress(OSError), open(store.state(_TABLE), "rb", buffering=0) as table:
        row = os.pread(table.fileno(), _ROW_SIZE, offset)
        return next((reason for reason, mark in _MARKS.items() if row == tag + mark), ABSENT)
    return ABSENT
