"""Hits, misses and time saved, counted across processes.

Each event is a line of a log, which is folded into a file of totals once it has grown.
The format's version is in the file names, so that releases never write to each other's.
"""

from __future__ import annotations

import json
import math
import os
from collections import Counter
from contextlib import suppress

from knobs.backends.cache.entry import Damaged, parse_json
from knobs.backends.cache.local.store import Store
from knobs.backends.disk import logs

LOG = "counts-v1.log"
TOTALS = "counts-v1.json"
FOLD_AT = 64 << 10
_MAX_NAMES = 256
_SAVED = "seconds saved"


def count(store: Store, kind: str, label: str, seconds: float = 0.0) -> None:
    """Count a "hit" by its tier or a "miss" by its reason. Counting never fails."""
    line = f"{kind} {' '.join(label.split())[:60]}\t{seconds:.4f}\n".encode(errors="replace")
    with suppress(OSError):
        if logs.append(store.state(LOG), line) > FOLD_AT:
            _fold(store)


def _fold(store: Store) -> None:
    with store.lock(".counts").held() as ours:
        if ours:
            lines = store.take_state(LOG)
            store.write_state(TOTALS, json.dumps(dict(_totals(store, lines).most_common(_MAX_NAMES))).encode())


def _totals(store: Store, lines: bytes) -> Counter[str]:
    totals: dict[str, float] = {}

    def add(name: str, amount: float) -> None:
        if math.isfinite(amount) and amount >= 0:
            totals[name] = totals.get(name, 0) + amount

    with suppress(Damaged, TypeError, OverflowError):
        for name, amount in parse_json(store.read_state(TOTALS), TOTALS).items():
            add(name, amount)
    for line in lines.decode(errors="replace").splitlines():
        with suppress(ValueError):
            name, seconds = line.split("\t")
            add(_SAVED, float(seconds))
            add(name, 1)
    return Counter(totals)


def read(store: Store) -> tuple[dict[str, int], dict[str, int], float]:
    """Hits by tier, misses by reason, and the seconds that the hits once took to compile."""
    totals = _totals(store, store.read_state(LOG))
    hits, misses = (
        {name.removeprefix(kind): int(amount) for name, amount in totals.most_common() if name.startswith(kind)}
        for kind in ("hit ", "miss ")
    )
    return hits, misses, float(totals[_SAVED])


def reset(store: Store) -> None:
    for name in (LOG, TOTALS):
        with suppress(FileNotFoundError):
            os.unlink(store.state(name))
