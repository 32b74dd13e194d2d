"""Gives a worker process, for one job, the values that a thread of its parent has."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping

from knobs.core import registry, rules, state
from knobs.core.blocks import refresh_knobs
from knobs.core.slots import Slot


def variables() -> dict[str, str | None]:
    """For each knob's variable, the text that gives the knob the value that it has in this thread."""
    texts = {slot.knob.key: slot.top().text() for slot in registry.slots() if slot.knob.key}
    as_variables = [
        state.Rule(rule.pattern, rule.slot, "assigned" if rule.origin == "assigned" else "env", rule.write)
        for rule in rules.effective()
    ]
    return {**texts, rules.VARIABLE: rules.as_text(as_variables)}


def take_over(texts: Mapping[str, str | None], keep: Callable[[Slot], bool]) -> None:
    """Make `variables()` of the parent ours, except where that has no value and we should `keep` our own.

    A worker may have inherited a file's values or, by fork, assignments and local values, that have ended since.
    """
    state.local_writes.set(None)
    rules.forget()
    slots = {slot.knob.key: slot for slot in registry.slots()}
    with state.lock:
        for variable, text in texts.items():
            if (slot := slots.get(variable)) is not None:
                if text == slot.top().text() or (text is None and keep(slot)):
                    continue
                slot._writes = slot._files = ()
                slot._changed()
            if text is None:
                os.environ.pop(variable, None)
            else:
                os.environ[variable] = text
    refresh_knobs()
