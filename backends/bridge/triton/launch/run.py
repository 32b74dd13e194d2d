"""Leads launches onto the short path while `runtime.fast_launch` is on.

Four functions of Triton's stay the objects that they are, and get other bodies. So whatever wraps one of them, before
or after this, goes on around the short path and sees each launch. `torch.compile` is shown Triton's own code.
"""

from __future__ import annotations

import functools
import inspect
import sys
from typing import Any

from knobs.backends import log
from knobs.backends.bridge.patching import Patches
from knobs.backends.launch.known import RUNS, names_in
from knobs.backends.launch.path import Layer, ShortPath
from knobs.namespaces import release, runtime


def _run(self: Any, *args: Any, _knobs_target: Layer, **kwargs: Any) -> Any:
    if _knobs_target.path.tracing():
        return _knobs_target.stock(self, *args, **kwargs)
    if _knobs_target.path.run is not None and not kwargs.get("warmup", True):
        return _knobs_target.path.run(self, args, kwargs, _knobs_target.number)
    try:
        return _knobs_target.stock(self, *args, **kwargs)
    except BaseException:
        _knobs_target.after_an_error(self)
        raise


def _getitem(self: Any, grid: Any, *, _knobs_target: ShortPath) -> Any:
    return lambda *args, **kwargs: (
        self.run(*args, grid=grid, warmup=False, **kwargs)
        if _knobs_target.tracing()
        else _knobs_target.launch(self, args, kwargs, grid)
    )


def apply(patches: Patches) -> None:
    launches = patches.branch()

    def follow() -> None:
        if not runtime.fast_launch:
            launches.undo()
        elif release.version() not in release.KNOWN:
            log.info("every kernel takes Triton's own launch path: knobs does not know this release")
        elif not launches.applied:
            launches.attempt(_shorten)

    patches.follow("runtime.fast_launch", follow)


def _settings(path: ShortPath) -> dict[str, Any]:
    from knobs.backends.autotune.picks import Picks
    from knobs.backends.bridge.triton.launch import cached_reads
    from knobs.backends.launch.settings import settings_for
    from knobs.backends.launch.triton_parts import TritonParts

    language = sys.modules["triton.language"]
    triton = TritonParts(
        knobs=sys.modules["triton.knobs"],
        surroundings=cached_reads.surroundings(),
        tuners_cache=cached_reads.tuners_cache(),
        compiled_kernel=sys.modules["triton.compiler.compiler"].CompiledKernel,
        config=sys.modules["triton.runtime.autotuner"].Config,
        constexpr=language.constexpr,
        dtype=language.dtype,
        function=sys.modules["triton.runtime.jit"].JITFunction,
        picks=Picks,
    )
    return settings_for(triton, path.layers, path.runs)


path = ShortPath(_settings)


def _shorten(patches: Patches) -> None:
    classes = sys.modules["triton.runtime"]
    path.give_up = patches.undo
    patches.on_undo(path.close)
    patches.when_imported("torch", lambda _: path.meet_torch(sys.modules["torch"]))
    for number, (name, known) in enumerate(RUNS.items()):
        if method := _own(owner := getattr(classes, name), "run", known):
            patches.swap_body(method, functools.partial(path.open, number, method), _run)
            patches.note(owner, "run")
    if method := _own(classes.KernelInterface, "__getitem__", "run"):
        patches.swap_body(method, lambda _: path, _getitem)
        patches.note(classes.KernelInterface, "__getitem__")


def _own(owner: type, name: str, known: str) -> Any:
    """Triton's own function under any wrappers, if it uses nothing that the short path does not know."""
    found = inspect.unwrap(getattr(owner, name))
    if getattr(found, "__globals__", None) is not vars(sys.modules[owner.__module__]) or found.__closure__:
        reason = "another library has replaced it"
    elif unknown := names_in(found.__code__) - set(known.split()):
        reason = f"in this build of Triton it also uses {', '.join(sorted(unknown))}"
    else:
        return found
    log.info("%s.%s takes Triton's own launch path: %s", owner.__name__, name, reason)
    return None
