"""Times each candidate briefly as its compile ends, then races the close ones in rounds with ever fewer of them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import NamedTuple

from knobs.backends import log
from knobs.backends.adapters import triton
from knobs.backends.autotune.search import arrivals, resume
from knobs.backends.autotune.search.clock import Clock, affordable, quantiles_of
from knobs.backends.autotune.search.contest import Contest


class Round(NamedTuple):
    """One round of a race: how often each contender runs, and which of them take part."""

    runs: int
    most: int | None
    """How many contenders take part at most."""
    ratio: float
    """A contender takes part only if its better runs are within this ratio of the leader's median."""
    noise_ms: float = 0.0


# The first times are taken while compiles load the host, so the first round admits nearly all.
ROUNDS = (Round(3, None, 3.0, 2.0), Round(6, 12, 1.25), Round(12, 6, 1.1), Round(24, 4, 1.04), Round(48, 2, 1.02))
_FIRST_RUNS = 2


class Contender:
    """A binary and a launch, which several candidates may share."""

    def __init__(self, launch: Callable[[], None], first_times: list[float]) -> None:
        self.launch, self._first_times = launch, first_times
        self.times: list[float] = []

    @property
    def timing(self) -> list[float]:
        return quantiles_of(self.times or self._first_times)


def race(contest: Contest, resumes: bool = True) -> list[triton.Config]:
    """Return the candidates that ran, fastest first. With `resumes`, timings from earlier runs are used again."""
    journal = resume.Journal(contest)
    rivals = resume.recall(contest, journal) if resumes else []
    fresh = [each for each in contest.order if each not in contest.timings and each not in contest.skipped]
    entrants = [each for each in dict.fromkeys([*rivals, *fresh]) if each not in contest.wrong]
    if len(entrants) > 1 or fresh:
        contenders = _time_on_arrival(contest, entrants, Clock(), journal)
        clock = Clock()  # On a host that was busy compiling, the first may have given up staying ahead.
        contest.trial.within_own_bench(lambda: run_rounds(list(dict.fromkeys(contenders.values())), clock.times))
        contest.timings |= {config: contender.timing for config, contender in contenders.items()}
        log.info("raced %s: %d candidates, %d distinct", contest, len(contenders), len(set(contenders.values())))
    return contest.by_speed(first=entrants)


def _time_on_arrival(
    contest: Contest, configs: list[triton.Config], clock: Clock, journal: resume.Journal
) -> dict[triton.Config, Contender]:
    """Time each candidate briefly as its compile ends. Return the contender of each that ran."""
    trial = contest.trial
    contenders: dict[triton.Config, Contender] = {}
    distinct: dict[Hashable, Contender] = {}

    def bench(config: triton.Config, launch: Callable[[], None], quantiles: object) -> list[float]:
        identity = trial.identity(config)
        if identity not in distinct:
            times = clock.times([launch])  # The first may include a compile or a load.
            distinct[identity] = Contender(launch, clock.times([launch] * affordable(_FIRST_RUNS, times[0])))
        contenders[config] = distinct[identity]
        return contenders[config].timing

    for config in arrivals.worth_timing(contest, configs, on_arrival=True):
        contest.timings[config] = timing = trial.time(config, functools.partial(bench, config))
        journal.add(config, timing)
        log.debug("%s ran in %.4g ms", config, timing[0])
    return contenders


def run_rounds(contenders: list[Contender], clock: Callable[[list[Callable[[], None]]], list[float]]) -> None:
    """Add to the times of the close contenders. They take turns, so that a change in speed meets all alike."""
    if len(contenders) < 2:
        return
    for runs, most, ratio, noise_ms in ROUNDS:
        ranked = sorted(contenders, key=lambda each: each.timing)
        lead = ranked[0].timing[0]
        close = [each for each in ranked if each.timing[1] <= lead * ratio + noise_ms][:most]
        if len(close) < 2:
            return
        turns: list[Contender] = []
        for run in range(affordable(runs, lead)):
            turns += reversed(close) if run % 2 else close
        for each, time in zip(turns, clock([each.launch for each in turns]), strict=True):
            each.times.append(time)
