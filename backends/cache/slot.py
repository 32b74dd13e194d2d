"""One key's place in the local folders: finding its entry, holding its lock, and writing it whatever the disk does."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from knobs.backends.cache import misses, places
from knobs.backends.cache.entry import Damaged, Entry
from knobs.backends.cache.locks import Lock, LocksUnsupported, Pin
from knobs.backends.cache.store import Store
from knobs.core.errors import KnobError, warn, warn_once
from knobs.namespaces import cache


class Slot:
    """Keeps the folder that it last read or wrote pinned until `close`."""

    def __init__(self, key: str, home: Store) -> None:
        self.key = key
        self.home = home
        self.target = self.home
        """Where writes go: `home` until that fails."""
        self.source = self.home
        """Where the last entry was found."""
        self.tier = "local"
        self.fault: str | None = None
        """What was wrong with an entry that could not be served."""
        self.deadline = 0.0
        """When the patience for the last lock ends, by `time.monotonic`."""
        self._timed_out = False
        self._damage_seen = False
        self._home_error: OSError | None = None
        self._lock: Lock | None = None
        self._pin: Pin | None = None
        self._opened: Store | None = None

    # Finding

    def find(self, record: str) -> Entry | None:
        """The first whole entry in `cache.dir`, the private folders and the layers."""
        entry = self._find_at_home(record)
        if entry is None and self._damage_seen:
            # Only under the lock is it sure that this is damage, and not another process's rewrite.
            with self.locked():
                entry = self._find_at_home(record, repair=True)
        if entry is not None:
            return entry
        for tier, stores in (("local", places.private_stores()), ("layer", places.layers())):
            for store in stores:
                try:
                    if (entry := self._load(store, record, tier)) is not None:
                        return entry
                    if tier == "layer":
                        os.stat(store.root)  # a mistyped or unmounted one would otherwise miss in silence
                except Damaged as damage:
                    self.fault = misses.DAMAGED
                    folder = store.folder(self.key)
                    warn_once(f"cache-damaged:{folder}", f"Passing over the damaged cache entry {folder}: {damage}.")
                except OSError as error:
                    warn_once(
                        f"cache-layer:{store.root}",
                        f"Cannot read from {store.root} (cache.layers): {error.strerror or error}. Passing over it.",
                    )
        return None

    def _load(self, store: Store, record: str, tier: str) -> Entry | None:
        pin = store.pin(self.key)
        entry = None if pin is None else store.load(self.key, record)
        if entry is not None:
            self._pin, self._opened, self.source, self.tier = pin, None, store, tier
        return entry

    def _find_at_home(self, record: str, *, repair: bool = False) -> Entry | None:
        self._damage_seen, self._home_error = False, None
        try:
            entry = self._load(self.home, record, "local")
        except Damaged as damage:
            self._damage_seen = True
            if repair:
                self._set_aside(damage)
            return None
        except OSError as error:
            self._home_error = error
            self.fault = misses.UNREADABLE
            return None
        if entry is not None:
            if not entry.vouched:
                self._adopt(entry)
            self.home.touch(self.key)
        return entry

    def _set_aside(self, damage: Damaged) -> None:
        self.fault = misses.DAMAGED
        folder = self.home.folder(self.key)
        message = f"The cache entry {folder} is damaged: {damage}. It will be rebuilt."
        try:
            self.home.set_aside(self.key)
        except OSError as error:
            self._home_error = error
            warn_once(f"cache-damaged:{folder}", message)
        else:
            misses.note_removal(self.home, self.key, misses.DAMAGED)
            warn(message)

    def _adopt(self, entry: Entry) -> None:
        """Give digests to an entry that passed the checks, if that can be done without waiting."""
        with suppress(OSError), self.home.lock(self.key).if_free() as ours:
            if ours and not os.path.islink(self.home.folder(self.key)):
                self.home.save(entry)

    # Locking

    def wait_for(self, record: str) -> Entry | None:
        """After a miss: the entry, if whoever holds the lock delivers it. Otherwise the lock is now ours."""
        delivered: list[Entry] = []

        def arrived() -> bool:
            if os.path.exists(self.home.path(self.key, record)) and (entry := self._find_at_home(record)):
                delivered.append(entry)
            return bool(delivered)

        self.lock(arrived)
        return delivered[0] if delivered else self.find(record)

    def lock(self, give_up: Callable[[], bool] = lambda: False) -> None:
        """Take the key's lock if it can be had. Writing without it is safe; it only repeats work."""
        if self._lock is not None or self.target is not self.home:
            return
        self._lock = self.home.lock(self.key)
        if self._timed_out:
            return
        self.deadline = time.monotonic() + cache.lock_timeout
        try:
            if not self._lock.acquire(self.deadline, give_up) and time.monotonic() >= self.deadline:
                self._timed_out = True
            if self._timed_out and cache.lock_timeout:
                warn_once(
                    f"cache-lock-timeout:{self.home.root}",
                    f"Waited {cache.lock_timeout:g} s (cache.lock_timeout) for another process or thread to finish "
                    f"{self.home.folder(self.key)}. Going on without it.",
                )
        except LocksUnsupported as error:
            warn_once(
                f"cache-no-flock:{self.home.root}",
                f"The file system of {self.home.root} (cache.dir) refuses flock: {error.strerror}. The cache works, "
                "but processes may compile the same kernel at once. Mount it with locking, or set redis.url.",
            )
        except OSError:
            pass  # writing will meet the same fault, and report it

    def unlock(self) -> None:
        lock, self._lock = self._lock, None
        if lock is not None:
            lock.release()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the lock for a block, and leave it as it was."""
        had_it = self._lock is not None
        try:
            self.lock()
            yield
        finally:
            if not had_it:
                self.unlock()

    # Writing

    def write(self, name: str, data: bytes) -> str:
        """Write one file of an entry that is not finished yet."""

        def action(store: Store) -> None:
            if not store.holds(self.key, name, data):  # a forced recompile mostly changes nothing, and need not queue
                self.lock()
                store.write(self.key, name, data)

        return self._anywhere(action).path(self.key, name)

    def save(self, entry: Entry) -> Store:
        with self.locked():
            return self._anywhere(lambda store: store.save(entry))

    def _anywhere(self, action: Callable[[Store], None]) -> Store:
        """Do `action` in the first folder where it works."""
        spares = places.spare_stores()
        first = error = self._home_error if self.target is self.home else None
        while True:
            if error is None:
                try:
                    if self._opened is not self.target:
                        self._pin, self._opened = self.target.open_folder(self.key), self.target
                    action(self.target)
                    break
                except OSError as fault:
                    first = first or fault
                    self.drop_unfinished()
            if (spare := next(spares, None)) is None:
                raise KnobError(
                    f"Cannot write to {self.home.root} (cache.dir) or to any temporary folder: {first}. "
                    "Triton needs one writable folder; free some space, or set cache.dir or TMPDIR."
                ) from first
            self.unlock()  # those who wait would gain nothing from a private folder
            self.target, error = spare, None
        if first is not None:
            places.warn_unusable("cache.dir", self.home.root, first)
        return self.target

    def drop_unfinished(self) -> None:
        opened, self._opened, self._pin = self._opened, None, None
        if opened is not None:
            opened.drop_unfinished(self.key)

    def close(self) -> None:
        self.unlock()
        self._pin = self._opened = None
