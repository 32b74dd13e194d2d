"""Checking every entry of a folder, and repairing it."""

from __future__ import annotations

from typing import NamedTuple

from knobs.backends.cache.entry import Damaged
from knobs.backends.cache.local import inventory, removals
from knobs.backends.cache.local.store import Store


class Verdict(NamedTuple):
    key: str
    state: str
    """"ok", "no digests", "adopted", "damaged", "set aside", "unreadable", or "skipped" for what is no entry."""
    detail: str = ""


def verify(store: Store, key: str, *, repair: bool = False) -> Verdict:
    """Check one key folder. Repair sets a damaged entry aside, and gives digests to a sound one that has none."""
    verdict = _check(store, key, repair=False)
    if not repair or verdict.state not in ("damaged", "no digests"):
        return verdict
    try:
        with store.lock(key).held() as ours:
            return _check(store, key, repair=True) if ours else Verdict(key, "skipped", "another process is writing it")
    except OSError as error:
        return verdict._replace(detail=f"{verdict.detail} (cannot repair: {error.strerror or error})".lstrip())


def _check(store: Store, key: str, *, repair: bool) -> Verdict:
    try:
        entries = inventory.load_all(store, key)
    except Damaged as damage:
        if not repair:
            return Verdict(key, "damaged", str(damage))
        store.set_aside(key)
        removals.note_removal(store, key, removals.DAMAGED)
        return Verdict(key, "set aside", str(damage))
    except OSError as error:
        return Verdict(key, "unreadable", str(error.strerror or error))
    unvouched = [entry for entry in entries if not entry.vouched]
    if not unvouched:
        return Verdict(key, "ok" if entries else "skipped")
    if not repair:
        return Verdict(key, "no digests")
    for entry in unvouched:
        store.save(entry)
    return Verdict(key, "adopted")
