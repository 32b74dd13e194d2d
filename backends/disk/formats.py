"""The one answer to "did a later release write this?". What a later release wrote is refused, and never replaced."""

from __future__ import annotations

from knobs.core.errors import KnobError


class NewerFormat(OSError, KnobError):
    """An `OSError`, because such a file is treated like an unreadable one: it is left alone."""


def is_newer(version: object, known: int) -> bool:
    """Only a whole number can be newer. Any other version that is not `known` is damage."""
    return type(version) is int and version > known


def refusal(what: str, version: object, known: int) -> str:
    return f"{what} has format version {version}, and this release reads {known}. Upgrade triton-knobs"


def refuse_newer(what: str, version: object, known: int) -> None:
    if is_newer(version, known):
        raise NewerFormat(refusal(what, version, known))
