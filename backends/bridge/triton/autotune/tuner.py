"""Hands an autotuned kernel's misses to `knobs.backends.autotune`, and keeps its picks apart by device model and knobs.

Triton's own `run` stays. It asks `check_disk_cache` at a miss if `cache_results` is true, so that is always true here.
"""

from __future__ import annotations

import contextlib
import functools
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
from knobs.backends.bridge.triton.launch import memory, recorder
from knobs.backends.kernels.snapshot import Snapshot
from knobs.core.errors import KnobError
from knobs.core.frozen_knobs import FrozenKnobs
from knobs.namespaces import autotuning, cpu

_CLASS = "triton.runtime.autotuner:Autotuner"

_driver: Any = None
_cached_at_attach = False
_one_model: Any = None  # a driver whose devices are all alike
# A *situation* is the text of all that decides which picks apply. Here each is kept by its `_quick_situation()`.
_situations: dict[tuple[object, ...], str] = {}
_last: tuple[Any, ...] = (None,) * 5  # the identity, tag, driver, threads and situation of the latest launch
KNOBS_OF_PICKS = ("autotuning.tag", "autotuning.check", "cpu.threads")  # beside the identity and the driver
_choosing: ContextVar[Any] = ContextVar("knobs.choosing", default=None)  # the tuner whose miss this thread is answering
other_choosers: list[Callable[[Any], bool]] = []
"""While a card is pretended, the function that stands in for `choosing.choose`."""
_change_token = object()  # replaced after a write to one of `KNOBS_OF_PICKS`
CHANGE_TOKEN = (globals(), "_change_token")  # where the short launch path looks for it
# What we keep on a tuner that an assignment to its `cache` outdates. The last is the short launch path's.
_MADE_FROM_CACHE = ("_knobs_family", "_knobs_picks", "_knobs_latest", "_knobs_guesses", "_knobs_names")


group = Group("autotune", lost="autotuned kernels keep Triton's own store, and our `autotuning` knobs are ignored")

group.assign(f"{_CLASS}.cache_results", lambda _: property(_checks_disk_cache, _setter("cache_results")), is_new=True)
group.assign(f"{_CLASS}.cache", lambda _: property(_picks, _setter("cache", *_MADE_FROM_CACHE)), is_new=True)
group.assign(f"{_CLASS}.nargs", lambda _: property(_arguments, _set_arguments), is_new=True)
group.replace(f"{_CLASS}.check_disk_cache", ["tuning_key", "configs", "bench_fn"])(lambda _: _choose)


@group.setup
def _follow_the_knobs(changes: Changes) -> None:
    global _driver, _cached_at_attach
    _index_of_cache_results()  # If there is no such parameter, the group does not fit.
    _driver = triton.drivers()
    with contextlib.suppress(KnobError):
        _cached_at_attach = autotuning.cache
    changes.observe(_note_a_change, lambda slot: slot.name in KNOBS_OF_PICKS)


def _note_a_change(_: object) -> None:
    """Replace the token that the short path watches, so that it reads a tuner's picks again."""
    global _change_token
    _change_token = object()


@functools.cache
def _index_of_cache_results() -> int:
    """Return the position of `cache_results` among the arguments of `Autotuner`."""
    return list(inspect.signature(triton.autotuner().Autotuner.__init__).parameters).index("cache_results") - 1


@group.wrap(f"{_CLASS}.__init__", ["fn", "arg_names", "configs", "key"])
def _noting_the_request(original: Callable[..., None], tuner: triton.Autotuner, /, *args: Any, **kwargs: Any) -> None:
    """Make a tuner, and note whether its author asked for `cache_results`.

    Triton folds `autotuning.cache` into that attribute for good. We read the knob at each miss.
    """
    original(tuner, *args, **kwargs)
    tuner._knobs_has_own_cache = False
    tuner._knobs_family = Family()
    vars(tuner)["cache"] = tuner._knobs_family.original
    index = _index_of_cache_results()
    tuner._knobs_asked = bool(args[index] if len(args) > index else kwargs.get("cache_results"))


def _setter(name: str, *derived: str) -> Callable[[Any, Any], None]:
    """Return the setter of a tuner's property `name`, which also drops the attributes `derived` from it."""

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


def _checks_disk_cache(tuner: triton.Autotuner) -> bool:
    """Return a tuner's `cache_results`: true wherever `_choose` can answer its misses."""
    if type(tuner).check_disk_cache is not _choose:  # a subclass with a store of its own
        return bool(vars(tuner).get("cache_results"))
    return triton.function_of(tuner) is not None


def _choose(
    self: triton.Autotuner, tuning_key: tuple[Any, ...], configs: list[triton.Config], bench_fn: Callable[[], None]
) -> bool:
    """Stand in for `check_disk_cache`: give the tuner a pick for this key. Return whether that took no benchmark."""
    function = triton.function_of(self)
    if function is None:
        bench_fn()
        return False
    from knobs.backends.autotune.choosing import choose, tuning_lock
    from knobs.backends.bridge.triton.autotune.trials import Call

    attributes = vars(self)
    asked = attributes.get("_knobs_asked", attributes.get("cache_results") and not _cached_at_attach)
    # Every candidate is compiled under the knobs for which the result is kept.
    token = _choosing.set(self)
    try:
        with tuning_lock(self, function.__name__), FrozenKnobs(), recorder.as_candidate():
            if tuning_key in self.cache:  # Another thread came first.
                return True
            call = Call(self, function, tuning_key, configs, bench_fn, bool(asked or autotuning.cache))
            if other_choosers:
                return other_choosers[-1](call)
            if status.captures_artifact or status.has_loaded_artifact:
                return _choose_with_artifacts(self, tuning_key, configs, lambda: choose(call))
            return choose(call)
    except BaseException:
        self.nargs = None  # The program may be short of memory.
        raise
    finally:
        _choosing.reset(token)


class _NothingToWrite(Exception):
    """Ends Triton's `check_disk_cache` before it writes its file."""


def _choose_with_artifacts(
    tuner: triton.Autotuner, key: tuple[Any, ...], configs: list[triton.Config], choose: Callable[[], bool]
) -> bool:
    """Take the pick from torch's precompile artifact, or else `choose`. Return whether that took no benchmark.

    Triton's own `check_disk_cache` reads the artifact, and writes the new pick into an artifact that is being captured.
    """
    reused = True
    timings = None

    def at_a_miss() -> None:
        nonlocal reused, timings
        reused = choose()
        winner = dict(tuner.cache).get(key)  # A guess is no item.
        if winner is None or not status.captures_artifact:
            raise _NothingToWrite
        # Triton takes the fastest candidate that it reads, which we may have found to be wrong.
        timings = tuner.configs_timings
        tuner.configs_timings = {winner: timings.get(winner, [0.0] * 3)}

    original = inspect.unwrap(_choose)
    try:
        with contextlib.suppress(_NothingToWrite):
            original(tuner, key, configs, at_a_miss)
    finally:
        if timings is not None:
            tuner.configs_timings = timings
    return reused


@group.wrap(f"{_CLASS}._bench", ["args", "config"])
def _also_for_other_tuners(
    original: Callable[..., object], tuner: triton.Autotuner, /, *args: Any, config: triton.Config, **kwargs: Any
) -> object:
    """Time a candidate. If `_choose` has not asked for that, apply the knobs and restore the tensors here.

    A subclass with its own `run` or store times candidates without asking us, as does an interpreted kernel.
    """
    if _choosing.get() is tuner:
        return original(tuner, *args, config=config, **kwargs)
    from knobs.backends.autotune.other_tuners import around_a_benchmark, obey_the_knobs
    from knobs.backends.bridge.triton.autotune.trials import Trial

    function = triton.function_of(tuner)
    trial = Trial(tuner, function, args, kwargs, config)
    if function is not None:  # Under the interpreter, no result could exist.
        obey_the_knobs(tuner, tuner.base_fn.__name__)
    with around_a_benchmark(tuner.base_fn.__name__, trial, config), recorder.as_candidate():
        return original(tuner, *args, config=config, **kwargs)


def _arguments(tuner: triton.Autotuner) -> Any:
    """Return a tuner's `nargs` for this thread. Triton keeps only one, which another thread would replace."""
    attributes = tuner.__dict__
    try:
        arguments = attributes.get("_knobs_nargs", {}).get(get_ident(), attributes["nargs"])
    except KeyError:
        raise AttributeError("nargs") from None
    if type(arguments) is tuple:  # as the short launch path leaves them
        arguments = attributes["_knobs_nargs"][get_ident()] = dict(zip(tuner.arg_names, arguments, strict=False))
    return arguments


def _set_arguments(tuner: triton.Autotuner, arguments: Any) -> None:
    """Set a tuner's `nargs` for this thread. `None` drops this thread's."""
    attributes = tuner.__dict__
    attributes["nargs"] = attributes.setdefault("_knobs_nargs", {})[get_ident()] = arguments
    if arguments is None:
        del attributes["_knobs_nargs"][get_ident()]


def _quick_situation() -> tuple[object, ...]:
    """Return what a launch can find quickly of its situation: identity, tag, driver, CPU threads and device."""
    active = _driver.active
    device = active.get_current_device()
    threads = (cpu.threads or 0) if device == "cpu" else None
    return memory.present_identity(), autotuning.tag, active, threads, None if active is _one_model else device


def _picks(tuner: triton.Autotuner) -> Any:
    """Return a tuner's `cache`: its picks for the present situation.

    Triton asks twice a launch, and nearly always nothing has changed since the last time.
    """
    global _last
    try:
        identity, tag, active, threads, situation = _last
        if (
            identity is not memory.present_identity()
            or active is not _driver.active
            or tag != autotuning.tag
            or (threads is not None and threads != (cpu.threads or 0))
        ):
            quick = _quick_situation()
            situation = _situations[quick]
            if quick[4] is None:  # Where the devices differ, each launch must ask which one is current.
                _last = (*quick[:4], situation)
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
    """Return whether `cache` stays this object, with nothing to withdraw, until a knob or the driver changes."""
    if getter_of(tuner, "cache") is not _picks or autotuning.check or not memory.keeps(triton.function_of(tuner)):
        return False
    identity, _, active, _, situation = _last
    is_present = identity is memory.present_identity() and active is _driver.active
    return is_present and picks is vars(tuner).get("_knobs_picks", {}).get(situation)


def _situation() -> str:
    """Return the text of all that decides which picks apply: the knobs, the tag and the device model.

    It starts the driver, and so raises `RuntimeError` without a device.
    """
    global _one_model
    from knobs.backends.autotune.results import configuration

    active = _driver.active
    if active is not _one_model and configuration.has_one_model(active):
        _one_model = active
    quick = _quick_situation()
    situation = _situations.get(quick)
    if situation is None:
        snapshot = Snapshot()
        knobs = configuration.fingerprint(Snapshot(active.get_current_target().backend, of=snapshot))
        situation = repr((knobs, quick[1], configuration.device_model(active)))
        if quick[0] == memory.identity_of(snapshot):  # else the environment has changed, and no compile has seen it
            if len(_situations) > 1000:
                _situations.clear()
            _situations[quick] = situation
    return situation
