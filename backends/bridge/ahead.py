"""Compiles the candidates of an autotuned kernel ahead of their launches.

Triton's own `run` works out each compile, on a copy of the function that stops where the compile would begin. What
comes of the compile is kept where that launch will look for it.
"""

from __future__ import annotations

import contextlib
import contextvars
import copy
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from knobs.backends import log
from knobs.backends.bridge import record, status
from knobs.backends.bridge.patching import Patches
from knobs.backends.kernels import functions, reads
from knobs.backends.kernels.identity import triton_key
from knobs.backends.kernels.snapshot import Snapshot
from knobs.core.pinning import Pin
from knobs.namespaces import autotuning, cache, compilation, runtime

if TYPE_CHECKING:
    from knobs.backends.workers.compiles import Compiles


class _Announced(NamedTuple):
    """A compile for which `jit_cache_hook` has been called."""

    kernels: dict[Any, Any]  # which keeps its id from being used again
    error: BaseException | None = None
    lasting: bool = False


_announced: dict[tuple[int, Any], _Announced] = {}
_call_hook: Callable[..., Any] | None = None


def apply(patches: Patches) -> None:
    def remembering(stock: Callable[..., Any]) -> Callable[..., Any]:
        def call_hook(self: Any, hook: Any, key: Any, *args: Any, **kwargs: Any) -> Any:
            place = (id(_kernels(self)), key) if _announced else None
            if place is None or (known := _announced.get(place)) is None:
                return stock(self, hook, key, *args, **kwargs)
            if known.lasting and compilation.jobs == 1:
                del _announced[place]
                return stock(self, hook, key, *args, **kwargs)
            if not known.lasting:
                _announced.pop(place, None)
            if known.error is not None:
                raise copy.copy(known.error) if known.lasting else known.error
            return None

        patches.set_item(globals(), "_call_hook", stock)
        return call_hook

    patches.wrap(sys.modules["triton.runtime.jit"].JITFunction, "_call_hook", remembering, params=("hook", "key"))


def compile_ahead(tuner: Any, configs: Sequence[Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Compiles:
    """`args` and `kwargs` are those of `tuner.run`. Nothing is launched."""
    from knobs.backends.workers.compiles import InPlace

    if not status.installed or _call_hook is None:
        return InPlace(configs)
    from knobs.backends.workers import width
    from knobs.backends.workers.batch import Batch
    from knobs.backends.workers.jobs import Job

    if reason := _reason_to_stay(tuner):
        log.info("compiling the candidates of %s one by one: %s", tuner.base_fn.__name__, reason)
        return InPlace(configs)
    jobs, lost = [], []
    for config in configs:
        candidate = _capture(tuner, config, args, kwargs)
        if candidate is not None and candidate.is_lost():
            lost.append(config)
        else:
            jobs.append(Job(config, candidate))
    if any(job.candidate for job in jobs):
        with contextlib.suppress(Exception):  # The launch reports it.
            _fill_the_memos(_layers(tuner)[-1])
    chosen = compilation.jobs
    eager = chosen != 1 and (autotuning.on_miss == "background" or (chosen is not None and len(jobs) > 2))
    return Batch(jobs, lost, width.jobs(), eager)


def _fill_the_memos(function: Any) -> None:
    """Hash the tools and parse the sources once, or else each thread would, and a first compile would seem slow."""
    triton_key()
    reads.unkeyed(function)
    functions.reachable([function])
    function.device_caches[_driver().get_current_device()][-2].hash()


def _reason_to_stay(tuner: Any) -> str | None:
    if (snapshot := Snapshot()).forcing:
        return f"{snapshot.forcing[0].name} is set"
    if compilation.override or compilation.use_ir_loc or cache.on_miss == "error":
        return "compilation.override, compilation.use_ir_loc or cache.on_miss is set"
    if (module := sys.modules.get("triton.runtime._async_compile")) and module.active_mode.get() is not None:
        return "an AsyncCompileMode is active"
    *wrappers, function = _layers(tuner)
    runs = [(each, sys.modules["triton.runtime.autotuner"].Heuristics) for each in wrappers]
    for each, usual in (*runs, (function, sys.modules["triton.runtime.jit"].JITFunction)):
        if inspect.getattr_static(each, "run", None) is not inspect.getattr_static(usual, "run"):
            return f"its {type(each).__name__} has a `run` of its own, which may launch"
    return None


def _layers(tuner: Any) -> list[Any]:
    """What lies under the tuner, down to the `@triton.jit` function."""
    layers = [tuner.fn]
    while isinstance(layers[-1], sys.modules["triton.runtime.autotuner"].Heuristics):
        layers.append(layers[-1].fn)
    return layers


def _driver() -> Any:
    return sys.modules["triton.runtime.driver"].driver.active


def _kernels(function: Any) -> dict[Any, Any]:
    return function.device_caches[_driver().get_current_device()][0]  # type: ignore[no-any-return]


def _with(original: Any, **attributes: Any) -> Any:
    """A shallow copy, made without asking its class."""
    twin = object.__new__(type(original))
    vars(twin).update(vars(original), **attributes)
    return twin


class _Stop(Exception):
    pass


@contextlib.contextmanager
def _left_to_the_launch() -> Iterator[None]:
    """The launch meets the same error. Not so one in hashing, after which Triton keys on a placeholder."""
    try:
        yield
    except Exception as error:
        if any(frame.f_code.co_name == "cache_key" for frame, _ in traceback.walk_tb(error.__traceback__)):
            raise


def _capture(tuner: Any, config: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> _Candidate | None:
    """None if the kernel is in memory, or if only the launch can tell what it compiles or raises."""
    *wrappers, function = _layers(tuner)
    with _left_to_the_launch(), record.as_candidate():
        candidate = _Candidate(function, kwargs.get("warmup", False))
        twin = _with(
            function,
            pre_run_hooks=[],
            ASTSource=lambda _, *rest: function.ASTSource(function, *rest),
            _call_hook=candidate.note_hook,
            compile=candidate.note_compile,
        )
        for wrapper in reversed(wrappers):
            twin = _with(wrapper, fn=twin)
        args, kwargs = _after_hooks(tuner, config, args, dict(**kwargs, **config.all_kwargs()))
        try:
            twin.run(*args, **{"grid": None, **kwargs, "warmup": True})
        except _Stop:
            return candidate
    return None


def _after_hooks(
    tuner: Any, config: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Sequence[Any], dict[str, Any]]:
    """A `pre_hook` changes what is compiled only by setting a descriptor's block shape. It does so here on copies."""
    if not any(hasattr(value, "block_shape") for value in (*args, *kwargs.values())):
        return args, kwargs
    if getattr(tuner, "user_defined_pre_hook", False):
        raise _Stop
    if config.pre_hook is None:
        return args, kwargs

    def copied(value: Any) -> Any:
        return _with(value, block_shape=list(value.block_shape)) if hasattr(value, "block_shape") else value

    def hollow(value: Any) -> Any:
        return value.to("meta") if hasattr(value, "data_ptr") else value

    args, kwargs = list(map(copied, args)), {name: copied(value) for name, value in kwargs.items()}
    named = dict(zip(tuner.arg_names, args, strict=False)) | kwargs
    bases = [(each, each.base) for each in named.values() if hasattr(each, "block_shape")]
    for descriptor, base in bases:
        descriptor.base = hollow(base)
    config.pre_hook({name: hollow(value) for name, value in named.items()})
    for descriptor, base in bases:
        descriptor.base = base
    return args, kwargs


class _Candidate:
    def __init__(self, function: Any, warmup: bool) -> None:
        self._function, self._warmup, self._kernels = function, warmup, _kernels(function)
        self._driver = _driver()
        self._device = self._driver.get_current_device()

    def note_hook(self, hook: Any, key: Any, *more: Any) -> None:
        self._place, self._for_hooks = (id(self._kernels), key), (key, *more[:-1], self._warmup)

    def note_compile(self, src: Any, **arguments: Any) -> None:
        _ = src.fn.cache_key  # Before Triton 3.5, threads would race for it.
        self.src, self._arguments = src, arguments
        self._context, self._pin = contextvars.copy_context(), Pin()
        raise _Stop

    def is_lost(self) -> bool:
        return self._place in _announced and _announced[self._place].lasting and compilation.jobs != 1

    def announce(self) -> bool:
        assert _call_hook is not None
        if _call_hook(self._function, runtime.jit_cache_hook, *self._for_hooks):
            return False
        _announced[self._place] = _Announced(self._kernels)
        return True

    def compile(self, around: contextlib.AbstractContextManager[Any]) -> Any:
        def pinned() -> Any:
            with self._pin, around:
                self._pin = Pin()  # for another attempt
                return self._function.compile(self.src, **self._arguments)

        return self._context.run(pinned)

    def enter_thread(self) -> None:
        if self._driver.get_current_device() != self._device:
            self._driver.set_current_device(self._device)

    def build_launcher(self, kernel: Any) -> None:
        with contextlib.suppress(Exception):  # The launch reports it.
            self._driver.launcher_cls(kernel.src, kernel.metadata)

    def deliver(self, kernel: Any, error: BaseException | None, lasting: bool = False) -> None:
        assert _call_hook is not None
        if not self.is_lost():
            _announced.pop(self._place, None)
        if (key := self._place[1]) in self._kernels:  # A launch came first.
            return
        if error is not None:
            _announced[self._place] = _Announced(self._kernels, error, lasting)
        elif kernel is not None:
            self._kernels[key] = kernel
            _call_hook(self._function, runtime.jit_post_compile_hook, *self._for_hooks)
