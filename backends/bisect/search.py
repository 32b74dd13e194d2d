"""The smallest subset that still fails, in few trials."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")

_FEW = 4  # Of so many, every subset is tried.
_MAX_CAUSES = 8  # So many different causes are compared for the smallest.


def smallest(items: Sequence[T], fails: Callable[[Sequence[T]], bool]) -> list[T]:
    """`items` fail together, and none of them do not. The result is a set for which `fails` was seen to be true.

    It asks for some sets twice, so `fails` should remember.
    """
    causes, left_out = [_one_cause(items, fails)], [list[T]()]
    # A smaller cause lacks an item of each one that is known.
    while left_out and len(min(causes, key=len)) > 1 and len(causes) < _MAX_CAUSES:
        without = left_out.pop(0)
        cause = next((each for each in causes if not any(item in without for item in each)), None)
        if cause is None and (rest := [item for item in items if item not in without]) and fails(rest):
            causes.append(cause := _one_cause(rest, fails))
        if len(without) < _FEW:
            left_out += [[*without, item] for item in cause or ()]
    best = min(causes, key=len)
    return [item for item in items if item in best]


def _one_cause(items: Sequence[T], fails: Callable[[Sequence[T]], bool]) -> list[T]:
    """The last item of the shortest start that fails is needed. Then the same among those before it."""
    needed: list[T] = []
    while items and not (needed and fails(needed)):
        last = bisect.bisect_left(range(1, len(items)), True, key=lambda count: fails([*items[:count], *needed]))
        items, needed = items[:last], [items[last], *needed]
    return _trimmed(needed, fails)


def _trimmed(items: list[T], fails: Callable[[Sequence[T]], bool]) -> list[T]:
    """An item only seems needed after a trial that could not tell, or if it undoes what another has hidden."""
    for size in range(1, len(items)) if len(items) <= _FEW else (1, len(items) - 1):
        for subset in itertools.combinations(items, size):
            if fails(subset):
                return _trimmed(list(subset), fails)
    return items
