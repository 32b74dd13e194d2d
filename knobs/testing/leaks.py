"""Finds the knobs that a test left changed. It compares what is set, so it runs no tool and imports no class."""

from __future__ import annotations

from collections.abc import Container
from typing import Any

from knobs.core import registry, state
from knobs.core.slots import Slot

_Snapshot = dict[Slot, list[tuple[str, Any]]]


def _what_is_set(slot: Slot) -> list[tuple[str, Any]]:
    """Return the origin and the value or text of each source of a knob, and the hooks in its chain."""
    found: list[tuple[str, Any]] = []
    for source in slot.sources():
        value: Any = source.setting() if source.written else source.text()
        found.append((source.origin, list(value.calls) if hasattr(value, "calls") else value))
    calls = slot.default().setting().calls if slot.knob.kind == "hook chain" else ()
    if calls:
        found.append(("hooks", list(calls)))
    return found


def snapshot() -> _Snapshot:
    """Return what is set of every knob, for `changes`."""
    state.using()  # so that a write to `triton.knobs` is seen too
    return {slot: _what_is_set(slot) for slot in registry.slots()}


def changes(before: _Snapshot, ignored: Container[str]) -> list[str]:
    """Return one phrase for each knob that is not set as it was."""
    from knobs.sources import report

    phrases = []
    for slot in registry.slots():
        # A namespace that the test registered has no earlier state: only what the test assigned counts.
        earlier = before.get(slot, [source for source in _what_is_set(slot) if source[0] in ("env", "file")])
        if slot.name not in ignored and _what_is_set(slot) != earlier:
            now = report.current(slot)
            value = now.error or report.as_text(slot.knob, now.value) or "unset"
            location = "" if now.origin == "default" else f" ({now.origin}, {now.where})"
            phrases.append(f"{slot.name} changed: it is now {value}{location}")
    return phrases
