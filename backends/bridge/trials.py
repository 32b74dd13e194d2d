"""An autotuned kernel's launch that has no pick, in the terms of `knobs.backends.autotune.calls`."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from knobs.backends.bridge import benchmarker, status
from knobs.backends.bridge.patching import Patches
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
def _shadowed(tuner: Any, name: str, value: object) -> Iterator[None]:
    patches = Patches()
    patches.set_item(vars(tuner), name, value)
    try:
        yield
    finally:
        patches.undo()


class Call:
    def __init__(
        self,
        tuner: Any,
        function: Any,
        key: tuple[Any, ...],
        configs: Iterable[Any],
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

        def show(*args: Any, config: Any, **kwargs: Any) -> None:
            raise _Seen(args, kwargs, config)

        try:
            with _shadowed(self.tuner, "_bench", show):
                self._stock()
        except _Seen as seen:
            return Trial(self.tuner, self.function, *seen.args)
        return None

    def reset(self, config: Any) -> None:
        tuner = self.tuner
        if (tuner.reset_to_zero or tuner.user_defined_pre_hook) and self.trial is not None:
            tuner.pre_hook(self.trial.named(config), reset_only=True)


class Trial:
    def __init__(self, tuner: Any, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], first: Any) -> None:
        self._tuner, self._function, self._args, self._kwargs, self.first = tuner, function, args, kwargs, first
        self.arguments = dict(zip(tuner.arg_names, args, strict=False)) | kwargs
        # The old parameters `warmup`, `rep` and `use_cuda_graph` select one of Triton's benchmarks.
        own = getattr(tuner, "_do_bench", None)
        self.own_bench = None if (getattr(own, "__module__", None) or "").startswith("triton.") else own

    @property
    def may_hurry(self) -> bool:
        """Without `install()`, only if the knob says so itself."""
        asked = status.installed or registry.find("autotuning.search").top().origin != "default"
        return autotuning.search == "race" and asked

    @property
    def has_default_bench(self) -> bool:
        tuner, stock = self._tuner, sys.modules["triton.runtime.autotuner"].Autotuner
        if getattr(tuner, "_do_bench", None) is not None or getattr(tuner._bench, "__func__", None) is not stock._bench:
            return False
        return benchmarker.is_tritons(tuner.do_bench)

    default_bench = staticmethod(benchmarker.replaced)

    def named(self, config: Any) -> dict[str, Any]:
        """The arguments as a hook gets them."""
        return {**self.arguments, **config.all_kwargs()}

    def compiles(self, configs: Sequence[Any]) -> Compiles:
        from knobs.backends.bridge.ahead import compile_ahead

        return compile_ahead(self._tuner, configs, self._args, self._kwargs)

    def time(self, config: Any, do_bench: Callable[..., Any] | None = None) -> Any:
        with contextlib.nullcontext() if do_bench is None else _shadowed(self._tuner, "do_bench", do_bench):
            return self._tuner._bench(*self._args, config=config, **self._kwargs)

    def launch(self, config: Any) -> None:
        self._tuner.pre_hook(self.named(config), reset_only=True)
        self._run(config)

    def loads(self, config: Any) -> bool:
        from triton.compiler.errors import CompileTimeAssertionFailure
        from triton.runtime.errors import OutOfResources, PTXASError

        try:
            self._load(config)
        except (OutOfResources, CompileTimeAssertionFailure, PTXASError):
            return False
        return True

    def identity(self, config: Any) -> Hashable:
        layer = self._tuner.fn
        while type(layer) is sys.modules["triton.runtime.autotuner"].Heuristics:
            layer = layer.fn
        try:
            kernel = self._load(config) if layer is self._function else None  # Another layer may do more than launch.
        except Exception:
            if not (self._tuner.user_defined_pre_hook or self._tuner.user_defined_post_hook):
                raise
            kernel = None  # The hooks are to see it fail, so that is left to its launch.
        if kernel is None:
            return object()
        metadata = kernel.metadata._asdict()
        # The CPU backend takes a GPU's options, and ignores them.
        options = () if metadata["target"].backend == "cpu" else [metadata.get(name) for name in _LAUNCH_OPTIONS]
        hooked = config.pre_hook is not None or self._tuner.user_defined_pre_hook
        hooks = (config.pre_hook, *config.kwargs.items()) if hooked else ()
        return kernel.kernel, repr(options), hooks, self._grid_and_arguments(config)

    def _run(self, config: Any, **changes: Any) -> Any:
        if config.pre_hook is not None:
            config.pre_hook(self.named(config))
        return self._tuner.fn.run(*self._args, **self._kwargs | config.all_kwargs() | changes)

    def _load(self, config: Any) -> Any:
        kernel = self._run(config, warmup=True)
        if hasattr(kernel, "result"):  # an asynchronous compile
            kernel = kernel.result()
        if kernel is not None:
            kernel._init_handles()
            if getattr(getattr(kernel.run, "func", None), "__name__", None) == "_raise_error":  # It failed before.
                kernel.run()
        return kernel

    def _grid_and_arguments(self, config: Any) -> Hashable:
        """A candidate, or a heuristic after it, may also give an argument that is not compiled in."""

        def show(bound: dict[str, Any]) -> None:
            grid = self._kwargs["grid"]
            raise _Seen(grid(bound) if callable(grid) else grid, bound)

        try:
            with contextlib.suppress(Exception):  # The launch reports it.
                self._run(config, grid=show)
        except _Seen as seen:
            grid, bound = seen.args
            own = {each.name: bound[each.name] for each in self._function.params if not each.is_constexpr}
            own = {name: value for name, value in own.items() if value is not self.arguments.get(name)}
            if all(isinstance(value, int | float | None) for value in own.values()):
                return repr((tuple(grid), own))
        return object()
