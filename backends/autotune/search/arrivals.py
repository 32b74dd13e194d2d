"""Candidates in the order in which their compiles end, and the rule for not waiting for the last."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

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
    """On a GPU they spill registers. On the CPU the largest tile is slowest to compile, and often wins."""
    return triton.current_target().backend != "cpu"


class Arrivals:
    def __init__(self, compiles: Compiles) -> None:
        self.compiles = compiles
        self._seconds: list[float] = []

    def until_stragglers(self, any_ran: Callable[[], bool]) -> Iterator[Any]:
        while self.compiles.pending:
            if (config := self._next(_POLL_SECONDS)) is not None:
                yield config
            elif any_ran() and self._only_stragglers():
                return

    def are_over(self) -> bool:
        """Does not wait."""
        while self._next(0) is not None:
            pass
        return not self.compiles.pending or self._only_stragglers()

    def close(self) -> dict[Any, str]:
        """Give up the rest. Returns the candidates that are not to be launched, and why."""
        stragglers = list(self.compiles.pending) if self._only_stragglers() else []
        self.compiles.cancel()
        return dict.fromkeys(self.compiles.lost, LOST) | dict.fromkeys(stragglers, _STRAGGLER)

    def _next(self, timeout: float) -> Any:
        if (config := self.compiles.next(timeout)) is not None and (seconds := self.compiles.seconds(config)):
            self._seconds.append(seconds)
        return config

    def _only_stragglers(self) -> bool:
        pending = self.compiles.pending
        if len(self._seconds) < max(_FEWEST_SIBLINGS, 3 * len(pending)):
            return False
        limit = max(STRAGGLER_RATIO * statistics.median(self._seconds), STRAGGLER_SECONDS)
        return all(self.compiles.seconds(config) > limit for config in pending) and _stragglers_lose()
