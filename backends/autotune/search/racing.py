"""Glances at each candidate as its compile ends, then races the close ones in ever smaller heats."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from knobs.backends import log
from knobs.backends.adapters import triton
from knobs.backends.autotune.search import resume
from knobs.backends.autotune.search.arrivals import Arrivals
from knobs.backends.autotune.search.clock import Clock, affordable, quantiles_of
from knobs.backends.autotune.search.contest import Contest


class Heat(NamedTuple):
    runs: int
    most: int | None
    """How many take part."""
    ratio: float
    """Only those whose better runs are within this of the leader's median do."""
    noise_ms: float = 0.0


# A glance is taken while compiles load the host, so the first heat admits nearly all.
HEATS = (Heat(3, None, 3.0, 2.0), Heat(6, 12, 1.25), Heat(12, 6, 1.1), Heat(24, 4, 1.04), Heat(48, 2, 1.02))
_GLANCE_RUNS = 2


class Contender:
    """A binary and a launch, which several candidates may share."""

    def __init__(self, launch: Callable[[], None], glance: list[float]) -> None:
        self.launch, self._glance = launch, glance
        self.times: list[float] = []

    @property
    def timing(self) -> list[float]:
        return quantiles_of(self.times or self._glance)


def race(contest: Contest, recalls: bool = True) -> list[Any]:
    """The candidates that ran, fastest first. With `recalls`, timings from earlier runs are used again."""
    journal = resume.Journal(contest)
    rivals = resume.recall(contest, journal) if recalls else []
    fresh = [each for each in contest.order if each not in contest.timings and each not in contest.skipped]
    entrants = [each for each in dict.fromkeys([*rivals, *fresh]) if each not in contest.wrong]
    if len(entrants) > 1 or fresh:
        clock = Clock()
        contenders = _glance_at(contest, entrants, clock, journal)
        run_heats(list(dict.fromkeys(contenders.values())), clock.times)
        contest.timings |= {config: contender.timing for config, contender in contenders.items()}
        log.info("raced %s: %d candidates, %d distinct", contest, len(contenders), len(set(contenders.values())))
    return contest.by_speed(first=entrants)


def _glance_at(
    contest: Contest, configs: list[triton.Config], clock: Clock, journal: resume.Journal
) -> dict[Any, Contender]:
    trial = contest.trial
    contenders: dict[Any, Contender] = {}
    distinct: dict[Hashable, Contender] = {}

    def glance(config: triton.Config, launch: Callable[[], None], quantiles: object) -> list[float]:
        if (identity := trial.identity(config)) not in distinct:
            times = clock.times([launch])  # The first may include a compile or a load.
            distinct[identity] = Contender(launch, clock.times([launch] * affordable(_GLANCE_RUNS, times[0])))
        contenders[config] = distinct[identity]
        return contenders[config].timing

    with trial.compiles(configs) as compiles:
        arrivals = Arrivals(compiles)
        for config in arrivals.until_stragglers(lambda: bool(contenders)):
            contest.timings[config] = timing = trial.time(config, functools.partial(glance, config))
            journal.add(config, timing)
            log.debug("%s: compiled in %.2f s, ran in %.4g ms", config, compiles.seconds(config), timing[0])
        contest.skipped |= arrivals.close()
    return contenders


def run_heats(contenders: list[Contender], clock: Callable[[list[Callable[[], None]]], list[float]]) -> None:
    """The contenders of a heat take turns, so that a change in the machine's speed meets all alike."""
    for heat in HEATS if len(contenders) > 1 else ():
        ranked = sorted(contenders, key=lambda each: each.timing)
        lead = ranked[0].timing[0]
        field = [each for each in ranked if each.timing[1] <= lead * heat.ratio + heat.noise_ms][: heat.most]
        if len(field) < 2:
            return
        turns = [each for run in range(affordable(heat.runs, lead)) for each in (field[::-1] if run % 2 else field)]
        for each, time in zip(turns, clock([each.launch for each in turns]), strict=True):
            each.times.append(time)
