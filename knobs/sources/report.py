"""What `show`, `explain` and the reference say of a knob, as plain data with secrets masked."""

from __future__ import annotations

import json
import os
from typing import Any

from knobs.core import registry
from knobs.core.declaration import Declaration
from knobs.core.explaining import ShownSource, all_sources
from knobs.core.namespace import at_defaults
from knobs.core.printable import without_passwords
from knobs.core.slots import Slot, ValueSource
from knobs.namespaces import release
from knobs.sources import values


def _setting(found: ValueSource) -> Any:
    """Return a source's value as it is set, as plain data."""
    return values.to_data(found.slot.knob, found.setting())


def _value(found: ValueSource) -> Any:
    """Return a source's value as it is read, as plain data."""
    return values.to_data(found.slot.knob, found.value())


def shown(found: ValueSource) -> ShownSource:
    """Return a source as a report shows it. A tool is given by its path, and is run only if someone chose it."""
    return ShownSource(found, _value if found.slot.knob.reads_itself else _setting)


def current(slot: Slot) -> ShownSource:
    """Return the source that decides the value."""
    return shown(slot.top())


def sources(slot: Slot) -> list[ShownSource]:
    """Return every source that has a value, strongest first, down to the default."""
    return list(map(shown, all_sources(slot)))


def type_name(knob: Declaration[Any, Any]) -> str:
    """Return the knob's type in words, with its choices or bounds."""
    choices = getattr(knob, "choices", None)
    if choices:
        return "one of " + ", ".join(str(getattr(choice, "value", choice)) for choice in choices)
    least, most = getattr(knob, "min", None), getattr(knob, "max", None)
    if least is not None and most is not None:
        return f"{knob.kind}, {least} to {most}"
    if least is not None:
        return f"{knob.kind}, at least {least}"
    if most is not None:
        return f"{knob.kind}, at most {most}"
    return knob.kind


def as_text(knob: Declaration[Any, Any], data: Any) -> str:
    """Return data as text for a person to read; blank for no value."""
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
    """Return the default as documents give it: the same on every machine, whatever the other knobs say now.

    A file that comes with Triton has no such form.
    """
    knob = slot.knob
    if knob.kind == "tool":
        return None
    copies = registry.spellings(at_defaults(slot.holder))  # A default may derive from other knobs.
    if knob.reads_itself and not values.is_typed(knob):
        data = without_passwords(knob.default) if isinstance(knob.default, bool | int | float | str) else None
    else:
        data = ShownSource(copies[knob.name].default(), _setting).value
    if knob.kind != "path" or not data:
        return data
    if data.startswith(release.bundled("")):
        return None
    home = os.path.join(os.path.expanduser("~"), "")
    return "~/" + data[len(home) :] if data.startswith(home) else data
