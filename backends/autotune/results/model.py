"""What a result is, and the address under which it is found."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import math
from array import array
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice
from types import MappingProxyType
from typing import NamedTuple

from knobs.backends.kernels import code_digest
from knobs.core.errors import KnobError

Timing = tuple[float, ...] | None
"""What the benchmark returned (by default the median, 20th and 80th percentile in ms); `None` for a failure."""

PASSED = "passed"
LOST = "its compile crashed or hung"
SAME_CODE = "same code"
OTHER_CODE = "other code"
_NONE: Mapping[str, str] = MappingProxyType({})


class Unwritable(KnobError):
    """A result that no other process could recognise or read."""


def digest(parts: Sequence[object]) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


described: dict[str, dict[str, str]] = {}
"""By the `knobs` of a configuration, the settings that it stands for, where they are known."""


def describe(settings: dict[str, str]) -> str:
    """Return the digest of the settings that are off their default, and remember them in `described`."""
    knobs = digest(sorted(settings.items()))[:32]
    described[knobs] = settings
    return knobs


DEFAULT_KNOBS = describe({})


class Configuration(NamedTuple):
    """All that a result depends on beyond the kernel and the call."""

    device: str
    triton: str
    knobs: str
    tag: str

    def digest(self) -> str:
        return digest(tuple(self))[:32]

    def differences(self, other: Configuration) -> list[str]:
        """Return each way in which this configuration differs from `other`, for a message."""
        labels = ("device", "Triton", "knobs", "autotuning.tag")
        found = []
        for label, value, other_value in zip(labels, self, other, strict=True):
            if value == other_value:
                continue
            if label == "knobs":
                found += _changed_knobs(value, other_value)
            else:
                found.append(f"{label} {value!r}, not {other_value!r}")
        return found


def _changed_knobs(knobs: str, other_knobs: str) -> list[str]:
    """Return, in words, each knob that differs between two digests from `describe`."""
    own, others = described.get(knobs), described.get(other_knobs, {})
    if own is None:
        now = ", ".join(f"{name} {text}" for name, text in others.items()) or "every knob at its default"
        return [f"knobs that were not saved with it, not {now}"]
    names = sorted(name for name in own.keys() | others.keys() if own.get(name) != others.get(name))
    return [f"{name} {own.get(name, 'at its default')}, not {others.get(name, 'its default')}" for name in names]


class Kernel(NamedTuple):
    """An autotuned kernel, as its results name it."""

    name: str
    source: str
    """A digest of the function's code, and of all that it calls and reads. See `kernels/code_digest.py`."""
    keyed_by: tuple[str, ...]
    candidates: tuple[str, ...]
    """After pruning, sorted."""

    @property
    def has_former_source(self) -> bool:
        """Whether `source` is the digest that knobs 0.1 and 0.2 took, which every edit changes."""
        return len(self.source) != code_digest.LENGTH


class Address(NamedTuple):
    """All that identifies one result."""

    configuration: Configuration
    kernel: Kernel
    key: str

    def digest(self) -> str:
        return digest((*self.configuration, *self.kernel, self.key))

    def __str__(self) -> str:
        return f"{self.kernel.name} with the key ({self.key})"


class Timings:
    """A timing for each candidate. Packed, since a large store would otherwise be a million floats to allocate."""

    __slots__ = ("_numbers", "_widths")

    def __init__(self, timings: Sequence[Sequence[float] | None]) -> None:
        self._widths = [0 if timing is None else len(timing) for timing in timings]
        self._numbers = array("d", list(chain.from_iterable(filter(None, timings))))
        if not math.isfinite(sum(self._numbers)):
            raise ValueError("a timing is not finite")

    def __len__(self) -> int:
        return len(self._widths)

    def __iter__(self) -> Iterator[Timing]:
        numbers = iter(self._numbers)
        return (tuple(islice(numbers, width)) or None for width in self._widths)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Timings) and (self._widths, self._numbers) == (other._widths, other._numbers)

    def __repr__(self) -> str:
        return f"Timings({list(self)})"

    def ran(self, index: int) -> bool:
        return self._widths[index] > 0


@dataclasses.dataclass(frozen=True)
class Origin:
    """Where and when a kernel was tuned, for making presets. Results that differ only in this are equal."""

    module: str = dataclasses.field(default="", compare=False)
    time: float = dataclasses.field(default=0.0, compare=False)
    """In seconds since 1970. A file keeps only the latest of each kernel."""


class Result(NamedTuple):
    """The winner for one address, with every candidate's timing."""

    winner: int
    """Its index among the kernel's candidates."""
    timings: Timings
    code: str = ""
    """A digest of the kernel's source without its line numbers. Version 0.1 saved none."""
    skipped: Mapping[str, str] = _NONE
    """By candidate, why it was not timed."""
    wrong: Mapping[str, str] = _NONE
    """By candidate, the error that `autotuning.check` found."""
    check: str = ""
    """`PASSED`, or why the check could not tell. Empty if there was none."""
    preset: str = ""
    """For the winner of a preset, `SAME_CODE` or `OTHER_CODE`. Such a result has no timings, and is never saved."""
    origin: Origin = Origin()

    def time(self) -> float:
        """Return the winner's time."""
        return (list(self.timings)[self.winner] or (math.inf,))[0]

    def lead(self) -> float | None:
        """Return how much longer the runner-up took, as a fraction of the winner's time.

        Candidates with the winner's binary share its timing, and are no rivals.
        """
        best = self.time()
        own = list(self.timings)[self.winner]
        others = [timing[0] for timing in self.timings if timing and timing != own]
        return min(others) / best - 1 if others and best > 0 else None


Results = dict[Address, Result]


class Indexed(dict[Address, Result]):
    """Results that no longer change, and can be searched by key."""

    @functools.cached_property
    def by_key(self) -> dict[str, list[Address]]:
        found: dict[str, list[Address]] = {}
        for address in self:
            found.setdefault(address.key, []).append(address)
        return found


def timing_of(measured: object) -> Timing:
    """Convert what a benchmark returned: one number or several, of any type that converts to a float."""
    try:
        try:
            numbers = list(measured)  # type: ignore[call-overload]
        except TypeError:
            numbers = [measured]
        timing = tuple(float(f"{float(number):.7g}") for number in numbers)  # further digits are noise
    except (TypeError, ValueError):
        raise Unwritable(
            f"its do_bench returned a {type(measured).__name__}, not numbers. Return a time, or a list of them"
        ) from None
    return timing if timing and all(map(math.isfinite, timing)) else None


def as_measured(timings: list[Timing] | Timings) -> list[float | list[float]]:
    """Return the timings in the shape that the benchmark gave them, with Triton's infinity for a failure."""
    width = max((len(timing) for timing in timings if timing), default=3)
    filled = [list(timing or [math.inf] * width) for timing in timings]
    return [timing[0] if width == 1 else timing for timing in filled]
