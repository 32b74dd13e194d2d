"""The interfaces through which autotuning uses Triton's `Autotuner`. The bridge implements them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from knobs.backends.adapters import triton

if TYPE_CHECKING:
    from knobs.backends.autotune.picks import Picks, WithGuesses
    from knobs.backends.kernels.access import Access
    from knobs.backends.workers.compiles import Compiles

T = TypeVar("T")


class Trial(Protocol):
    """Runs single candidates on a launch's arguments, with the kernel's hooks and Triton's tolerance of failures."""

    own_bench: Callable[..., Any] | None
    """The `do_bench` that the kernel's author gave, if any."""
    arguments: dict[str, Any]
    has_hooks: bool
    """Whether the tuner has hooks of the author's, which may put back what we cannot."""

    @property
    def may_race(self) -> bool:
        """Whether `autotuning.search` is "race" and in force, which allows less timing than Triton's."""

    @property
    def has_default_bench(self) -> bool:
        """Whether the kernel leaves it to Triton how a candidate is timed, or its `do_bench` only wraps Triton's."""

    def within_own_bench(self, work: Callable[[], T]) -> T:
        """Return `work()`, which launches candidates. A `do_bench` that only wraps Triton's is wrapped around it too.

        Such a wrapper cleans up after a candidate: fla's gives back the stack that the driver grew for it.
        """

    def default_bench(self, bench: Callable[..., list[float]]) -> AbstractContextManager[None]:
        """Replace the driver's default benchmark by `bench`, for this thread's calls that set no duration."""

    def compiles(
        self, configs: Sequence[triton.Config], most_pressure: float | None = None, *, is_awaited: bool = True
    ) -> Compiles:
        """Begin to compile these candidates ahead of their launches.

        One is stopped early if it needs too much shared memory, or its register pressure is above `most_pressure`.
        Compiles that are not awaited go to workers at once, and give way to those that are.
        """

    def pressure(self, config: triton.Config) -> float | None:
        """Return the register pressure of a candidate that has run, if that is known."""

    @property
    def has_lost_a_candidate(self) -> bool:
        """Whether a candidate of `compiles` was given up, since its worker crashed or hung."""

    def time(self, config: triton.Config, do_bench: Callable[..., Any] | None = None) -> Any:
        """Return what the benchmark measures for a candidate. `do_bench` replaces the tuner's benchmark."""

    def loads(self, config: triton.Config) -> bool | None:
        """Return whether the candidate compiles and fits the device; `None` if only a launch can tell. No hook runs."""

    def access(self, config: triton.Config) -> Access | None:
        """Return the arguments that a candidate may read and write, or `None` if that is not known.

        A candidate that does not load touches nothing.
        """

    def identity(self, config: triton.Config) -> Hashable:
        """Return a value that is equal for candidates with the same binary and launch."""

    def grid(self, config: triton.Config) -> tuple[int, ...]:
        """Return the grid with which a candidate is launched."""

    def launched(self, config: triton.Config) -> AbstractContextManager[None]:
        """Launch a candidate between the kernel's hooks, as Triton does. The block runs before the `post_hook`."""

    def launches(self, config: triton.Config) -> bool:
        """Launch a candidate. Return `False` if it does not compile or fit."""

    def before_each_run(self, callback: Callable[[triton.Config], None]) -> AbstractContextManager[None]:
        """Call `callback` with each candidate that the block times or launches, before the candidate runs."""

    def restores_itself(self, name: str) -> bool:
        """Return whether the kernel's author has seen to it that tuning does not spoil this argument."""


class Call(Protocol):
    """A launch whose key has no pick."""

    tuner: triton.Autotuner
    function: Any
    key: tuple[Any, ...]
    configs: list[triton.Config]
    persistent: bool
    """Whether its result is looked for in the store, and saved there."""

    @property
    def trial(self) -> Trial | None:
        """The means to run this launch's candidates.

        `None` for a subclass that tunes without `_bench`. That subclass has then set its pick and its timings.
        """

    def memory_for_guesses(self) -> Picks | WithGuesses:
        """Return the kernel's `cache`, in a form that can hold a guess."""

    def reset(self, config: triton.Config) -> None:
        """Zero the `reset_to_zero` arguments, or call the kernel's `pre_hook`, as Triton does after tuning."""
