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

    @property
    def trial(self) -> Trial | None:
        """None for a subclass that tunes without `_bench`. It has then done so, and set its pick and its timings."""

    def reset(self, config: Any) -> None:
        """What Triton does between tuning and the launch: zero `reset_to_zero`, or call the kernel's `pre_hook`."""
