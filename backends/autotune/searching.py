"""Finds a winner where no result gives one: by timing or by a guess, and past `autotuning.check`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from knobs.backends.autotune import racing, tensors
from knobs.backends.autotune.clock import brief_benchmark, is_capturing
from knobs.backends.autotune.contest import Contest
from knobs.namespaces import autotuning

if TYPE_CHECKING:
    from knobs.backends.autotune.tensors import Copy


def should_check() -> bool:
    return autotuning.check and not is_capturing()


def by_timing(contest: Contest) -> list[Any]:
    """The candidates that ran, fastest first."""
    if contest.channel is not None:
        from knobs.backends.autotune import together

        together.time(contest)
        return contest.by_speed()
    trial = contest.trial
    hurry = trial.may_hurry and autotuning.together == "off"
    if hurry and trial.has_default_bench:
        return racing.race(contest)
    # A benchmark of the kernel's own may use the host's clock, so no compile runs beside it.
    configs = contest.compile(contest.order)
    with trial.default_bench(brief_benchmark) if hurry and trial.own_bench else contextlib.nullcontext():
        for config in configs:
            contest.timings[config] = trial.time(config)
    return contest.by_speed()


def best(contest: Contest, ranking: Callable[[], Iterable[Any]], *, preserve: bool = False) -> Any:
    """The first of `ranking()` that may win, or None. A check leaves the tensors as they were; `preserve` does too."""
    checking = should_check()
    copies = _copies(contest) if checking or preserve else "nobody asked for copies"
    contest.tried_check, contest.restored = checking, not isinstance(copies, str)
    try:
        if not checking:
            return next(iter(ranking()), None)
        from knobs.backends.autotune.checking import Check

        return Check(contest, copies).best(ranking)
    finally:
        for copy in () if isinstance(copies, str) else copies:
            copy.restore()


def _copies(contest: Contest) -> list[Copy] | str:
    if contest.channel is not None and autotuning.together == "lockstep":
        return "in lockstep, other ranks may write to its tensors"
    try:
        return tensors.copy_all(contest.trial.arguments)
    except tensors.CannotCopy as error:
        return str(error)
