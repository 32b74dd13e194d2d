"""Shows launches and compiles to the recorder while `cache.record` is set. Until it is, a launch pays nothing."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from knobs.backends.bridge.patching import Patches
from knobs.core.errors import KnobError
from knobs.namespaces import cache

if TYPE_CHECKING:
    from knobs.backends.warm.recording import Recorder

_USED, _BENCHMARKED, _LISTED = "used", "benchmarked", "listed"

_recorder: Recorder | None = None
_role: ContextVar[str] = ContextVar("knobs.role", default=_USED)
# Within a launch, the kernels that it compiled; within an autotuned call, whether each winner was new to the record.
_compiled: ContextVar[list[Any] | None] = ContextVar("knobs.compiled", default=None)
_news: ContextVar[list[bool] | None] = ContextVar("knobs.news", default=None)


def apply(patches: Patches) -> None:
    patches.wrap(sys.modules["triton.compiler.compiler"], "compile", _compile, params=("src", "target", "options"))
    wrapped = False

    def follow() -> None:
        global _recorder
        nonlocal wrapped
        _recorder = None
        with contextlib.suppress(KnobError):  # whoever reads the knob is told
            if path := cache.record:
                from knobs.backends.warm.recording import recorder

                if not wrapped:
                    wrapped = True
                    autotuner = sys.modules["triton.runtime.autotuner"].Autotuner
                    patches.wrap(autotuner, "_bench", _bench, params=("args", "config"))
                    patches.wrap(autotuner, "run", _tuned, params=("args", "kwargs"))
                    patches.wrap(sys.modules["triton.runtime.jit"].JITFunction, "run", _run, params=("args", "grid"))
                _recorder = recorder(path)

    patches.follow("cache.record", follow)


def _run(stock: Callable[..., Any]) -> Callable[..., Any]:
    def run(self: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        if (recorder := _recorder) is None:
            return stock(self, *args, grid=grid, warmup=warmup, **kwargs)
        if _role.get() is _LISTED:
            return recorder.launched(self, args, kwargs, None, role="candidate")
        compiled: list[Any] = []
        token, kernel = _compiled.set(compiled), None
        try:
            return (kernel := stock(self, *args, grid=grid, warmup=warmup, **kwargs))
        finally:
            _compiled.reset(token)
            if kernel is not None or compiled:  # It counts even if it then does not fit the device.
                _launched(recorder, self, args, kwargs, compiled[0] if kernel is None else kernel)

    return run


def _launched(recorder: Recorder, function: Any, args: Any, kwargs: dict[str, Any], kernel: Any) -> None:
    if _role.get() is _BENCHMARKED:
        recorder.launched(function, args, kwargs, kernel, role="candidate")
    elif (news := _news.get()) is not None:
        news.append(recorder.launched(function, args, kwargs, kernel, role="winner"))
    else:
        recorder.launched(function, args, kwargs, kernel, role=None)


def _compile(stock: Callable[..., Any]) -> Callable[..., Any]:
    def compile(src: Any, target: Any = None, options: Any = None, *args: Any, **kwargs: Any) -> Any:
        kernel = stock(src, target, options, *args, **kwargs)
        if (recorder := _recorder) is not None:
            if (compiled := _compiled.get()) is None:
                recorder.compiled(src, target, options, kernel)
            else:
                compiled.append(kernel)
        return kernel

    return compile


def _bench(stock: Callable[..., Any]) -> Callable[..., Any]:
    def bench(self: Any, *args: Any, **kwargs: Any) -> Any:
        token = _role.set(_BENCHMARKED)
        try:
            return stock(self, *args, **kwargs)
        finally:
            _role.reset(token)

    return bench


def _tuned(stock: Callable[..., Any]) -> Callable[..., Any]:
    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        if _recorder is None or len(self.configs) < 2:
            return stock(self, *args, **kwargs)
        news: list[bool] = []
        token = _news.set(news)
        try:
            result = stock(self, *args, **kwargs)
        finally:
            _news.reset(token)
        if any(news):
            _list_candidates(self, args, kwargs)
        return result

    return run


def _list_candidates(tuner: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """Record the call with each other configuration, launching none: on another device, another may win.

    A configuration's `pre_hook` may write to tensors, so one that has it is recorded only when it really runs.
    """
    before, token = tuner.nargs, _role.set(_LISTED)
    tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
    try:
        with contextlib.suppress(Exception):  # The user's pruning and heuristics were not asked for by the user.
            for config in tuner.prune_configs(kwargs):
                if config.pre_hook is None:
                    tuner.fn.run(*args, **kwargs, **config.all_kwargs())
    finally:
        _role.reset(token)
        tuner.nargs = before
