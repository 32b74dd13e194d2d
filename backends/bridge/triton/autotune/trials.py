"""An autotuned kernel's launch that has no pick, in the terms of `knobs.backends.autotune.calls`."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from knobs.backends.adapters import triton
from knobs.backends.autotune.picks import Picks, WithGuesses
from knobs.backends.bridge import status
from knobs.backends.bridge.replacing import Changes
from knobs.backends.bridge.triton.autotune import default_benchmark, precompile
from knobs.backends.kernels import access
from knobs.backends.kernels.access import Access
from knobs.core import registry
from knobs.namespaces import autotuning

if TYPE_CHECKING:
    from knobs.backends.workers.compiles import Compiles

_LAUNCH_OPTIONS = (
    *("num_warps", "num_ctas", "shared", "cluster_dims", "global_scratch_size"),
    *("launch_cooperative_grid", "launch_pdl"),
)


class _Seen(BaseException):
    """Ends a call of Triton's as soon as it has shown what we wanted to know."""


@contextlib.contextmanager
def _shadowed(tuner: triton.Autotuner, name: str, value: object) -> Iterator[None]:
    changes = Changes()
    changes.set_item(vars(tuner), name, value)
    try:
        yield
    finally:
        changes.undo()


class Call:
    def __init__(
        self,
        tuner: triton.Autotuner,
        function: triton.JITFunction,
        key: tuple[Any, ...],
        configs: Iterable[triton.Config],
        stock: Callable[[], None],
        persistent: bool,
    ) -> None:
        self.tuner, self.function, self.key, self.persistent, self._stock = tuner, function, key, persistent, stock
        # A pruner may yield its candidates. Then `stock` draws on the same ones, and needs the first to show a trial.
        drawn = [self.trial.first] if isinstance(configs, Iterator) and self.trial is not None else []
        self.configs = [*drawn, *configs]

    @functools.cached_property
    def trial(self) -> Trial | None:
        """Triton shows the launch's arguments only to `_bench`."""

        def show(*args: Any, config: triton.Config, **kwargs: Any) -> None:
            raise _Seen(args, kwargs, config)

        try:
            with _shadowed(self.tuner, "_bench", show):
                self._stock()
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
    def __init__(
        self,
        tuner: triton.Autotuner,
        function: triton.JITFunction | None,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        first: Any,
    ) -> None:
        self._tuner, self._function, self._args, self._kwargs, self.first = tuner, function, args, kwargs, first
        self.arguments = dict(zip(tuner.arg_names, args, strict=False)) | kwargs
        # The old parameters `warmup`, `rep` and `use_cuda_graph` select one of Triton's benchmarks.
        own = getattr(tuner, "_do_bench", None)
        self.own_bench = None if (getattr(own, "__module__", None) or "").startswith("triton.") else own
        self.has_hooks = bool(tuner.user_defined_pre_hook or tuner.user_defined_post_hook)
        self._lost: list[Sequence[Any]] = []
        self._failed: dict[Any, Exception] = {}
        self._cover: Callable[[Any], None] = lambda config: None

    @property
    def may_hurry(self) -> bool:
        """Without `install()`, only if the knob says so itself."""
        asked = status.installed or registry.find("autotuning.search").top().origin != "default"
        return autotuning.search == "race" and asked

    @property
    def has_default_bench(self) -> bool:
        tuner, stock = self._tuner, triton.autotuner().Autotuner
        if getattr(tuner, "_do_bench", None) is not None or getattr(tuner._bench, "__func__", None) is not stock._bench:
            return False
        return default_benchmark.is_tritons(tuner.do_bench)

    default_bench = staticmethod(default_benchmark.replaced)

    def named(self, config: triton.Config) -> dict[str, Any]:
        """The arguments as a hook gets them."""
        return {**self.arguments, **config.all_kwargs()}

    def compiles(self, configs: Sequence[triton.Config]) -> Compiles:
        compiles = precompile.compile_ahead(self._tuner, configs, self._args, self._kwargs)
        self._lost.append(compiles.lost)
        return compiles

    @property
    def has_lost_one(self) -> bool:
        return any(self._lost)

    def time(self, config: triton.Config, do_bench: Callable[..., Any] | None = None) -> Any:
        self._cover(config)
        with contextlib.nullcontext() if do_bench is None else _shadowed(self._tuner, "do_bench", do_bench):
            return self._tuner._bench(*self._args, config=config, **self._kwargs)

    @contextlib.contextmanager
    def covered_by(self, cover: Callable[[Any], None]) -> Iterator[None]:
        before, self._cover = self._cover, cover
        try:
            yield
        finally:
            self._cover = before

    def restores_itself(self, name: str) -> bool:
        tuner = self._tuner
        return self.has_hooks or name in tuner.restore_value or name in tuner.reset_to_zero

    @contextlib.contextmanager
    def launched(self, config: triton.Config) -> Iterator[None]:
        self._cover(config)
        named = self.named(config)
        if config.pre_hook is not None:
            config.pre_hook(named)
        self._tuner.pre_hook(named)
        try:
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
        return (self._grid_and_arguments(config) or ((id(config),),))[0]

    def _load(self, config: triton.Config) -> Any:
        """The candidate's kernel, on the device; `None` if only its launch can tell which that is."""
        if config in self._failed:
            raise copy.copy(self._failed[config])
        try:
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
        """Its grid, and the arguments that it or a heuristic gives and that are not compiled in."""

        def show(bound: dict[str, Any]) -> None:
            grid = self._kwargs["grid"]
            raise _Seen(grid(bound) if callable(grid) else grid, bound)

        try:
            with contextlib.suppress(Exception):  # The launch reports it.
                precompile.run_without_hooks(self._tuner, config, self._args, self._kwargs, grid=show)
        except _Seen as seen:
            assert self._function is not None  # or the launch would not have come this far
            grid, bound = seen.args
            given = {each.name: bound[each.name] for each in self._function.params if not each.is_constexpr}
            own = {name: value for name, value in given.items() if value is not self.arguments.get(name)}
            return tuple(grid), {name: value for name, value in own.items() if not hasattr(value, "block_shape")}
        return None
