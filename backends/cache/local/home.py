"""The first tier: finding a key's entry in `cache.dir`, holding its lock, and writing it whatever the disk does."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from contextlib import suppress

from knobs.backends import log
from knobs.backends.cache.entry import Damaged, Entry
from knobs.backends.cache.local import cache_folders, counters, removals
from knobs.backends.cache.local.items import EntryItem
from knobs.backends.cache.local.store import BRIEF_WAIT, Store
from knobs.backends.cache.tiers import Release, Tier
from knobs.backends.disk import files
from knobs.backends.disk.deadlines import reraise_interruption
from knobs.backends.disk.locks import EntryLock, Lock, LocksUnsupported
from knobs.backends.timeline import spans
from knobs.core.errors import warn, warn_once


class Home(Tier):
    """One key's folder in `cache.dir`, or in a private folder if that fails. It is not evicted until `close`."""

    def __init__(self, key: str, config: cache_folders.Config) -> None:
        self._key, self._config, self._home = key, config, config.home
        self.target = config.home
        """The folder that is written to."""
        self._waiting = False
        self._error: OSError | None = None
        self._lock: Lock | None = None
        self._pin: EntryLock | None = None

    # Finding

    def get(self, item: EntryItem) -> Entry | None:
        """Return the entry from `cache.dir` or a private folder, or `None`.

        A damaged one is set aside, with a warning.
        """
        try:
            return self._load(item) or self._load_private(item)
        except Damaged:
            return self._repair(item) or self._load_private(item)

    def _repair(self, item: EntryItem) -> Entry | None:
        """Read a damaged entry again under its lock, and set it aside if it still is. Return it if it is whole.

        Without the lock, another process's rewrite can look like damage.
        """
        claimed = self._lock is not None
        try:
            if not self._waiting and self._lock_briefly():
                return self._load(item)
        except Damaged as damage:
            item.fault = removals.DAMAGED
            self._set_aside(damage)
        finally:
            if not claimed:
                self.unlock()
        return None

    def _load(self, item: EntryItem) -> Entry | None:
        """Return the entry from `cache.dir` and mark it as used. Remember an `OSError` instead of raising it."""
        try:
            entry, self._error = item.load(self._home), None
        except OSError as error:
            reraise_interruption(error)
            entry, self._error, item.fault = None, error, removals.UNREADABLE
        if entry is not None:
            self._home.touch(self._key)
        return entry

    def _load_private(self, item: EntryItem) -> Entry | None:
        """Return the entry from the first private folder that has it."""
        for store in cache_folders.private_stores():
            with suppress(OSError):
                entry = item.read(store.root)
                if entry:
                    return entry
        return None

    def _set_aside(self, damage: Damaged) -> None:
        """Move the damaged entry out of the way, and warn."""
        folder = self._home.folder(self._key)
        message = f"The cache entry {folder} is damaged: {damage}. It will be rebuilt."
        try:
            self._home.set_aside(self._key)
        except OSError as error:
            self._error = error
            warn_once(f"cache-damaged:{folder}", message)
        else:
            self._error = None
            removals.note_removal(self._home, self._key, removals.DAMAGED)
            warn(message)

    def note_origin(self, entry: Entry, store: Store) -> None:
        """Store the new origin of an entry that was found in `store`, if that takes no waiting."""
        with suppress(OSError, Damaged), store.lock(self._key).held() as ours:
            stored = store.load(self._key, entry.manifest_name, notes=True) if ours else None
            if stored and stored.files == entry.files and not os.path.islink(store.folder(self._key)):
                stored.origin = entry.origin
                store.save(stored)

    # Locking

    def claim(self, item: EntryItem, deadline: float, arrived: Callable[[], bool]) -> Release:
        def delivered() -> bool:
            files.refresh(root)
            return arrived()

        root, patience = self._home.root, self._config.lock_timeout
        if not self._take_lock(deadline, delivered) and time.monotonic() >= deadline and patience and not delivered():
            warn_once(
                f"cache-lock-timeout:{root}",
                f"Waited {patience:g} s (cache.lock_timeout) for another process or thread to finish "
                f"{root}/{self._key}. Going on without it.",
            )
        files.refresh(root)
        return self.unlock

    def _lock_briefly(self) -> bool:
        """Try briefly for the key's lock before a write. Return False if someone else kept it.

        Writing without the lock is safe, so a holder that is stopped must not hold it up.
        """
        return self._take_lock(time.monotonic() + min(self._config.lock_timeout, BRIEF_WAIT))

    def _take_lock(self, deadline: float, give_up: Callable[[], bool] = lambda: False) -> bool:
        """Try for the key's lock, once until `unlock`. Return False if someone else kept it."""
        if self._lock is not None or self.target is not self._home:
            return True
        self._lock = lock = self._home.lock(self._key)
        root, self._waiting = self._home.root, True
        try:
            return lock.acquire(deadline, give_up)
        except LocksUnsupported as error:
            warn_once(
                f"cache-no-flock:{root}",
                f"The file system of {root} (cache.dir) refuses flock: {error.strerror}. The cache works, "
                "but processes may compile the same kernel at once. Mount it with locking, or set redis.url.",
            )
        except OSError as error:  # writing will meet the same fault, and report it
            reraise_interruption(error)
        finally:
            self._waiting = False
            if lock.waited:
                spans.add_past(spans.WAIT, "for a lock", lock.waited)
                counters.add("seconds waiting", lock.waited)
                log.info("waited %.2f s for another process or thread to finish %s/%s", lock.waited, root, self._key)
        return True

    def unlock(self) -> None:
        lock, self._lock = self._lock, None
        if lock is not None:
            lock.release()

    # Writing

    def write(self, name: str, data: bytes) -> str:
        """Write one file of an entry that is not finished yet, and return its path."""

        def action(store: Store) -> None:
            if not store.holds(self._key, name, data):  # a forced recompile mostly changes nothing, and need not queue
                self._lock_briefly()
                store.write(self._key, name, data)

        self._in_writable_folder(action)
        return self.target.path(self._key, name)

    def put(self, item: EntryItem, value: Entry) -> None:
        """Publish the entry, and let this machine's waiters go on: they need not wait for an upload."""
        try:
            self._lock_briefly()
            self._in_writable_folder(lambda store: store.save(value))
        finally:
            self.unlock()
        item.store = self.target
        if self.target is self._home:
            from knobs.backends.cache.local.limits import after_store

            after_store(self._config, self._key)

    def _in_writable_folder(self, action: Callable[[Store], None]) -> None:
        """Do `action` in the first folder where it works."""

        def attempt(store: Store) -> None:
            if store is not self.target:
                self.close()  # those who wait would gain nothing from a private folder
                self.target = store
            try:
                self._pin = self._pin or store.open_folder(self._key)
                action(store)
            except OSError:
                self.drop_unfinished()
                raise

        try:
            if self._error and self.target is self._home:
                raise self._error
            attempt(self.target)
        except OSError as error:
            reraise_interruption(error)
            cache_folders.write_to_spare("cache.dir", self._home.root, error, attempt)

    def drop_unfinished(self) -> None:
        """Remove the files that were written, unless they are already a published entry."""
        if self._pin is not None:
            self._pin = None
            self.target.drop_unfinished(self._key)

    def close(self) -> None:
        """Release the key's lock, and let its folder be evicted again."""
        self.unlock()
        self._pin = None
