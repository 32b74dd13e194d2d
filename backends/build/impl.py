"""`build.impl`: a function of the user's that takes the compiler's place."""

from __future__ import annotations

import functools
import os
import types
from contextvars import ContextVar
from typing import Any

from knobs.backends.build.compilers import LANGUAGES, Compiler, find_compiler
from knobs.backends.build.errors import BuildError
from knobs.backends.build.request import Request
from knobs.core.errors import warn_once
from knobs.namespaces import build

_inside = ContextVar("inside build.impl", default=False)


def choose_compiler(language: str) -> Compiler | None:
    """The compiler, or None if `build.impl` does the work. An impl that calls the builder gets the compiler."""
    return None if build.impl is not None and not _inside.get() else find_compiler(language)


def identity() -> str:
    """What can be known of `build.impl` without running it: its code and the plain values bound to it."""
    return repr(_describe(build.impl, 6))


def call(request: Request, src: str, folder: str) -> str:
    function = build.impl
    assert function is not None
    flags = [flag for flag in request.flags if not flag.startswith(("-Xlinker", "-rpath="))]
    flags += filter(None, [getattr(build, LANGUAGES[request.language].flags_knob)])
    if flags:
        warn_once(
            f"build.impl drops {flags}",
            f"build.impl is not given flags, so it builds {request.name} without {' '.join(flags)}. "
            "Add them inside the function, or unset build.impl.",
        )
    token = _inside.set(True)
    try:
        path = function(
            request.name, src, folder, list(request.library_dirs), list(request.include_dirs), list(request.libraries)
        )
    finally:
        _inside.reset(token)
    if not isinstance(path, str | os.PathLike) or not os.path.isfile(path):
        raise BuildError(f"build.impl returned {path!r} for {request.name}. It must return the shared object's path.")
    return os.fspath(path)


def _describe(value: Any, depth: int) -> Any:
    """`value` in a form that is the same in every process. Lists and dicts are left out: they hold running state."""
    if value is None or isinstance(value, str | bytes | int | float | os.PathLike):
        return value
    parts: list[Any] = []
    if isinstance(value, tuple):
        parts = list(value)
    elif isinstance(value, types.CodeType):
        parts = [value.co_code, value.co_names, value.co_consts]
    elif isinstance(value, types.FunctionType):
        cells = tuple(_content(cell) for cell in value.__closure__ or ())
        parts = [value.__qualname__, value.__code__, value.__defaults__, cells]
    elif isinstance(value, types.MethodType):
        parts = [value.__func__, value.__self__]
    elif isinstance(value, functools.partial):
        parts = [value.func, value.args, tuple(value.keywords.items())]
    elif callable(value) and not isinstance(value, type):
        parts = [type(value).__call__, tuple(getattr(value, "__dict__", {}).items())]
    return type(value).__qualname__, [_describe(part, depth - 1) for part in parts if depth]


def _content(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None
