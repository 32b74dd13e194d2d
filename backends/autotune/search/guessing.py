"""`autotuning.on_miss` = first, nearest or background: a candidate to run with, and no timing."""

from __future__ import annotations

import math
import re
import threading
from collections.abc import Iterator
from typing import Any

from knobs.backends.adapters import triton
from knobs.backends.autotune.results import session
from knobs.backends.autotune.search import resume
from knobs.backends.autotune.search.arrivals import Arrivals
from knobs.backends.autotune.search.contest import Contest
from knobs.backends.autotune.search.searching import fits
from knobs.namespaces import autotuning

_PART = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|[^\s,()={}]+""")
_UNLIKE = 100.0  # the distance between two values that are not both numbers


class Guess:
    """It answers for a key while the knobs that asked for it last, and the other candidates are still compiling."""

    def __init__(self, config: triton.Config, asked_by: object = None, checked: bool = False) -> None:
        self.config, self._asked_by, self._checked = config, asked_by, checked
        self.others: Arrivals | None = None
        self._polling = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Guess, (self.config,)

    def stands(self) -> bool:
        if self._asked_by != asking_knobs():
            return False
        if autotuning.check and not self._checked:
            return triton.is_capturing()
        if (others := self.others) is None or not self._polling.acquire(blocking=False):
            return True
        try:
            return not others.are_over() or triton.is_capturing()
        finally:
            self._polling.release()

    def close(self) -> dict[Any, str] | None:
        """If others were compiling for a race, returns those that it is to leave out, and why."""
        with self._polling:
            others, self.others, self._asked_by = self.others, None, None
        return others.close() if others else None


def asking_knobs() -> object:
    return autotuning.on_miss, autotuning.together


def in_order(contest: Contest, mode: str) -> Iterator[Any]:
    """The candidates that load on every rank, best guess first. Each is compiled only when it is asked for."""
    configs = contest.configs

    def propose() -> list[int]:
        nearest = [] if mode == "first" else _nearest_winner(contest)
        return [configs.index(config) for config in dict.fromkeys([*nearest, *contest.call.configs])]

    for place in contest.on_every_rank("Guessing for", propose)[0]:
        config = configs[place]
        if config not in contest.wrong and all(contest.on_every_rank("Loading", lambda c=config: fits(contest, c))):  # type: ignore[misc]
            yield config


def _nearest_winner(contest: Contest) -> list[Any]:
    """Empty if no key with these dtypes is tuned, or if pruning has dropped the winner of the nearest."""
    if contest.address is None:
        return []
    ours, arguments = _PART.findall(contest.address.key), contest.trial.arguments
    tensors = sum(hasattr(arguments.get(name), "dtype") for name in contest.call.tuner.arg_names)
    found = [
        (distance, at.key, at.kernel.candidates[result.winner])
        for at, result in resume.of_this_kernel(contest, session.known).items()
        if math.isfinite(distance := _distance(ours, _PART.findall(at.key), len(ours) - tensors))
    ]
    winner = min(found)[2] if found else None
    return [config for config, name in contest.names.items() if name == winner]


def _distance(ours: list[str], theirs: list[str], values: int) -> float:
    """Sizes are compared by their ratio. After the first `values` parts of a key come its tensors' dtypes."""
    if len(ours) != len(theirs) or ours[values:] != theirs[values:]:
        return math.inf
    return sum(_apart(mine, other) for mine, other in zip(ours, theirs, strict=True) if mine != other)


def _apart(mine: str, other: str) -> float:
    if mine.startswith(("triton.language.", "torch.")):  # a dtype among the `key` arguments
        return math.inf
    try:
        return abs(math.asinh(float(mine)) - math.asinh(float(other)))
    except ValueError:
        return _UNLIKE
