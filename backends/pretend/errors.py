"""What pretending raises."""

from knobs.core.errors import KnobError


class CannotPretend(KnobError):
    """The program does something that only a real GPU can do."""


def refusal(what: str) -> CannotPretend:
    """Return the error for `what`, which is the subject of its sentence."""
    return CannotPretend(f"{what} needs a real GPU, and runtime.pretend only pretends one. Run this part on the card.")
