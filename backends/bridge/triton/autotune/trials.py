"""Implements `Call` and `Trial` on Triton's `Autotuner`. `knobs.backends.autotune.calls` describes their methods."""

from __future__ import annotations

import contextlib
import copy
import functools
import re
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeVar

from knobs.backends.adapters import triton
from knobs.backends.autotune.picks import Picks, WithGuesses
from knobs.backends.bridge import status
from knobs.backends.bridge.replacing import Changes
from knobs.backends.bridge.triton.autotune import precompile
from knobs.backends.kernels import access, registers
from knobs.backends.kernels.access import Access
from knobs.core import registry
from knobs.namespaces import autotuning

if TYPE_CHECKING:
    from knobs.backends.workers.compiles import Compiles

_QUANTILES = (0.5, 0.2, 0.8)  # what Triton asks of a benchmark
_COLLECTIVE = re.compile("barrier|reduce|gather|broadcast")  # in the name of what a benchmark calls
_LAUNCH_OPTIONS = (
    *("num_warps", "num_ctas", "shared", "cluster_dims", "global_scratch_size"),
    *("launch_cooperative_grid", "launch_pdl"),
)


Bench = Callable[..., Any]
T = TypeVar("T")

_benchmark: ContextVar[Bench | None] = ContextVar("benchmark", default=None)  # what replaces the driver's default
_driver_changes = Changes()
_driver_lock = threading.Lock()
_driver_users = 0  # the blocks that rely on those changes


def _is_tritons_benchmark(bench: Bench) -> bool:
    return (getattr(bench, "__module__", None), getattr(bench, "__name__", None)) == ("triton.testing", "do_bench")


@contextlib.contextmanager
def _default_benchmark_replaced(bench: Bench) -> Iterator[None]:
    """Replace the driver's default benchmark for this thread. The driver is as it was once the last thread has left.

    This serves a kernel whose own `do_bench` only wraps the default, as all of fla's do.
    """
    global _driver_users
    driver = triton.driver()
    token = _benchmark.set(bench)
    with _driver_lock:
        _driver_users += 1
        if hasattr(driver, "get_benchmarker") and "get_benchmarker" not in vars(driver):
            replacement = functools.partial(_get_benchmarker, driver.get_benchmarker)
            _driver_changes.set_item(vars(driver), "get_benchmarker", replacement)
    try:
        yield
    finally:
        _benchmark.reset(token)
        with _driver_lock:
            _driver_users -= 1
            if not _driver_users:
                _driver_changes.undo()


def _get_benchmarker(original: Callable[[], Bench]) -> Bench:
    """Return the driver's benchmark, or a function that chooses at each call between that and its replacement."""
    default = original()

    def bench(launch: Callable[[], None], *args: Any, **kwargs: Any) -> Any:
        replacement = _benchmark.get()  # now, since the caller may keep this function
        if replacement is None or args or kwargs.keys() != {"quantiles"} or not kwargs["quantiles"]:
            return default(launch, *args, **kwargs)
        times = replacement(launch, **kwargs)
        return times if len(times) > 1 else times[0]

    return bench if _is_tritons_benchmark(default) and _benchmark.get() is not None else default


class _Seen(BaseException):
    """Ends a call of Triton's as soon as it has shown what we wanted to know."""


@contextlib.contextmanager
def _shadowed(tuner: triton.Autotuner, name: str, value: object) -> Iterator[None]:
    """Give one tuner another attribute for the block."""
    changes = Changes()
    changes.set_item(vars(tuner), name, value)
    try:
        yield
    finally:
        changes.undo()


class Call:
    """A launch whose key has no pick. `bench_all` is Triton's own function that times every candidate."""

    def __init__(
        self,
        tuner: triton.Autotuner,
        function: triton.JITFunction,
        key: tuple[Any, ...],
        configs: Iterable[triton.Config],
        bench_all: Callable[[], None],
        persistent: bool,
    ) -> None:
        self.tuner, self.function, self.key, self.persistent = tuner, function, key, persistent
        self._bench_all = bench_all
        # A pruner may yield its candidates. Then `bench_all` shares that iterator, and takes the first.
        drawn = [self.trial.first] if isinstance(configs, Iterator) and self.trial is not None else []
        self.configs = [*drawn, *configs]

    @functools.cached_property
    def trial(self) -> Trial | None:
        """The means to run single candidates. It starts Triton's timing, since only `_bench` is shown the arguments."""

        def show(*args: Any, config: triton.Config, **kwargs: Any) -> None:
            raise _Seen(args, kwargs, config)

        try:
            with _shadowed(self.tuner, "_bench", show):
                self._bench_all()
        except _Seen as seen:
            return Trial(self.tuner, self.function, *seen.args)
        return None

    def memory_for_guesses(self) -> Picks | WithGuesses:
        memory = self.tuner.cache
        if isinstance(memory, Picks | WithGuesses):
            return memory
        vars(self.tuner)["_knobs_guesses"] = with_guesses = WithGuesses(memory)
        return with_guesses

    def reset(self, config: triton.Config) -> None:
        tuner = self.tuner
        if (tuner.reset_to_zero or tuner.user_defined_pre_hook) and self.trial is not None:
            tuner.pre_hook(self.trial.named(config), reset_only=True)


class Trial:
    """Runs single candidates on one launch's arguments. `first` is the candidate that Triton asked for first."""

    def __init__(
        self,
        tuner: triton.Autotuner,
        function: triton.JITFunction | None,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        first: triton.Config,
    ) -> None:
        self._tuner, self._function, self._args, self._kwargs, self.first = tuner, function, args, kwargs, first
        self.arguments = dict(zip(tuner.arg_names, args, strict=False)) | kwargs
        # The old parameters `warmup`, `rep` and `use_cuda_graph` select one of Triton's benchmarks.
        own = getattr(tuner, "_do_bench", None)
        self.own_bench = None if (getattr(own, "__module__", None) or "").startswith("triton.") else own
        self.has_hooks = bool(tuner.user_defined_pre_hook or tuner.user_defined_post_hook)
        self._lost: list[Sequence[triton.Config]] = []
        self._rejected: precompile.Rejected = {}
        self._failed: dict[triton.Config, Exception] = {}
        self._before_run: Callable[[triton.Config], None] = lambda config: None

    @property
    def may_race(self) -> bool:
        """Whether `autotuning.search` is "race". Without `install()`, its default does not count."""
        asked = status.installed or registry.find("autotuning.search").top().origin != "default"
        return autotuning.search == "race" and asked

    @property
    def has_default_bench(self) -> bool:
        tuner = self._tuner
        if getattr(tuner._bench, "__func__", None) is not triton.autotuner().Autotuner._bench:
            return False
        if getattr(tuner, "_do_bench", None) is not None:
            return self._only_wraps_the_default
        return _is_tritons_benchmark(tuner.do_bench)

    @functools.cached_property
    def _only_wraps_the_default(self) -> bool:
        """Whether the kernel's own benchmark hands its launch to the driver's, once, and returns what that gives."""
        code = getattr(self.own_bench, "__code__", None)
        if self.own_bench is None or code is None or "get_benchmarker" not in code.co_names:
            return False  # Any other is not called more often than Triton would call it.
        if any(map(_COLLECTIVE.search, code.co_names)):
            return False  # In a race, the ranks would not call it equally often.
        launches: list[object] = []
        timing = [1.0] * len(_QUANTILES)

        def launch() -> None:
            raise _Seen

        def bench(its_launch: object, quantiles: Sequence[float]) -> list[float]:
            launches.append(its_launch)
            return timing

        with contextlib.suppress(Exception, _Seen), _default_benchmark_replaced(bench):
            returned = self.own_bench(launch, quantiles=_QUANTILES)
            return returned is timing and timing == [1.0] * len(_QUANTILES) and launches == [launch]
        return False

    def within_own_bench(self, work: Callable[[], T]) -> T:
        if self.own_bench is None or not (self.may_race and self.has_default_bench):
            return work()
        outcome: Future[T] = Future()
        synchronize = triton.driver().get_device_interface().synchronize

        def bench(launch: object, quantiles: Sequence[float]) -> list[float]:
            token = _benchmark.set(None)
            try:
                synchronize()  # as Triton's benchmark does: the wrapper may have chosen another stream
                result = work()
                synchronize()
                outcome.set_result(result)
            except Exception as error:  # The wrapper might take it for a candidate's.
                outcome.set_exception(error)
            finally:
                _benchmark.reset(token)
            return [1.0] * len(quantiles)

        with _default_benchmark_replaced(bench):
            self.own_bench(lambda: None, quantiles=_QUANTILES)
        try:
            return outcome.result() if outcome.done() else work()
        finally:
            outcome = Future()  # or this frame and an error would hold each other, and the launch's tensors

    default_bench = staticmethod(_default_benchmark_replaced)

    def named(self, config: triton.Config) -> dict[str, Any]:
        """Return the arguments as a hook gets them."""
        return {**self.arguments, **config.all_kwargs()}

    def compiles(
        self, configs: Sequence[triton.Config], most_pressure: float | None = None, *, is_awaited: bool = True
    ) -> Compiles:
        from knobs.backends.workers.limits import Limits

        limits = Limits(triton.shared_memory_of_the_device(), most_pressure)
        with precompile.as_part_of_a_tuning(self._rejected):
            compiles = precompile.compile_ahead(
                self._tuner, configs, self._args, self._kwargs, limits, is_awaited=is_awaited
            )
        self._lost.append(compiles.lost)
        return compiles

    @property
    def has_lost_a_candidate(self) -> bool:
        return any(self._lost)

    def time(self, config: triton.Config, do_bench: Callable[..., Any] | None = None) -> Any:
        self._before_run(config)
        with contextlib.ExitStack() as stack:
            stack.enter_context(precompile.as_part_of_a_tuning(self._rejected))
            if do_bench is not None and self.own_bench is not None and self.has_default_bench:
                stack.enter_context(_default_benchmark_replaced(do_bench))
            elif do_bench is not None:
                stack.enter_context(_shadowed(self._tuner, "do_bench", do_bench))
            return self._tuner._bench(*self._args, config=config, **self._kwargs)

    @contextlib.contextmanager
    def before_each_run(self, callback: Callable[[triton.Config], None]) -> Iterator[None]:
        before = self._before_run
        self._before_run = callback
        try:
            yield
        finally:
            self._before_run = before

    def restores_itself(self, name: str) -> bool:
        tuner = self._tuner
        return self.has_hooks or name in tuner.restore_value or name in tuner.reset_to_zero

    @contextlib.contextmanager
    def launched(self, config: triton.Config) -> Iterator[None]:
        self._before_run(config)
        named = self.named(config)
        if config.pre_hook is not None:
            config.pre_hook(named)
        self._tuner.pre_hook(named)
        try:
            with precompile.as_part_of_a_tuning(self._rejected):
                self._tuner.fn.run(*self._args, **self._kwargs | config.all_kwargs())
            yield
        except Exception as error:
            self._tuner.post_hook(named, exception=error)
            raise
        self._tuner.post_hook(named, exception=None)

    def launches(self, config: triton.Config) -> bool:
        try:
            with self.launched(config):
                return True
        except triton.rejections():
            return False

    def loads(self, config: triton.Config) -> bool | None:
        try:
            return None if self._load(config) is None else True
        except triton.rejections():
            return False

    def access(self, config: triton.Config) -> Access | None:
        try:
            kernel = self._load(config)
        except Exception:  # Its launch meets the same error, and the hooks are to see that.
            return Access(frozenset(), frozenset())
        return None if kernel is None else access.of(kernel)

    def pressure(self, config: triton.Config) -> float | None:
        try:
            kernel = self._load(config)
        except triton.rejections():  # Its timing is from another call.
            return None
        return None if kernel is None else registers.pressure(kernel.asm.get("ttgir", ""))

    def identity(self, config: triton.Config) -> Hashable:
        try:
            kernel = self._load(config)
        except Exception:  # as in `access`
            kernel = None
        launch = None if kernel is None else self._grid_and_arguments(config)
        if launch is None:
            return object()
        metadata = kernel.metadata._asdict()
        # The CPU backend takes a GPU's options, and ignores them.
        options = () if metadata["target"].backend == "cpu" else [metadata.get(name) for name in _LAUNCH_OPTIONS]
        hooked = config.pre_hook is not None or self._tuner.user_defined_pre_hook
        hooks = (config.pre_hook, *config.kwargs.items()) if hooked else ()
        grid, arguments = launch
        is_data = all(isinstance(value, int | float | None) for value in arguments.values())
        return (kernel.kernel, repr(options), hooks, repr((grid, arguments))) if is_data else object()

    def grid(self, config: triton.Config) -> tuple[int, ...]:
        launch = self._grid_and_arguments(config)
        return (id(config),) if launch is None else launch[0]  # An unknown grid is like no other.

    def _load(self, config: triton.Config) -> Any:
        """Return the candidate's kernel, on the device; `None` if only its launch can tell which that is."""
        if config in self._failed:
            raise copy.copy(self._failed[config])
        try:
            with precompile.as_part_of_a_tuning(self._rejected):
                kernel = precompile.run_without_hooks(self._tuner, config, self._args, self._kwargs)
            if hasattr(kernel, "result"):  # an asynchronous compile
                kernel = kernel.result()
            if kernel is not None:
                kernel._init_handles()
                if getattr(getattr(kernel.run, "func", None), "__name__", None) == "_raise_error":  # It failed before.
                    kernel.run()
        except triton.rejections() as error:
            self._failed[config] = copy.copy(error)  # without its traceback, which holds the tensors
            raise
        return kernel

    def _grid_and_arguments(self, config: triton.Config) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        """Return a candidate's grid, and the run-time arguments that it or a heuristic adds; `None` if not known."""

        def show(bound: dict[str, Any]) -> None:
            grid = self._kwargs["grid"]
            raise _Seen(grid(bound) if callable(grid) else grid, bound)

        try:
            with contextlib.suppress(Exception), precompile.as_part_of_a_tuning(self._rejected):  # The launch raises.
                precompile.run_without_hooks(self._tuner, config, self._args, self._kwargs, grid=show)
        except _Seen as seen:
            assert self._function is not None  # or the launch would not have come this far
            grid, bound = seen.args
            given = {each.name: bound[each.name] for each in self._function.params if not each.is_constexpr}
            own = {name: value for name, value in given.items() if value is not self.arguments.get(name)}
            return tuple(grid), {name: value for name, value in own.items() if not hasattr(value, "block_shape")}
        return None
