"""One cache folder: stock Triton's key folders, and our own state beside them in `.knobs`."""

from __future__ import annotations

import errno
import functools
import os
import time
from contextlib import suppress

from knobs.backends.cache.entry import (
    GROUP,
    MANIFEST_PREFIXES,
    MAX_MANIFEST_SIZE,
    SINGLE,
    Damaged,
    Entry,
    Manifest,
    is_key,
)
from knobs.backends.disk import files, logs
from knobs.backends.disk.deadlines import attempts
from knobs.backends.disk.locks import EntryLock, Lock
from knobs.core.errors import warn_once

STATE = ".knobs"
OWNER = "owner"
STOCK_SCRATCH = "tmp.pid_"
KEPT_DAMAGED = 16
MAX_STATE_SIZE = 1 << 20
BRIEF_WAIT = 0.25
"""Seconds to wait for a lock that only keeps writers tidy, and saves no compile."""
DAY = 86400.0


class Store:
    """Reads and writes entries under `root`. Faults of the file system come out as `OSError`."""

    __slots__ = ("root",)

    def __init__(self, root: str) -> None:
        self.root = root

    def folder(self, key: str) -> str:
        return f"{self.root}/{key}"

    def path(self, key: str, name: str) -> str:
        return f"{self.root}/{key}/{name}"

    def state(self, name: str) -> str:
        """Return the path of one of our own files beside the entries."""
        return f"{self.root}/{STATE}/{name}"

    def lock(self, name: str) -> Lock:
        """Return the lock of this name, such as a key, without taking it."""
        return Lock(self.state(f"locks/{name}"))

    def read_state(self, name: str) -> bytes:
        """Return a state file's bytes, or none if it cannot be read."""
        return files.read_or_empty(self.state(name), MAX_STATE_SIZE)

    def take_state(self, name: str) -> bytes:
        """Return the bytes of a log among the state files, and remove the log."""
        return logs.take(self.state(name), self.state("tmp"), MAX_STATE_SIZE)

    def write_state(self, name: str, data: bytes) -> None:
        """Replace one of our own files beside the entries, in one step."""
        os.makedirs(os.path.dirname(self.state(name)), exist_ok=True)
        files.write_file(self.state(name), data, self.state("tmp"))

    # Reading

    def pin(self, key: str) -> EntryLock | None:
        """Return a lock that keeps the key's folder from being evicted, or None if there is no such folder."""
        try:
            pin = EntryLock(self.folder(key))
            if not pin.held:  # an evictor has it for one rename
                for _ in attempts(time.monotonic() + BRIEF_WAIT):
                    pin = EntryLock(self.folder(key))
                    if pin.held:
                        break
        except FileNotFoundError:
            return None
        return pin

    def read(self, key: str, name: str, limit: int = files.MAX_FILE_SIZE) -> bytes:
        """Return the bytes of one of a key's files, unchecked. Raises `Damaged` if it is no plain file or too long."""
        try:
            return files.read_file(f"{self.root}/{key}/{name}", limit)
        except files.NotPlainFile as error:
            raise Damaged(str(error)) from None

    def manifest_names(self, key: str) -> list[str]:
        """Return the names of the key's manifests."""
        return sorted(name for name in files.names_in(self.folder(key)) if name.startswith(MANIFEST_PREFIXES))

    def manifest(self, key: str, name: str) -> Manifest | None:
        """Return the key's manifest of this name, or None if there is none. Raises `Damaged`."""
        try:
            return Manifest(key, name, self.read(key, name, MAX_MANIFEST_SIZE))
        except FileNotFoundError:
            return None

    def notes(self, key: str, manifest_name: str) -> dict[str, bytes]:
        """Return those of an entry's notes that are intact."""
        with suppress(Damaged, OSError):
            manifest = self.manifest(key, manifest_name)
            if manifest:
                return manifest.read_notes(functools.partial(self.read, key))
        return {}

    def load(self, key: str, manifest_name: str, *, notes: bool = False) -> Entry | None:
        """Return the checked entry, or None if there is none. Raises `Damaged`."""
        manifest = self.manifest(key, manifest_name)
        if manifest is None and not manifest_name.startswith(SINGLE):
            return None
        try:
            if manifest:
                entry: Entry | None = manifest.load(functools.partial(self.read, key), notes=notes)
            else:
                entry = self._load_without_manifest(key, manifest_name)
            if entry is not None and not entry.vouched:
                from knobs.backends.cache.adopt import check_unvouched

                check_unvouched(entry)
            return entry
        except Damaged:
            if manifest and not os.path.lexists(self.path(key, manifest_name)):  # withdrawn or evicted while we read
                return None
            raise

    def _load_without_manifest(self, key: str, manifest_name: str) -> Entry | None:
        """Return the entry of a file that has no manifest of its own: a member of a group, or stock Triton's."""
        name = manifest_name.removeprefix(SINGLE)
        for other in self.manifest_names(key):
            if other.startswith(GROUP):
                group = self.manifest(key, other)
                if group and name in group.digests:
                    return self.load(key, other)
        try:
            entry = Entry(key, manifest_name, {name: self.read(key, name)})
        except FileNotFoundError:
            return None
        entry.vouched = False
        return entry

    def holds(self, key: str, name: str, data: bytes) -> bool:
        """Return whether the key's folder has this file with exactly these bytes."""
        try:
            return files.read_file(self.path(key, name), len(data)) == data
        except OSError:
            return False

    # Writing

    def open_folder(self, key: str) -> EntryLock:
        """Make the key's folder. Return a lock that keeps it from being evicted."""
        folder = self.folder(key)
        if os.path.islink(folder):  # writing through it would leave the cache
            os.unlink(folder)
        for _ in range(8):
            with suppress(FileExistsError, FileNotFoundError):  # a prune came in between
                os.makedirs(folder, exist_ok=True)
            pin = self.pin(key)
            if pin is not None:
                return pin
        raise OSError(errno.ENOENT, os.strerror(errno.ENOENT), folder)

    def write(self, key: str, name: str, data: bytes) -> None:
        """Write one file. A manifest that vouched for other bytes goes first, so a crash leaves no false manifest."""
        if self.holds(key, name, data):
            return
        path = self.path(key, name)
        if os.path.lexists(path) and not name.startswith(MANIFEST_PREFIXES):
            for manifest_name in self.manifest_names(key):
                with suppress(Damaged, FileNotFoundError):
                    manifest = self.manifest(key, manifest_name)
                    if manifest and name in manifest.digests:
                        os.unlink(self.path(key, manifest_name))
        try:
            self._replace(key, name, data)
        except FileNotFoundError:  # someone deleted the folder under us
            self.open_folder(key)
            self._replace(key, name, data)

    def _replace(self, key: str, name: str, data: bytes) -> None:
        """Replace one of a key's files in one step. If `.knobs` cannot be written, go around it and warn once."""
        try:
            files.write_file(self.path(key, name), data, self.state("tmp"))
        except PermissionError:
            # Whoever came first owns our state. Stock Triton can still write here, from inside the key's folder.
            scratch = self.path(key, STOCK_SCRATCH + files.unique_name())
            try:
                files.write_file(self.path(key, name), data, scratch)
            finally:
                files.delete(scratch)
            state = f"{self.root}/{STATE}"
            warn_once(
                f"cache-state:{self.root}",
                f"This user cannot write to {state}. The cache works, but without locks, limits or counters. "
                f"Have its owner run `chmod -R a+rwX {state}`, or use a cache.dir of your own.",
            )

    def save(self, entry: Entry) -> None:
        """Publish an entry, writing whatever of it the folder does not hold yet. The manifest comes last."""
        with suppress(Damaged):
            self.manifest(entry.key, entry.manifest_name)  # refuses a newer format
        for name, data in entry.contents(self.folder(entry.key)).items():
            self.write(entry.key, name, data)
        if entry.manifest_name.startswith(GROUP):
            for name in entry.files:
                with suppress(OSError):
                    os.unlink(self.path(entry.key, SINGLE + name))

    def touch(self, key: str) -> None:
        """Mark the entry as used now. Its last use is its folder's modification time."""
        with suppress(OSError):
            os.utime(self.folder(key))

    # Removing

    def evict(self, key: str) -> bool:
        """Remove the key's folder in one step, unless it is in use. Return whether it was removed."""
        try:
            pin = EntryLock(self.folder(key), exclusive=True)
            if not pin.held:
                return False
            try:
                doomed = self._move(key, "tmp", files.unique_name())
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EXDEV, errno.EACCES):
                    raise
                doomed = self._withdraw(key)
        except OSError:
            return False
        files.delete(doomed)
        return True

    def set_aside(self, key: str) -> None:
        """Move a damaged entry to `.knobs/damaged`, which keeps the latest few, or delete it if that fails.

        Raises `OSError` for a folder that may be no entry at all.
        """
        if not is_key(key) and not self.manifest_names(key):
            raise OSError(errno.EEXIST, f"{key} is not recognisably a cache entry, so it stays")
        try:
            os.utime(self._move(key, "damaged", f"{key[:200]}.{os.urandom(4).hex()}"), follow_symlinks=False)
        except FileNotFoundError:
            return
        except OSError:
            files.delete(self._withdraw(key))
        files.keep_newest(self.state("damaged"), KEPT_DAMAGED)

    def drop_unfinished(self, key: str) -> None:
        """Remove what a compile wrote before it failed or died."""
        if not is_key(key):  # it could be anybody's folder
            with suppress(OSError):
                os.rmdir(self.folder(key))
        elif not self.manifest_names(key) and not os.path.islink(self.folder(key)):
            self.evict(key)

    def sweep(self) -> None:
        """Remove the temporary files, locks and half-written entries of dead processes. Never lists the entries."""
        for name in files.names_in(self.state("tmp")):
            path = self.state(f"tmp/{name}")
            idle = files.age(path)
            if files.is_abandoned(name, idle) or idle > DAY:  # the latter: busy once, or its pid is reused
                files.delete(path)
        for name in files.names_in(self.state("locks")):
            lock = self.lock(name)
            try:
                with suppress(OSError):
                    # A lock file that nobody holds marks the key that its holder died on.
                    if not lock.held_by_this_thread() and lock.acquire() and is_key(name):
                        self.drop_unfinished(name)
            finally:
                lock.release()

    def _move(self, key: str, subfolder: str, name: str) -> str:
        """Move the key's folder into a folder of our state, and return its new path."""
        os.makedirs(self.state(subfolder), exist_ok=True)
        target = self.state(f"{subfolder}/{name}")
        os.rename(self.folder(key), target)
        return target

    def _withdraw(self, key: str) -> str:
        """Delete the key's manifests, which ends its entries, and return the path of its folder.

        This is for a folder that cannot move: on a full disk, or in the lower part of an overlay mount.
        """
        if not os.path.islink(self.folder(key)):
            for name in self.manifest_names(key):
                os.unlink(self.path(key, name))
        return self.folder(key)
