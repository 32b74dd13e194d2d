"""What a cache folder holds, and whether it is whole."""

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
    MAX_RECORD_SIZE,
    NOTE,
    RECORDS,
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
"""Of an entry that does not say which target needs it, so that every selection keeps it."""
_NOTE = "ingredients"
_STOCK_SINGLES = (".so", ".autotune.json")
_TRITON_SUFFIXES = (*TEXT_SUFFIXES, *ELF_SUFFIXES, *_STOCK_SINGLES)


class Item(NamedTuple):
    """One key folder."""

    last_use: float
    key: str
    size: int
    record: str
    """Its main record, present or (for a single file of stock Triton's) to be. Empty if it is unfinished."""


def keys(root: str) -> Iterator[str]:
    """The names under `root` that look like keys and are real folders."""
    with suppress(FileNotFoundError), os.scandir(root) as listing:
        for child in listing:
            if is_key(child.name) and child.is_dir(follow_symlinks=False):
                yield child.name


def scan(root: str) -> Iterator[Item]:
    """Every recognisable entry under `root`, in no order."""
    return (item for key in keys(root) if (item := inspect(root, key)) is not None)


def inspect(root: str, key: str) -> Item | None:
    """Describe a key folder. None if it is gone, or holds something that Triton would not have put there."""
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
    if records := _records_among(names):
        return Item(last_use, key, size, records[0])
    stems = {os.path.splitext(name)[0] + ".json" for name in names if name.endswith(_TRITON_SUFFIXES)}
    if all(name.endswith(_TRITON_SUFFIXES) or name in stems or name.startswith(NOTE) for name in names):
        return Item(last_use, key, size, "")
    return None


def _records_among(names: list[str]) -> list[str]:
    if records := sorted(name for name in names if name.startswith(RECORDS)):
        return records
    return sorted(SINGLE + name for name in names) if all(name.endswith(_STOCK_SINGLES) for name in names) else []


def load_all(store: Store, key: str) -> list[Entry]:
    """Every entry of a key, checked, with its notes. Raises `Damaged` or `OSError`."""
    names = [name for name in files.names_in(store.folder(key)) if not name.startswith(STOCK_SCRATCH)]
    return [entry for record in _records_among(names) if (entry := store.load(key, record, notes=True))]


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
        serves_all = label.target == ANY_TARGET or label.name.endswith(".module")
        return self.has_name(label.name) and (not self.targets or serves_all or label.target in self.targets)


def describe(store: Store, item: Item) -> Label:
    """Nothing is checked."""
    about = b""
    if item.record.startswith(INDUCTOR):
        about = store.notes(item.key, item.record).get(_NOTE, b"")
    elif is_kernel(item.record):
        with suppress(Damaged, OSError):
            about = store.read(item.key, item.record.removeprefix(GROUP), MAX_RECORD_SIZE)
    return label_of(item.record, about)


def describe_entry(entry: Entry) -> Label:
    about = entry.files.get(entry.record.removeprefix(GROUP)) if is_kernel(entry.record) else entry.notes.get(_NOTE)
    return label_of(entry.record, about or b"")


def label_of(record: str, about: bytes = b"") -> Label:
    """`about` is a kernel's metadata, which has its target, or the note that has a graph's name and target."""
    name = record.removeprefix(GROUP).removeprefix(SINGLE)
    if record.startswith(INDUCTOR):
        with suppress(Damaged, LookupError, TypeError, AttributeError):
            made_of = parse_json(about, name)
            return Label("file", str(made_of["kernel"]), made_of["system"]["target"].split()[0])
        return Label("file", name, ANY_TARGET)
    if is_kernel(record):
        target = "?"
        with suppress(Damaged, KeyError, TypeError):
            stated = parse_json(about, name)["target"]
            target = targets.name_of(stated["backend"], stated["arch"])
        return Label("kernel", name.removesuffix(".json"), target)
    return Label("file" if record else "unfinished", name, "")
