"""Keeps the latest compiles of a cache folder: one appended line each, in two files of bounded size.

A full file replaces the older one. The format's version is in the file names, so releases never write to each other's.
"""

from __future__ import annotations

import glob
import heapq
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from knobs.backends.cache.local import places
from knobs.backends.cache.local.places import state_dir
from knobs.backends.cache.local.store import OWNER, STATE
from knobs.backends.disk import files, logs
from knobs.backends.why import shared
from knobs.backends.why.changes import Change
from knobs.backends.why.ingredients import Ingredients

FILE_SIZE = 2 << 20
_MAX_DAMAGED = 10_000
_NEWER, _OLDER = "why/history-v1.jsonl", "why/history-v1.older.jsonl"

COMPILED, FAILED, REFUSED = "compiled", "failed", "refused"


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
    line = json.dumps({**event._asdict(), "ingredients": event.ingredients.to_json()}).encode()
    if len(line) > FILE_SIZE // 8:
        return
    if event.outcome == COMPILED:
        shared.add({event.key: event.ingredients})
    newer = os.path.join(state_dir(), _NEWER)
    with suppress(OSError):
        if logs.append(newer, b"\n" + line) > FILE_SIZE:  # The break comes first, so that a cut line spoils no other.
            logs.rotate(newer, os.path.join(state_dir(), _OLDER), FILE_SIZE)


def events(kernel: str | None = None, key: str | None = None, *, folder: str | None = None) -> Iterator[Event]:
    """Yield all events, or those of a kernel or of one of its keys, newest first. Damaged lines are passed over."""
    leading = {field: text for field, text in (("kernel", kernel), ("key", key)) if text}
    start = b"\n" + json.dumps(leading)[:-1].encode()
    for name in (_NEWER, _OLDER):
        data = files.read_or_empty(os.path.join(folder or state_dir(), name), 4 * FILE_SIZE)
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
    """Return the events of all processes that use this cache, newest first.

    They come from `cache.dir`, the folders to which programs moved it, and their `cache.per_process` folders.
    """
    folders = []
    for store in places.with_destinations():
        marks = glob.glob(f"{glob.escape(store.root)}_[0-9]*/{STATE}/{OWNER}")
        folders += [os.path.join(store.root, STATE), *map(os.path.dirname, marks)]
    histories = [events(folder=folder) for folder in dict.fromkeys(folders)]
    return list(heapq.merge(*histories, key=lambda event: -event.time))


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
