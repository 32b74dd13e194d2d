"""An autotuned kernel's launch that has no pick, in the terms of `knobs.backends.autotune.calls`."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

from knobs.backends.bridge.patching import Patches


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
        configs: list[Any],
        stock: Callable[[], None],
        persistent: bool,
    ) -> None:
        self.tuner, self.function, self.key, self.configs, self._stock = tuner, function, key, configs, stock
        self.persistent = persistent

    @functools.cached_property
    def trial(self) -> Trial | None:
        """Triton shows the launch's arguments only to `_bench`."""

        def show(*args: Any, config: Any, **kwargs: Any) -> None:
            raise _Seen(args, kwargs)

        try:
            with _shadowed(self.tuner, "_bench", show):
                self._stock()
        except _Seen as seen:
            return Trial(self.tuner, *seen.args)
        return None

    def reset(self, config: Any) -> None:
        tuner = self.tuner
        if (tuner.reset_to_zero or tuner.user_defined_pre_hook) and self.trial is not None:
            tuner.pre_hook(self.trial.named(config), reset_only=True)


class Trial:
    def __init__(self, tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._tuner, self._args, self._kwargs = tuner, args, kwargs
        # The old parameters `warmup`, `rep` and `use_cuda_graph` select one of Triton's benchmarks.
        own = getattr(tuner, "_do_bench", None)
        self.own_bench = None if (getattr(own, "__module__", None) or "").startswith("triton.") else own

    def named(self, config: Any) -> dict[str, Any]:
        """The arguments as a hook gets them."""
        return {**self._tuner.nargs, **self._kwargs, **config.all_kwargs()}

    def time(self, config: Any, do_bench: Callable[..., Any] | None = None) -> Any:
        with contextlib.nullcontext() if do_bench is None else _shadowed(self._tuner, "do_bench", do_bench):
            return self._tuner._bench(*self._args, config=config, **self._kwargs)

    def loads(self, config: Any) -> bool:
        def load(launch: object, quantiles: object) -> list[float]:
            if config.pre_hook is not None:
                config.pre_hook(self.named(config))
            kernel = self._tuner.fn.run(*self._args, **self._kwargs | config.all_kwargs() | {"warmup": True})
            if kernel is not None:
                kernel._init_handles()
            return [0.0]

        return math.isfinite(self.time(config, load)[0])
