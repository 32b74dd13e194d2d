"""Our errors and warnings, and the words that they share."""

from __future__ import annotations

import sys
from contextvars import ContextVar

from knobs.core.lean import TYPE_CHECKING
from knobs.core.printable import printable

if TYPE_CHECKING:
    from collections.abc import Callable, Hashable, Iterable
    from types import FrameType


class KnobError(RuntimeError):
    """The base of every error that knobs raises."""

    def __init__(self, *args: object, **details: object) -> None:
        super().__init__(*[printable(arg) if isinstance(arg, str) else arg for arg in args], **details)


class KnobValueError(KnobError, ValueError):
    """A value that its knob cannot take."""


class KnobNameError(KnobError, AttributeError):
    """A name that is no knob or namespace."""


class KnobWarning(UserWarning):
    """A setting cannot take effect, or a job goes on in a reduced way."""


class Invalid(ValueError):
    """A parser's complaint. The caller adds the knob, the value and its origin.

    `cause` continues the sentence that starts with the value ("is not a boolean"); `fix` is a sentence of its own.
    """

    def __init__(self, cause: str, fix: str = "") -> None:
        super().__init__(f"{cause}. {fix}".strip())
        self.cause = cause
        self.fix = fix


def did_you_mean(text: str, candidates: Iterable[str], otherwise: str = "") -> str:
    """Suggest the candidate nearest to `text`, or say `otherwise` when none is near."""
    import difflib

    folded = {candidate.lower(): candidate for candidate in candidates}
    near = difflib.get_close_matches(text.lower()[:200], folded, n=1)
    return f"Did you mean {folded[near[0]]!r}?" if near else otherwise


_INTERNAL_MODULES = ("knobs.", "contextlib.")


def _is_internal(frame: FrameType) -> bool:
    """Return whether a frame belongs to knobs or to `contextlib`."""
    return f"{frame.f_globals.get('__name__')}.".startswith(_INTERNAL_MODULES)


def user_frame() -> FrameType:
    """Return the nearest frame outside this package."""
    frame = sys._getframe(1)
    while _is_internal(frame) and frame.f_back is not None:
        frame = frame.f_back
    return frame


_held: ContextVar[list[tuple[str, type[Warning]]] | None] = ContextVar("knobs.held", default=None)


def warn_after(job: Callable[[], object]) -> None:
    """Run `job`, and only then give its warnings: as errors, they would leave it half done."""
    held: list[tuple[str, type[Warning]]] = []
    token = _held.set(held)
    try:
        job()
    finally:
        _held.reset(token)
    for message, category in held:
        warn(message, category)


def warn(message: str, category: type[Warning] = KnobWarning) -> None:
    """Warn, pointing at the user's line. At exit no such line exists, and the warning names no line."""
    import warnings

    held = _held.get()
    if held is not None:
        held.append((message, category))
        return
    level = 1
    frame = user_frame()
    while sys._getframe(level - 1) is not frame:
        level += 1
    if _is_internal(frame):
        level += 1
    warnings.warn(printable(message), category, stacklevel=level)


_warned: set[Hashable] = set()


def warn_once(key: Hashable, message: str, category: type[Warning] = KnobWarning) -> None:
    """Warn the first time that this process sees `key`."""
    if key not in _warned:
        _warned.add(key)
        warn(message, category)
