"""Inductor's own tuner finds its results in our tiers, and obeys `autotuning.on_miss`."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from knobs.backends.bridge.patching import Patches
from knobs.backends.bridge.torch.keys import is_open_to_others, target, unsalted_system
from knobs.backends.inductor.entries import enabled
from knobs.backends.kernels import processor
from knobs.namespaces import cache

# Inductor names the files that it writes by their content. A script with a kernel pasted in could hold anything.
_is_generated = re.compile(r".*/[a-z2-7]{2}/\w{52,}\.(py|best_config)").fullmatch


def apply(patches: Patches) -> None:
    patches.when_imported("torch._inductor.runtime.autotune_cache", _best_configs)
    patches.when_imported("torch._inductor.runtime.triton_heuristics", _kernels)
    patches.when_imported("torch._inductor.codecache", _matmuls)


def _torch_key() -> bytes:
    return sys.modules["torch._inductor.codecache"].torch_key()  # type: ignore[no-any-return]


def _precision() -> str:
    """Return the matmul precision as `PersistentCache` keys it: torch 2.15 brought a function for that."""
    older = sys.modules["torch"].get_float32_matmul_precision
    return str(getattr(sys.modules["torch._inductor.codecache"], "fp32_matmul_precision_key", older)())


def _best_configs(patches: Patches) -> None:
    """torch provides these two methods to be overridden."""
    from knobs.backends.inductor import tuning

    def getting(stock: Callable[..., Any]) -> Callable[..., Any]:
        def get(self: Any, key: str) -> Any:
            def in_inductors_folder() -> Any:
                with suppress(OSError):  # A graph from another machine names that machine's folder.
                    return stock(self, key)

            if cache.record or not (enabled() and _is_generated(key)):  # A record must see every candidate.
                return stock(self, key)
            return tuning.best_config(os.path.basename(key), in_inductors_folder, not is_open_to_others(key))

        return get

    def putting(stock: Callable[..., None]) -> Callable[..., None]:
        def put(self: Any, key: str, data: bytes) -> None:
            if not (enabled() and _is_generated(key)):
                return stock(self, key, data)
            tuning.save_best_config(os.path.basename(key), data)
            with suppress(OSError):
                stock(self, key, data)

        return put

    owner = sys.modules["torch._inductor.runtime.autotune_cache"].LocalAutotuneCache
    patches.wrap(owner, "_backend_get", getting, params=("key",))
    patches.wrap(owner, "_backend_put", putting, params=("key", "data"))


def _kernels(patches: Patches) -> None:
    """Inductor keeps no best configuration where it adds candidates late, as for a reduction short of registers."""
    from knobs.backends.inductor import tuning

    def remembering(stock: Callable[..., Any]) -> Callable[..., Any]:
        def benchmark_all_configs(self: Any, *args: Any, **kwargs: Any) -> Any:
            if not enabled():
                return stock(self, *args, **kwargs)
            meta, file = self.inductor_meta, self.filename or ""
            kept = (
                _is_generated(file) and meta.get("autotune_local_cache", True) and not meta.get("force_disable_caches")
            )
            candidates = {f"{each.config} {each.cache_hash}": each for each in self.launchers}
            stored = tuning.Timings(self.fn.__name__, target(), candidates, os.path.basename(file))
            if kept and (timings := stored.get()):
                return timings
            with tuning.benchmarking(self.fn.__name__, target(), stored.address):
                timings = stock(self, *args, **kwargs)
            if kept:
                stored.put(timings)
            return timings

        return benchmark_all_configs

    def reporting(stock: Callable[..., Any]) -> Callable[..., Any]:
        def autotune(self: Any, *args: Any, **kwargs: Any) -> Any:
            if not enabled():
                return stock(self, *args, **kwargs)
            with tuning.benchmarking(self.name, target()):
                return stock(self, *args, **kwargs)

        return autotune

    module = sys.modules["torch._inductor.runtime.triton_heuristics"]
    patches.wrap(module.CachingAutotuner, "benchmark_all_configs", remembering)
    patches.wrap(module.CoordescTuner, "autotune", reporting)


def _matmuls(patches: Patches) -> None:
    """The choice among templates under `max-autotune`. It is asked for only when a graph is compiled."""
    from knobs.backends.inductor import tuning

    def remembering(stock: Callable[..., Any]) -> Callable[..., Any]:
        def lookup(
            self: Any, choices: list[Any], op: str, inputs: str, benchmark: Any, *args: Any, **kwargs: Any
        ) -> Any:
            torch = sys.modules["torch"]
            if not (enabled() and torch._inductor.config.autotune_local_cache):
                return stock(self, choices, op, inputs, benchmark, *args, **kwargs)
            machine = unsalted_system()["hash"], processor.field("model name") if target() == "cpu" else None
            call = op, inputs, _precision(), list(filter(None, (*args, *kwargs.values())))
            candidates = {each.hash_key(): each for each in choices}
            stored = tuning.Timings(op, target(), candidates, call, machine, _torch_key())
            if timings := stored.get():
                return timings
            measured = []

            def measure(choices: list[Any]) -> Any:
                measured.append(True)
                with tuning.benchmarking(op, target(), stored.address):
                    return benchmark(choices)

            timings = stock(self, choices, op, inputs, benchmark and measure, *args, **kwargs)
            if measured or not is_open_to_others(str(self.get_local_cache_path())):
                stored.put(timings, made_here=bool(measured))
            return timings

        return lookup

    owner = sys.modules["torch._inductor.codecache"].PersistentCache
    patches.wrap(owner, "lookup", remembering, params=("choices", "op", "inputs", "benchmark"))
