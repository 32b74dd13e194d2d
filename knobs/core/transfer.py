"""The variables for the processes that knobs starts: a worker gets a thread's values, and a compiler no secrets."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping

from knobs.core import environ, handoff, registry, rules, state
from knobs.core.blocks import refresh_knobs
from knobs.core.printable import has_password
from knobs.core.slots import Slot


def variables() -> dict[str, str | None]:
    """Return, for each knob's variable, the text that gives the knob the value that it has in this thread.

    A secret is among the texts only if the environment has it already. Any other secret is given by its handle.
    """
    texts = {name: text for slot in registry.slots() if slot.knob.key for name, text in slot.variables().items()}
    as_variables = [
        state.Rule(rule.pattern, rule.slot, "assigned" if rule.origin == "assigned" else "env", rule.write)
        for rule in rules.effective()
    ]
    return {**texts, rules.VARIABLE: rules.as_text(as_variables)}


def not_for_workers() -> list[Slot]:
    """Return the knobs that the job's own process sees to, and that its workers must not inherit."""
    return [slot for slot in registry.slots() if not slot.knob.for_workers]


def take_over(texts: Mapping[str, str | None], keep: Callable[[Slot], bool]) -> None:
    """Apply the parent's `variables()` here. A knob that the parent leaves unset stays if `keep` accepts it.

    A worker may have inherited a file's values or, by fork, assignments and local values, that have ended since.
    """
    state.local_writes.set(None)
    rules.forget()
    changes = dict(texts)
    with state.lock:
        for slot in registry.slots():
            wanted = {name: texts.get(name) for name in slot.knob.variables}
            if wanted.keys().isdisjoint(texts.keys()):
                continue
            is_unset = all(text is None for text in wanted.values())
            if wanted == dict.fromkeys(wanted) | slot.variables() or (is_unset and keep(slot)):
                for name in wanted:
                    changes.pop(name, None)
                continue
            if wanted[slot.knob.handle_key]:
                slot._expect_secret()
            slot._writes = slot._files = ()
            slot._changed()
            changes |= wanted
        for variable, text in changes.items():
            if text is None:
                os.environ.pop(variable, None)
            else:
                os.environ[variable] = text
    refresh_knobs()


def environment_without_secrets() -> dict[str, str]:
    """Return all variables but those that hold a knob's secret, or lead to one.

    A compiler needs no secret of ours, and its crash report or a wrapper's log shows its whole environment.
    """
    texts = environ.snapshot()
    for note in (handoff.VARIABLE, handoff.LOCKS_VARIABLE):  # They may repeat any of them.
        texts.pop(note, None)
    for knob in [slot.knob for slot in registry.slots()]:
        texts.pop(knob.handle_key, None)
        for name in (knob.key, knob.file_key, *knob.old_keys):
            if name in texts and (knob.secret or has_password(texts[name])):
                del texts[name]
    return texts
