"""Finds a winner where no result gives one, by timing or by a guess, and checks it. The tensors end as they were."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from knobs.backends.adapters import torch, triton
from knobs.backends.autotune.search import arrivals, progress, racing
from knobs.backends.autotune.search.backups import Backups, WouldSpoil
from knobs.backends.autotune.search.checking import Check
from knobs.backends.autotune.search.clock import brief_benchmark
from knobs.backends.autotune.search.contest import Contest
from knobs.namespaces import autotuning, compilation


def should_check() -> bool:
    """Return whether a pick that is not tuned just now is to be checked."""
    return bool(autotuning.check) and not triton.is_capturing()


@contextlib.contextmanager
def backed_up(contest: Contest) -> Iterator[Backups]:
    """Copy what each candidate may write before it runs in the block. Either all ranks do so, or none."""
    with Backups(contest.trial) as backups, contest.trial.before_each_run(backups.back_up):
        backups.off = next(filter(None, contest.on_every_rank("Copying for", lambda: backups.off)), "")
        contest.restored = not backups.off
        yield backups
    contest.warnings += [f"The tuning of {contest} {message}." for message in backups.warnings]


def fastest(contest: Contest) -> Any:
    """Return the fastest candidate that may win, or None if none ran. Raises `WouldSpoil` if they cannot be timed."""
    with progress.shown(contest), backed_up(contest) as backups:
        ranking = _by_timing(contest, backups) or _retry_lost(contest, lambda: _by_timing(contest, backups)) or []
        contest.tried_check = autotuning.check is not False and not triton.is_capturing()
        if not contest.tried_check or (len(ranking) < 2 and not autotuning.check):
            return next(iter(ranking), None)
        check = Check(contest, backups)
        contest.trial.within_own_bench(lambda: check.vote(lambda: _voters(contest, ranking)))
        if ranking and ranking[0] in contest.wrong and _races(contest):  # The others dropped out against a wrong one.
            contest.timings = {config: contest.timings[config] for config in contest.wrong if config in ranking}
            ranking = racing.race(contest, resumes=False)
        return check.first_steady(config for config in ranking if config not in contest.wrong)


def _retry_lost(contest: Contest, search: Callable[[], Any]) -> Any:
    """Search again, compiling in this process as Triton would, if a worker died. For when no candidate is left."""
    if not any(contest.on_every_rank("Compiling", lambda: contest.trial.has_lost_a_candidate)):
        return None
    contest.clear_timings()
    with compilation.local(jobs=1):
        return search()


def _voters(contest: Contest, ranking: list[triton.Config]) -> list[triton.Config]:
    """Return the candidates that vote: all that ran.

    Unless the user asks for the check, a rank compiles only its own share of them and the winner.
    """
    ran = [config for config in contest.order if config in ranking]
    if contest.channel is not None and not autotuning.check:
        own = contest.order[contest.channel.rank :: contest.channel.size]
        ran = [config for config in ran if config in own or config is ranking[0]]
    return [config for config in contest.compile(ran) if contest.trial.loads(config) is not False]


def first_right(contest: Contest, ranking: Callable[[], Iterable[Any]]) -> Any:
    """Return the first of `ranking()` that may win, or None.

    It times nothing, and checks only if the user asks for that.
    """
    contest.tried_check = should_check()
    with backed_up(contest) as backups:
        if not contest.tried_check:
            return next(iter(ranking()), None) or _retry_lost(contest, lambda: next(iter(ranking()), None))
        check = Check(contest, backups)
        check.vote(
            lambda: [each for each in contest.compile(list(dict.fromkeys(contest.order))) if fits(contest, each)]
        )
        return check.first_steady(ranking()) or _retry_lost(contest, lambda: next(iter(ranking()), None))


def fits(contest: Contest, config: triton.Config) -> bool:
    """Return whether a candidate compiles and fits the device for this call.

    If only a launch can tell, that is undone.
    """
    trial = contest.trial
    loads = trial.loads(config)
    if loads is not None:
        return loads
    with Backups(trial) as backups, trial.before_each_run(backups.back_up), contextlib.suppress(WouldSpoil):
        return bool(backups.off) or trial.launches(config)
    return True


def _races(contest: Contest) -> bool:
    """Return whether this contest is a race, and not a benchmark of each candidate in turn."""
    trial = contest.trial
    return trial.may_race and autotuning.together == "off" and trial.has_default_bench


def _by_timing(contest: Contest, backups: Backups) -> list[triton.Config]:
    """Return the candidates that ran, fastest first."""
    if contest.channel is not None:
        from knobs.backends.autotune.search import together

        together.time(contest, backups.back_up)
        return contest.by_speed()
    if _races(contest):
        return racing.race(contest)
    # A benchmark of the kernel's own may use the host's clock, so no compile runs beside it.
    trial = contest.trial
    may_hurry = trial.may_race and autotuning.together == "off"
    configs: Iterable[triton.Config]
    if may_hurry and not torch.has_ranks():
        entrants = [config for config in contest.order if config not in contest.skipped]
        configs = arrivals.worth_timing(contest, entrants, on_arrival=False)
    else:  # The benchmark may wait for the other ranks, so all must call it equally often.
        configs = contest.compile(contest.order)
    with trial.default_bench(brief_benchmark) if may_hurry and trial.own_bench else contextlib.nullcontext():
        for config in configs:
            contest.timings[config] = trial.time(config)
    return contest.by_speed()
