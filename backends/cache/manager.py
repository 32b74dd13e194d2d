"""The cache manager that Triton calls."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from knobs.backends.cache import counters, files, misses, places, serving
from knobs.backends.cache.entry import GROUP, RESERVED, SINGLE, Damaged, Entry, check_key, check_name, is_kernel, key_of
from knobs.backends.cache.plain import PlainFolder
from knobs.backends.cache.slot import Slot
from knobs.core.errors import KnobError
from knobs.namespaces import cache, redis

if TYPE_CHECKING:
    from knobs.backends.cache.remote import Lease, Tier


class CacheManager:
    """Triton recognises a manager by a base class of this name. Having our own spares us importing Triton."""


class FileCacheManager(CacheManager):
    """Triton's cache manager interface, with digests, one compile for all, layers, limits and a remote tier.

    A `get_group` that misses returns with the key's lock held. `put_group` releases it; so do `abort`, the end of a
    `with` block, and the end of the manager. While the manager lives, its entry is not evicted.
    """

    def __init__(self, key: str, override: bool = False, dump: bool = False) -> None:
        self.key = check_key(key)
        self._plain = PlainFolder("dump_dir" if dump else "override_dir", key) if dump or override else None
        self._written: dict[str, bytes] = {}
        self._lent: set[str] = set()
        self._notes: dict[str, bytes] = {}
        self._group_since: float | None = None
        self._hit: str | None = None
        self._lease: Lease | None = None
        self._slot = Slot(key, places.own_store())
        serving.at_end(self._end)

    @property
    def cache_dir(self) -> str:
        """The key's folder. It exists only once something was put."""
        return self._plain.folder if self._plain else self._slot.target.folder(self.key)

    def has_file(self, filename: str) -> bool:
        return self.get_file(filename) is not None

    def get_file(self, filename: str) -> str | None:
        """The path of a checked file, or None. A miss takes no lock."""
        if isinstance(filename, str) and filename.startswith(RESERVED):
            path = os.path.join(self.cache_dir, filename)
            return path if filename in files.names_in(self.cache_dir) else None
        check_name(filename)
        if self._plain:
            return self._plain.get_file(filename)
        if self._group_since is not None and filename in self._written:
            # Triton rewrites such a file in place for USE_IR_LOC, so its digest is taken at the end.
            self._lent.add(filename)
            return self._slot.write(filename, self._written[filename])
        record = SINGLE + filename
        entry = self._slot.find(record)
        if entry is None and (tier := _remote_tier()) is not None:
            entry = self._keep_fetched(tier.fetch(self.key, record))
        return None if entry is None else self._slot.source.path(self.key, filename)

    def put(self, data: Any, filename: str, binary: bool = True) -> str:
        """Store bytes, or the text of anything else, and return its path."""
        check_name(filename)
        content = bytes(data) if isinstance(data, bytes | bytearray | memoryview) else str(data).encode()
        if self._plain:
            return self._plain.put(content, filename)
        self._written[filename] = content
        self._lent.discard(filename)
        if self._group_since is not None:
            self._inherit_notes()
            return self._slot.write(filename, content)
        return self._publish(Entry(self.key, SINGLE + filename, {filename: content}))[filename]

    def get_group(self, filename: str) -> dict[str, str] | None:
        """The paths of a checked group. None means that the caller is the one to make it."""
        record = GROUP + check_name(filename)
        if self._plain:
            return self._plain.get_group(record)
        slot = self._slot
        try:
            entry = slot.find(record) or self._wait_for(record)
            self._group_since = time.monotonic()
            if entry is None:
                if is_kernel(record):
                    self._report_miss(filename)
                return None
        except BaseException:
            self._release()
            raise
        self._release()
        self._hit = record
        if is_kernel(record):
            counters.count(slot.home, "hit", slot.tier, entry.seconds)
        return serving.serve(slot.source.folder(self.key), entry.files)

    def put_group(self, filename: str, group: dict[str, str]) -> str:
        """Publish files as one entry. The paths in `group` are corrected if the files had to move."""
        record = GROUP + check_name(filename)
        if self._plain:
            return self._plain.put_group(record, group)
        try:
            members = {check_name(name): self._content(name, path) for name, path in group.items()}
            seconds = 0.0 if self._group_since is None else time.monotonic() - self._group_since
            group.update(self._publish(Entry(self.key, record, members, self._notes, seconds)))
        finally:
            self._release()
        self._group_since = None
        self._written.clear()
        return self._slot.target.path(self.key, record)

    def abort(self) -> None:
        """Give up an unfinished group: remove its files, and let the next in line make it."""
        if self._group_since is not None and self._written:
            self._slot.drop_unfinished()
        self._group_since = None
        self._written.clear()
        self._release()

    def __enter__(self) -> FileCacheManager:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self._end(kind is not None)

    def __del__(self) -> None:
        if hasattr(self, "_slot"):
            self._release()

    def _end(self, failed: bool) -> None:
        if failed:
            self.abort()
        self._release()
        self._slot.close()

    def _release(self) -> None:
        lease, self._lease = self._lease, None
        if lease is not None:
            lease.release()
        self._slot.unlock()

    def _wait_for(self, record: str) -> Entry | None:
        """Queue behind this machine's processes, then behind other machines, unless one of them delivers."""
        entry = self._slot.wait_for(record)
        if entry is None and (tier := _remote_tier()) is not None:
            entry = tier.fetch(self.key, record)
            if entry is None and self._lease is None:
                entry, self._lease = tier.fetch_or_lease(self.key, record, self._slot.deadline)
            entry = self._keep_fetched(entry)
        return entry

    def _keep_fetched(self, entry: Entry | None) -> Entry | None:
        if entry is not None:
            slot = self._slot
            slot.source, slot.tier = slot.save(entry), "remote"
            self._tidy(entry)
        return entry

    def _report_miss(self, filename: str) -> None:
        home = self._slot.home
        miss = misses.Miss(self.key, filename, self._slot.fault or misses.why_gone(home, self.key))
        try:
            for listener in tuple(misses.listeners):
                listener(miss)
        finally:
            counters.count(home, "miss", miss.reason)
        self._notes = {check_name(name): note for name, note in miss.notes.items()}

    def _content(self, name: str, path: str) -> bytes:
        if name in self._written and name not in self._lent:
            return self._written[name]
        try:
            return files.read_file(path)
        except OSError as error:
            if name in self._written:
                return self._written[name]
            raise KnobError(f"Cannot add {path} to a cache group: {error}. Store it with put() first.") from error

    def _inherit_notes(self) -> None:
        """A forced recompile is no miss, so it keeps the notes of the entry that it replaces."""
        record, self._hit, source = self._hit, None, self._slot.source
        with suppress(Damaged, OSError):
            if record and (old := source.record(self.key, record)):
                self._notes = old.read_notes(source.reader(self.key))

    def _publish(self, entry: Entry) -> dict[str, str]:
        store = self._slot.save(entry)
        if self._group_since is not None:
            self._slot.unlock()  # this machine's waiters need not wait for the upload
        if (tier := _remote_tier()) is not None:
            tier.publish(entry)
        self._release()
        self._tidy(entry)
        return serving.serve(store.folder(self.key), entry.files)

    def _tidy(self, entry: Entry) -> None:
        from knobs.backends.cache.limits import after_store

        if self._slot.target is self._slot.home:
            after_store(self._slot.home, entry)


def _remote_tier() -> Tier | None:
    if cache.remote_manager_class is None and not redis.url:
        return None  # and its modules stay unloaded
    from knobs.backends.cache.remote import tier

    return tier()


def manager_for(hex_digest: str) -> Any:
    """A manager for a hash: of the class that the user chose, or else ours."""
    return (cache.manager_class or FileCacheManager)(key_of(hex_digest))
