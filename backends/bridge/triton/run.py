"""Owns the `run` methods of a kernel's decorators. A launch passes, in this order:

1. the rules that are for this kernel, if there are any;
2. pretending, while `runtime.pretend` is set;
3. the recorder, while `cache.record` is set;
4. the short path, after `install()` and while `runtime.fast_launch` is on;
5. Triton's own `run`.

Until one of these is needed, nothing is replaced. Then each method stays the object that it is, and gets another body.
So another library's wrapper, from before or after, goes on around all of this. `torch.compile` is shown Triton's code.
"""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

from knobs.backends import log
from knobs.backends.adapters import triton
from knobs.backends.bridge.importing import when_imported
from knobs.backends.bridge.patching import Group, Stage
from knobs.backends.bridge.replacing import Changes
from knobs.backends.bridge.triton.launch import recorder
from knobs.backends.launch.known import AUTOTUNER, FUNCTION, RUNS, names_in
from knobs.backends.launch.path import Run, ShortPath
from knobs.core import rules, state
from knobs.namespaces import runtime

_LOST = "a launch is as slow as without knobs, and ignores cache.record and the settings for single kernels"
_TARGETS = (
    "triton.runtime.jit:JITFunction",
    "triton.runtime.autotuner:Autotuner",
    "triton.runtime.autotuner:Heuristics",
)

methods = Group("run", lost=_LOST, stage=Stage.ON_DEMAND)
brackets = Group("kernel[grid]", lost="a launch takes a little longer", stage=Stage.ON_DEMAND)
rules_and_records = Group("rules and records", lost=_LOST)
short_path = Group("short path", lost="a launch takes as long as without knobs", stage=Stage.INSTALLED)

_wants_short_path = False
_pretending: dict[int, Callable[..., Any]] = {}  # by the number of a `run`, its step for a pretended card
_known: dict[int, Callable[..., Any]] = {}  # by its number, each `run` that the short path may stand in for


def _run(self: Any, *args: Any, _knobs_target: Run, **kwargs: Any) -> Any:
    """Launch a kernel. This is the body of each `run`, and sees only Triton's globals, not this module's."""
    if _knobs_target.path.tracing():
        return _knobs_target.original(self, *args, **kwargs)
    return _knobs_target.enter(self, args, kwargs)


def _getitem(self: Any, grid: Any, *, _knobs_target: ShortPath) -> Any:
    """Return the function that launches a kernel on `grid`. This is the body of `kernel[grid]`."""
    return lambda *args, **kwargs: (
        self.run(*args, grid=grid, warmup=False, **kwargs)
        if _knobs_target.tracing()
        else _knobs_target.launch(self, args, kwargs, grid)
    )


def _take_run(number: int, changes: Changes, owner: type, name: str) -> None:
    """Give one class's `run` the body `_run`, and note whether the short path may stand in for it."""
    run, method = path.methods[number], inspect.unwrap(getattr(owner, name))
    if not _is_tritons(owner, method):
        method = _forwarding(getattr(owner, name))
        changes.assign(owner, name, method)
    if _is_known(owner, method, RUNS[owner.__name__]):
        changes.set_item(_known, number, method)
    changes.swap_body(method, run.take_over, _run)


for _number, _class in enumerate(_TARGETS):
    methods.custom(f"{_class}.run")(functools.partial(_take_run, _number))


@brackets.custom("triton.runtime.jit:KernelInterface.__getitem__")
def _take_brackets(changes: Changes, owner: type, name: str) -> None:
    """Give `kernel[grid]` the body `_getitem`, if it is the method that we know."""
    method = inspect.unwrap(getattr(owner, name))
    if _is_known(owner, method, "run"):
        changes.swap_body(method, lambda _: path, _getitem)


def _forwarding(other_run: Callable[..., Any]) -> types.FunctionType:
    """Return a function without a closure that calls another library's `run`, so that it can get another body."""
    return eval("lambda *args, **kwargs: other_run(*args, **kwargs)", {"other_run": other_run})  # type: ignore[no-any-return]


def _is_tritons(owner: type, method: object) -> bool:
    """Return whether a method is still the one that its class's own module defines."""
    scope = getattr(method, "__globals__", {})
    return scope.get("__name__") == owner.__module__ and not getattr(method, "__closure__", None)


def _is_known(owner: type, method: Any, known: str) -> bool:
    """Return whether a method is Triton's own, and uses no name but the `known` ones. If not, log why."""
    unknown = names_in(method.__code__) - set(known.split()) if _is_tritons(owner, method) else None
    if unknown is None:
        reason = "another library has replaced it"
    elif unknown:
        reason = f"in this build of Triton it also uses {', '.join(sorted(unknown))}"
    else:
        return True
    log.info("%s takes Triton's own launch path: %s", owner.__name__, reason)
    return False


@rules_and_records.setup
def _follow_rules_and_records(changes: Changes) -> None:
    changes.observe(lambda _: _update(), lambda slot: slot.name == "cache.record")
    changes.on_undo(when_imported("torch", path.meet_torch))
    _update()


@short_path.setup
def _follow_the_knob(changes: Changes) -> None:
    def follow() -> None:
        if runtime.fast_launch and not triton.is_known_release():
            log.info("every kernel takes Triton's own launch path: knobs does not know this release")
        _want_short_path(runtime.fast_launch and triton.is_known_release() and not path.has_failed)

    changes.on_undo(lambda: _want_short_path(False))
    changes.follow("runtime.fast_launch", follow)


def _want_short_path(is_wanted: bool) -> None:
    """Turn the short path on or off, and replace or restore Triton's methods to match."""
    global _wants_short_path
    _wants_short_path = is_wanted
    _update()


def pretend_by(steps: dict[int, Callable[..., Any]]) -> None:
    """Have launches pass these steps, by the number of a `run`. Each gets the way onward, and then the call."""
    global _pretending
    _pretending = steps
    _update()


def _update() -> None:
    """Replace the methods or put them back, and choose the steps of a launch, by what is needed now."""
    has_steps = bool(rules.everything() or _pretending) or recorder.is_on()
    methods.set_active(has_steps or _wants_short_path)  # Only that shows whether the short path knows them.
    is_short = _wants_short_path and FUNCTION in _known
    methods.set_active(has_steps or is_short)
    brackets.set_active(is_short)
    path.open(_known if is_short else {}, _steps_for if has_steps else None)


def _steps_for(number: int, kernel: Any) -> Callable[..., Any] | None:
    """Return the function that takes this launch through its steps, or `None` if none applies."""
    if number not in (FUNCTION, AUTOTUNER):
        return None
    name = kernel.__name__ if number == FUNCTION else kernel.base_fn.__name__
    if rules.view_of(name) is None and state.local_writes.get() is None and not recorder.is_on() and not _pretending:
        return None
    return functools.partial(_with_steps, number, name)


def _with_steps(number: int, name: str, onward: Callable[..., Any], kernel: Any, *args: Any, **kwargs: Any) -> Any:
    """Launch a kernel by `onward` under its rules, through pretending and the recorder."""
    with rules.applied(name):
        record = recorder.around_function if number == FUNCTION else recorder.around_autotuner
        pretend = _pretending.get(number)
        if pretend is not None:
            return pretend(functools.partial(record, onward), kernel, *args, **kwargs)
        return record(onward, kernel, *args, **kwargs)


def _settings(path: ShortPath) -> dict[str, Any]:
    """Return the Python objects and functions that the short path's C code uses, by name. They are not knobs."""
    from knobs.backends.autotune.picks import Picks
    from knobs.backends.bridge.triton import cached_reads
    from knobs.backends.launch.settings import settings_for

    return settings_for(path, cached_reads.surroundings(), cached_reads.tuners_cache(), Picks)


path = ShortPath(_settings, give_up=lambda: _want_short_path(False))
