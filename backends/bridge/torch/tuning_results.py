"""Makes Inductor's own tuner find its results in our tiers, and obey `autotuning.on_miss`."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from knobs.backends.adapters import torch
from knobs.backends.bridge.patching import Group, Stage
from knobs.backends.inductor.entries import enabled
from knobs.backends.inductor.surroundings import is_open_to_others, target
from knobs.backends.kernels import processor
from knobs.namespaces import cache

Timings = dict[Any, float]

_LOST = "{} of torch.compile stay in its own folder"
_LOCAL_CACHE = "torch._inductor.runtime.autotune_cache:LocalAutotuneCache"  # torch offers its methods for overriding.
_HEURISTICS = "torch._inductor.runtime.triton_heuristics"

best_configs = Group("best configurations", lost=_LOST.format("the best configurations"), stage=Stage.INSTALLED)
kernels = Group("kernel timings", lost=_LOST.format("the kernels' timings"), stage=Stage.INSTALLED)
matmuls = Group("matmul timings", lost=_LOST.format("the matmuls' timings"), stage=Stage.INSTALLED)

# Inductor names the files that it writes by their content. A script with a kernel pasted in could hold anything.
_is_generated = re.compile(r".*/[a-z2-7]{2}/\w{52,}\.(py|best_config)").fullmatch


@best_configs.wrap(f"{_LOCAL_CACHE}._backend_get", ["key"])
def _get_best_config(original: Callable[..., object], own_cache: object, key: str) -> object:
    """Return a generated kernel's best configuration from our tiers, or else from Inductor's folder.

    While a record is taken, only Inductor's folder is asked.
    """
    from knobs.backends.inductor import tuning

    def in_inductors_folder() -> Any:
        with suppress(OSError):  # A graph from another machine names that machine's folder.
            return original(own_cache, key)

    if cache.record or not (enabled() and _is_generated(key)):  # A record must see every candidate.
        return original(own_cache, key)
    return tuning.best_config(os.path.basename(key), in_inductors_folder, not is_open_to_others(key))


@best_configs.wrap(f"{_LOCAL_CACHE}._backend_put", ["key", "data"])
def _put_best_config(original: Callable[..., None], own_cache: object, key: str, data: bytes) -> None:
    """Store a generated kernel's best configuration in our tiers, and in Inductor's folder if that works."""
    from knobs.backends.inductor import tuning

    if not (enabled() and _is_generated(key)):
        return original(own_cache, key, data)
    tuning.save_best_config(os.path.basename(key), data)
    with suppress(OSError):
        original(own_cache, key, data)


@kernels.wrap(f"{_HEURISTICS}:CachingAutotuner.benchmark_all_configs")
def _remembering_timings(
    original: Callable[..., Timings], tuner: torch.InductorTuner, *args: Any, **kwargs: Any
) -> object:
    """Return the timings of a kernel's candidates: stored ones, or else new ones, which are then stored.

    Inductor keeps no best configuration where it adds candidates late, as for a reduction short of registers.
    """
    from knobs.backends.inductor import tuning

    if not enabled():
        return original(tuner, *args, **kwargs)
    meta, file = tuner.inductor_meta, tuner.filename or ""
    is_kept = _is_generated(file) and meta.get("autotune_local_cache", True) and not meta.get("force_disable_caches")
    candidates = {f"{each.config} {each.cache_hash}": each for each in tuner.launchers}
    stored = tuning.Timings(tuner.fn.__name__, target(), candidates, os.path.basename(file))
    known = stored.get() if is_kept else None
    if known:
        return known
    with tuning.benchmarking(tuner.fn.__name__, target(), stored.address):
        timings = original(tuner, *args, **kwargs)
    if is_kept:
        stored.put(timings)
    return timings


@kernels.wrap(f"{_HEURISTICS}:CoordescTuner.autotune")
def _reporting_a_descent(original: Callable[..., object], tuner: Any, *args: Any, **kwargs: Any) -> object:
    """Run Inductor's coordinate descent as a reported benchmark, which `autotuning.on_miss` may refuse."""
    from knobs.backends.inductor import tuning

    if not enabled():
        return original(tuner, *args, **kwargs)
    with tuning.benchmarking(tuner.name, target()):
        return original(tuner, *args, **kwargs)


@matmuls.wrap("torch._inductor.codecache:PersistentCache.lookup", ["choices", "op", "inputs", "benchmark"])
def _remembering_templates(
    original: Callable[..., Timings],
    own_cache: Any,
    choices: list[Any],
    op: str,
    inputs: str,
    benchmark: Callable[[list[Any]], Timings] | None,
    *args: Any,
    **kwargs: Any,
) -> object:
    """Keep the choice among templates under `max-autotune`. It is asked for only when a graph is compiled."""
    from knobs.backends.inductor import tuning

    if not (enabled() and torch.inductor_config().autotune_local_cache):
        return original(own_cache, choices, op, inputs, benchmark, *args, **kwargs)
    machine = torch.system()["hash"], processor.field("model name") if target() == "cpu" else None
    call = op, inputs, torch.matmul_precision(), list(filter(None, (*args, *kwargs.values())))
    candidates = {each.hash_key(): each for each in choices}
    stored = tuning.Timings(op, target(), candidates, call, machine, torch.codecache().torch_key())
    known = stored.get()
    if known:
        return known
    has_measured = False

    def measure(choices: list[Any]) -> Timings:
        nonlocal has_measured
        assert benchmark is not None
        has_measured = True
        with tuning.benchmarking(op, target(), stored.address):
            return benchmark(choices)

    timings = original(own_cache, choices, op, inputs, benchmark and measure, *args, **kwargs)
    if has_measured or not is_open_to_others(str(own_cache.get_local_cache_path())):
        stored.put(timings, made_here=has_measured)
    return timings
