"""Why a look-up missed, and who wants to know."""

from __future__ import annotations

from collections.abc import Callable

from knobs.backends.cache.local import places
from knobs.backends.cache.local.removals import ABSENT, DAMAGED, EVICTED, UNREADABLE

__all__ = ["ABSENT", "DAMAGED", "EVICTED", "UNREADABLE", "Miss", "listeners", "read_note"]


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


def read_note(key: str, name: str) -> bytes | None:
    """A note that a listener left with the entry of `key`, from the first folder that has it intact."""
    for store in (places.own_store(), *places.private_stores(), *places.layers()):
        for record_name in store.record_names(key):
            if (note := store.notes(key, record_name).get(name)) is not None:
                return note
    return None
