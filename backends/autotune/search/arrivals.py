"""Candidates in the order in which their compiles end, and the two rules for not waiting for losers.

A candidate whose tiles are far too large for the registers is stopped after its TTGIR. A *straggler* is given up once
it has compiled many times as long as its siblings, unless a larger tile that fits accounts for that.
"""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from knobs.backends.adapters import triton
from knobs.backends.autotune.results.model import LOST

if TYPE_CHECKING:
    from knobs.backends.autotune.search.contest import Contest
    from knobs.backends.workers.compiles import Compiles

MOST_PRESSURE = 1.45  # The estimate is rough: kernels a little above 1 often do not spill.
STRAGGLER_RATIO = 5.0  # to the median compile
STRAGGLER_SECONDS = 2.0
_FEWEST_SIBLINGS = 6
_POLL_SECONDS = 0.05
_STRAGGLER = "it compiles many times slower than the others"
_SPILLS = "its tiles are far too large for the registers"


def worth_timing(contest: Contest, configs: Sequence[triton.Config], *, on_arrival: bool) -> Iterator[triton.Config]:
    """Compile these candidates, and yield those that may win. The caller times each before it takes the next.

    With `on_arrival` each comes as its compile ends; otherwise they come in their order, while nothing compiles.
    Register pressure counts against the leader's, so where all candidates spill, those that spill least are timed.
    """
    most_pressure = MOST_PRESSURE
    spilling: dict[triton.Config, float] = {}
    while configs:
        with contest.trial.compiles(list(dict.fromkeys(configs)), most_pressure) as compiles:
            arrivals = Arrivals(compiles)
            for config in arrivals.until_stragglers(contest.trial.loads):
                contest.compiled += 1
                if on_arrival:
                    yield config
            contest.skipped |= arrivals.close()
            spilling |= compiles.spilling
        if not on_arrival:
            yield from (config for config in configs if config not in contest.skipped and config not in spilling)
        if not spilling:
            return
        leaders = contest.by_speed()
        usual = contest.trial.pressure(leaders[0]) if leaders else min(spilling.values())
        most_pressure = MOST_PRESSURE * max(usual or 1, 1)
        configs = [config for config in contest.order if config in spilling and spilling[config] <= most_pressure]
        spilling = {config: pressure for config, pressure in spilling.items() if pressure > most_pressure}
    contest.skipped |= dict.fromkeys(spilling, _SPILLS)


def _surely(loads: Callable[[triton.Config], object], config: triton.Config) -> bool:
    """Return whether a candidate loads. An error is left to its benchmark, which may tolerate it."""
    try:
        return bool(loads(config))
    except Exception:
        return False


def _stragglers_lose() -> bool:
    """Return whether a candidate that compiles far slower than the others is unlikely to win.

    On a GPU such a candidate spills registers. On the CPU the largest tile is slowest to compile, and often wins.
    """
    return triton.current_target().backend != "cpu"


class Arrivals:
    """Follows the compiles of one tuning, and notes how long each took."""

    def __init__(self, compiles: Compiles) -> None:
        self.compiles = compiles
        self._arrived: list[triton.Config] = []

    def until_stragglers(self, loads: Callable[[triton.Config], object]) -> Iterator[triton.Config]:
        """Yield each candidate as its compile ends. Stop early if only stragglers remain, and another `loads`."""
        while self.compiles.pending:
            config = self._next(_POLL_SECONDS)
            if config is not None:
                yield config
            elif self._only_stragglers() and any(_surely(loads, config) for config in self._arrived):
                return

    def are_over(self) -> bool:
        """Return whether every compile but the stragglers has ended. It does not wait."""
        while self._next(0) is not None:
            pass
        return not self.compiles.pending or self._only_stragglers()

    def close(self) -> dict[triton.Config, str]:
        """Cancel the remaining compiles. Return the lost candidates and the stragglers, each with that reason."""
        stragglers = list(self.compiles.pending) if self._only_stragglers() else []
        self.compiles.cancel()
        return dict.fromkeys(self.compiles.lost, LOST) | dict.fromkeys(stragglers, _STRAGGLER)

    def _next(self, timeout: float) -> triton.Config | None:
        config = self.compiles.next(timeout)
        if config is not None:
            self._arrived.append(config)
        return config

    def _only_stragglers(self) -> bool:
        compiles = self.compiles
        siblings = [config for config in self._arrived if compiles.seconds(config)]
        if len(siblings) < max(_FEWEST_SIBLINGS, 3 * len(compiles.pending)):
            return False
        usual_seconds = statistics.median(map(compiles.seconds, siblings))
        usual_pressure = statistics.median(compiles.pressure(config) or 0 for config in siblings)

        def patience(config: triton.Config) -> float:
            """Return the seconds of compiling after which this candidate counts as a straggler."""
            pressure = compiles.pressure(config) or 0
            is_larger_and_fits = 0 < usual_pressure < pressure <= 1
            size = pressure / usual_pressure if is_larger_and_fits else 1
            return max(STRAGGLER_RATIO * usual_seconds * size, STRAGGLER_SECONDS)

        return all(compiles.seconds(config) > patience(config) for config in compiles.pending) and _stragglers_lose()
