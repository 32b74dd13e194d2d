"""Shows launches and compiles to the recorder while `cache.record` is set. Until it is, a launch pays nothing."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

from knobs.backends.adapters import triton
from knobs.backends.bridge.patching import Group
from knobs.backends.bridge.replacing import Changes
from knobs.backends.kernels.compiling import Listener
from knobs.backends.kernels.functions import Stop, stopping_at_the_compile
from knobs.backends.kernels.in_memory import own_attribute
from knobs.backends.kernels.snapshot import Snapshot
from knobs.core.errors import KnobError
from knobs.namespaces import cache

if TYPE_CHECKING:
    from knobs.backends.warm.record.recording import Call, Recorder

_USED, _BENCHMARKED, _LISTED = "used", "benchmarked", "listed"


class _Launch(NamedTuple):
    """The launch that this thread is in the middle of."""

    role: str = _USED
    compiled: list[tuple[Any, Snapshot]] | None = None  # within a launch, the kernels that it compiled
    news: list[bool] | None = None  # within an autotuned call, whether each winner was new to the record
    tuner: triton.Autotuner | None = None  # within an autotuned call, even with one candidate, its autotuner


_recorder: Recorder | None = None
_launch = ContextVar("knobs.launch", default=_Launch())  # noqa: B039


@contextlib.contextmanager
def _within(**changes: Any) -> Iterator[None]:
    """Change these fields of this thread's `_Launch` for the block."""
    token = _launch.set(_launch.get()._replace(**changes))
    try:
        yield
    finally:
        _launch.reset(token)


def as_candidate() -> contextlib.AbstractContextManager[None]:
    """Return a block whose launches are recorded as those of a candidate that is being timed."""
    return _within(role=_BENCHMARKED)


def left_to_the_launch() -> contextlib.AbstractContextManager[None]:
    """Return a block whose compiles are not recorded as direct ones, since they are made ahead of a launch."""
    return _within(compiled=[])


group = Group("recorder", lost="cache.record has no effect")


@group.setup
def _follow_the_knob(changes: Changes) -> None:
    def follow() -> None:
        global _recorder
        _recorder = None
        with contextlib.suppress(KnobError):  # whoever reads the knob is told
            if cache.record:
                from knobs.backends.warm.record.recording import recorder

                _recorder = recorder(cache.record)

    changes.listen(_Compiles)
    changes.follow("cache.record", follow)


def is_on() -> bool:
    """Return whether `cache.record` is in force."""
    return _recorder is not None


class _Compiles(Listener):
    """Records a direct compile, and hands one that a launch makes to that launch."""

    def ended(self, kernel: triton.CompiledKernel | None) -> None:
        recorder = _recorder
        if kernel is not None and recorder is not None:
            compiled = _launch.get().compiled
            if compiled is None:
                recorder.compiled(self.call, kernel)
            else:
                compiled.append((kernel, self.call.snapshot))


def around_function(
    onward: Callable[..., Any], function: triton.JITFunction, *args: Any, grid: Any, warmup: bool, **kwargs: Any
) -> Any:
    """Launch a `@triton.jit` function by `onward`, and record the variant."""
    recorder = _recorder
    if recorder is None:
        return onward(function, *args, grid=grid, warmup=warmup, **kwargs)
    outer = _launch.get()
    if outer.role is _LISTED:
        return recorder.launched(
            function, args, kwargs, _would_compile(onward, function, args, kwargs), "candidate", None
        )
    compiled: list[tuple[Any, Snapshot]] = []
    token, kernel = _launch.set(_Launch(outer.role, compiled, outer.news)), None
    try:
        kernel = onward(function, *args, grid=grid, warmup=warmup, **kwargs)
        return kernel
    finally:
        _launch.reset(token)
        if kernel is not None or compiled:  # It counts even if it then does not fit the device.
            first, snapshot = compiled[0] if compiled else (None, None)
            role = None
            if outer.role is _BENCHMARKED:
                role = "candidate"
            elif outer.news is not None:
                role = "winner"
            original = getattr(function, "_knobs_original", function)
            made = _made(first if kernel is None else kernel)
            is_its_choice = outer.tuner is not None and outer.role is _USED and outer.tuner.base_fn is original.fn
            tuner = outer.tuner if is_its_choice else None
            new = recorder.launched(original, args, kwargs, made, role, snapshot, tuner)
            if role == "winner" and outer.news is not None:
                outer.news.append(new)


def _made(kernel: triton.CompiledKernel | None) -> Call:
    """Return the `Call` for a kernel that is at hand."""
    from knobs.backends.warm.record.recording import Call

    return Call(own_attribute(kernel, "src"), None, kernel)


def _would_compile(stock: Callable[..., Any], function: triton.JITFunction, args: Any, kwargs: dict[str, Any]) -> Call:
    """Return what a launch with these arguments would compile, or has compiled before."""
    from knobs.backends.warm.record.recording import Call

    def stop(src: triton.Source, **_: object) -> None:
        raise Stop(src)

    try:
        kernel = stock(
            stopping_at_the_compile(function, lambda *_: None, stop), *args, grid=None, warmup=True, **kwargs
        )
    except Stop as stopped:
        return Call(stopped.args[0], None)
    return _made(kernel)


def around_autotuner(onward: Callable[..., Any], tuner: triton.Autotuner, *args: Any, **kwargs: Any) -> Any:
    """Launch an autotuned kernel by `onward`. If its winner is new to the record, list all its candidates there."""
    if _recorder is None:
        return onward(tuner, *args, **kwargs)
    news: list[bool] = []
    with _within(news=news if len(tuner.configs) > 1 else None, tuner=tuner):
        result = onward(tuner, *args, **kwargs)
    if any(news):
        _list_candidates(tuner, args, kwargs)
    return result


def _list_candidates(tuner: triton.Autotuner, args: Any, kwargs: dict[str, Any]) -> None:
    """Record the call with each other configuration, launching none: on another device, another may win.

    A configuration's `pre_hook` may write to tensors, so one that has it is recorded only when it really runs.
    """
    before, tuner.nargs = tuner.nargs, dict(zip(tuner.arg_names, args, strict=False))
    try:
        # The user's pruning and heuristics were not asked for by the user.
        with _within(role=_LISTED), contextlib.suppress(Exception):
            for config in tuner.prune_configs(kwargs):
                if config.pre_hook is None:
                    tuner.fn.run(*args, **kwargs, **config.all_kwargs())
    finally:
        tuner.nargs = before
