"""Keeps the latest compiles of a cache folder, and offers the `Log` in which tunings and recompiles are kept too."""

from __future__ import annotations

import glob
import heapq
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar, get_origin, get_type_hints

from knobs.backends.cache.local import cache_folders
from knobs.backends.cache.local.cache_folders import state_dir
from knobs.backends.cache.local.store import OWNER, STATE
from knobs.backends.disk import files, logs
from knobs.backends.why import shared
from knobs.backends.why.changes import Change
from knobs.backends.why.ingredients import Ingredients, is_table

FILE_SIZE = 2 << 20
_MAX_DAMAGED = 10_000

COMPILED, TUNED, FAILED, REFUSED, STOPPED = "compiled", "tuned", "failed", "refused", "stopped"

Record = TypeVar("Record", bound=tuple[Any, ...])


class Log:
    """Records of one kind, an appended line of JSON each, in two files of bounded size.

    A full file replaces the older one. `name` has the format's version, so releases never write to each other's files.
    """

    def __init__(self, name: str) -> None:
        self._newer, self._older = f"why/{name}.jsonl", f"why/{name}.older.jsonl"

    def append(self, record: Mapping[str, Any]) -> bool:
        """Add a record. Return `False` if it is too long. A fault of the disk raises nothing."""
        line = json.dumps(record).encode()
        if len(line) > FILE_SIZE // 8:
            return False
        newer = os.path.join(state_dir(), self._newer)
        with suppress(OSError):
            if logs.append(newer, b"\n" + line) > FILE_SIZE:  # The break comes first, so a cut line spoils no other.
                logs.rotate(newer, os.path.join(state_dir(), self._older), FILE_SIZE)
        return True

    def contents(self, folder: str) -> Iterator[bytes]:
        """Yield the content of the newer file in a state folder, and then that of the older."""
        for name in (self._newer, self._older):
            yield files.read_or_empty(os.path.join(folder, name), 4 * FILE_SIZE)

    def read_all(self, kind: type[Record]) -> list[Record]:
        """Return the records of all processes as named tuples, newest first. Damaged lines are passed over."""
        types = get_type_hints(kind)
        found: list[dict[str, Any]] = []
        for folder in _state_folders():
            for data in self.contents(folder):
                found += filter(None, (_fields(line, types) for line in reversed(data.splitlines())))
        return [kind(**fields) for fields in sorted(found, key=lambda fields: -fields["time"])]


def _fields(line: bytes, types: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return the fields of a record, or `None` unless each is there with its type."""
    with suppress(ValueError, TypeError, KeyError, RecursionError):
        raw = json.loads(line)
        if all(_has_type(raw[name], kind) for name, kind in types.items()):
            return {name: raw[name] for name in types}
    return None


def _has_type(value: Any, kind: Any) -> bool:
    if get_origin(kind) is dict:
        return is_table(value)
    if kind is float:
        return type(value) in (int, float) and 0 <= value < 1e11
    return type(value) is kind


_COMPILES = Log("history-v1")


class Event(NamedTuple):
    """One compile, or one attempt. `against` is the key of the entry that `changes` start from."""

    kernel: str
    key: str
    time: float
    seconds: float
    outcome: str
    against: str | None
    changes: list[Change]
    ingredients: Ingredients


def append(event: Event) -> None:
    """Add an event to the history. A file that cannot be written raises nothing, since it must not stop a job."""
    fits = _COMPILES.append({**event._asdict(), "ingredients": event.ingredients.to_json()})
    if fits and event.outcome == COMPILED:
        shared.add({event.key: event.ingredients})


def events(kernel: str | None = None, key: str | None = None, *, folder: str | None = None) -> Iterator[Event]:
    """Yield all events, or those of a kernel or of one of its keys, newest first. Damaged lines are passed over."""
    leading = {field: text for field, text in (("kernel", kernel), ("key", key)) if text}
    start = b"\n" + json.dumps(leading)[:-1].encode()
    for data in _COMPILES.contents(folder or state_dir()):
        at, damaged = data.rfind(start), 0
        while at >= 0 and damaged < _MAX_DAMAGED:
            end = data.find(b"\n", at + 1)
            line = data[at : end if end >= 0 else None]
            event = _parse(line) if len(line) <= FILE_SIZE // 8 + 1 else None
            if event:
                yield event
            else:
                damaged += 1
            at = data.rfind(start, 0, at)


def of_all_processes() -> list[Event]:
    """Return the events of all processes that use this cache, newest first."""
    histories = [events(folder=folder) for folder in _state_folders()]
    return list(heapq.merge(*histories, key=lambda event: -event.time))


def _state_folders() -> list[str]:
    """Return the state folders of `cache.dir`, of where programs moved it, and of their `cache.per_process` folders."""
    folders = []
    for store in cache_folders.with_destinations():
        marks = glob.glob(f"{glob.escape(store.root)}_[0-9]*/{STATE}/{OWNER}")
        folders += [os.path.join(store.root, STATE), *map(os.path.dirname, marks)]
    return list(dict.fromkeys(folders))


def _parse(line: bytes) -> Event | None:
    """Return the event on a line, or `None` if the line is damaged."""
    with suppress(ValueError, TypeError, KeyError, OverflowError, RecursionError):
        raw = json.loads(line)
        changes = [Change(*(None if part is None else str(part) for part in change)) for change in raw["changes"]]  # type: ignore[arg-type]
        numbers = float(raw["time"]), float(raw["seconds"])
        found = Ingredients.from_json(raw["ingredients"])
        if found and all(0 <= number < 1e11 for number in numbers):
            return Event(found.kernel, str(raw["key"]), *numbers, str(raw["outcome"]), raw["against"], changes, found)
    return None
