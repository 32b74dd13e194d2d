"""What autotuning needs of Triton's `Autotuner`. The bridge hands these in."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol


class Trial(Protocol):
    """Runs single candidates on a launch's arguments, with the kernel's hooks and Triton's tolerance of failures."""

    own_bench: Callable[..., Any] | None

    def time(self, config: Any, do_bench: Callable[..., Any] | None = None) -> Any: ...

    def loads(self, config: Any) -> bool:
        """Whether the candidate compiles and fits the device. It is not launched."""


class Call(Protocol):
    """A launch whose key has no pick."""

    tuner: Any
    function: Any
    key: tuple[Any, ...]
    configs: list[Any]
    persistent: bool

    def benchmark(self, measure: Callable[[Trial], dict[Any, Any]] | None = None) -> tuple[Any, dict[Any, Any]]:
        """Let Triton tune, with the timings that `measure` returns if it is given. Returns its winner and timings."""
