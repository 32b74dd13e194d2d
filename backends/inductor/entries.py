"""Inductor's values as ordinary entries, which every tier checks and carries like a kernel's."""

from __future__ import annotations

import hashlib
from contextlib import closing
from typing import NamedTuple

from knobs.backends.cache import FileCacheManager
from knobs.backends.cache.entry import INDUCTOR, Entry, key_of
from knobs.backends.cache.local import cache_folders, counters, removals
from knobs.backends.cache.local.home import Home
from knobs.backends.cache.local.items import EntryItem
from knobs.backends.cache.storage import Storage
from knobs.backends.disk.files import MAX_FILE_SIZE
from knobs.namespaces import cache

VERSION = 1
"""The format of the files in an entry. It is in the key, so releases never meet in one."""


def enabled() -> bool:
    """Return whether Inductor's values go to our cache. A cache manager that the user chose stays in charge."""
    return cache.inductor and cache.manager_class in (None, FileCacheManager)


class Address(NamedTuple):
    """Where a value is stored: its key, and the name of its manifest."""

    key: str
    manifest_name: str

    @classmethod
    def of(cls, kind: str, *parts: object) -> Address:
        """Return the address of the value of this kind that `parts` identify."""
        digest = hashlib.sha256(ascii(("inductor", VERSION, kind, *parts)).encode())
        return cls(key_of(digest.hexdigest()), INDUCTOR + kind)


class Answer(NamedTuple):
    """The result of a look-up: the entry or `None`, and the folder that has it."""

    entry: Entry | None
    label: str
    """The tier that has the entry, or else why none has."""
    folder: str = ""


def get(address: Address) -> Answer:
    """Look an entry up in every tier. Wait for nobody: ranks may talk to each other while they compile a graph."""
    config, item = cache_folders.config(), EntryItem(*address)
    with closing(Home(address.key, config)) as home:
        storage = Storage(home, config)
        entry = storage.get(item)
        if entry is None:
            return Answer(None, item.fault or removals.why_gone(config.home, address.key))
    return Answer(entry, storage.found_in.label, item.store.folder(address.key))


def put(entry: Entry, *, made_here: bool = True) -> None:
    """Store an entry. One that was only found in Inductor's folder is not uploaded: nobody here knows what made it."""
    if any(len(data) > MAX_FILE_SIZE for data in entry.files.values()):
        return
    config = cache_folders.config()
    with closing(Home(entry.key, config)) as home:
        destination = Storage(home, config) if made_here else home
        destination.put(EntryItem(entry.key, entry.manifest_name), entry)


def count(kind: str, label: str, seconds: float = 0.0) -> None:
    """Count a "hit" by its tier or a "miss" by its reason, in this process's cache folder."""
    counters.count(cache_folders.own_store(), kind, label, seconds)
