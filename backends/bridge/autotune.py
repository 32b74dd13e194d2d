"""Hands an autotuned kernel's misses to `knobs.backends.autotune`, and keeps its picks apart by device model and knobs.

Triton's own `run` stays. It asks `check_disk_cache` at a miss if `cache_results` is true, so that is always true here.
"""

from __future__ import annotations

import contextlib
import inspect
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

from knobs.backends.bridge import memory
from knobs.backends.bridge.patching import Patches
from knobs.backends.kernels.snapshot import Snapshot
from knobs.core.errors import KnobError
from knobs.core.pinning import Pin
from knobs.namespaces import autotuning

_driver: Any = None
_cached_at_attach = False
_one_model: Any = None  # a driver whose devices are all alike
# From what is quick to find at a launch, to what decides which picks apply.
_situations: dict[tuple[object, ...], str] = {}
_last: tuple[Any, ...] = (None,) * 4  # the identity, tag, driver and situation of the latest launch


def apply(patches: Patches) -> None:
    global _driver, _cached_at_attach
    tuner = sys.modules["triton.runtime.autotuner"].Autotuner
    _driver = sys.modules["triton.runtime.driver"].driver
    with contextlib.suppress(KnobError):
        _cached_at_attach = autotuning.cache
    patches.wrap(tuner, "__init__", _noting_the_request, params=("fn", "arg_names", "configs", "key"))
    patches.wrap(tuner, "check_disk_cache", lambda _: _choose, params=("tuning_key", "configs", "bench_fn"))
    patches.set(tuner, "cache_results", property(_is_ours, _setter("cache_results")), new=True)
    patches.set(tuner, "cache", property(_picks, _setter("cache", "_knobs_picks", "_knobs_latest")), new=True)


def _noting_the_request(stock: Callable[..., None]) -> Callable[..., None]:
    """Triton folds `autotuning.cache` into the kernel's `cache_results` for good. We read the knob at each miss."""
    place = list(inspect.signature(stock).parameters).index("cache_results") - 1

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        stock(self, *args, **kwargs)
        self._knobs_asked = bool(args[place] if len(args) > place else kwargs.get("cache_results"))

    return __init__


def _setter(name: str, *derived: str) -> Callable[[Any, Any], None]:
    def assign(tuner: Any, value: Any) -> None:
        attributes = vars(tuner)
        attributes[name] = value
        for each in derived:
            attributes.pop(each, None)
        if name == "cache_results":
            attributes["_knobs_asked"] = bool(value)

    return assign


def _function(tuner: Any) -> Any:
    """The `@triton.jit` function under a kernel's decorators; there is none under the interpreter."""
    function, compiled = tuner.fn, sys.modules["triton.runtime.jit"].JITFunction
    while function is not None and not isinstance(function, compiled):
        function = getattr(function, "fn", None)
    return function


def _is_ours(tuner: Any) -> bool:
    if type(tuner).check_disk_cache is not _choose:  # a subclass with a store of its own
        return bool(vars(tuner).get("cache_results"))
    return _function(tuner) is not None


def _choose(self: Any, tuning_key: tuple[Any, ...], configs: list[Any], bench_fn: Callable[[], None]) -> bool:
    if (function := _function(self)) is None:
        bench_fn()
        return False
    from knobs.backends.autotune.choosing import choose

    with Pin():  # Every candidate is compiled under the knobs for which the result is kept.
        return choose(_Call(self, function, tuning_key, list(configs), bench_fn))


class _Call:
    def __init__(
        self, tuner: Any, function: Any, key: tuple[Any, ...], configs: list[Any], stock: Callable[[], None]
    ) -> None:
        self.tuner, self.function, self.key, self.configs, self._stock = tuner, function, key, configs, stock
        attributes = vars(tuner)
        asked = attributes.get("_knobs_asked", attributes.get("cache_results") and not _cached_at_attach)
        self.persistent = bool(asked or autotuning.cache)

    def benchmark(self, measure: Callable[[_Trial], dict[Any, Any]] | None = None) -> tuple[Any, dict[Any, Any]]:
        tuner, bench = self.tuner, self.tuner._bench
        timings: dict[Any, Any] = {}

        def look_up(*args: Any, config: Any, **kwargs: Any) -> Any:
            if not timings and measure is not None:
                timings.update(measure(_Trial(tuner, bench, args, kwargs)))
            return timings[config]

        with contextlib.nullcontext() if measure is None else _shadowed(tuner, "_bench", look_up):
            self._stock()
        return tuner.cache[self.key], tuner.configs_timings


class _Trial:
    def __init__(self, tuner: Any, bench: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._tuner, self._bench, self._args, self._kwargs = tuner, bench, args, kwargs
        # The old parameters `warmup`, `rep` and `use_cuda_graph` select one of Triton's benchmarks.
        own = getattr(tuner, "_do_bench", None)
        self.own_bench = None if (getattr(own, "__module__", None) or "").startswith("triton.") else own

    def time(self, config: Any, do_bench: Callable[..., Any] | None = None) -> Any:
        with contextlib.nullcontext() if do_bench is None else _shadowed(self._tuner, "do_bench", do_bench):
            return self._bench(*self._args, config=config, **self._kwargs)

    def loads(self, config: Any) -> bool:
        def load(launch: object, quantiles: object) -> list[float]:
            options = self._kwargs | config.all_kwargs()
            if config.pre_hook is not None:
                config.pre_hook(self._tuner.nargs | options)
            kernel = self._tuner.fn.run(*self._args, **options | {"warmup": True})
            if kernel is not None:
                kernel._init_handles()
            return [0.0]

        return math.isfinite(self.time(config, load)[0])


@contextlib.contextmanager
def _shadowed(tuner: Any, name: str, value: object) -> Iterator[None]:
    patches = Patches()
    patches.set_item(vars(tuner), name, value)
    try:
        yield
    finally:
        patches.undo()


class _Picks(dict[Any, Any]):
    """A kernel's picks in one situation."""

    siblings: dict[str, _Picks]

    def __missing__(self, key: Any) -> Any:
        """Triton looks twice, and another thread may change a knob in between."""
        for picks in list(self.siblings.values()):
            if key in picks:
                return picks[key]
        raise KeyError(key)


def _moment() -> tuple[object, ...]:
    active = _driver.active
    device = None if active is _one_model else active.get_current_device()
    return memory.present_identity(), autotuning.tag, active, device


def _picks(tuner: Any) -> Any:
    """Triton asks twice a launch, and nearly always nothing has changed since the last."""
    global _last
    try:
        identity, tag, active, situation = _last
        if identity is not memory.present_identity() or active is not _driver.active or tag != autotuning.tag:
            situation = _situations[moment := _moment()]
            if moment[3] is None:  # Where the devices differ, each launch must ask which one is current.
                _last = (*moment[:3], situation)
        return tuner._knobs_picks[situation]
    except Exception:
        pass
    attributes = vars(tuner)
    # What is in here was put there before we attached, or by the program. It applies everywhere, as in stock.
    seeds = attributes["cache"]
    if "nargs" not in attributes or type(seeds) is not dict or _function(tuner) is None:
        return seeds  # It never ran, so no driver need start; or the program keeps picks its own way.
    try:
        situation = _situation()
    except KnobError:
        raise
    except RuntimeError:  # The driver that it ran on is gone.
        return attributes.get("_knobs_latest", seeds)
    fresh = _Picks(seeds)
    fresh.siblings = attributes.setdefault("_knobs_picks", {})
    attributes["_knobs_latest"] = picks = fresh.siblings.setdefault(situation, fresh)
    return picks


def _situation() -> str:
    global _one_model
    from knobs.backends.autotune import configuration

    active = _driver.active
    if active is not _one_model and configuration.has_one_model(active):
        _one_model = active
    moment = _moment()
    if (situation := _situations.get(moment)) is None:
        snapshot = Snapshot()
        knobs = configuration.fingerprint(Snapshot(active.get_current_target().backend, of=snapshot))
        situation = repr((knobs, moment[1], configuration.device_model(active)))
        if moment[0] == memory.identity_of(snapshot):  # else the environment has changed, and no compile has seen it
            if len(_situations) > 1000:
                _situations.clear()
            _situations[moment] = situation
    return situation
