"""Finds the smallest subset that still fails, in few trials."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")

_FEW = 4  # Of so many, every subset is tried.
_MAX_CAUSES = 8  # So many different causes are compared for the smallest.


def smallest(items: Sequence[T], fails: Callable[[Sequence[T]], bool]) -> list[T]:
    """Return the smallest subset of `items` for which `fails` was seen to be true. It must be true of them all.

    It asks for some sets twice, so `fails` should remember.
    """
    causes, left_out = [_one_cause(items, fails)], [list[T]()]
    # A smaller cause lacks an item of each one that is known.
    while left_out and len(min(causes, key=len)) > 1 and len(causes) < _MAX_CAUSES:
        without = left_out.pop(0)
        cause = next((each for each in causes if not any(item in without for item in each)), None)
        rest = [item for item in items if item not in without]
        if cause is None and rest and fails(rest):
            cause = _one_cause(rest, fails)
            causes.append(cause)
        if len(without) < _FEW:
            left_out += [[*without, item] for item in cause or ()]
    best = min(causes, key=len)
    return [item for item in items if item in best]


def _one_cause(items: Sequence[T], fails: Callable[[Sequence[T]], bool]) -> list[T]:
    """Return one small subset that fails.

    The last item of the shortest start that fails is needed. The search then goes on among the items before it.
    """
    needed: list[T] = []
    while items and not (needed and fails(needed)):
        last = bisect.bisect_left(range(1, len(items)), True, key=lambda count: fails([*items[:count], *needed]))
        items, needed = items[:last], [items[last], *needed]
    return _trimmed(needed, fails)


def _trimmed(items: list[T], fails: Callable[[Sequence[T]], bool]) -> list[T]:
    """Return `items` without those that only seemed needed.

    An item may seem so after a trial that could not tell, or if it undoes what another has hidden.
    """
    sizes = range(1, len(items)) if len(items) <= _FEW else (1, len(items) - 1)
    for size in sizes:
        for subset in itertools.combinations(items, size):
            if fails(subset):
                return _trimmed(list(subset), fails)
    return items
