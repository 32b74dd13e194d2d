"""Tells whether a later release wrote a file. Such a file is refused, and never replaced."""

from __future__ import annotations

from knobs.core.errors import KnobError


class NewerFormat(OSError, KnobError):
    """A later release wrote the file. This is an `OSError`, so that it is left alone like an unreadable one."""


def is_newer(version: object, known: int) -> bool:
    """Return whether `version` is a whole number above `known`. Any other version that is not `known` is damage."""
    return type(version) is int and version > known


def refusal(what: str, version: object, known: int) -> str:
    """Return the message for a newer format."""
    return f"{what} has format version {version}, and this release reads {known}. Upgrade triton-knobs"


def refuse_newer(what: str, version: object, known: int) -> None:
    """Raise `NewerFormat` if `version` is newer than `known`."""
    if is_newer(version, known):
        raise NewerFormat(refusal(what, version, known))
