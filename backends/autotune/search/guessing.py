"""`autotuning.on_miss` = first, nearest or background: a candidate to run with, and no timing."""

from __future__ import annotations

import math
import re
import threading
from collections.abc import Callable, Iterator
from typing import Any

from knobs.backends.adapters import triton
from knobs.backends.autotune.results import session
from knobs.backends.autotune.search import resume
from knobs.backends.autotune.search.arrivals import Arrivals
from knobs.backends.autotune.search.contest import Contest
from knobs.backends.autotune.search.searching import fits
from knobs.backends.workers.compiles import compile_cost
from knobs.namespaces import autotuning

_PART = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|[^\s,()={}]+""")
_UNLIKE = 100.0  # the distance between two values that are not both numbers


class Guess:
    """An untimed pick. It is valid while the knobs that asked for it last, and any other candidates still compile."""

    def __init__(self, config: triton.Config, asked_by: object = None, checked: bool = False) -> None:
        self.config, self._asked_by, self._checked = config, asked_by, checked
        self.others: Arrivals | None = None
        self._polling = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Guess, (self.config,)

    def is_valid(self) -> bool:
        if self._asked_by != asking_knobs():
            return False
        if autotuning.check and not self._checked:
            return triton.is_capturing()
        others = self.others
        if others is None or not self._polling.acquire(blocking=False):
            return True
        try:
            return not others.are_over() or triton.is_capturing()
        finally:
            self._polling.release()

    def close(self) -> dict[triton.Config, str] | None:
        """End the guess. If other candidates were compiling, return the ones that a race must skip, and why."""
        with self._polling:
            others = self.others
            self.others = self._asked_by = None
        return others.close() if others else None


def asking_knobs() -> object:
    """Return the values of the knobs that decide whether a kernel guesses."""
    return autotuning.on_miss, autotuning.together


def in_order(contest: Contest, mode: str) -> Iterator[triton.Config]:
    """Yield the candidates that load on every rank, best guess first. Each is compiled only when it is asked for."""
    configs = contest.configs

    def propose() -> list[int]:
        nearest = [] if mode == "first" else _nearest_winner(contest)
        others = contest.call.configs
        if mode == "background":  # A launch waits for this compile, and a tuned pick follows.
            others = sorted(others, key=compile_cost)
        return [configs.index(config) for config in dict.fromkeys([*nearest, *others])]

    for index in contest.on_every_rank("Guessing for", propose)[0]:
        config = configs[index]
        if config not in contest.wrong and all(contest.on_every_rank("Loading", lambda c=config: fits(contest, c))):  # type: ignore[misc]
            yield config


def _nearest_winner(contest: Contest) -> list[triton.Config]:
    """Return the winner of the nearest tuned key, as a list of one.

    The list is empty if no key with these dtypes is tuned, or if pruning has dropped that winner.
    """
    if contest.address is None:
        return []
    distance_to = distances_from(contest)
    found = []
    for at, result in resume.of_this_kernel(contest, session.known).items():
        distance = distance_to(at.key)
        if math.isfinite(distance):
            found.append((distance, at.key, at.kernel.candidates[result.winner]))
    winner = min(found)[2] if found else None
    return [config for config, name in contest.names.items() if name == winner]


def distances_from(contest: Contest) -> Callable[[str], float]:
    """Return a function that tells how far a key is from the contest's own. Other dtypes are infinitely far."""
    assert contest.address is not None
    parts = _PART.findall(contest.address.key)
    arguments = contest.trial.arguments
    tensors = sum(hasattr(arguments.get(name), "dtype") for name in contest.call.tuner.arg_names)
    return lambda key: _distance(parts, _PART.findall(key), len(parts) - tensors)


def _distance(parts: list[str], other_parts: list[str], values: int) -> float:
    """Return how far apart two keys are. The first `values` parts are values; the rest are tensors' dtypes."""
    if len(parts) != len(other_parts) or parts[values:] != other_parts[values:]:
        return math.inf
    return sum(_apart(part, other) for part, other in zip(parts, other_parts, strict=True) if part != other)


def _apart(part: str, other: str) -> float:
    """Return the distance between two different parts of keys. Sizes are compared by their ratio."""
    if part.startswith(("triton.language.", "torch.")):  # a dtype among the `key` arguments
        return math.inf
    try:
        return abs(math.asinh(float(part)) - math.asinh(float(other)))
    except ValueError:
        return _UNLIKE
