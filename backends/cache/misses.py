"""Why a look-up missed, and who wants to know."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress

from knobs.backends.cache import files, places
from knobs.backends.cache.entry import Damaged
from knobs.backends.cache.store import Store

ABSENT = "absent"
EVICTED = "evicted"
DAMAGED = "damaged"
UNREADABLE = "unreadable"

# Removed keys go to a table of fixed size in which a later key may overwrite an earlier one: at most 1 MiB.
_TABLE = "removed-v1"
_SLOTS = 1 << 17
_SLOT_SIZE = 8
_MARKS = {EVICTED: b"e", DAMAGED: b"d", ABSENT: b"\0"}


class Miss:
    """A kernel that no tier had, about to be compiled."""

    def __init__(self, key: str, name: str, reason: str) -> None:
        self.key = key
        self.name = name
        self.reason = reason
        """Counted by `knobs cache stats`. A listener that knows better may replace it."""
        self.notes: dict[str, bytes] = {}
        """Stored with the entry. They travel with it, and a hit does not read them."""


listeners: list[Callable[[Miss], None]] = []
"""Called in the compiling thread. One that raises refuses the compile."""


def _slot(key: str) -> tuple[int, bytes]:
    digest = hashlib.sha256(key.encode()).digest()
    return int.from_bytes(digest[:4], "big") % _SLOTS * _SLOT_SIZE, digest[4 : 3 + _SLOT_SIZE]


def note_removal(store: Store, key: str, reason: str) -> None:
    offset, tag = _slot(key)
    with suppress(OSError), open(files.create(store.state(_TABLE), os.O_WRONLY), "wb", buffering=0) as table:
        os.pwrite(table.fileno(), tag + _MARKS[reason], offset)


def why_gone(store: Store, key: str) -> str:
    offset, tag = _slot(key)
    with suppress(OSError), open(store.state(_TABLE), "rb", buffering=0) as table:
        slot = os.pread(table.fileno(), _SLOT_SIZE, offset)
        return next((reason for reason, mark in _MARKS.items() if slot == tag + mark), ABSENT)
    return ABSENT


def read_note(key: str, name: str) -> bytes | None:
    """A note that a listener left with the entry of `key`, from the first folder that has it intact."""
    for store in (places.own_store(), *places.private_stores(), *places.layers()):
        for record_name in store.record_names(key):
            with suppress(Damaged, OSError):
                record = store.record(key, record_name)
                if record and (note := record.read_notes(store.reader(key)).get(name)) is not None:
                    return note
    return None
