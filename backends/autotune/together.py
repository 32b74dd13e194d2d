"""`autotuning.together`: ranks agree on hit or miss, time the candidates between them, and take one winner."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

from knobs.backends.autotune import channels, document, ranks
from knobs.backends.autotune.channels import Channel
from knobs.backends.autotune.results import Address, Result, Timing, Timings, digest, fastest, timing_of
from knobs.core.environ import getenv
from knobs.core.errors import KnobError, warn_once
from knobs.namespaces import autotuning

if TYPE_CHECKING:
    from knobs.backends.autotune.calls import Call, Trial

_BUDGET_MS = 100.0  # for a candidate, as in Triton's own benchmark
_FIRST_RUNS = 5
_MOST_RUNS = 1000


def channel() -> Channel | None:
    found = channels.connect()
    if found is None and autotuning.group is None and getenv("WORLD_SIZE") not in (None, "", "1"):
        warn_once(
            "autotune-alone",
            f"autotuning.together is {autotuning.together!r} and WORLD_SIZE is {getenv('WORLD_SIZE')}, but this "
            "process is in no group, so it tunes alone. Call torch.distributed.init_process_group before the first "
            "launch, or set autotuning.group.",
        )
    return found


def refuse(channel: Channel, cause: str) -> NoReturn:
    """Raise on every rank: the others are waiting for this one."""

    def fail() -> None:
        raise KnobError(cause)

    ranks.step(channel, "Tuning together", fail)
    raise KnobError(cause)


def agree_on_hit(channel: Channel, address: Address, find: Callable[[], Result | None]) -> Result | None:
    """The result of the lowest rank that has one. If none has, and any rank may not tune, all raise."""
    what = _title(address)

    def look() -> object:
        found = find()
        return [ranks.told(address.configuration), found and document.dumps({address: found}), autotuning.on_miss]

    sent = ranks.step(channel, what, look)
    ranks.require_one_configuration(what, [configuration for configuration, _, _ in sent])
    for _, found, _ in sent:
        if found is not None:
            return document.loads(found)[address]
    strict = [rank for rank, (_, _, on_miss) in enumerate(sent) if on_miss == "error"]
    if strict and channel.rank not in strict:
        raise KnobError(f"No rank has a result for {address}, and autotuning.on_miss is 'error' on rank {strict[0]}.")
    return None


def tune(channel: Channel, call: Call, address: Address, configs: list[Any]) -> Result | None:
    method = _in_lockstep if autotuning.together == "lockstep" else _shared_out
    if call.trial is None:
        refuse(channel, f"The {type(call.tuner).__name__} of {address.kernel.name} tunes in a way of its own.")
    return fastest(method(channel, _title(address), call.trial, configs))


def _title(address: Address) -> str:
    """It holds all that must be equal on every rank but the configuration, whose differences get better words."""
    kernel = address.kernel
    listed = digest((kernel.keyed_by, kernel.candidates))
    return (
        f"Tuning {address} together ({autotuning.together}; source {kernel.source[:8]}, "
        f"{len(kernel.candidates)} candidates {listed[:8]})"
    )


def _shared_out(channel: Channel, what: str, trial: Trial, configs: list[Any]) -> list[Timing]:
    mine = configs[channel.rank :: channel.size]
    shares = ranks.step(channel, what, lambda: [timing_of(trial.time(config)) for config in mine])
    return list(Timings([shares[place % channel.size][place // channel.size] for place in range(len(configs))]))


def _in_lockstep(channel: Channel, what: str, trial: Trial, configs: list[Any]) -> list[Timing]:
    """No rank launches a candidate before it is known to load on all, since the launch may wait for them."""
    # Each rank starts at another place, so that ranks with one cache compile each candidate once between them.
    start = channel.rank * len(configs) // channel.size
    order = [*range(start, len(configs)), *range(start)]
    failed = ranks.step(channel, what, lambda: sorted(place for place in order if not trial.loads(configs[place])))
    unfit = set().union(*failed)
    return [None if place in unfit else _time_in_step(channel, what, trial, c) for place, c in enumerate(configs)]


def _time_in_step(channel: Channel, what: str, trial: Trial, config: Any) -> Timing:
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
        from triton.runtime import driver

        device, scratch = driver.active.get_device_interface(), driver.active.get_empty_cache_for_benchmark()
        spans = [(device.Event(enable_timing=True), device.Event(enable_timing=True)) for _ in range(runs)]
        launch()
        for start, end in spans:
            driver.active.clear_cache(scratch)
            start.record()
            launch()
            end.record()
        device.synchronize()
        times = sorted(start.elapsed_time(end) for start, end in spans)
        return [times[round(quantile * (runs - 1))] for quantile in quantiles]

    return bench
