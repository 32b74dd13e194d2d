"""Our errors and warnings, and the words that they share."""

from __future__ import annotations

import sys

from knobs.core.lean import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Hashable, Iterable
    from types import FrameType


class KnobError(RuntimeError):
    """The base of every error that knobs raises."""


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


def user_frame() -> tuple[FrameType, int]:
    """The nearest calling frame outside this package, and how far above the caller it is."""
    frame, depth = sys._getframe(1), 0
    while frame.f_back is not None:
        module = frame.f_globals.get("__name__") or ""
        if not module.startswith("knobs.") and module != "knobs" and module != "contextlib":
            break
        frame, depth = frame.f_back, depth + 1
    return frame, depth


def warn(message: str, category: type[Warning] = KnobWarning) -> None:
    """Warn, pointing at the user's line."""
    import warnings

    warnings.warn(message, category, stacklevel=user_frame()[1] + 1)


_warned: set[Hashable] = set()


def warn_once(key: Hashable, message: str, category: type[Warning] = KnobWarning) -> None:
    """Warn the first time that this process sees `key`."""
    if key not in _warned:
        _warned.add(key)
        warn(message, category)
