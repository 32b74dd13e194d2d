"""What a result is, and the address under which it is found."""

from __future__ import annotations

import hashlib
import math
from typing import NamedTuple

from knobs.core.errors import KnobError

Timing = tuple[float, ...] | None
"""What the benchmark returned (by default the median, 20th and 80th percentile in ms); `None` for a failure."""


class Unwritable(KnobError):
    """A result that no other process could recognise or read."""


def _digest(parts: tuple[object, ...]) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


class Configuration(NamedTuple):
    """All that a result depends on beyond the kernel and the call."""

    device: str
    triton: str
    knobs: str
    tag: str

    def digest(self) -> str:
        return _digest(tuple(self))[:32]

    def differences(self, other: Configuration) -> list[str]:
        """Each way in which this one is not `other`, for a message."""
        labels = ("device", "Triton", "knobs.fingerprint()", "autotuning.tag")
        fields = zip(labels, self, other, strict=True)
        return [f"{label} {mine!r}, not {theirs!r}" for label, mine, theirs in fields if mine != theirs]


class Kernel(NamedTuple):
    name: str
    source: str
    """Triton's digest of the function and of all that it calls."""
    keyed_by: tuple[str, ...]
    candidates: tuple[str, ...]
    """After pruning, sorted."""


class Address(NamedTuple):
    configuration: Configuration
    kernel: Kernel
    key: str

    def digest(self) -> str:
        return _digest((*self.configuration, *self.kernel, self.key))

    def __str__(self) -> str:
        return f"{self.kernel.name} with the key ({self.key})"


class Result(NamedTuple):
    winner: int
    """Its place among the kernel's candidates."""
    timings: tuple[Timing, ...]

    def lead(self) -> float | None:
        """How much longer the runner-up took, as a fraction of the winner's time."""
        best = self.timings[self.winner]
        others = [timing[0] for place, timing in enumerate(self.timings) if timing and place != self.winner]
        return min(others) / best[0] - 1 if others and best and best[0] > 0 else None


Results = dict[Address, Result]


def timing_of(measured: object) -> Timing:
    """A benchmark may return one number or several, of any type that converts to a float."""
    try:
        try:
            numbers = list(measured)  # type: ignore[call-overload]
        except TypeError:
            numbers = [measured]
        timing = tuple(float(number) for number in numbers)
    except (TypeError, ValueError):
        raise Unwritable(
            f"its do_bench returned a {type(measured).__name__}, not numbers. Return a time, or a list of them"
        ) from None
    return timing if timing and all(map(math.isfinite, timing)) else None


def fastest(timings: list[Timing]) -> Result | None:
    """The result of these timings; there is none if every candidate failed."""
    finished = [(timing, place) for place, timing in enumerate(timings) if timing is not None]
    return Result(min(finished)[1], tuple(timings)) if finished else None


def as_measured(timings: list[Timing] | tuple[Timing, ...]) -> list[float | list[float]]:
    """The timings in the shape that the benchmark gave them, with Triton's infinity for a failure."""
    width = max((len(timing) for timing in timings if timing), default=3)
    filled = [list(timing or [math.inf] * width) for timing in timings]
    return [timing[0] if width == 1 else timing for timing in filled]
