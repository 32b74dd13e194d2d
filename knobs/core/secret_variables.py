"""The environment of a compiler. It needs no secret of ours, and a crash report or a wrapper's log shows all."""

from __future__ import annotations

import re

from knobs.core import handoff, registry
from knobs.core.environ import snapshot

_PASSWORD = re.compile(r"://[^/@]*:.*@|://.*[?&]password=", re.DOTALL)


def environment_without_secrets() -> dict[str, str]:
    """All variables but those of secret knobs, and of knobs that hold a URL with a password."""
    variables = snapshot()
    variables.pop(handoff.LOCKS_VARIABLE, None)  # It may repeat any of them.
    for knob in [slot.knob for slot in registry.slots()]:
        for name in (knob.key, *knob.old_keys):
            if name in variables and (knob.secret or _PASSWORD.search(variables[name])):
                del variables[name]
    return variables
