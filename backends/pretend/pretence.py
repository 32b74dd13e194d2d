"""The pretence that this process is under, if any."""

from __future__ import annotations

import sys
from typing import Any

from knobs.backends.kernels.cards import Card
from knobs.backends.pretend import findings
from knobs.backends.pretend.errors import CannotPretend
from knobs.core.printable import printable
from knobs.namespaces import runtime

current: Pretence | None = None
_said: set[str] = set()


class Pretence:
    """One span of time in which `runtime.pretend` names one card."""

    def __init__(self, card: Card) -> None:
        self.card = card
        self.unrun: list[str] = []
        """For each launch that the CPU could not run, why. A test may have caught that error."""
        self.begun: dict[Any, dict[Any, Any]] = {}
        """By function, the candidates that have been given to the workers. `tuning` keeps it."""

    @property
    def is_over(self) -> bool:
        return current is not self

    def announce(self) -> None:
        """Say that the card is pretended, unless the command that started this job has."""
        if not findings.job_file():
            say_once(announcement(self.card, runtime.skip_launches))


def announcement(card: Card, skips_launches: bool) -> str:
    kernels = "launches are skipped, so results are meaningless" if skips_launches else "kernels run on the CPU"
    return f"pretending to have one {card.name} ({card.target}); {kernels}"


def card() -> Card:
    """Return the pretended card."""
    if current is None:
        raise CannotPretend("This object was made for a pretended GPU, and runtime.pretend is no longer set.")
    return current.card


def say(message: str) -> None:
    """Print a line on standard error. It is no warning, which a test suite might turn into an error."""
    if sys.stderr is not None:
        print(f"knobs: {printable(message)}", file=sys.stderr, flush=True)


def say_once(message: str) -> None:
    if message not in _said:
        _said.add(message)
        say(message)
