"""Compiles the candidates of an autotuned kernel ahead of their launches.

Triton's own `run` works out each compile, on a copy of the function that stops where the compile would begin. The front
end runs in the launching thread, and the later stages in workers. The kernel is kept where its launch will look for it.
"""

from __future__ import annotations

import contextlib
import contextvars
import copy
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from knobs.backends import log
from knobs.backends.bridge import record, status
from knobs.backends.bridge.patching import Patches
from knobs.backends.kernels import reads
from knobs.backends.kernels.compiling import Compile, NotCached, Preset
from knobs.backends.kernels.functions import Stop, clone, stopping_at_the_compile
from knobs.backends.kernels.key import Key
from knobs.backends.kernels.snapshot import Snapshot
from knobs.backends.kernels.source_key import SharedRuns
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
    from knobs.backends.workers import sending, width
    from knobs.backends.workers.batch import Batch, workers_pay
    from knobs.backends.workers.jobs import Job

    if reason := _reason_to_stay(tuner):
        log.info("compiling the candidates of %s one by one: %s", tuner.base_fn.__name__, reason)
        return InPlace(configs)
    jobs: list[Job] = []
    lost, shared_runs, most, has_missed = [], SharedRuns(), width.jobs(), False
    try:
        for done, config in enumerate(configs):
            candidate = _capture(tuner, config, args, kwargs, shared_runs)
            if candidate is not None and candidate.is_lost():
                lost.append(config)
                continue
            jobs.append(job := Job(config, candidate))
            job.prepare()  # at once, since the next candidate's heuristics may change what the front end reads
            if job.needs_compiling and not has_missed and workers_pay(len(configs) - done, most):
                sending.start_workers()  # They import Triton while the front end runs here.
            has_missed = has_missed or job.needs_compiling
    except BaseException:
        for job in jobs:
            if job.candidate is not None:
                job.candidate.deliver(job.kernel, None)
        raise
    chosen = compilation.jobs
    eager = chosen != 1 and (autotuning.on_miss == "background" or (chosen is not None and len(jobs) > 2))
    return Batch(jobs, lost, most, eager)


def _reason_to_stay(tuner: Any) -> str | None:
    """Why each candidate must be left to its launch, if so."""
    from knobs.backends.workers import sending

    snapshot = Snapshot(_driver().get_current_target().backend)
    if snapshot.forcing:
        return f"{snapshot.forcing[0].name} is set"
    if reason := sending.changed_stage(Key(snapshot)):  # Its code may go by its thread, or not be safe in several.
        return reason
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


def _capture(
    tuner: Any, config: Any, args: Sequence[Any], kwargs: Mapping[str, Any], shared_runs: SharedRuns
) -> _Candidate | None:
    """None if the kernel is in memory, or if only the launch can tell what it compiles or raises."""
    *wrappers, function = _layers(tuner)
    with contextlib.suppress(Exception), record.as_candidate():  # The launch meets the same error.
        candidate = _Candidate(function, kwargs.get("warmup", False), shared_runs)
        stopping = stopping_at_the_compile(function, candidate.note_hook, candidate.note_compile)
        for wrapper in reversed(wrappers):
            stopping = clone(wrapper, fn=stopping)
        args, kwargs = _after_hooks(tuner, config, args, dict(**kwargs, **config.all_kwargs()))
        try:
            stopping.run(*args, **{"grid": None, **kwargs, "warmup": True})
        except Stop:
            has_hooks = config.pre_hook or getattr(tuner, "user_defined_pre_hook", False) or function.pre_run_hooks
            # A hook may set what the front end fetches, and no guard would tell.
            return None if has_hooks and reads.of(function, candidate.src.constants).runs_python else candidate
    return None


def _after_hooks(
    tuner: Any, config: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Sequence[Any], dict[str, Any]]:
    """A `pre_hook` changes what is compiled only by setting a descriptor's block shape. It does so here on copies."""
    if not any(hasattr(value, "block_shape") for value in (*args, *kwargs.values())):
        return args, kwargs
    if getattr(tuner, "user_defined_pre_hook", False):
        raise Stop
    if config.pre_hook is None:
        return args, kwargs

    def copied(value: Any) -> Any:
        return clone(value, block_shape=list(value.block_shape)) if hasattr(value, "block_shape") else value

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
    def __init__(self, function: Any, warmup: bool, shared_runs: SharedRuns) -> None:
        self._function, self._warmup, self._kernels = function, warmup, _kernels(function)
        self._shared_runs = shared_runs
        self._driver = _driver()
        self._device = self._driver.get_current_device()

    def note_hook(self, hook: Any, key: Any, *more: Any) -> None:
        self._place, self._for_hooks = (id(self._kernels), key), (key, *more[:-1], self._warmup)

    def note_compile(self, src: Any, **arguments: Any) -> None:
        self.src, self._arguments = src, arguments
        self._context, self._pin = contextvars.copy_context(), Pin()
        raise Stop

    def is_lost(self) -> bool:
        return self._place in _announced and _announced[self._place].lasting and compilation.jobs != 1

    def announce(self) -> bool:
        assert _call_hook is not None
        if _call_hook(self._function, runtime.jit_cache_hook, *self._for_hooks):
            return False
        _announced[self._place] = _Announced(self._kernels)
        return True

    def prepare(self) -> Any:
        self._preset = Preset(self.src, shared_runs=self._shared_runs)
        with contextlib.suppress(NotCached), self._preset.applied(), record.as_candidate():
            return self._function.compile(self.src, **self._arguments)
        return None

    def compile(self, manager: Callable[[Compile, Any], Any]) -> Any:
        def pinned() -> Any:
            with self._pin, Preset(self.src, self._preset.source, self._preset.knobs, manager=manager).applied():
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
        if self._kernels.get(key := self._place[1]) is not None:  # A launch came first.
            return
        if error is not None:
            _announced[self._place] = _Announced(self._kernels, error, lasting)
        elif kernel is not None:
            self._kernels[key] = kernel
            _call_hook(self._function, runtime.jit_post_compile_hook, *self._for_hooks)
