"""The result of one check, and what makes it safe to show."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from typing import Literal, NamedTuple

from knobs.core import registry
from knobs.core.environ import snapshot
from knobs.core.explaining import explain
from knobs.core.printable import without_passwords

Status = Literal["ok", "note", "warn", "fail"]

# One that ends in _FILE holds a path.
_SECRET_NAME = r"\w*(?:TOKEN|SECRET|PASSW(?:OR)?D|CREDENTIALS?|_KEY)(?:_\w*)?(?<!_FILE)"
_ASSIGNMENT = re.compile(rf"\b({_SECRET_NAME}=)('[^']*'|\"[^\"]*\"|[^\s'\"]+)", re.IGNORECASE)


class Check(NamedTuple):
    """One line of the report. `fix` says what to do, and `output` is that of a command which failed."""

    name: str
    status: Status
    summary: str
    fix: str = ""
    output: str = ""  # a tool's own words


def from_error(name: str, message: str, status: Status = "fail", fix: str = "") -> Check:
    """Return a check made from one of our errors: the cause, then the fix, then perhaps a command and its output."""
    text, dollar, output = message.partition("\n$ ")
    cause, *rest = re.split(r"(?<=[.?])\s+(?=[A-Z])", text, maxsplit=1)
    return Check(name, status, cause, "".join(rest) or fix, dollar.lstrip() + output)


def origin(knob: str, default: str = "default") -> str:
    """Return where a knob's value comes from, in a few words."""
    setting = explain(knob)
    if setting.origin == "default":
        return default
    return f"from {setting.variable if setting.origin == 'env' else setting.where or setting.origin}"


def redact(checks: Iterable[Check]) -> list[Check]:
    """Return the checks without secret knobs' values, whatever else looks like a secret, or the home folder's name."""
    secrets = [source.text() or "" for slot in registry.slots() if slot.knob.secret for source in slot.sources()]
    secrets += [value for name, value in snapshot().items() if re.fullmatch(_SECRET_NAME, name)]
    hidden = sorted((value for value in secrets if len(value) >= 8), key=len, reverse=True)
    home = os.path.expanduser("~").rstrip("/")

    def clean(text: str) -> str:
        for secret in hidden:
            text = text.replace(secret, "***")
        text = _ASSIGNMENT.sub(r"\1***", without_passwords(text))
        return re.sub(rf"(?:(?<![\w./-])|(?<=-[IL])){re.escape(home)}(?![\w.-])", "~", text) if home else text

    return [Check(c.name, c.status, clean(c.summary), clean(c.fix), clean(c.output)) for c in checks]
