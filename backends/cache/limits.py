"""Keeping a folder within `cache.max_size` and `cache.max_entries` at a cost per store that does not grow with it.

A store adds to a running tally. Only when the tally passes a limit is the folder listed, and then a tenth of the
limit is cleared, which pays for the listing. The tally is also redone hourly, since stock Triton does not keep it.
"""

from __future__ import annotations

import os
import time
from contextlib import suppress

from knobs.backends.cache.entry import Entry
from knobs.backends.cache.store import Store
from knobs.namespaces import cache

_TALLY = "tally-v1"
_ADDED = "tally-v1.log"
_MAX_ADDED = 64 << 10
_RECOUNT_AFTER = 3600
_SWEEP_EVERY = 600

_swept: dict[str, float] = {}
os.register_at_fork(after_in_child=_swept.clear)


def after_store(store: Store, entry: Entry) -> None:
    """The housekeeping that follows a write. A fault in it is no reason to stop a job."""
    max_size, max_entries = cache.max_size, cache.max_entries
    with suppress(OSError):
        if time.monotonic() >= _swept.get(store.root, 0):
            _swept[store.root] = time.monotonic() + _SWEEP_EVERY
            store.sweep()
        limited = max_size is not None or max_entries is not None
        if not limited and not os.path.exists(store.state(_TALLY)):
            return
        from knobs.backends.cache import inventory

        if (item := inventory.inspect(store.root, entry.key)) is None:
            return
        if limited:
            _account(store, item.size, max_size, max_entries)
        elif store.append_state(_ADDED, b"%d\n" % item.size) > _MAX_ADDED:  # for the processes that have a limit
            forget_tally(store)


def enforce(store: Store) -> None:
    """Apply the limits now, after a change that the tally has not seen."""
    forget_tally(store)
    if cache.max_size is not None or cache.max_entries is not None:
        _account(store, 0, cache.max_size, cache.max_entries)


def forget_tally(store: Store) -> None:
    """Make the next store under a limit count the folder afresh."""
    for name in (_TALLY, _ADDED):
        with suppress(OSError):
            os.unlink(store.state(name))


def _account(store: Store, added: int, max_size: int | None, max_entries: int | None) -> None:
    """Note a new entry's size. Whoever has the lock adds up such notes, so nobody waits for another's eviction."""
    store.append_state(_ADDED, b"%d\n" % added)
    for _ in range(3):
        with store.lock(".tally").if_free() as ours:
            if not ours:
                return
            try:
                size, count, counted_at = map(int, store.read_state(_TALLY).split())
            except ValueError:
                size = count = counted_at = 0
            sizes = [int(word) for word in store.take_state(_ADDED).split() if word.isdigit()]
            size, count = size + sum(sizes), count + len(sizes)
            if is_over(size, count, max_size, max_entries) or abs(time.time() - counted_at) > _RECOUNT_AFTER:
                size, count = _recount(store, max_size, max_entries)
                counted_at = int(time.time())
            store.write_state(_TALLY, f"{size} {count} {counted_at}\n".encode())
        if not os.path.exists(store.state(_ADDED)):
            return


def is_over(size: int, count: int, max_size: int | None, max_entries: int | None) -> bool:
    return (max_size is not None and size > max_size) or (max_entries is not None and count > max_entries)


def _recount(store: Store, max_size: int | None, max_entries: int | None) -> tuple[int, int]:
    from knobs.backends.cache import inventory, prune

    items = list(inventory.scan(store.root))
    size, count = sum(item.size for item in items), len(items)
    if is_over(size, count, max_size, max_entries):
        size_goal, count_goal = (None if limit is None else limit - limit // 10 for limit in (max_size, max_entries))
        for item in prune.evict(store, items, max_size=size_goal, max_entries=count_goal):
            size, count = size - item.size, count - 1
    return size, count
