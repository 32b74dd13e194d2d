"""What a launch reads through properties of ours, and where a change of it shows. See launch/memos.py."""

from __future__ import annotations

import operator
import sys
from typing import Any

from knobs.backends.bridge.patching import getter_of
from knobs.backends.bridge.triton.autotune import tuner
from knobs.backends.bridge.triton.launch import memory
from knobs.backends.bridge.triton.settings import views
from knobs.backends.launch.known import KNOB_OPTIONS
from knobs.backends.launch.triton_parts import Args, Places, Source
from knobs.core import environ, registry


def surroundings() -> Source:
    theirs, driver = sys.modules["triton.knobs"], sys.modules["triton.runtime.driver"].driver
    options = [name for name in KNOB_OPTIONS if hasattr(theirs.compilation, name)]
    places = _places_of("runtime.debug", *(f"compilation.{name}" for name in options))
    places += [(vars(theirs), "runtime"), (vars(theirs), "compilation"), (type(theirs.runtime), "debug")]
    places += [(type(theirs.compilation), name) for name in options]

    def read(function: Any) -> Args:
        values: Args = (theirs.runtime.debug,)
        for name in options:
            values += (getattr(theirs.compilation, name),)
        return theirs.runtime, values, driver.active, function.device_caches

    def lasts(function: Any, _: Args) -> bool:
        shown = views.shows("runtime", "debug") and views.shows("compilation", *options)
        return shown and memory.keeps(function) and _driver_lasts()

    return Source(read, lambda function: [*places, (type(function), "device_caches")], lasts)


def tuners_cache() -> Source:
    places = [*_places_of(*tuner.PICKS_GO_BY), tuner.ERA]
    return Source(
        operator.attrgetter("cache"),
        lambda tuner: [*places, (type(tuner), "cache")],
        lambda tuner, picks: tuner.picks_last(tuner, picks) and _driver_lasts(),
    )


def _driver_lasts() -> bool:
    """A property that a program has put in the place of `driver.active` may go by anything."""
    driver = sys.modules["triton.runtime.driver"].driver
    if not hasattr(type(driver), "active"):  # Triton 3.4 has a plain attribute.
        return True
    return getattr(getter_of(driver, "active"), "__module__", None) == "triton.runtime.driver"


def _places_of(*knobs: str) -> Places:
    """These knobs' variables, the driver, and every write to a knob that a compile goes by."""
    driver = sys.modules["triton.runtime.driver"].driver
    active = (vars(driver), "_active" if "_active" in vars(driver) else "active")
    variables = [(environ.data, registry.find(name).knob.raw_key) for name in knobs]
    return [memory.ERA, active, (type(driver), "active"), *variables]
