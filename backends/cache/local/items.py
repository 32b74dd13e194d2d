"""An entry as an item of storage."""

from __future__ import annotations

import json

from knobs.backends.cache.entry import MAX_RECORD_SIZE, Damaged, Entry, Record, parse_json
from knobs.backends.cache.local import removals
from knobs.backends.cache.local.store import Store
from knobs.backends.disk.files import MAX_FILE_SIZE
from knobs.backends.disk.locks import Pin
from knobs.core.errors import warn_once

ENTRY = "__entry__"
"""On a server, this and the name of its record are the name of an entry."""


class EntryItem:
    """A group or a single file, by its key and the name of its record."""

    max_size = MAX_FILE_SIZE
    store: Store
    """The folder where it was found or put."""
    pin: Pin | None = None
    """While this lives, it is not evicted there."""
    fault: str | None = None
    """What was wrong with a copy that could not be served."""

    def __init__(self, key: str, record: str) -> None:
        self.key, self.record, self.name = key, record, ENTRY + record

    def load(self, store: Store) -> Entry | None:
        pin = store.pin(self.key)
        entry = None if pin is None else store.load(self.key, self.record)
        if entry is not None:
            self.store, self.pin = store, pin
        return entry

    def read(self, root: str) -> Entry | None:
        try:
            return self.load(Store(root))
        except Damaged as damage:
            self.fault, folder = removals.DAMAGED, f"{root}/{self.key}"
            warn_once(f"cache-damaged:{folder}", f"Passing over the damaged cache entry {folder}: {damage}.")
            return None

    def pack(self, value: Entry) -> bytes:
        """An entry is one value, so a server has all of it or none."""
        contents = value.contents()
        sizes = json.dumps({name: len(data) for name, data in contents.items()})
        return b"".join([sizes.encode(), b"\n", *contents.values()])

    def unpack(self, data: bytes) -> Entry:
        header = data[: MAX_RECORD_SIZE + 1].partition(b"\n")[0]
        contents, offset = {}, len(header) + 1
        for name, size in parse_json(header, "its table of contents").items():
            if type(size) is not int or size < 0:
                raise Damaged("its table of contents is not valid")
            contents[name] = data[offset : offset + size]
            offset += size
        record = Record(self.key, self.record, contents.get(self.record, b""))
        if not record.vouched:
            raise Damaged(f"{self.record} has no digests")
        return record.load(lambda name, _: contents[name], notes=True)
