"""Compiles the candidates of an autotuned kernel ahead of their launches.

Triton's own `run` works out each compile, on a clone of the function that stops where the compile would begin. The
front end runs in the launching thread, and the later stages in workers. The kernel is kept where its launch will look
for it.
"""

from __future__ import annotations

import contextlib
import contextvars
import copy
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from knobs.backends import log
from knobs.backends.adapters import triton
from knobs.backends.bridge.patching import Group, Stage
from knobs.backends.bridge.triton.compile import launchers
from knobs.backends.bridge.triton.launch import recorder
from knobs.backends.kernels import reads
from knobs.backends.kernels.compiling import Compile, NotCached, Setup
from knobs.backends.kernels.functions import Stop, clone, stopping_at_the_compile
from knobs.backends.kernels.key import Key
from knobs.backends.kernels.pre_hooks import only_sets_block_shapes
from knobs.backends.kernels.snapshot import Snapshot
from knobs.backends.kernels.source_key import SharedRuns
from knobs.core.frozen_knobs import FrozenKnobs
from knobs.namespaces import cache, compilation, redis, runtime

if TYPE_CHECKING:
    from knobs.backends.workers.compiles import Compiles
    from knobs.backends.workers.limits import Limits


class _Announced(NamedTuple):
    """A compile for which `jit_cache_hook` has been called."""

    kernels: dict[Any, Any]  # which keeps its id from being used again
    error: BaseException | None = None
    is_lost: bool = False


_announced: dict[tuple[int, Any], _Announced] = {}

Rejected = dict[tuple[int, Any], BaseException]
"""The errors of the compiles that one tuning has stopped early, since they do not fit the device."""
_rejected: contextvars.ContextVar[Rejected | None] = contextvars.ContextVar("knobs.rejected", default=None)

group = Group(
    "parallel compiles", lost="the candidates of an autotuned kernel compile one after another", stage=Stage.INSTALLED
)
_call_hook: Callable[..., Any]  # the original


@group.replace("triton.runtime.jit:JITFunction._call_hook", ["hook", "key"])
def _once_for_each_compile(original: Callable[..., Any]) -> Callable[..., Any]:
    """Skip the hook for a compile that it has heard of already, and raise the error that the compile ended in.

    This is no `wrap`, since `_Candidate` needs the original too.
    """
    global _call_hook
    _call_hook = original

    def call_hook(function: triton.JITFunction, hook: object, key: object, *args: Any, **kwargs: Any) -> Any:
        launchers.note_compile(function, is_warmup=bool(args and args[-1]))
        rejected = _rejected.get() or {}
        compile_id = (id(_kernels(function)), key) if _announced or rejected else None
        if compile_id in rejected:
            raise copy.copy(rejected[compile_id])
        known = _announced.get(compile_id) if compile_id else None
        if compile_id is None or known is None:
            return original(function, hook, key, *args, **kwargs)
        if known.is_lost and compilation.jobs == 1:
            del _announced[compile_id]
            return original(function, hook, key, *args, **kwargs)
        if not known.is_lost:
            _announced.pop(compile_id, None)
        if known.error is None:
            return None
        try:
            raise copy.copy(known.error) if known.is_lost else known.error
        finally:
            del known  # or this frame and the error would hold each other, and the launch's tensors

    return call_hook


@contextlib.contextmanager
def as_part_of_a_tuning(rejected: Rejected) -> Iterator[None]:
    """Let the block's compiles add to `rejected`, and its launches raise what is there and not compile again."""
    token = _rejected.set(rejected)
    try:
        yield
    finally:
        _rejected.reset(token)


def compile_ahead(
    tuner: triton.Autotuner,
    configs: Sequence[triton.Config],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    limits: Limits | None = None,
    *,
    is_awaited: bool = True,
) -> Compiles:
    """Begin to compile a tuner's candidates, and launch nothing. `args` and `kwargs` are those of `tuner.run`.

    A candidate that is past the `limits` is stopped early. Unless the batch `is_awaited`, it goes to workers at once.
    """
    from knobs.backends.workers.compiles import InPlace, compile_cost

    if not group.is_applied:
        return InPlace(configs)
    from knobs.backends.workers import sending, width
    from knobs.backends.workers.batch import Batch, workers_pay
    from knobs.backends.workers.jobs import Job
    from knobs.backends.workers.limits import NO_LIMITS

    most, chosen = width.jobs(), compilation.jobs
    if cache.on_miss == "error":  # Nothing may compile, but a candidate that was stopped before is no miss.
        most = chosen = 1
    reason = _reason_not_to_precompile(tuner)
    if reason:
        log.info("compiling the candidates of %s one by one: %s", tuner.base_fn.__name__, reason)
        return InPlace(configs)
    would_pay = workers_pay(len(configs), most)
    if would_pay and _cache_has_fewer_entries_than(len(configs)):
        sending.start_workers()  # They import Triton while the front end runs here.
    is_eager = chosen != 1 and (not is_awaited or (chosen is not None and len(configs) > 2))
    batch = Batch(most, is_eager, is_awaited)
    shared_runs = SharedRuns()
    has_missed = False
    in_order = configs
    if (is_eager or would_pay) and runtime.jit_cache_hook is None:  # A hook hears of them as they were declared.
        in_order = sorted(configs, key=compile_cost, reverse=True)  # The longest compiles hide the others' front ends.
    try:
        for done, config in enumerate(in_order):
            candidate = _capture(tuner, config, args, kwargs, shared_runs)
            if candidate is not None and candidate.is_lost():
                batch.lost.append(config)
                continue
            job = Job(config, candidate, limits or NO_LIMITS)
            try:
                job.prepare()  # at once, since the next candidate's heuristics may change what the front end reads
            finally:
                batch.add(job)  # also after Ctrl-C, to be cancelled with the rest
            if job.needs_compiling and not has_missed and workers_pay(len(configs) - done, most):
                sending.start_workers()
            has_missed = has_missed or job.needs_compiling
    except BaseException:
        batch.cancel()
        raise
    batch.put_in_order(configs)
    return batch


def _cache_has_fewer_entries_than(count: int) -> bool:
    """Return whether the only tier is too empty to hold `count` candidates, so that misses are to come."""
    from knobs.backends.cache.local import cache_folders, inventory
    from knobs.backends.workers import pool

    if pool.is_running() or cache.layers or cache.remote or redis.url:
        return False
    with contextlib.suppress(OSError):
        return len(list(itertools.islice(inventory.keys(cache_folders.own_store().root), count))) < count
    return False


def _reason_not_to_precompile(tuner: triton.Autotuner) -> str | None:
    """Return why each candidate must be left to its launch, if so."""
    from knobs.backends.workers import sending

    snapshot = Snapshot(triton.driver().get_current_target().backend)
    if snapshot.forcing:
        return f"{snapshot.forcing[0].name} is set"
    reason = sending.changed_stage(Key(snapshot))
    if reason:  # A changed stage may go by its thread, or not be safe in several.
        return reason
    if compilation.override or compilation.use_ir_loc:
        return "compilation.override or compilation.use_ir_loc is set"
    if triton.is_compiling_asynchronously():
        return "an AsyncCompileMode is active"
    return _own_run(tuner)


def _own_run(tuner: triton.Autotuner) -> str | None:
    """Name a wrapper beneath the tuner that may do more than work out a compile and launch it."""
    *wrappers, function = _beneath(tuner)
    runs = [(each, triton.autotuner().Heuristics) for each in wrappers]
    for each, usual in (*runs, (function, triton.jit().JITFunction)):
        if inspect.getattr_static(each, "run", None) is not inspect.getattr_static(usual, "run"):
            return f"its {type(each).__name__} has a `run` of its own, which may launch"
    return None


def _beneath(tuner: triton.Autotuner) -> list[Any]:
    """Return the wrappers under the tuner, and last the function."""
    return list(triton.wrappers_of(tuner.fn))


def _kernels(function: triton.JITFunction) -> dict[Any, Any]:
    """Return the function's table of kernels for the current device."""
    return function.device_caches[triton.driver().get_current_device()][0]  # type: ignore[no-any-return]


def _capture(
    tuner: triton.Autotuner,
    config: triton.Config,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    shared_runs: SharedRuns,
) -> _Candidate | None:
    """Return the compile that a candidate's launch would make, without making it.

    Return `None` if the kernel is in memory, or if only the launch can tell what it compiles or raises.
    """
    function = _beneath(tuner)[-1]
    with contextlib.suppress(Exception), recorder.as_candidate():  # The launch meets the same error.
        candidate = _Candidate(function, kwargs.get("warmup", False), shared_runs)
        stopping = stopping_at_the_compile(function, candidate.note_hook, candidate.note_compile)
        try:
            _run_as(stopping, tuner, config, args, {"grid": None, **kwargs, "warmup": True})
        except Stop:
            return None if _may_be_steered(tuner, config, candidate.src) else candidate
    return None


def run_without_hooks(
    tuner: triton.Autotuner, config: triton.Config, args: Sequence[Any], kwargs: Mapping[str, Any], grid: Any = None
) -> Any:
    """Return a candidate's kernel, compiled if need be, or `None` if only its launch can tell which that is.

    With a `grid`, which must raise, it goes on as a launch does until it calls the grid.
    """
    if _own_run(tuner):
        return None
    function = _beneath(tuner)[-1]
    _kernels(function)  # Triton gives the function its `compile` here.

    def call_hook(hook: Any, *details: Any) -> Any:
        return function._call_hook(hook, *details[:-1], kwargs.get("warmup", False))

    def compile(src: triton.Source, **arguments: Any) -> Any:
        if _may_be_steered(tuner, config, src):
            raise Stop
        return function.compile(src, **arguments)

    with contextlib.suppress(Stop), recorder.as_candidate():
        changes = {"grid": grid, "warmup": grid is None}
        return _run_as(
            stopping_at_the_compile(function, call_hook, compile), tuner, config, args, {**kwargs, **changes}
        )
    return None


def _may_be_steered(tuner: triton.Autotuner, config: triton.Config, src: triton.Source) -> bool:
    """Return whether a hook, which runs only with a launch, could change what the front end reads."""
    has_hook = config.pre_hook is not None and not only_sets_block_shapes(config.pre_hook)
    if not (has_hook or getattr(tuner, "user_defined_pre_hook", False) or src.fn.pre_run_hooks):
        return False
    try:
        found = reads.of(src.fn, src.constants)
    except AttributeError:  # in Triton's hashing
        return True
    return found.runs_python or bool(found.doubt or found.unkeyed)


def _run_as(
    function: triton.JITFunction,
    tuner: triton.Autotuner,
    config: triton.Config,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Any:
    """Run a candidate through the tuner's heuristics, with `function` in place of the `@triton.jit` function."""
    for wrapper in reversed(_beneath(tuner)[:-1]):
        function = clone(wrapper, fn=function)
    kwargs = dict(**kwargs, **config.all_kwargs())
    if any(hasattr(value, "block_shape") for value in (*args, *kwargs.values())):
        if getattr(tuner, "user_defined_pre_hook", False) or not only_sets_block_shapes(config.pre_hook or _nothing):
            return None
        args, kwargs = list(map(_copied, args)), {name: _copied(value) for name, value in kwargs.items()}
        (config.pre_hook or _nothing)(dict(zip(tuner.arg_names, args, strict=False)) | kwargs)
    return function.run(*args, **kwargs)


def _nothing(arguments: dict[str, Any]) -> None:
    """Stand in for the `pre_hook` of a candidate that has none."""


def _copied(value: Any) -> Any:
    """Return a clone of a descriptor, which a hook may resize unnoticed. Any other value is returned as it is."""
    return clone(value, block_shape=list(value.block_shape)) if hasattr(value, "block_shape") else value


class _Candidate:
    """One candidate's captured compile. `workers.jobs.Candidate` describes its methods."""

    def __init__(self, function: triton.JITFunction, warmup: bool, shared_runs: SharedRuns) -> None:
        self._function, self._warmup = function, warmup
        self._kernels = _kernels(function)
        self._shared_runs = shared_runs
        self._rejected = _rejected.get()
        self._driver = triton.driver()
        self._device = self._driver.get_current_device()

    def note_hook(self, hook: Any, key: Any, *more: Any) -> None:
        """Stand in for `_call_hook`, and keep its arguments."""
        self._id = (id(self._kernels), key)
        self._for_hooks = (key, *more[:-1], self._warmup)

    def note_compile(self, src: triton.Source, **arguments: Any) -> None:
        """Stand in for `triton.compile`: keep its arguments and this thread's knobs, and end the launch."""
        self.src, self._arguments = src, arguments
        self._context = contextvars.copy_context()
        self._context.run(launchers.note_compile, self._function, self._warmup)
        self._frozen = FrozenKnobs()
        raise Stop

    def is_lost(self) -> bool:
        """Return whether this compile has crashed or hung a worker before. With `compilation.jobs` at 1, none has."""
        return self._id in _announced and _announced[self._id].is_lost and compilation.jobs != 1

    def announce(self) -> bool:
        if _call_hook(self._function, runtime.jit_cache_hook, *self._for_hooks):
            return False
        _announced[self._id] = _Announced(self._kernels)
        return True

    def prepare(self, missing: Callable[[str], None]) -> Any:
        self._setup = Setup(self.src, shared_runs=self._shared_runs, missing=missing)
        with contextlib.suppress(NotCached), self._setup.applied(), recorder.left_to_the_launch():
            return self._function.compile(self.src, **self._arguments)
        return None

    def compile(self, manager: Callable[[Compile, Any], Any]) -> Any:
        def with_frozen_knobs() -> Any:
            setup = Setup(self.src, self._setup.source, self._setup.knobs, manager=manager)
            with self._frozen, setup.applied():
                self._frozen = FrozenKnobs()  # for another attempt
                return self._function.compile(self.src, **self._arguments)

        return self._context.run(with_frozen_knobs)

    def enter_thread(self) -> None:
        if self._driver.get_current_device() != self._device:
            self._driver.set_current_device(self._device)

    def reject(self, error: BaseException) -> None:
        self.deliver(None, None)
        if self._rejected is not None:
            self._rejected[self._id] = error

    def deliver(self, kernel: triton.CompiledKernel | None, error: BaseException | None, is_lost: bool = False) -> None:
        if not self.is_lost():
            _announced.pop(self._id, None)
        key = self._id[1]
        if self._kernels.get(key) is not None:  # A launch came first.
            return
        if error is not None:
            _announced[self._id] = _Announced(self._kernels, error, is_lost)
        elif kernel is not None:
            self._kernels[key] = kernel
            _call_hook(self._function, runtime.jit_post_compile_hook, *self._for_hooks)
