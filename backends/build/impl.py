"""Calls `build.impl`, a function of the user's that builds instead of the compiler."""

from __future__ import annotations

import os
from contextvars import ContextVar

from knobs.backends.build.compilers import LANGUAGES, Compiler, find_compiler
from knobs.backends.build.errors import BuildError
from knobs.backends.build.request import Request
from knobs.core.errors import warn_once
from knobs.namespaces import build

_THIS_PROCESS = os.urandom(16).hex()
_inside = ContextVar("inside build.impl", default=False)


def choose_compiler(language: str) -> Compiler | None:
    """Return the compiler, or None if `build.impl` does the work. An impl that calls the builder gets the compiler."""
    return None if build.impl is not None and not _inside.get() else find_compiler(language)


def identity() -> str:
    """Return a digest of `build.impl`'s code and the plain values that it reads, without running it."""
    from knobs.backends.kernels import python_code

    return python_code.describe(build.impl, skips_state=True).digest or _THIS_PROCESS


def call(request: Request, src: str, folder: str) -> str:
    """Have `build.impl` build `src` into `folder`, and return the shared object's path."""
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
