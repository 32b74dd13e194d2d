"""The cache manager that Triton calls. It adapts Triton's protocol to `Storage`."""

from __future__ import annotations

import os
import sys
import time
from typing import Any

from knobs.backends import log
from knobs.backends.cache.entry import (
    CONFIRMED,
    GROUP,
    RESERVED,
    SINGLE,
    STOCK,
    UNCONFIRMED,
    Entry,
    check_key,
    check_name,
    is_kernel,
    key_of,
)
from knobs.backends.cache.local import cache_folders, counters, removals
from knobs.backends.cache.local.home import Home
from knobs.backends.cache.local.items import EntryItem
from knobs.backends.cache.local.plain import PlainFolder
from knobs.backends.cache.storage import Storage
from knobs.backends.cache.trust import Judge
from knobs.backends.disk import files
from knobs.backends.kernels import compiling, replacements
from knobs.backends.kernels.compiling import Reach
from knobs.backends.kernels.source_key import SourceKey
from knobs.core.errors import KnobError
from knobs.namespaces import cache, compilation


class CacheManager:
    """A base class with the name by which Triton recognises a manager. Having our own spares us importing Triton."""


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
        self._found: EntryItem | None = None
        self._origin = UNCONFIRMED
        self._config = cache_folders.config()
        self._home = Home(key, self._config)
        self._storage = Storage(self._home, self._config)
        call = compiling.current.get()
        if call is not None:
            call.clean_ups.append(self._end)

    @property
    def cache_dir(self) -> str:
        """The key's folder. It exists only once something was put."""
        return self._plain.folder if self._plain else self._home.target.folder(self.key)

    def has_file(self, filename: str) -> bool:
        return self.get_file(filename) is not None

    def get_file(self, filename: str) -> str | None:
        """Return the path of a checked file, or None. A miss takes no lock."""
        if isinstance(filename, str) and filename.startswith(RESERVED):
            path = os.path.join(self.cache_dir, filename)
            return path if filename in files.names_in(self.cache_dir) else None
        check_name(filename)
        if self._plain:
            return self._plain.get_file(filename)
        if self._group_since is not None and filename in self._written:
            # Triton rewrites such a file in place for USE_IR_LOC, so its digest is taken at the end.
            self._lent.add(filename)
            return self._home.write(filename, self._written[filename])
        item = EntryItem(self.key, SINGLE + filename)
        if self._storage.get(item) is None:
            return None
        self._found = item
        return item.store.path(self.key, filename)

    def put(self, data: Any, filename: str, binary: bool = True) -> str:
        """Store bytes, or the text of anything else, and return its path."""
        check_name(filename)
        content = bytes(data) if isinstance(data, bytes | bytearray | memoryview) else str(data).encode()
        if self._plain:
            return self._plain.put(content, filename)
        if self._group_since is not None and not self._written and self._found:
            # A forced recompile is no miss, so it keeps the notes of the entry that it replaces.
            self._notes = self._found.store.notes(self.key, self._found.manifest_name) or self._notes
        self._written[filename] = content
        self._lent.discard(filename)
        if self._group_since is not None:
            return self._home.write(filename, content)
        return self._publish(Entry(self.key, SINGLE + filename, {filename: content}))[filename]

    def get_group(self, filename: str) -> dict[str, str] | None:
        """Return the paths of a checked group. None means that the caller is the one to make it."""
        return self._get_group(filename, Reach.COMPILE)

    def look_in_folders(self, filename: str) -> dict[str, str] | None:
        """Return what `get_group` would, but ask no server, and neither take nor wait for the key's lock."""
        return self._get_group(filename, Reach.FOLDERS)

    def _get_group(self, filename: str, reach: Reach) -> dict[str, str] | None:
        """Look a group up as far as `reach` goes, or as the running compile's does, and count the hit or miss.

        After a miss under `Reach.COMPILE`, the key's lock stays held.
        """
        manifest = GROUP + check_name(filename)
        if self._plain:
            return self._plain.get_group(manifest)
        call = self._compile()
        if call is None and is_kernel(manifest):
            call = self._unseen_compile()
        if call is None:
            judge = None
            item = EntryItem(self.key, manifest)
        else:
            judge = Judge(call, [layer.root for layer in self._config.layers])
            item = EntryItem(self.key, manifest, judge.objection)
            reach = call.reach
        storage = Storage(self._home, self._config, tuple) if reach is Reach.FOLDERS else self._storage
        try:
            entry = storage.get(item, claim=reach is Reach.COMPILE)
            self._group_since = time.monotonic()
            if entry is None:
                if is_kernel(manifest) and reach is Reach.COMPILE:
                    self._report_miss(filename, item.fault)
                return None
        except BaseException:
            self._release()
            raise
        self._release()
        self._found = item
        if judge is not None and judge.confirmed is entry:
            if storage.found_in is self._home:
                self._home.note_origin(entry, item.store)
            else:
                storage.found_in.put(item, entry)
        if is_kernel(manifest):
            counters.count(self._config.home, "hit", storage.found_in.label, entry.seconds)
        return _serve(item.store.folder(self.key), entry.files)

    def put_group(self, filename: str, group: dict[str, str]) -> str:
        """Publish files as one entry. The paths in `group` are corrected if the files had to move."""
        manifest = GROUP + check_name(filename)
        if self._plain:
            return self._plain.put_group(manifest, group)
        try:
            members = {check_name(name): self._content(name, path) for name, path in group.items()}
            seconds = 0.0 if self._group_since is None else time.monotonic() - self._group_since
            if is_kernel(manifest):
                counters.add("seconds compiling", seconds)
            entry, call = Entry(self.key, manifest, members, self._notes, seconds), self._compile()
            entry.origin = CONFIRMED if call is not None and call.is_live else self._origin
            group.update(self._publish(entry))
        finally:
            self._release()
        self._group_since = None
        self._written.clear()
        return self._home.target.path(self.key, manifest)

    def abort(self) -> None:
        """Give up an unfinished group: remove its files, and let the next in line make it."""
        if self._group_since is not None and self._written:
            self._home.drop_unfinished()
        self._group_since = None
        self._written.clear()
        self._release()

    def __enter__(self) -> FileCacheManager:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self._end(kind is not None)

    def __del__(self) -> None:
        if hasattr(self, "_storage"):
            self._release()

    def _compile(self) -> compiling.Compile | None:
        """Return the compile whose kernel has this manager's key, if this thread is in one."""
        call = compiling.current.get()
        return call if call is not None and call.hash and key_of(call.hash) == self.key else None

    def _unseen_compile(self) -> compiling.Compile | None:
        """Return the compile that calls `get_group`, in a program that uses only this manager and not the bridge.

        Triton's key may then say too little, so the entry has to be judged.
        """
        frame = sys._getframe(3)  # the caller of `get_group`
        if frame.f_globals.get("__name__") != "triton.compiler.compiler":
            return None
        src, target, options = (frame.f_locals[name] for name in ("src", "target", "options"))
        call = compiling.Compile(src, target, vars(options))
        if hasattr(src, "fn"):
            call.source = SourceKey(src, target, call.options)
            call.under_former_hash = not call.source.is_direct or bool(call.source.reads.unkeyed)
        if compilation.override or replacements.in_later_stages(target.backend):
            self._origin = STOCK
        return call

    def _end(self, failed: bool) -> None:
        """Release the locks and let the entry be evicted. If the work `failed`, first remove its unfinished files."""
        if failed:
            self.abort()
        self._release()
        self._home.close()
        self._found = None

    def _release(self) -> None:
        """Release the key's lock and any lease, so that those who wait for it go on."""
        self._storage.release()
        self._home.unlock()

    def _report_miss(self, filename: str, fault: str | None) -> None:
        """Count a miss and tell the listeners. Keep their notes for the entry that is about to be made."""
        miss = compiling.Miss(self.key, filename, fault or removals.why_gone(self._config.home, self.key))
        try:
            compiling.report(miss)
        finally:
            counters.count(self._config.home, "miss", miss.reason)
            log.info("%s is not in the cache: %s", filename.removesuffix(".json"), miss.reason)
        self._notes = {check_name(name): note for name, note in miss.notes.items()}

    def _content(self, name: str, path: str) -> bytes:
        """Return the bytes of a group's file: as they were put, unless Triton may have rewritten it."""
        if name in self._written and name not in self._lent:
            return self._written[name]
        try:
            return files.read_file(path)
        except OSError as error:
            if name in self._written:
                return self._written[name]
            raise KnobError(f"Cannot add {path} to a cache group: {error}. Store it with put() first.") from error

    def _publish(self, entry: Entry) -> dict[str, str]:
        """Store the entry in every tier, release the key's lock, and return the paths of its files."""
        item = EntryItem(self.key, entry.manifest_name)
        self._storage.put(item, entry)
        self._release()
        return _serve(item.store.folder(self.key), entry.files)


def _serve(folder: str, contents: dict[str, bytes]) -> dict[str, str]:
    """Return the paths of checked files. Until the compile ends, Triton reads them from memory."""
    paths = {name: f"{folder}/{name}" for name in contents}
    call = compiling.current.get()
    if call is not None:
        call.checked.update(zip(paths.values(), contents.values(), strict=True))
    return paths


def manager_for(hex_digest: str) -> Any:
    """Return a manager for a hash: of the class that the user chose, or else ours."""
    return (cache.manager_class or FileCacheManager)(key_of(hex_digest))
