"""Chooses entries to evict, and clears away what dead processes left."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress

from knobs.backends.cache.local import counters, inventory, removals
from knobs.backends.cache.local.inventory import Item
from knobs.backends.cache.local.store import DAY, OWNER, STATE, STOCK_SCRATCH, Store
from knobs.backends.disk import files


def evict(
    store: Store,
    items: Iterable[Item],
    *,
    max_size: int | None = None,
    max_entries: int | None = None,
    older_than: float | None = None,
    unwanted: Container[str] = (),
    dry_run: bool = False,
) -> Iterator[Item]:
    """Evict the `unwanted` keys, then the least recently used of `items` down to the limits. Yield each that goes.

    Entries in use are passed over. So is an unfinished one, until it is too old for anyone to be writing it.
    """
    queue = sorted(items, key=lambda item: (item.key not in unwanted, item))
    size, count, now = sum(item.size for item in queue), len(queue), time.time()
    for item in queue:
        idle = now - item.last_use
        if item.manifest_name:
            wanted = (
                item.key in unwanted
                or (max_size is not None and size > max_size)
                or (max_entries is not None and count > max_entries)
                or (older_than is not None and idle > older_than)
            )
        else:
            wanted = idle > files.ABANDONED_AFTER
        if wanted and (dry_run or _evict_unless_used(store, item)):
            size, count = size - item.size, count - 1
            yield item


def _evict_unless_used(store: Store, item: Item) -> bool:
    """Evict an entry unless it was used since it was listed. Return whether it is gone."""
    try:
        if os.lstat(store.folder(item.key)).st_mtime != item.last_use:
            return False
    except OSError:
        return True  # another prune took it
    if not store.evict(item.key):
        return False
    if item.manifest_name:
        removals.note_removal(store, item.key, removals.EVICTED)
    return True


def sweep_everything(store: Store) -> None:
    """Sweep the folder, and delete the entries that were set aside and what stock Triton's dead writers left."""
    store.sweep()
    files.keep_newest(store.state("damaged"), 0)
    for key in inventory.keys(store.root):
        for name in files.names_in(store.folder(key)):
            if name.startswith(STOCK_SCRATCH) and files.age(store.path(key, name)) > files.ABANDONED_AFTER:
                with suppress(OSError):
                    before = os.stat(store.folder(key))
                    files.delete(store.path(key, name))
                    os.utime(store.folder(key), ns=(before.st_atime_ns, before.st_mtime_ns))


def dead_process_stores(store: Store) -> list[Store]:
    """Return the `cache.per_process` folders beside `store` whose process has ended."""
    parent, base = os.path.split(store.root)
    found = []
    for name in sorted(files.names_in(parent)):
        other = Store(os.path.join(parent, name))
        if re.fullmatch(rf"{re.escape(base)}_\d+", name) and not os.path.islink(other.root):
            owner = other.read_state(OWNER)[:100].decode(errors="replace")
            idle = min(files.age(other.root), files.age(other.state(counters.LOG)) or DAY * 2)
            if owner and files.is_abandoned(owner, idle, DAY):
                found.append(other)
    return found


def remove_store(store: Store) -> None:
    """Delete a folder's entries and our state, and the folder itself if nothing else is in it."""
    for item in list(inventory.scan(store.root)):
        store.evict(item.key)
    files.delete(os.path.join(store.root, STATE))
    with suppress(OSError):
        os.rmdir(store.root)
