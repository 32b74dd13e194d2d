"""What autotuning needs of Triton's `Autotuner`. The bridge hands these in."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol

from knobs.backends.adapters import triton

if TYPE_CHECKING:
    from knobs.backends.autotune.picks import Picks, WithGuesses
    from knobs.backends.kernels.access import Access
    from knobs.backends.workers.compiles import Compiles


class Trial(Protocol):
    """Runs single candidates on a launch's arguments, with the kernel's hooks and Triton's tolerance of failures."""

    own_bench: Callable[..., Any] | None
    arguments: dict[str, Any]
    has_hooks: bool
    """Whether the tuner has hooks of the author's, which may put back what we cannot."""

    @property
    def may_hurry(self) -> bool:
        """Whether `autotuning.search` is in force, and allows less timing than Triton's."""

    @property
    def has_default_bench(self) -> bool:
        """Whether the kernel leaves it to Triton how a candidate is timed."""

    def default_bench(self, bench: Callable[..., list[float]]) -> AbstractContextManager[None]:
        """Within it, `bench` is what this thread gets if it asks the driver for a benchmark and sets no duration."""

    def compiles(self, configs: Sequence[triton.Config]) -> Compiles: ...

    @property
    def has_lost_one(self) -> bool:
        """Whether a candidate of `compiles` was given up, since its worker crashed or hung."""

    def time(self, config: triton.Config, do_bench: Callable[..., Any] | None = None) -> Any: ...

    def loads(self, config: triton.Config) -> bool | None:
        """Whether the candidate compiles and fits the device; `None` if only a launch can tell. No hook runs."""

    def access(self, config: triton.Config) -> Access | None:
        """What it may read and write, or `None` if that is not known. One that does not load touches nothing."""

    def identity(self, config: triton.Config) -> Hashable:
        """Equal for candidates with the same binary and launch."""

    def grid(self, config: triton.Config) -> tuple[int, ...]: ...

    def launched(self, config: triton.Config) -> AbstractContextManager[None]:
        """Launch it between the kernel's hooks, as Triton does to time it. The block comes before the `post_hook`."""

    def launches(self, config: triton.Config) -> bool:
        """Launch it. Returns False if the candidate does not compile or fit."""

    def covered_by(self, cover: Callable[[Any], None]) -> AbstractContextManager[None]:
        """Within it, `cover` gets each candidate before that is timed or launched."""

    def restores_itself(self, name: str) -> bool:
        """Whether the kernel's author has seen to it that tuning does not spoil this argument."""


class Call(Protocol):
    """A launch whose key has no pick."""

    tuner: triton.Autotuner
    function: Any
    key: tuple[Any, ...]
    configs: list[triton.Config]
    persistent: bool

    @property
    def trial(self) -> Trial | None:
        """None for a subclass that tunes without `_bench`. It has then done so, and set its pick and its timings."""

    def memory_for_guesses(self) -> Picks | WithGuesses:
        """The kernel's `cache`, in a form that can hold a guess."""

    def reset(self, config: triton.Config) -> None:
        """What Triton does between tuning and the launch: zero `reset_to_zero`, or call the kernel's `pre_hook`."""
