"""An autotuned kernel on a pretended card: it runs its first candidate that fits, and all the others are compiled.

On the card any candidate may win, and a later call with the same key but other argument types compiles only that
winner. So the candidates are compiled for each new kind of call, and not only at a key's first.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from knobs.backends.adapters import triton
from knobs.backends.autotune import choosing, picks
from knobs.backends.pretend import compiles, driver, pretence
from knobs.backends.pretend.compiles import Need, Variant
from knobs.backends.workers.compiles import Compiles, InPlace
from knobs.namespaces import autotuning

if TYPE_CHECKING:
    from knobs.backends.autotune.calls import Call

T = TypeVar("T")
MAX_CALLS = 4096
"""For one key, how many kinds of call are remembered. One that is forgotten costs a look at each candidate."""


class Trial(Protocol):
    """Works on single candidates with one launch's arguments. The bridge implements it."""

    arguments: dict[str, Any]

    def knobs(self) -> str:
        """Return a text that is equal while the knobs that change a binary are."""

    def compile_in_workers(self, configs: Sequence[triton.Config]) -> Compiles:
        """Begin to compile these candidates."""

    def compile(self, config: triton.Config) -> triton.CompiledKernel | None:
        """Return a candidate's kernel, or `None` if only its launch can tell which that is. No hook runs."""

    def loads(self, config: triton.Config) -> bool | None:
        """Return whether a candidate compiles and fits the card; `None` if only its launch can tell."""

    def launches(self, config: triton.Config) -> bool:
        """Launch a candidate between the kernel's hooks. Return `False` if it does not compile or fit."""


def candidates_to_compile(call: Call, trial: Trial) -> list[triton.Config]:
    """Return the candidates that the card may need for a key. The first of them that fits is run.

    For a key with a preset that is only its winner, and what the card needs to check it is compiled here.
    """
    winner = choosing.compile_for_preset(call, lambda config: _fits(trial, config))
    return list(dict.fromkeys(call.configs)) if winner is None else [winner]


def _compiles_all() -> bool:
    return autotuning.on_miss not in ("first", "nearest")


class Guess:
    """The untimed pick for one key. It is a `picks.Guess`, and so is never stored and ends with the pretence."""

    def __init__(self, configs: list[triton.Config]) -> None:
        self.configs, self.config = configs, configs[0]
        self.is_known_to_fit = False
        self.calls: dict[Hashable, bool] = {}
        """By each kind of call whose candidates have been begun, whether workers compile them."""
        self._pretence = pretence.current

    def __reduce__(self) -> tuple[Any, ...]:
        from knobs.backends.autotune.search import guessing

        return guessing.Guess, (self.config,)

    def is_valid(self) -> bool:
        """Return whether the guess still holds. Triton asks at each launch, which so learns of its candidates."""
        launch = current.get()
        if self._pretence is not pretence.current:
            return False
        if launch is not None and launch.guess is None:
            if launch.must_wait and not self.is_known_to_fit:
                return False
            launch.guess = self
        return True

    def close(self) -> None:
        pass


class Launch:
    """One call of an autotuned kernel. Unless it `must_wait`, it may return while its pick still compiles."""

    def __init__(self, tuner: triton.Autotuner, make_trial: Callable[[], Trial], must_wait: bool) -> None:
        self.function = triton.function_of(tuner)
        self.must_wait = must_wait or not _compiles_all()
        self.guess: Guess | None = None
        self.was_left_out = False
        self._need = Need(tuner.base_fn.__name__)
        self._make_trial: Callable[[], Trial] | None = make_trial
        self._has_begun = False
        self._is_in_workers = False

    def choose(self, call: Call) -> None:
        """Give the kernel a guess for a key that has none."""
        memory = call.memory_for_guesses()
        earlier = memory.guesses.get(call.key)
        is_first = earlier is None and not (isinstance(memory, picks.Picks) and memory.has_run(call.key))
        if earlier is not None:
            earlier.close()
        with _setting(compiles.serving, self._need):
            self.guess = guess = Guess(candidates_to_compile(call, self._trial()))
        self._begin(may_run_hooks=is_first)
        if self._waits():
            with _setting(compiles.serving, self._need):
                trial = self._trial()
                guess.config = next((each for each in guess.configs if _fits(trial, each)), guess.config)
            guess.is_known_to_fit = True
        memory.guesses[call.key] = guess
        call.tuner.configs_timings = {}
        if is_first:
            call.reset(guess.config)

    def run_the_pick(self, run: Callable[[], T]) -> T | None:
        """Begin the candidates' compiles if this kind of call is new. Then `run` the pick, unless nothing needs it."""
        if self.guess is None:  # The program has chosen.
            return run()
        self._begin(may_run_hooks=False)
        if not self._waits():
            self.was_left_out, self._need.was_awaited = True, False
            return None
        with _setting(compiles.serving, self._need if self._need.variants else None):
            return run()

    def __enter__(self) -> Launch:
        self._token = current.set(self)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Let go of the arguments, since the jobs' contexts hold this object, and have the compiles reported."""
        current.reset(self._token)
        self._make_trial = None
        if error is not None:  # The program has heard of it.
            known = self._need.variants
            self._need.variants = {name: each for name, each in list(known.items()) if not each.outcome.error}
        if self._need.variants:
            compiles.follow(self._need)
        compiles.advance()

    def _trial(self) -> Trial:
        assert self._make_trial is not None
        return self._make_trial()

    def _waits(self) -> bool:
        return self.must_wait or not self._is_in_workers

    def _begin(self, *, may_run_hooks: bool) -> None:
        """Begin to compile each candidate that is neither in memory nor compiling."""
        assert self.guess is not None
        if self._has_begun or not _compiles_all():
            return
        self._has_begun = True
        trial, calls = self._trial(), self.guess.calls
        kind = (trial.knobs(), *map(_facts, trial.arguments.items()))
        if kind not in calls:
            if len(calls) >= MAX_CALLS:
                calls.clear()
            with _setting(compiles.serving, self._need):
                calls[kind] = self._compile(trial, self.guess.configs, may_run_hooks)
        self._is_in_workers = calls[kind]

    def _compile(self, trial: Trial, configs: list[triton.Config], may_run_hooks: bool) -> bool:
        """Compile the candidates or have workers do it. Return whether the launch can do without their kernels."""
        new, need_a_launch = self._sort(trial, configs)
        batch = trial.compile_in_workers(list(new))
        is_in_workers = not isinstance(batch, InPlace)
        self._need.batch = batch
        for config, variant in new.items():
            if not is_in_workers or variant.outcome.error:  # The second raises what a real tuning would.
                with contextlib.suppress(*triton.rejections()):
                    trial.compile(config)
        for config in need_a_launch:
            if may_run_hooks:
                _fits(trial, config)
            else:
                self._need.variants[id(config)] = Variant()  # The report says that it is missing.
        variants = list(self._need.variants.values())
        return is_in_workers and not need_a_launch and not all(each.outcome.misfit for each in variants)

    def _sort(
        self, trial: Trial, configs: list[triton.Config]
    ) -> tuple[dict[triton.Config, Variant], list[triton.Config]]:
        """Add each candidate's variant to the need. Return the new ones, and those that only a launch can compile."""
        assert self.guess is not None
        new, need_a_launch, knobs = {}, [], trial.knobs()
        begun = _begun(self.function)
        for config in configs:
            try:
                with _setting(compiles.only_naming, not triton.is_compiling_asynchronously()):
                    kernel = trial.compile(config)
            except compiles.Named as named:
                name = named.args[0]
                variant = begun.get((knobs, name))
                if variant is None or variant.outcome.key or variant.outcome.error:  # else it compiles, or is refused
                    variant = new[config] = begun[knobs, name] = Variant()
                self._need.variants[name] = variant
            except triton.rejections() as error:
                self._need.variants[id(config)] = Variant(compiles.outcome_of_error(error))
            else:
                if kernel is None:
                    need_a_launch.append(config)
                elif isinstance(kernel, triton.compiler().CompiledKernel):
                    self._need.variants[kernel.hash] = Variant(compiles.outcome_of(kernel, pretence.card()))
        return new, need_a_launch


current: ContextVar[Launch | None] = ContextVar("knobs.pretended_launch", default=None)


def _begun(function: Any) -> dict[Hashable, Variant]:
    """Return the function's variants that have been begun under this pretence, by the knobs and their names."""
    assert pretence.current is not None
    return pretence.current.begun.setdefault(function, {})


def _fits(trial: Trial, config: triton.Config) -> bool:
    loads = trial.loads(config)
    if loads is not None:
        return loads
    with _setting(driver.is_dry, True):
        return trial.launches(config)


def _facts(item: tuple[str, Any]) -> Hashable:
    """Return all of a named argument that a heuristic or Triton is likely to go by."""
    name, value = item
    if hasattr(value, "data_ptr"):
        strides = value.stride() if hasattr(value, "stride") else ()
        return name, value.dtype, value.data_ptr() % 16, tuple(getattr(value, "shape", ())), strides
    if hasattr(value, "block_shape"):
        return name, _facts((name, value.base)), tuple(value.shape)
    if isinstance(value, tuple | list):
        return tuple(_facts((name, each)) for each in value)
    return name if name == "grid" else (name, repr(value))


@contextlib.contextmanager
def _setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


class KernelOnDemand:
    """What a launch returns that did not wait for its kernel. The first use of an attribute waits.

    It does so by a dry launch, since launches may no longer be skipped by then.
    """

    def __init__(self, launch_and_wait: Callable[[], Any]) -> None:
        self._launch_and_wait: Callable[[], Any] | None = launch_and_wait
        self._kernel: Any = None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._wait(), name)

    def __getitem__(self, grid: Any) -> Any:
        return self._wait()[grid]

    def _wait(self) -> Any:
        if self._launch_and_wait is not None:
            pretence.card()  # It raises once the pretence is over.
            with _setting(driver.is_dry, True):
                self._kernel, self._launch_and_wait = self._launch_and_wait(), None
        return self._kernel
