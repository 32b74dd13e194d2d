"""Lists and describes the entries of a cache folder."""

from __future__ import annotations

import fnmatch
import os
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import NamedTuple

from knobs.backends.cache.adopt import ELF_SUFFIXES, TEXT_SUFFIXES
from knobs.backends.cache.entry import (
    GROUP,
    INDUCTOR,
    MANIFEST_PREFIXES,
    MAX_MANIFEST_SIZE,
    NOTE,
    SINGLE,
    Damaged,
    Entry,
    is_kernel,
    is_key,
    parse_json,
)
from knobs.backends.cache.local.store import STOCK_SCRATCH, Store
from knobs.backends.disk import files
from knobs.backends.kernels import targets

ANY_TARGET = "any"
"""The target of an entry that does not say which target needs it, so that every selection keeps it."""
_NOTE = "ingredients"
_STOCK_SINGLES = (".so", ".autotune.json")
_TRITON_SUFFIXES = (*TEXT_SUFFIXES, *ELF_SUFFIXES, *_STOCK_SINGLES)


class Item(NamedTuple):
    """One key folder."""

    last_use: float
    key: str
    size: int
    manifest_name: str
    """Its main manifest, present or (for a single file of stock Triton's) to be. Empty if it is unfinished."""


def keys(root: str) -> Iterator[str]:
    """Yield the names under `root` that look like keys and are real folders."""
    with suppress(FileNotFoundError), os.scandir(root) as listing:
        for child in listing:
            if is_key(child.name) and child.is_dir(follow_symlinks=False):
                yield child.name


def scan(root: str) -> Iterator[Item]:
    """Yield every recognisable entry under `root`, in no order."""
    for key in keys(root):
        item = inspect(root, key)
        if item is not None:
            yield item


def inspect(root: str, key: str) -> Item | None:
    """Describe a key folder. Return None if it is gone, or holds something that Triton would not have put there."""
    folder, size, names = f"{root}/{key}", 0, []
    try:
        last_use = os.lstat(folder).st_mtime
        with os.scandir(folder) as listing:
            for child in listing:
                if not child.is_dir(follow_symlinks=False):
                    size += child.stat(follow_symlinks=False).st_size
                    names.append(child.name)
                elif not child.name.startswith(STOCK_SCRATCH):
                    return None
    except OSError:
        return None
    manifests = _manifests_among(names)
    if manifests:
        return Item(last_use, key, size, manifests[0])
    stems = {os.path.splitext(name)[0] + ".json" for name in names if name.endswith(_TRITON_SUFFIXES)}
    if all(name.endswith(_TRITON_SUFFIXES) or name in stems or name.startswith(NOTE) for name in names):
        return Item(last_use, key, size, "")
    return None


def _manifests_among(names: list[str]) -> list[str]:
    """Return the manifests among a folder's files, or those that stock Triton's single files would have."""
    manifests = sorted(name for name in names if name.startswith(MANIFEST_PREFIXES))
    if manifests:
        return manifests
    return sorted(SINGLE + name for name in names) if all(name.endswith(_STOCK_SINGLES) for name in names) else []


def load_all(store: Store, key: str) -> list[Entry]:
    """Return every entry of a key, checked, with its notes. Raises `Damaged` or `OSError`."""
    names = [name for name in files.names_in(store.folder(key)) if not name.startswith(STOCK_SCRATCH)]
    entries = [store.load(key, manifest, notes=True) for manifest in _manifests_among(names)]
    return [entry for entry in entries if entry is not None]


class Label(NamedTuple):
    """What an entry is listed and selected by."""

    kind: str
    """`kernel`, `file` or `unfinished`."""
    name: str
    target: str


class Wanted(NamedTuple):
    """What a command's `--name` and `--target` select, in a folder or on a server."""

    pattern: str | None = None
    targets: Collection[str] = ()

    def has_name(self, name: str) -> bool:
        return self.pattern is None or fnmatch.fnmatchcase(name, self.pattern)

    def has(self, label: Label) -> bool:
        """Return whether an entry is selected. One that serves any target passes every `--target`."""
        serves_all = label.target == ANY_TARGET or label.name.endswith(".module")
        return self.has_name(label.name) and (not self.targets or serves_all or label.target in self.targets)


def describe(store: Store, item: Item) -> Label:
    """Return the label of a key folder, without checking its files."""
    about = b""
    if item.manifest_name.startswith(INDUCTOR):
        about = store.notes(item.key, item.manifest_name).get(_NOTE, b"")
    elif is_kernel(item.manifest_name):
        with suppress(Damaged, OSError):
            about = store.read(item.key, item.manifest_name.removeprefix(GROUP), MAX_MANIFEST_SIZE)
    return label_of(item.manifest_name, about)


def describe_entry(entry: Entry) -> Label:
    """Return the label of an entry in memory."""
    about = (
        entry.files.get(entry.manifest_name.removeprefix(GROUP))
        if is_kernel(entry.manifest_name)
        else entry.notes.get(_NOTE)
    )
    return label_of(entry.manifest_name, about or b"")


def label_of(manifest: str, about: bytes = b"") -> Label:
    """Return the label of the entry with this manifest name.

    `about` is a kernel's metadata, which has its target, or the note that has a graph's name and target.
    """
    name = manifest.removeprefix(GROUP).removeprefix(SINGLE)
    if manifest.startswith(INDUCTOR):
        with suppress(Damaged, LookupError, TypeError, AttributeError):
            made_of = parse_json(about, name)
            return Label("file", str(made_of["kernel"]), made_of["system"]["target"].split()[0])
        return Label("file", name, ANY_TARGET)
    if is_kernel(manifest):
        target = "?"
        with suppress(Damaged, KeyError, TypeError):
            stated = parse_json(about, name)["target"]
            target = targets.name_of(stated["backend"], stated["arch"])
        return Label("kernel", name.removesuffix(".json"), target)
    return Label("file" if manifest else "unfinished", name, "")
