"""Checks the entries of a folder, and repairs them."""

from __future__ import annotations

from typing import NamedTuple

from knobs.backends.cache.entry import STOCK, UNCONFIRMED, Damaged
from knobs.backends.cache.local import inventory, removals
from knobs.backends.cache.local.removals import NOT_ADOPTED
from knobs.backends.cache.local.store import Store


class Verdict(NamedTuple):
    """What a check found of one key."""

    key: str
    state: str
    """"ok", "not adopted", "adopted", "damaged", "set aside", "unreadable", or "skipped" for what is no entry."""
    detail: str = ""


def verify(store: Store, key: str, *, repair: bool = False) -> Verdict:
    """Check one key folder. Repair sets a damaged entry aside, and adopts one of stock Triton's that looks whole."""
    verdict = _check(store, key, repair=False)
    if not repair or verdict.state not in ("damaged", NOT_ADOPTED):
        return verdict
    try:
        with store.lock(key).held() as ours:
            return _check(store, key, repair=True) if ours else Verdict(key, "skipped", "another process is writing it")
    except OSError as error:
        return verdict._replace(detail=f"{verdict.detail} (cannot repair: {error.strerror or error})".lstrip())


def _check(store: Store, key: str, *, repair: bool) -> Verdict:
    """Return the verdict on a key. With `repair`, the caller holds its lock, and it is set aside or adopted."""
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
    stocks = [entry for entry in entries if not entry.vouched or entry.origin == STOCK]
    if not stocks:
        return Verdict(key, "ok" if entries else "skipped")
    if not repair:
        return Verdict(key, NOT_ADOPTED)
    for entry in stocks:
        entry.origin = UNCONFIRMED
        store.save(entry)
    return Verdict(key, "adopted")
