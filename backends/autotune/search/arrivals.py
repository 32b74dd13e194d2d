"""Candidates in the order in which their compiles end, and the rule for not waiting for the last."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from knobs.backends.adapters import triton
from knobs.backends.autotune.results.model import LOST

if TYPE_CHECKING:
    from knobs.backends.workers.compiles import Compiles

STRAGGLER_RATIO = 5.0  # to the median compile
STRAGGLER_SECONDS = 2.0
_FEWEST_SIBLINGS = 6
_POLL_SECONDS = 0.05
_STRAGGLER = "it compiles many times slower than the others"


def _stragglers_lose() -> bool:
    """Return whether a candidate that compiles far slower than the others is unlikely to win.

    On a GPU such a candidate spills registers. On the CPU the largest tile is slowest to compile, and often wins.
    """
    return triton.current_target().backend != "cpu"


class Arrivals:
    """Follows the compiles of one tuning, and notes how long each took."""

    def __init__(self, compiles: Compiles) -> None:
        self.compiles = compiles
        self._seconds: list[float] = []

    def until_stragglers(self, any_ran: Callable[[], bool]) -> Iterator[triton.Config]:
        """Yield each candidate as its compile ends. Stop early if `any_ran()` and only stragglers remain."""
        while self.compiles.pending:
            config = self._next(_POLL_SECONDS)
            if config is not None:
                yield config
            elif any_ran() and self._only_stragglers():
                return

    def are_over(self) -> bool:
        """Return whether every compile but the stragglers has ended. It does not wait."""
        while self._next(0) is not None:
            pass
        return not self.compiles.pending or self._only_stragglers()

    def close(self) -> dict[triton.Config, str]:
        """Cancel the remaining compiles. Return the candidates that are not to be launched, and why."""
        stragglers = list(self.compiles.pending) if self._only_stragglers() else []
        self.compiles.cancel()
        return dict.fromkeys(self.compiles.lost, LOST) | dict.fromkeys(stragglers, _STRAGGLER)

    def _next(self, timeout: float) -> triton.Config | None:
        config = self.compiles.next(timeout)
        seconds = 0.0 if config is None else self.compiles.seconds(config)
        if seconds:
            self._seconds.append(seconds)
        return config

    def _only_stragglers(self) -> bool:
        pending = self.compiles.pending
        if len(self._seconds) < max(_FEWEST_SIBLINGS, 3 * len(pending)):
            return False
        limit = max(STRAGGLER_RATIO * statistics.median(self._seconds), STRAGGLER_SECONDS)
        return all(self.compiles.seconds(config) > limit for config in pending) and _stragglers_lose()
