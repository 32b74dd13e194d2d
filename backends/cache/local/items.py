"""An entry as an item of storage."""

from __future__ import annotations

import json
from collections.abc import Callable

from knobs.backends.cache.entry import MAX_MANIFEST_SIZE, Damaged, Entry, Manifest, parse_json
from knobs.backends.cache.local import removals
from knobs.backends.cache.local.store import Store
from knobs.backends.disk.files import MAX_FILE_SIZE
from knobs.backends.disk.locks import EntryLock
from knobs.core.errors import warn_once

ENTRY = "__entry__"
"""The prefix of an entry's name on a server. The name of its manifest follows."""

Objection = Callable[[Entry, str | None], str | None]
"""A function that says why a whole entry must not be served. It gets the entry's folder, or `None` for a server."""


class EntryItem:
    """A group or a single file, by its key and the name of its manifest."""

    max_size = MAX_FILE_SIZE
    store: Store
    """The folder where it was found or put."""
    pin: EntryLock | None = None
    """The lock that keeps it from being evicted from that folder."""
    fault: str | None = None
    """What was wrong with a copy that could not be served."""

    def __init__(self, key: str, manifest: str, objection: Objection = lambda entry, root: None) -> None:
        self._objection = objection
        self.key, self.manifest_name, self.name = key, manifest, ENTRY + manifest

    def load(self, store: Store) -> Entry | None:
        """Return the entry from `store` if it may be served, and keep it from being evicted. Raises `Damaged`."""
        pin = store.pin(self.key)
        if pin is None:
            return None
        entry = store.load(self.key, self.manifest_name)
        if entry is None or not self._may_serve(entry, store.root):
            return None
        self.store, self.pin = store, pin
        return entry

    def _may_serve(self, entry: Entry, root: str | None) -> bool:
        objection = self._objection(entry, root)
        self.fault = objection or self.fault
        return objection is None

    def read(self, root: str) -> Entry | None:
        """Return the entry from a folder that is only read. A damaged one is a miss, with a warning."""
        try:
            return self.load(Store(root))
        except Damaged as damage:
            self.fault, folder = removals.DAMAGED, f"{root}/{self.key}"
            warn_once(f"cache-damaged:{folder}", f"Passing over the damaged cache entry {folder}: {damage}.")
            return None

    def pack(self, value: Entry) -> bytes:
        """Return the entry as one value, so that a server has all of it or none."""
        contents = value.contents()
        sizes = json.dumps({name: len(data) for name, data in contents.items()})
        return b"".join([sizes.encode(), b"\n", *contents.values()])

    def unpack(self, data: bytes) -> Entry | None:
        """Return the entry in a server's value, if it may be served. Raises `Damaged` or `NewerFormat`."""
        header = data[: MAX_MANIFEST_SIZE + 1].partition(b"\n")[0]
        contents, offset = {}, len(header) + 1
        for name, size in parse_json(header, "its table of contents").items():
            if type(size) is not int or size < 0:
                raise Damaged("its table of contents is not valid")
            contents[name] = data[offset : offset + size]
            offset += size
        manifest = Manifest(self.key, self.manifest_name, contents.get(self.manifest_name, b""))
        if not manifest.vouched:
            raise Damaged(f"{self.manifest_name} has no digests")
        entry = manifest.load(lambda name, _: contents[name], notes=True)
        return entry if self._may_serve(entry, None) else None
