"""The environment of a compiler. It needs no secret of ours, and a crash report or a wrapper's log shows all."""

from __future__ import annotations

from knobs.core import handoff, registry
from knobs.core.environ import snapshot
from knobs.core.printable import has_password


def environment_without_secrets() -> dict[str, str]:
    """All variables but those that hold a knob's secret, or lead to one."""
    variables = snapshot()
    for note in (handoff.VARIABLE, handoff.LOCKS_VARIABLE):  # They may repeat any of them.
        variables.pop(note, None)
    for knob in [slot.knob for slot in registry.slots()]:
        variables.pop(knob.handle_key, None)
        for name in (knob.key, knob.file_key, *knob.old_keys):
            if name in variables and (knob.secret or has_password(variables[name])):
                del variables[name]
    return variables
