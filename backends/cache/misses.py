"""Why a look-up missed."""

from __future__ import annotations

from knobs.backends.cache.local import places
from knobs.backends.cache.local.removals import ABSENT, DAMAGED, EVICTED, UNREADABLE

__all__ = ["ABSENT", "DAMAGED", "EVICTED", "UNREADABLE", "read_note"]


def read_note(key: str, name: str) -> bytes | None:
    """A note that a listener left with the entry of `key`, from the first folder that has it intact."""
    for store in (places.own_store(), *places.private_stores(), *places.layers()):
        for record_name in store.record_names(key):
            if (note := store.notes(key, record_name).get(name)) is not None:
                return note
    return None
