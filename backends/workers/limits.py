"""Stops a candidate's compile after its TTGIR, if that shows that it cannot fit the device or cannot win."""

from __future__ import annotations

import json
from typing import Any, NamedTuple

from knobs.backends.adapters import triton
from knobs.backends.cache import memo
from knobs.backends.kernels import registers, shared_memory
from knobs.backends.kernels.compiling import Compile


class Needs(NamedTuple):
    """What a candidate needs of the device. `None` stands for not known."""

    shared_memory: int | None = None
    pressure: float | None = None
    """As `registers.pressure` gives it."""


class WouldSpill(Exception):
    """Ends the compile of a candidate whose tiles are far too large for the registers."""


class Limits(NamedTuple):
    """The most that a candidate may need, and still be compiled to its end. `None` stands for no limit."""

    shared_memory: int | None = None
    pressure: float | None = None

    def measure(self, call: Compile, ttgir: Any) -> Needs:
        """Return what a compile's module of TTGIR needs, as far as there is a limit for that."""
        if self == NO_LIMITS:
            return Needs()
        text = str(ttgir)
        is_overridden = (call.options or {}).get("ir_override")  # The binary may not come from this TTGIR.
        pressure = None if self.pressure is None or is_overridden else registers.pressure(text)
        if self.shared_memory is None:
            return Needs(None, pressure)
        return Needs(shared_memory.needed(text, ttgir.context, call.target, call.options), pressure)

    def error_for(self, needs: Needs) -> Exception | None:
        """Return Triton's `OutOfResources`, or `WouldSpill`, if these needs are past a limit."""
        if self.shared_memory is not None and (needs.shared_memory or 0) > self.shared_memory:
            error: Exception = triton.errors().OutOfResources(needs.shared_memory, self.shared_memory, "shared memory")
            return error
        if self.pressure is not None and (needs.pressure or 0) > self.pressure:
            return WouldSpill()
        return None


NO_LIMITS = Limits()


def remember(key: str, needs: Needs) -> None:
    """Store the needs of a compile that was stopped, so that no process begins it again in vain."""
    memo.keep(_label(key), json.dumps(needs))


def recall(key: str) -> Needs:
    """Return the needs that were stored for a compile's key."""
    return Needs(*json.loads(memo.recall(_label(key)) or "[]"))


def _label(key: str) -> str:
    return f"needs, version 1, of {key}"
