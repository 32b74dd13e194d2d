"""Explains a miss against the earlier entry that is most like it."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice

from knobs.backends.cache.local import cache_folders, inventory
from knobs.backends.cache.local.removals import ABSENT, DAMAGED, DIFFERS, EVICTED, NOT_ADOPTED, UNREADABLE
from knobs.backends.cache.storage import configured_servers
from knobs.backends.why import history, shared
from knobs.backends.why.changes import Change, between
from knobs.backends.why.ingredients import Ingredients

NOTE = "ingredients"

_GONE = {
    EVICTED: "evicted (by cache.max_size, cache.max_entries or `knobs cache prune`)",
    DAMAGED: "damaged (the entry failed its check)",
    UNREADABLE: "unreadable (the entry is there, but could not be read)",
    NOT_ADOPTED: "not adopted (Triton stored the entry without knobs; see `knobs cache verify`)",
    DIFFERS: "differs (the entry was not compiled from what Triton's front end makes of this kernel)",
    ABSENT: "removed (it was compiled before, and something else has deleted the entry)",
}
_DOWN = Change("remote down", "the remote cache was down")
_REFUSED = Change("remote refused", "the remote copy was refused (damaged, not signed with our key, or too new)")
_EXPIRED = Change("expired", "another machine compiled it, but the remote cache does not have it (expired or lost)")
# How many earlier compiles are compared, and for how many seconds folders are searched: if nobody waits for the
# answer, and if somebody does.
_EFFORT = {False: (64, 0.005), True: (2000, 2.0)}


def explain(key: str, file: str, reason: str, new: Ingredients, thorough: bool) -> tuple[str | None, list[Change]]:
    """Return the key of the nearest earlier entry, if there is one, and what has changed since.

    `file` is the name of the kernel's metadata, and `reason` is what the cache knows of the miss.
    """
    servers = configured_servers()
    if any(server.was_refused(key) for server in servers):
        return key, [_REFUSED]
    down = any(server.is_down() for server in servers)  # as of the look-up
    against, changes = _explain(key, file, reason, new, thorough)
    if not down:
        return against, changes
    return against, [_DOWN, *(changes if against else ())]  # Nobody knows whether it is the first compile.


def _explain(key: str, file: str, reason: str, new: Ingredients, thorough: bool) -> tuple[str | None, list[Change]]:
    if reason != ABSENT:
        return key, [Change(reason, _GONE.get(reason, reason))]
    if any(event.outcome == history.COMPILED for event in history.events(new.kernel, key)):
        return key, [Change("removed", _GONE[reason])]
    elsewhere = shared.variants(new.kernel)
    if key in elsewhere:
        return key, [_EXPIRED]
    best: tuple[str, list[Change]] | None = None
    unexplained = False
    for earlier, old in chain(_earlier(file, new.kernel, thorough), elsewhere.items()):
        if old is None:
            unexplained = True
        elif _is_variant(old, new):
            changes = between(old, new) or [
                Change("other", "the key changed in a way that its ingredients do not show")
            ]
            if best is None or _distance(changes) < _distance(best[1]):
                best = earlier, changes
            if _distance(changes) == (1, False):  # None can be nearer.
                break
    remark = " that is on record (earlier entries of this name do not say what they were made of)" * unexplained
    return best or (None, [Change("first compile", f"first compile{remark}")])


def _is_variant(old: Ingredients, new: Ingredients) -> bool:
    """Return whether both are variants of one kernel.

    The name does not tell: kernels can share one, and all graphs of `torch.compile` share the name of their manifest.
    """
    return old.kernel == new.kernel and (old.module == new.module or _body(old) == _body(new))


def _body(ingredients: Ingredients) -> str | None:
    """Return the digest of the kernel's own source."""
    return next(iter(ingredients.functions.values()), None)


def _distance(changes: list[Change]) -> tuple[int, bool]:
    """Return a sort key for how far an entry is. Of two with as many changes, one for the same target is nearer."""
    return len(changes), changes[0].kind in ("target", "other")


def _earlier(file: str, kernel: str, thorough: bool) -> Iterator[tuple[str, Ingredients | None]]:
    """Yield the keys and ingredients of earlier entries: this folder's compiles, newest first, and then the others."""
    count, seconds = _EFFORT[thorough]
    seen = set()
    for event in islice(history.events(kernel), count):
        if event.outcome == history.COMPILED and event.key not in seen:
            seen.add(event.key)
            yield event.key, event.ingredients
    stores = [*cache_folders.layers(), *([cache_folders.own_store()] if thorough or not seen else [])]
    deadline = time.monotonic() + seconds
    for store in stores:
        with suppress(OSError):
            for key in inventory.keys(store.root):
                if time.monotonic() > deadline:
                    return
                if key not in seen and os.path.exists(store.path(key, file)):
                    seen.add(key)
                    yield key, of_entry(key)


def of_entry(key: str) -> Ingredients | None:
    """Return the ingredients that are stored with an entry, if any."""
    try:
        return Ingredients.from_json(json.loads(cache_folders.read_note(key, NOTE) or b"null"))
    except (ValueError, RecursionError):
        return None
