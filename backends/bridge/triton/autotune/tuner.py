"""Hands an autotuned kernel's misses to `knobs.backends.autotune`, and keeps its picks apart by device model and knobs.

Triton's own `run` stays. It asks `check_disk_cache` at a miss if `cache_results` is true, so that is always true here.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from threading import get_ident
from typing import Any

from knobs.backends.adapters import triton
from knobs.backends.autotune.picks import Family, Picks
from knobs.backends.bridge import status
from knobs.backends.bridge.patching import Group
from knobs.backends.bridge.replacing import Changes, getter_of
from knobs.backends.bridge.triton.autotune.artifact_tuning import choose_with_artifacts
from knobs.backends.bridge.triton.launch import memory, recorder
from knobs.backends.kernels.snapshot import Snapshot
from knobs.core.errors import KnobError
from knobs.core.frozen_knobs import FrozenKnobs
from knobs.namespaces import autotuning, cpu

_CLASS = "triton.runtime.autotuner:Autotuner"

_driver: Any = None
_cached_at_attach = False
_one_model: Any = None  # a driver whose devices are all alike
# From what is quick to find at a launch, to what decides which picks apply.
_situations: dict[tuple[object, ...], str] = {}
_last: tuple[Any, ...] = (None,) * 5  # the identity, tag, driver, threads and situation of the latest launch
PICKS_GO_BY = ("autotuning.tag", "autotuning.check", "cpu.threads")  # beside the identity and the driver
_choosing: ContextVar[Any] = ContextVar("knobs.choosing", default=None)  # the tuner whose miss this thread is answering
_era = object()  # replaced after a write to one of these
ERA = (globals(), "_era")  # where the short launch path looks for it
_MADE_FROM_CACHE = (
    "_knobs_family",
    "_knobs_picks",
    "_knobs_latest",
    "_knobs_guesses",
    "_knobs_names",
)  # The last is the short launch path's.


group = Group("autotune", lost="autotuned kernels keep Triton's own store, and our `autotuning` knobs are ignored")

group.assign(f"{_CLASS}.cache_results", lambda _: property(_is_ours, _setter("cache_results")), is_new=True)
group.assign(f"{_CLASS}.cache", lambda _: property(_picks, _setter("cache", *_MADE_FROM_CACHE)), is_new=True)
group.assign(f"{_CLASS}.nargs", lambda _: property(_arguments, _set_arguments), is_new=True)
group.replace(f"{_CLASS}.check_disk_cache", ["tuning_key", "configs", "bench_fn"])(lambda _: _choose)


@group.setup
def _follow_the_knobs(changes: Changes) -> None:
    global _driver, _cached_at_attach
    _driver = triton.drivers()
    with contextlib.suppress(KnobError):
        _cached_at_attach = autotuning.cache
    changes.observe(_end_era, lambda slot: slot.name in PICKS_GO_BY)


def _end_era(_: object) -> None:
    global _era
    _era = object()


@group.replace(f"{_CLASS}.__init__", ["fn", "arg_names", "configs", "key"])
def _noting_the_request(stock: Callable[..., None]) -> Callable[..., None]:
    """Triton folds `autotuning.cache` into the kernel's `cache_results` for good. We read the knob at each miss."""
    place = list(inspect.signature(stock).parameters).index("cache_results") - 1

    def __init__(self: triton.Autotuner, *args: Any, **kwargs: Any) -> None:
        stock(self, *args, **kwargs)
        self._knobs_has_own_cache, self._knobs_family = False, Family()
        vars(self)["cache"] = self._knobs_family.original
        self._knobs_asked = bool(args[place] if len(args) > place else kwargs.get("cache_results"))

    return __init__


def _setter(name: str, *derived: str) -> Callable[[Any, Any], None]:
    def assign(tuner: triton.Autotuner, value: Any) -> None:
        attributes = vars(tuner)
        attributes[name] = value
        for each in derived:
            attributes.pop(each, None)
        if name == "cache":  # `__init__` takes this back for the one that it makes.
            attributes["_knobs_has_own_cache"] = True
        if name == "cache_results":
            attributes["_knobs_asked"] = bool(value)

    return assign


def _is_ours(tuner: triton.Autotuner) -> bool:
    if type(tuner).check_disk_cache is not _choose:  # a subclass with a store of its own
        return bool(vars(tuner).get("cache_results"))
    return triton.function_of(tuner) is not None


def _choose(
    self: triton.Autotuner, tuning_key: tuple[Any, ...], configs: list[triton.Config], bench_fn: Callable[[], None]
) -> bool:
    if (function := triton.function_of(self)) is None:
        bench_fn()
        return False
    from knobs.backends.autotune.choosing import choose
    from knobs.backends.autotune.turns import turn
    from knobs.backends.bridge.triton.autotune.trials import Call

    attributes = vars(self)
    asked = attributes.get("_knobs_asked", attributes.get("cache_results") and not _cached_at_attach)
    # Every candidate is compiled under the knobs for which the result is kept.
    token = _choosing.set(self)
    try:
        with turn(self, function.__name__), FrozenKnobs(), recorder.as_candidate():
            if tuning_key in self.cache:  # Another thread came first.
                return True
            call = Call(self, function, tuning_key, configs, bench_fn, bool(asked or autotuning.cache))
            if status.captures_artifact or status.has_loaded_artifact:
                stock = inspect.unwrap(_choose)
                return choose_with_artifacts(stock, self, tuning_key, configs, lambda: choose(call))
            return choose(call)
    except BaseException:
        self.nargs = None  # The program may be short of memory.
        raise
    finally:
        _choosing.reset(token)


@group.replace(f"{_CLASS}._bench", ["args", "config"])
def _also_for_other_tuners(stock: Callable[..., Any]) -> Callable[..., Any]:
    """A subclass with its own `run` or store times candidates without asking us, as does an interpreted kernel."""

    def _bench(self: triton.Autotuner, *args: Any, config: triton.Config, **kwargs: Any) -> Any:
        if _choosing.get() is self:
            return stock(self, *args, config=config, **kwargs)
        from knobs.backends.autotune.other_tuners import around_a_benchmark, obey_the_knobs
        from knobs.backends.bridge.triton.autotune.trials import Trial

        trial = Trial(self, triton.function_of(self), args, kwargs, config)
        if triton.function_of(self) is not None:  # Under the interpreter, no result could exist.
            obey_the_knobs(self, self.base_fn.__name__)
        with around_a_benchmark(self.base_fn.__name__, trial, config), recorder.as_candidate():
            return stock(self, *args, config=config, **kwargs)

    return _bench


def _arguments(tuner: triton.Autotuner) -> Any:
    """Triton keeps a launch's arguments on the kernel, where another thread's launch would replace them."""
    attributes = tuner.__dict__
    try:
        arguments = attributes.get("_knobs_nargs", {}).get(get_ident(), attributes["nargs"])
    except KeyError:
        raise AttributeError("nargs") from None
    if type(arguments) is tuple:  # as the short launch path leaves them
        arguments = attributes["_knobs_nargs"][get_ident()] = dict(zip(tuner.arg_names, arguments, strict=False))
    return arguments


def _set_arguments(tuner: triton.Autotuner, arguments: Any) -> None:
    attributes = tuner.__dict__
    attributes["nargs"] = attributes.setdefault("_knobs_nargs", {})[get_ident()] = arguments
    if arguments is None:
        del attributes["_knobs_nargs"][get_ident()]


def _moment() -> tuple[object, ...]:
    active = _driver.active
    device = active.get_current_device()
    threads = (cpu.threads or 0) if device == "cpu" else None
    return memory.present_identity(), autotuning.tag, active, threads, None if active is _one_model else device


def _picks(tuner: triton.Autotuner) -> Any:
    """Triton asks twice a launch, and nearly always nothing has changed since the last."""
    global _last
    try:
        identity, tag, active, threads, situation = _last
        if (
            identity is not memory.present_identity()
            or active is not _driver.active
            or tag != autotuning.tag
            or (threads is not None and threads != (cpu.threads or 0))
        ):
            situation = _situations[moment := _moment()]
            if moment[4] is None:  # Where the devices differ, each launch must ask which one is current.
                _last = (*moment[:4], situation)
        picks = tuner._knobs_picks[situation]
        if picks.unchecked and autotuning.check:
            picks.withdraw_unchecked()
        return picks
    except Exception:
        pass
    attributes = vars(tuner)
    seeds = attributes["cache"]
    if attributes.get("_knobs_has_own_cache") or type(seeds) not in (dict, Picks):
        with_guesses = attributes.get("_knobs_guesses")
        return with_guesses if with_guesses is not None and with_guesses.guesses else seeds
    if "nargs" not in attributes or triton.function_of(tuner) is None:
        return seeds  # It never ran, so no driver need start.
    try:
        situation = _situation()
    except KnobError:
        raise
    except RuntimeError:  # The driver that it ran on is gone.
        return attributes.get("_knobs_latest", seeds)
    family = attributes["_knobs_family"] = attributes.get("_knobs_family") or Family(seeds)
    attributes["_knobs_picks"] = family.members
    attributes["_knobs_latest"] = picks = family.picks_for(situation)
    if autotuning.check:
        picks.withdraw_unchecked()
    return picks


def is_tuner_cache_stable(tuner: triton.Autotuner, picks: Any) -> bool:
    """Whether `cache` stays this object, with nothing to withdraw, until a knob or the driver changes."""
    if getter_of(tuner, "cache") is not _picks or autotuning.check or not memory.keeps(triton.function_of(tuner)):
        return False
    identity, _, active, _, situation = _last
    is_present = identity is memory.present_identity() and active is _driver.active
    return is_present and picks is vars(tuner).get("_knobs_picks", {}).get(situation)


def _situation() -> str:
    global _one_model
    from knobs.backends.autotune.results import configuration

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
