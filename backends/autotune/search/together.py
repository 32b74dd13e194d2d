"""`autotuning.together`: ranks agree on hit or miss, time the candidates between them, and take one winner."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from knobs.backends.adapters import triton
from knobs.backends.autotune.distributed import channels, ranks
from knobs.backends.autotune.distributed.channels import Channel
from knobs.backends.autotune.picks import GUESSES
from knobs.backends.autotune.results import document
from knobs.backends.autotune.results.model import Address, Result, Timing, Timings, as_measured, digest, timing_of
from knobs.backends.autotune.search.backups import WouldSpoil
from knobs.backends.autotune.search.clock import Clock, quantiles_of
from knobs.core.environ import getenv
from knobs.core.errors import KnobError, warn_once
from knobs.namespaces import autotuning

if TYPE_CHECKING:
    from knobs.backends.autotune.calls import Trial
    from knobs.backends.autotune.search.contest import Contest

_BUDGET_MS = 100.0  # for a candidate, as in Triton's own benchmark
_FIRST_RUNS = 5
_MOST_RUNS = 1000


def channel() -> Channel | None:
    found = channels.connect()
    if found is None and not _is_the_only_rank():
        warn_once(
            "autotune-alone",
            f"autotuning.together is {autotuning.together!r} and WORLD_SIZE is {getenv('WORLD_SIZE')}, but this "
            "process is in no group, so it tunes alone. Call torch.distributed.init_process_group before the first "
            "launch, or set autotuning.group.",
        )
    return found


def _is_the_only_rank() -> bool:
    """For a process that has no channel."""
    return autotuning.group is not None or getenv("WORLD_SIZE") in (None, "", "1")


def refuse(channel: Channel, cause: str) -> NoReturn:
    """Raise on every rank: the others are waiting for this one."""

    def fail() -> None:
        raise KnobError(cause)

    ranks.step(channel, "Tuning together", fail)
    raise KnobError(cause)


def agree_on_hit(contest: Contest, find: Callable[[], Result | None]) -> tuple[Result | None, str]:
    """The result of the lowest rank that has one, or what to do without one. All raise if any rank may not tune."""
    channel, address, mine = contest.channel, contest.address, autotuning.on_miss
    if channel is None or address is None:
        return find(), _on_miss([mine] if _is_the_only_rank() else [mine, "tune"])
    what = _title(address)

    def look() -> object:
        found, order = find(), [contest.configs.index(config) for config in contest.order]
        return [ranks.told(address.configuration), found and document.dumps({address: found}), mine, order]

    configurations, results, modes, orders = zip(*ranks.step(channel, what, look), strict=True)
    ranks.require_one_configuration(what, configurations)
    contest.order = [contest.configs[place] for place in orders[0]]
    if found := next(filter(None, results), None):
        return document.loads(found)[address], "tune"
    if "error" in modes and mine != "error":
        rank = modes.index("error")
        raise KnobError(f"No rank has a result for {address}, and autotuning.on_miss is 'error' on rank {rank}.")
    return None, _on_miss(modes)


def _on_miss(modes: Sequence[str]) -> str:
    """Ranks guess only if all do. Their compiles would end in different calls, so none races in the background."""
    mine = autotuning.on_miss
    if mine not in GUESSES or (set(modes) == {mine} and (mine != "background" or len(modes) == 1)):
        return mine
    warn_once(
        ("autotune-guess", mine),
        f"autotuning.on_miss is {mine!r}, but the kernel is tuned now: under autotuning.together, no rank guesses or "
        "races alone. Give every rank of the group 'first' or 'nearest', or turn autotuning.together off.",
    )
    return "tune"


def time(contest: Contest, cover: Callable[[Any], None]) -> None:
    """Give `contest` the same timings on every rank. If `cover` raises `WouldSpoil` on any, all do and none times."""
    channel, address = contest.channel, contest.address
    assert channel is not None and address is not None
    if autotuning.together == "lockstep":
        timings = _in_lockstep(channel, _title(address), contest)
    else:
        timings = _shared_out(channel, _title(address), contest, cover)
    contest.timings = dict(zip(contest.order, as_measured(timings), strict=True))
    contest.skipped = {}  # Only one rank may know why a candidate has no timing.


def _title(address: Address) -> str:
    """It holds all that must be equal on every rank but the configuration, whose differences get better words."""
    kernel = address.kernel
    listed = digest((kernel.keyed_by, kernel.candidates))
    return (
        f"Tuning {address} together ({autotuning.together}; source {kernel.source[:8]}, "
        f"{len(kernel.candidates)} candidates {listed[:8]})"
    )


def _shared_out(channel: Channel, what: str, contest: Contest, cover: Callable[[Any], None]) -> list[Timing]:
    configs = contest.order
    mine = configs[channel.rank :: channel.size]
    ready: list[Any] = []

    def prepare() -> str:
        ready.extend(contest.compile(mine))
        try:
            for config in ready:
                cover(config)
        except WouldSpoil as error:
            return str(error)
        return ""

    for obstacle in filter(None, ranks.step(channel, what, prepare)):
        raise WouldSpoil(obstacle)

    def time_mine() -> list[Timing]:
        return [timing_of(contest.trial.time(config)) if config in ready else None for config in mine]

    shares = ranks.step(channel, what, time_mine)
    return list(Timings([shares[place % channel.size][place // channel.size] for place in range(len(configs))]))


def _in_lockstep(channel: Channel, what: str, contest: Contest) -> list[Timing]:
    """No rank launches a candidate before it is known to load on all, since the launch may wait for them."""
    configs, trial = contest.order, contest.trial

    def load() -> list[bool]:
        # Each rank starts at another place, so that ranks with one cache compile each candidate once between them.
        start = channel.rank * len(configs) // channel.size
        fit = {each for each in contest.compile(configs[start:] + configs[:start]) if trial.loads(each) is not False}
        return [config in fit for config in configs]

    fits = map(all, zip(*ranks.step(channel, what, load), strict=True))
    return [_time_in_step(channel, what, trial, each) if fit else None for each, fit in zip(configs, fits, strict=True)]


def _time_in_step(channel: Channel, what: str, trial: Trial, config: triton.Config) -> Timing:
    """Triton's benchmark derives the number of launches from its own clock, which would differ from rank to rank."""

    def slowest(bench: Callable[..., Any]) -> Timing:
        launches = 0

        def counting(launch: Callable[[], None], **options: Any) -> Any:
            def counted() -> None:
                nonlocal launches
                launches += 1
                launch()

            return bench(counted, **options)

        sent = ranks.step(channel, what, lambda: [timing_of(trial.time(config, counting)), launches])
        if len(counts := {count for _, count in sent}) > 1:
            raise KnobError(
                f"{what} failed: ranks launched one candidate between {min(counts)} and {max(counts)} times. In "
                "lockstep, a kernel's own do_bench must launch it a fixed number of times."
            )
        timings = [timing for timing, _ in sent]
        return None if None in timings else tuple(max(timings))

    if trial.own_bench is not None:
        return slowest(trial.own_bench)
    if (estimate := slowest(_fixed_bench(_FIRST_RUNS))) is None:
        return None
    runs = math.ceil(_BUDGET_MS / max(estimate[0], _BUDGET_MS / _MOST_RUNS))
    return estimate if runs <= _FIRST_RUNS else slowest(_fixed_bench(runs))


def _fixed_bench(runs: int) -> Callable[..., list[float]]:
    """A benchmark that times exactly `runs` launches, each on a cold cache, after one to warm up."""

    def bench(launch: Callable[[], None], quantiles: tuple[float, ...]) -> list[float]:
        launch()
        return quantiles_of(Clock().times([launch] * runs), quantiles)

    return bench
