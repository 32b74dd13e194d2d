"""Tells the short path what a launch reads through our properties, and where a change shows. See launch/memos.py."""

from __future__ import annotations

import operator
from typing import Any

from knobs.backends.adapters import triton
from knobs.backends.bridge.replacing import getter_of
from knobs.backends.bridge.triton.autotune import tuner
from knobs.backends.bridge.triton.launch import memory
from knobs.backends.bridge.triton.settings import views
from knobs.backends.launch.known import KNOB_OPTIONS, Args
from knobs.backends.launch.memos import CachedRead, WatchedKeys
from knobs.core import environ, registry


def surroundings() -> CachedRead:
    """Return the cached read of what every launch needs: some knobs, the driver and the function's kernels."""
    settings, driver = triton.settings(), triton.drivers()
    options = [name for name in KNOB_OPTIONS if hasattr(settings.compilation, name)]
    inputs = _inputs_of("runtime.debug", *(f"compilation.{name}" for name in options))
    inputs += [(vars(settings), "runtime"), (vars(settings), "compilation"), (type(settings.runtime), "debug")]
    inputs += [(type(settings.compilation), name) for name in options]

    def read(function: Any) -> Args:
        values: Args = (settings.runtime.debug,)
        for name in options:
            values += (getattr(settings.compilation, name),)
        return settings.runtime, values, driver.active, function.device_caches

    def is_stable(function: Any, _: Args) -> bool:
        shown = views.shows("runtime", "debug") and views.shows("compilation", *options)
        return shown and memory.keeps(function) and _is_driver_stable()

    return CachedRead(read, lambda function: [*inputs, (type(function), "device_caches")], is_stable)


def tuners_cache() -> CachedRead:
    """Return the cached read of an autotuned kernel's picks."""
    inputs = [*_inputs_of(*tuner.KNOBS_OF_PICKS), tuner.CHANGE_TOKEN]
    return CachedRead(
        operator.attrgetter("cache"),
        lambda kernel: [*inputs, (type(kernel), "cache")],
        lambda kernel, picks: tuner.is_tuner_cache_stable(kernel, picks) and _is_driver_stable(),
    )


def _is_driver_stable() -> bool:
    """Return whether `driver.active` is Triton's own. A program's property in its stead may depend on anything."""
    driver = triton.drivers()
    if not hasattr(type(driver), "active"):  # Triton 3.4 has a plain attribute.
        return True
    return getattr(getter_of(driver, "active"), "__module__", None) == "triton.runtime.driver"


def _inputs_of(*knobs: str) -> WatchedKeys:
    """Return what to watch: these knobs' variables, the driver, and every write to a knob that affects compiles."""
    driver = triton.drivers()
    active = (vars(driver), "_active" if "_active" in vars(driver) else "active")
    variables = [(environ.data, registry.find(name).knob.raw_key) for name in knobs]
    return [memory.ERA, active, (type(driver), "active"), *variables]
