"""Lets `runtime.interpret` be set after `import triton`, and says so when a write comes too late for some kernels."""

from __future__ import annotations

import gc
import inspect
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from knobs.backends.adapters import triton
from knobs.backends.bridge.patching import Group
from knobs.backends.bridge.replacing import Changes
from knobs.core import registry
from knobs.core.errors import KnobError
from knobs.namespaces import runtime
from knobs.namespaces.base import late_write_checks

group = Group("interpreter", lost="runtime.interpret works only when set before `import triton`")
tidying = Group("tidying", lost="a compile after an interpreted launch may fail")


@group.setup
def _warn_of_late_writes(changes: Changes) -> None:
    changes.set_item(late_write_checks, registry.find("runtime.interpret"), _too_late)


@group.replace("triton.runtime.jit:JITFunction.__call__")
def _callable_when_interpreted(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Return a `__call__` with which an interpreted kernel can call a function that was decorated for the compiler.

    `tl.sum` and its kin are such functions, since they were decorated when Triton was imported.
    """

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame.f_globals.get("__name__") != triton.INTERPRETER:
            frame = frame.f_back
        if frame is None:
            return stock(self, *args, **kwargs)
        return triton.interpreter().InterpretedFunction(self.fn)(*args, **kwargs)

    return call


@tidying.replace(f"{triton.INTERPRETER}:GridExecutor.__call__")
def _tidying_up(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Return a launch that restores `triton.language` afterwards.

    The interpreter replaces that module's functions, and does not put back some that a later compile would need.
    """
    lock, running, before = threading.Lock(), set[object](), list[tuple[Any, dict[str, Any]]]()

    def launch(self: Any, *args: Any, **kwargs: Any) -> Any:
        with lock:
            if not running:
                language = triton.language()
                classes = [
                    each
                    for each in vars(language.core).values()
                    if getattr(each, "__module__", 0) == language.core.__name__
                ]
                owners = [language, language.core, language.math, *filter(inspect.isclass, classes)]
                before[:] = [(owner, dict(vars(owner))) for owner in owners]
            token = object()
            running.add(token)
        try:
            return stock(self, *args, **kwargs)
        finally:
            with lock:
                running.discard(token)
                if not running:
                    for owner, attributes in before:
                        _restore(owner, attributes)

    return launch


def _restore(owner: Any, attributes: dict[str, Any]) -> None:
    """Give a module or class these attributes again. Submodules that were imported since then stay."""
    for name, value in list(vars(owner).items()):
        if name in attributes and attributes[name] is not value:
            setattr(owner, name, attributes[name])
        elif name not in attributes and not inspect.ismodule(value):
            delattr(owner, name)


def _defined(cls: type | None) -> list[Any]:
    """Return the Python functions behind every living instance of a class. Triton keeps no list of them."""
    return [each.fn for each in gc.get_referrers(cls) if type(each) is cls and hasattr(each, "fn")] if cls else []


def _too_late(interpret: bool) -> str | None:
    """Return a warning if kernels are already defined that this value of `runtime.interpret` cannot reach."""
    try:
        if interpret == runtime.interpret:
            return None
    except KnobError:
        pass
    if interpret:
        found = _defined(triton.jit().JITFunction)
        stuck = [
            fn for fn in found if not (getattr(fn, "__module__", None) or "triton.").startswith(("triton.", "torch."))
        ]
    else:
        stuck = _defined(getattr(triton.if_imported("runtime.interpreter"), "InterpretedFunction", None))
    if not stuck:
        return None
    names = sorted({f"{fn.__module__}.{fn.__name__}" for fn in stuck})
    return (
        f"runtime.interpret = {interpret} does not reach the kernels that are already defined "
        f"({', '.join(names[:3])}{', ...' if len(names) > 3 else ''}): `@triton.jit` reads it when it decorates. "
        "Set it before they are defined, or start the program with TRITON_INTERPRET set as you want it."
    )
