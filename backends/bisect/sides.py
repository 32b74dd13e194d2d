"""What a file or profile sets, as data, so that two of them can be mixed."""

from __future__ import annotations

import fnmatch
import os
from collections.abc import Collection
from typing import NamedTuple

from knobs.core import blocks, registry, rules
from knobs.core.errors import KnobError
from knobs.core.printable import MASK
from knobs.core.slots import Slot
from knobs.core.state import Write


class Place(NamedTuple):
    """A knob, for the kernels that match `pattern` or else for all."""

    slot: Slot
    pattern: str | None = None

    def __str__(self) -> str:
        return self.slot.name if self.pattern is None else f"{self.pattern}:{self.slot.name}"


class Value(NamedTuple):
    text: str = ""
    """Blank for the default."""
    where: str = "knobs bisect"
    locked_at: str | None = None


Settings = dict[Place, Value]
"""Of two patterns, the later wins."""


def loaded() -> Settings:
    """What files set now, unless a variable or an assignment hides it."""
    layers = [*(slot.top() for slot in registry.slots()), *map(rules.source_of, rules.effective())]
    found: Settings = {}
    for layer in layers:
        if layer.origin == "file":
            found.pop(place := Place(layer.slot, layer.pattern), None)
            found[place] = Value(layer.text() or "", str(layer.where), layer.locked_at)
    return found


def load(settings: Settings) -> None:
    """As if from a file. A scope undoes it."""
    plain = {place.slot: value for place, value in settings.items() if place.pattern is None}
    for_kernels = [
        rules.make(place.pattern, place.slot, "file", Write(None, value.where, os.fsencode(value.text), True))
        for place, value in settings.items()
        if place.pattern is not None
    ]
    rules.set_from_files(for_kernels, ())
    blocks.set_from_files(
        {slot: (value.text, value.where) if value.text else None for slot, value in plain.items()},
        {slot: value.locked_at for slot, value in plain.items() if value.locked_at},
    )


def differences(good: Settings, bad: Settings) -> list[Place]:
    """If only the order of a knob's patterns differs, all of them count."""

    def effect(value: Value | None) -> object:
        return value and (value.text, bool(value.locked_at))

    def order(side: Settings, slot: Slot) -> list[Place]:
        return [place for place in side if place.slot is slot and place.pattern and place in good and place in bad]

    return [
        place
        for place in good | bad
        if effect(good.get(place)) != effect(bad.get(place))
        or (place.pattern and order(good, place.slot) != order(bad, place.slot))
    ]


def mixed(good: Settings, bad: Settings, taken: Collection[Place]) -> Settings:
    """`good`, with the places `taken` as in `bad`. A knob's patterns then stand in the order that `bad` has."""
    slots = {place.slot for place in taken}
    kept = {place: value for place, value in good.items() if place not in taken}
    moved = {place: kept.get(place, bad[place]) for place in bad if place in taken or place in kept}
    moved = {place: value for place, value in moved.items() if place.slot in slots}
    return {place: value for place, value in kept.items() if place not in moved} | moved


def text_for(settings: Settings, slot: Slot, kernel: str | None) -> str:
    """What the kernel sees, or with `None` the process."""
    for place, value in reversed(settings.items()) if kernel is not None else ():
        if place.slot is slot and place.pattern is not None and fnmatch.fnmatchcase(str(kernel), place.pattern):
            return value.text
    return settings.get(Place(slot), Value()).text


def can_be_for_one_kernel(slot: Slot) -> bool:
    try:
        rules.make("*", slot, "file", Write(None, ""))
    except KnobError:
        return False
    return True


def assignment(place: Place, text: str) -> str:
    """As `--set` takes it."""
    return f"{place}={MASK if text and place.slot.knob.secret else text}"
