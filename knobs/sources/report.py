"""What `show`, `explain` and the reference say of a knob, as plain data with secrets masked."""

from __future__ import annotations

import json
import os
from typing import Any, NamedTuple

from knobs.core import registry
from knobs.core.declaration import MASK, Declaration
from knobs.core.errors import KnobError
from knobs.core.namespace import at_defaults
from knobs.core.slots import Layer, Slot
from knobs.namespaces import release
from knobs.sources import values


class LayerReport(NamedTuple):
    """What one layer says. `where` is a file and line or a variable; `error` is set if its text is no value."""

    value: Any
    origin: str
    where: str | None
    error: str | None


def layer(found: Layer) -> LayerReport:
    """A tool is given by its path, and is run only if someone chose it."""
    slot, knob, origin, where = found.slot, found.slot.knob, found.origin, found.where
    try:
        setting = found.value() if knob.reads_itself else found.setting()
        if origin != "default" and knob.kind == "tool":
            knob.accept(setting, slot.name)
        data = MASK if knob.secret and setting is not None else values.to_data(knob, setting)
    except KnobError as error:
        return LayerReport(None, origin, where, str(error))
    except Exception as error:  # a descriptor of someone else's may raise anything
        cause = type(error).__name__ + ("" if knob.secret else f": {error}")
        return LayerReport(None, origin, where, f"{knob.key} cannot be read ({slot.name}): {cause}")
    return LayerReport(data, origin, where, None)


def current(slot: Slot) -> LayerReport:
    """The layer that decides the value."""
    return layer(slot.top())


def layers(slot: Slot) -> list[LayerReport]:
    """Every layer that has a value, strongest first, down to the default."""
    found = list(map(layer, slot.layers()))
    if slot.knob.reads_itself and found:  # it answers from its variable, and keeps its default to itself
        return found
    return [*found, layer(slot.default())]


def type_name(knob: Declaration[Any, Any]) -> str:
    """The type in words, with its choices or bounds."""
    if choices := getattr(knob, "choices", None):
        return "one of " + ", ".join(str(getattr(choice, "value", choice)) for choice in choices)
    least, most = getattr(knob, "min", None), getattr(knob, "max", None)
    if least is not None and most is not None:
        return f"{knob.kind}, {least} to {most}"
    return knob.kind + (f", at least {least}" if least is not None else f", at most {most}" if most is not None else "")


def as_text(knob: Declaration[Any, Any], data: Any) -> str:
    """Data for a person to read; blank for no value."""
    if data is None or data == []:
        return ""
    if knob.kind == "size" and isinstance(data, int):
        units = (("TiB", 2**40), ("TB", 10**12), ("GiB", 2**30), ("GB", 10**9), ("MiB", 2**20), ("MB", 10**6))
        return next((f"{data // size}{unit}" for unit, size in units if data and data % size == 0), str(data))
    if knob.kind == "duration" and isinstance(data, float):
        spans = (("d", 86400), ("h", 3600), ("m", 60), ("s", 1))
        return next((f"{data / size:.0f}{unit}" for unit, size in spans if data and data % size == 0), f"{data}s")
    if isinstance(data, str):
        return data
    return json.dumps(data, ensure_ascii=False)


def portable_default(slot: Slot) -> Any:
    """The default as documents give it: the same on every machine, whatever the other knobs say now.

    A file that comes with Triton has no such form.
    """
    knob = slot.knob
    if knob.kind == "tool":
        return None
    twins = registry.spellings(at_defaults(slot.holder))  # A default may derive from other knobs.
    if knob.reads_itself and not isinstance(knob.default, bool | int | float | str):
        return None
    data = values.to_data(knob, knob.default) if knob.reads_itself else layer(twins[knob.name].default())[0]
    if knob.kind != "path" or not data:
        return data
    if data.startswith(release.bundled("")):
        return None
    home = os.path.join(os.path.expanduser("~"), "")
    return "~/" + data[len(home) :] if data.startswith(home) else data
