"""What a cache folder holds, and whether it is whole."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from knobs.backends.cache.adopt import ELF_SUFFIXES, TEXT_SUFFIXES
from knobs.backends.cache.entry import (
    GROUP,
    INDUCTOR,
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


def _of_inductor(note: bytes, name: str) -> tuple[str, str]:
    with suppress(Damaged, LookupError, TypeError, AttributeError):
        made_of = parse_json(note, name)
        return str(made_of["kernel"]), made_of["system"]["target"].split()[0]
    return name, ANY_TARGET


def describe(store: Store, item: Item) -> tuple[str, str, str]:
    """An entry's kind ("kernel", "file" or "unfinished"), name and target, without checking it."""
    if not item.record:
        return "unfinished", "", ""
    name = item.record.removeprefix(GROUP).removeprefix(SINGLE)
    if item.record.startswith(INDUCTOR):
        return "file", *_of_inductor(store.notes(item.key, item.record).get("ingredients", b""), name)
    if not is_kernel(item.record):
        return "file", name, ANY_TARGET if name.endswith(".module") else ""
    try:
        label = target_in(store.read(item.key, name, 1 << 20))
    except (Damaged, OSError):
        label = "?"
    return "kernel", name.removesuffix(".json"), label


def target_in(metadata: bytes) -> str:
    """The name of the target in a kernel's metadata, or "?"."""
    try:
        target = parse_json(metadata, "the metadata")["target"]
        return targets.name_of(target["backend"], target["arch"])
    except (Damaged, KeyError, TypeError):
        return "?"
