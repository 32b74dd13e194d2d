"""Copies whole, checked entries from one cache folder to another. A copy counts as neither a hit nor a miss."""

from __future__ import annotations

from contextlib import ExitStack, suppress

from knobs.backends.cache.entry import ORIGINS, UNCONFIRMED, Damaged, Entry, check_key, is_kernel
from knobs.backends.cache.local import cache_folders, inventory, limits
from knobs.backends.cache.local.store import BRIEF_WAIT, Store


def copy_entry(key: str, source_folder: str) -> bool:
    """Copy the entry in `source_folder/key` to `cache.dir`. Return False if it is not whole or cannot be written."""
    source, config = Store(cache_folders.absolute(source_folder)), cache_folders.config()
    with suppress(Damaged, OSError):
        entries = inventory.load_all(source, check_key(key))
        if add_missing(config, key, entries):
            limits.after_store(config, key)
        return bool(entries)
    return False


def add_missing(config: cache_folders.Config, key: str, entries: list[Entry]) -> bool:
    """Save those of a key's entries that the folder does not have whole. Return whether there were any."""
    store = config.home
    if all(has(store, entry.key, entry.manifest_name, entry.origin) for entry in entries):
        return False
    with ExitStack() as stack:
        with suppress(OSError):  # writing without the lock is safe
            stack.enter_context(store.lock(key).held(min(config.lock_timeout, BRIEF_WAIT)))
        pin = store.open_folder(key)
        for entry in entries:
            if not has(store, entry.key, entry.manifest_name, entry.origin):
                store.save(entry)
        pin.release()
    return True


def has(store: Store, key: str, manifest: str, origin: str = UNCONFIRMED) -> bool:
    """Return whether the folder has this entry whole. A kernel must also be trusted at least as far as `origin`."""
    with suppress(Damaged):
        entry = store.load(key, manifest)
        if entry is not None:
            return not is_kernel(manifest) or ORIGINS.index(entry.origin) >= ORIGINS.index(origin)
    return False
