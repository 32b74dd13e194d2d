"""What a tuner sees of its candidates while they compile."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Protocol

from knobs.backends.adapters import triton


def compile_cost(config: triton.Config) -> float:
    """Estimate a candidate's compile time beforehand, by the logarithm of its tile size for each warp."""
    sizes = [value for value in config.kwargs.values() if type(value) is int and value > 0]
    return sum(map(math.log2, sizes)) - math.log2(max(config.num_warps or 1, 1))


class Compiles(Protocol):
    """The candidates of one tuning, each a `triton.Config`. It holds no tensor, so it may stay open across launches."""

    @property
    def pending(self) -> Sequence[triton.Config]:
        """The candidates that `next` has yet to return, in the declared order."""

    @property
    def lost(self) -> Sequence[triton.Config]:
        """The candidates whose worker crashed or hung. `next` never returns them, and they must not be launched."""

    @property
    def spilling(self) -> Mapping[triton.Config, float]:
        """The candidates that were stopped for their register pressure, with that. `next` never returns them."""

    def next(self, timeout: float | None = None) -> triton.Config | None:
        """Return the next candidate whose compile has ended; `None` after `timeout` seconds, or if none is pending.

        Its launch compiles nothing, unless it could not be compiled ahead. If its compile failed, the launch raises
        that.
        """

    def seconds(self, config: triton.Config) -> float:
        """Return how long a candidate has compiled ahead: 0 if it is cached, unbegun, stopped or left to launch."""

    def pressure(self, config: triton.Config) -> float | None:
        """Return a candidate's register pressure, if its compile has shown that by now."""

    def cancel(self) -> None:
        """Give up the pending candidates. Leaving the `with` block does this."""

    def __enter__(self) -> Compiles: ...

    def __exit__(self, *error: object) -> None: ...


class InPlace:
    """Compiles nothing ahead: each candidate is left to its launch."""

    lost = ()

    def __init__(self, configs: Sequence[triton.Config]) -> None:
        self.pending = list(configs)
        self.spilling: dict[triton.Config, float] = {}

    def next(self, timeout: float | None = None) -> triton.Config | None:
        return self.pending.pop(0) if self.pending else None

    def seconds(self, config: triton.Config) -> float:
        return 0.0

    def pressure(self, config: triton.Config) -> float | None:
        return None

    def cancel(self) -> None:
        self.pending = []

    def __enter__(self) -> InPlace:
        return self

    def __exit__(self, *error: object) -> None:
        self.cancel()
