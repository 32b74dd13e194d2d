"""Hits, misses, time and remote faults, counted for this process, for its folder and for `knobs run --summary`.

In a folder, each event is a line of a log, which is folded into a file of totals once it has grown.
The format's version is in the file names, so that releases never write to each other's.
"""

from __future__ import annotations

import json
import math
import os
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, Literal

from knobs.backends.cache.entry import Damaged, parse_json
from knobs.backends.cache.local import cache_folders
from knobs.backends.cache.local.store import Store
from knobs.backends.disk import logs
from knobs.backends.timeline import JOB_FOLDER
from knobs.core.environ import getenv
from knobs.core.errors import KnobError

LOG = "counts-v1.log"
TOTALS = "counts-v1.json"
FOLD_AT = 64 << 10
_MAX_NAMES = 256
_SAVED = "seconds saved"

Amount = Literal["seconds compiling", "seconds tuning", "seconds waiting", "remote faults"]

_own: dict[str, float] = {}
_adding = threading.RLock()  # a signal's handler may ask for the counts
os.register_at_fork(after_in_child=_own.clear)
os.register_at_fork(after_in_child=_adding._at_fork_reinit)  # type: ignore[attr-defined]


class Stats(dict[str, Any]):
    """Counts at one moment. Each is both an attribute and an item."""

    def __init__(self, totals: Mapping[str, float]) -> None:
        def by_label(kind: str) -> dict[str, int]:
            ranked = Counter(totals).most_common()
            return {name.removeprefix(kind): int(amount) for name, amount in ranked if name.startswith(kind)}

        self.__dict__ = self
        self.hits = by_label("hit ")
        """The hits by tier: `local`, `layer` or `remote`."""
        self.misses = by_label("miss ")
        """The misses by reason."""
        self.seconds_compiling = float(totals.get("seconds compiling", 0))
        self.seconds_tuning = float(totals.get("seconds tuning", 0))
        self.seconds_waiting = float(totals.get("seconds waiting", 0))
        """The time spent waiting for a compile of another thread, process or machine."""
        self.seconds_saved = float(totals.get(_SAVED, 0))
        """What the hits once took to compile."""
        self.remote_faults = int(totals.get("remote faults", 0))


def stats() -> Stats:
    """Return what the cache has done for this process so far. A forked child starts at zero."""
    with _adding:
        return Stats(dict(_own))


def of_folder(store: Store) -> Stats:
    """Return the counts of all processes that have used the folder."""
    return Stats(_totals(store, store.read_state(LOG)))


def count(store: Store, kind: str, label: str, seconds: float = 0.0) -> None:
    """Count a "hit" by its tier or a "miss" by its reason. Counting never fails."""
    name = f"{kind} {' '.join(label.split())[:60]}"
    _note(store, f"{name}\t{seconds:.4f}\n", {name: 1, _SAVED: seconds})


def add(name: Amount, amount: float = 1) -> None:
    """Add `amount` to the named count."""
    with suppress(KnobError):  # whoever uses an invalid cache.dir reports it
        _note(cache_folders.own_store(), f"{name}\t+\t{amount:.4f}\n", {name: amount})  # earlier releases pass over it


@contextmanager
def timing(name: Amount) -> Iterator[None]:
    """Add the seconds that the block takes to the named count."""
    start = time.monotonic()
    try:
        yield
    finally:
        add(name, time.monotonic() - start)


def _note(store: Store, line: str, amounts: dict[str, float]) -> None:
    """Add `amounts` to this process's counts, and `line` to the logs of the folder and of the job."""
    with _adding:
        for name, amount in amounts.items():
            _own[name] = _own.get(name, 0) + amount
    job = getenv(JOB_FOLDER)
    stores = [store]
    if job and os.path.isdir(job):
        stores.append(Store(job))
    for each in stores:
        with suppress(OSError):
            if logs.append(each.state(LOG), line.encode(errors="replace")) > FOLD_AT:
                _fold(each)


def _fold(store: Store) -> None:
    """Move the log's lines into the file of totals, unless another process is doing so."""
    with store.lock(".counts").held() as ours:
        if ours:
            lines = store.take_state(LOG)
            store.write_state(TOTALS, json.dumps(dict(_totals(store, lines).most_common(_MAX_NAMES))).encode())


def _totals(store: Store, lines: bytes) -> Counter[str]:
    """Return the stored totals plus the log's `lines`. Whatever is damaged is skipped."""
    totals: dict[str, float] = {}

    def add_up(name: str, amount: float) -> None:
        if math.isfinite(amount) and amount >= 0:
            totals[name] = totals.get(name, 0) + amount

    with suppress(Damaged, TypeError, OverflowError):
        for name, amount in parse_json(store.read_state(TOTALS), TOTALS).items():
            add_up(name, amount)
    for line in lines.decode(errors="replace").splitlines():
        with suppress(ValueError):
            match line.split("\t"):
                case [name, "+", number]:
                    add_up(name, float(number))
                case [name, seconds]:
                    add_up(_SAVED, float(seconds))
                    add_up(name, 1)
    return Counter(totals)


def reset(store: Store) -> None:
    """Set the folder's counts to zero."""
    for name in (LOG, TOTALS):
        with suppress(FileNotFoundError):
            os.unlink(store.state(name))
