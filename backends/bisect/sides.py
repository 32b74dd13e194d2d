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


class Setting(NamedTuple):
    """A knob, for the kernels that match `pattern` or else for all."""

    slot: Slot
    pattern: str | None = None

    def __str__(self) -> str:
        return self.slot.name if self.pattern is None else f"{self.pattern}:{self.slot.name}"


class Value(NamedTuple):
    """What one side gives a setting, with the file and line that give it and those that lock it."""

    text: str = ""
    """The value as text; blank for the default."""
    where: str = "knobs bisect"
    locked_at: str | None = None


Settings = dict[Setting, Value]
"""All that one side sets. Of two patterns, the later wins."""


def loaded() -> Settings:
    """Return what files set now, unless a variable or an assignment hides it."""
    sources = [*(slot.top() for slot in registry.slots()), *map(rules.source_of, rules.effective())]
    found: Settings = {}
    for source in sources:
        if source.origin == "file":
            setting = Setting(source.slot, source.pattern)
            found.pop(setting, None)
            found[setting] = Value(source.text() or "", str(source.where), source.locked_at)
    return found


def load(settings: Settings) -> None:
    """Apply the settings as if they came from a file. A scope undoes that."""
    plain = {setting.slot: value for setting, value in settings.items() if setting.pattern is None}
    for_kernels = [
        rules.make(setting.pattern, setting.slot, "file", Write(None, value.where, os.fsencode(value.text), True))
        for setting, value in settings.items()
        if setting.pattern is not None
    ]
    rules.set_from_files(for_kernels, ())
    blocks.set_from_files(
        {slot: (value.text, value.where) if value.text else None for slot, value in plain.items()},
        {slot: value.locked_at for slot, value in plain.items() if value.locked_at},
    )


def differences(good: Settings, bad: Settings) -> list[Setting]:
    """Return the settings in which the sides differ. If only the order of a knob's patterns does, all of them count."""

    def effect(value: Value | None) -> object:
        return value and (value.text, bool(value.locked_at))

    def order(side: Settings, slot: Slot) -> list[Setting]:
        return [
            setting
            for setting in side
            if setting.slot is slot and setting.pattern and setting in good and setting in bad
        ]

    return [
        setting
        for setting in good | bad
        if effect(good.get(setting)) != effect(bad.get(setting))
        or (setting.pattern and order(good, setting.slot) != order(bad, setting.slot))
    ]


def mixed(good: Settings, bad: Settings, taken: Collection[Setting]) -> Settings:
    """Return `good`, with the settings `taken` as in `bad`.

    A knob's patterns then stand in the order that `bad` has.
    """
    slots = {setting.slot for setting in taken}
    kept = {setting: value for setting, value in good.items() if setting not in taken}
    moved = {setting: kept.get(setting, bad[setting]) for setting in bad if setting in taken or setting in kept}
    moved = {setting: value for setting, value in moved.items() if setting.slot in slots}
    return {setting: value for setting, value in kept.items() if setting not in moved} | moved


def text_for(settings: Settings, slot: Slot, kernel: str | None) -> str:
    """Return the knob's value as the kernel sees it, or with `None` as the process does."""
    if kernel is not None:
        for setting, value in reversed(settings.items()):
            if setting.slot is slot and setting.pattern is not None and fnmatch.fnmatchcase(kernel, setting.pattern):
                return value.text
    return settings.get(Setting(slot), Value()).text


def can_be_for_one_kernel(slot: Slot) -> bool:
    """Return whether a rule may set this knob for some kernels only."""
    try:
        rules.make("*", slot, "file", Write(None, ""))
    except KnobError:
        return False
    return True


def assignment(setting: Setting, text: str) -> str:
    """Return the text that `--set` takes for this value. A secret is masked."""
    return f"{setting}={MASK if text and setting.slot.knob.secret else text}"
