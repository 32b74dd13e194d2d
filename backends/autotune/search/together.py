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
    """Return the channel to the other ranks, or `None`. Warn if there are other ranks but no group."""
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
    """Return whether a process that has no channel is meant to be alone."""
    return autotuning.group is not None or getenv("WORLD_SIZE") in (None, "", "1")


def refuse(channel: Channel, cause: str) -> NoReturn:
    """Raise `KnobError(cause)` on every rank, since the others are waiting for this rank."""

    def fail() -> None:
        raise KnobError(cause)

    ranks.step(channel, "Tuning together", fail)
    raise KnobError(cause)


def agree_on_hit(contest: Contest, find: Callable[[], Result | None]) -> tuple[Result | None, str]:
    """Return the result of the lowest rank that has one, and the `on_miss` that all ranks follow.

    If there is no result and any rank may not tune, all raise.
    """
    channel, address = contest.channel, contest.address
    own_mode = autotuning.on_miss
    if channel is None or address is None:
        return find(), _on_miss([own_mode] if _is_the_only_rank() else [own_mode, "tune"])
    what = _title(address)

    def look() -> object:
        found = find()
        order = [contest.configs.index(config) for config in contest.order]
        return [ranks.encode(address.configuration), found and document.dumps({address: found}), own_mode, order]

    configurations, results, modes, orders = zip(*ranks.step(channel, what, look), strict=True)
    ranks.require_one_configuration(what, configurations)
    contest.order = [contest.configs[index] for index in orders[0]]
    found = next(filter(None, results), None)
    if found:
        return document.loads(found)[address], "tune"
    if "error" in modes and own_mode != "error":
        rank = modes.index("error")
        raise KnobError(f"No rank has a result for {address}, and autotuning.on_miss is 'error' on rank {rank}.")
    return None, _on_miss(modes)


def _on_miss(modes: Sequence[str]) -> str:
    """Return the `on_miss` to follow, given every rank's. Ranks guess only if all do.

    None races in the background, since their compiles would end in different calls.
    """
    own_mode = autotuning.on_miss
    if own_mode not in GUESSES or (set(modes) == {own_mode} and (own_mode != "background" or len(modes) == 1)):
        return own_mode
    warn_once(
        ("autotune-guess", own_mode),
        f"autotuning.on_miss is {own_mode!r}, but the kernel is tuned now: under autotuning.together, no rank "
        "guesses or races alone. Give every rank of the group 'first' or 'nearest', or turn autotuning.together off.",
    )
    return "tune"


def time(contest: Contest, back_up: Callable[[triton.Config], None]) -> None:
    """Give `contest` the same timings on every rank. If `back_up` raises `WouldSpoil` on any, all do and none times."""
    channel, address = contest.channel, contest.address
    assert channel is not None and address is not None
    if autotuning.together == "lockstep":
        timings = _in_lockstep(channel, _title(address), contest)
    else:
        timings = _shared_out(channel, _title(address), contest, back_up)
    contest.timings = dict(zip(contest.order, as_measured(timings), strict=True))
    contest.skipped = {}  # Only one rank may know why a candidate has no timing.


def _title(address: Address) -> str:
    """Return the name of a tuning's steps, which holds all that must be equal on every rank.

    It leaves out the configuration, whose differences get a better message.
    """
    kernel = address.kernel
    listed = digest((kernel.keyed_by, kernel.candidates))
    return (
        f"Tuning {address} together ({autotuning.together}; source {kernel.source[:8]}, "
        f"{len(kernel.candidates)} candidates {listed[:8]})"
    )


def _shared_out(
    channel: Channel, what: str, contest: Contest, back_up: Callable[[triton.Config], None]
) -> list[Timing]:
    """Have each rank time a share of the candidates. Return all the timings."""
    configs = contest.order
    own_share = configs[channel.rank :: channel.size]
    ready: list[triton.Config] = []

    def prepare() -> str:
        ready.extend(contest.compile(own_share))
        try:
            for config in ready:
                back_up(config)
        except WouldSpoil as error:
            return str(error)
        return ""

    for obstacle in filter(None, ranks.step(channel, what, prepare)):
        raise WouldSpoil(obstacle)

    def time_own_share() -> list[Timing]:
        return [timing_of(contest.trial.time(config)) if config in ready else None for config in own_share]

    shares = ranks.step(channel, what, time_own_share)
    return list(Timings([shares[index % channel.size][index // channel.size] for index in range(len(configs))]))


def _in_lockstep(channel: Channel, what: str, contest: Contest) -> list[Timing]:
    """Have all ranks time each candidate at once. Return the timings.

    No rank launches a candidate before it is known to load on all, since the launch may wait for them.
    """
    configs, trial = contest.order, contest.trial

    def load() -> list[bool]:
        # Each rank starts at another candidate, so that ranks with one cache compile each candidate once between them.
        start = channel.rank * len(configs) // channel.size
        fit = {each for each in contest.compile(configs[start:] + configs[:start]) if trial.loads(each) is not False}
        return [config in fit for config in configs]

    fits = map(all, zip(*ranks.step(channel, what, load), strict=True))
    return [_time_in_step(channel, what, trial, each) if fit else None for each, fit in zip(configs, fits, strict=True)]


def _time_in_step(channel: Channel, what: str, trial: Trial, config: triton.Config) -> Timing:
    """Time a candidate with equally many launches on every rank. Return the slowest rank's timing.

    Triton's benchmark derives the number of launches from its own clock, which would differ from rank to rank.
    """

    def slowest(bench: Callable[..., Any]) -> Timing:
        launches = 0

        def counting(launch: Callable[[], None], **options: Any) -> Any:
            def counted() -> None:
                nonlocal launches
                launches += 1
                launch()

            return bench(counted, **options)

        sent = ranks.step(channel, what, lambda: [timing_of(trial.time(config, counting)), launches])
        counts = {count for _, count in sent}
        if len(counts) > 1:
            raise KnobError(
                f"{what} failed: ranks launched one candidate between {min(counts)} and {max(counts)} times. In "
                "lockstep, a kernel's own do_bench must launch it a fixed number of times."
            )
        timings = [timing for timing, _ in sent]
        return None if None in timings else tuple(max(timings))

    if trial.own_bench is not None:
        return slowest(trial.own_bench)
    estimate = slowest(_fixed_bench(_FIRST_RUNS))
    if estimate is None:
        return None
    runs = math.ceil(_BUDGET_MS / max(estimate[0], _BUDGET_MS / _MOST_RUNS))
    return estimate if runs <= _FIRST_RUNS else slowest(_fixed_bench(runs))


def _fixed_bench(runs: int) -> Callable[..., list[float]]:
    """Return a benchmark that times exactly `runs` launches, each on a cold cache, after one to warm up."""

    def bench(launch: Callable[[], None], quantiles: tuple[float, ...]) -> list[float]:
        launch()
        return quantiles_of(Clock(may_repeat=False).times([launch] * runs), quantiles)

    return bench
