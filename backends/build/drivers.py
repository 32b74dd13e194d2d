"""The builder behind the calling conventions of `triton.runtime.build`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from knobs.backends.build import compilers, impl, loader, store
from knobs.backends.build.errors import LoadError
from knobs.backends.build.request import Request, make_request
from knobs.namespaces import build

Arguments = Mapping[str, Any]

_LIBCUDA = ("cuda", "libcuda.so.1", "libcuda.so")
_ahead = ContextVar("knobs.building_ahead", default=False)


class BuiltAhead(BaseException):
    """Ends a driver's set-up once its module is in the cache."""


@contextlib.contextmanager
def building_ahead() -> Iterator[None]:
    """In this block a driver's module is built for another machine, and so neither linked to libcuda nor loaded."""
    token = _ahead.set(True)
    try:
        yield
    finally:
        _ahead.reset(token)


def libcuda_dirs() -> list[str]:
    from knobs.backends.build.libcuda import find_libcuda

    return [] if _ahead.get() else [os.path.dirname(find_libcuda())]


def module(arguments: Arguments) -> ModuleType:
    """For `compile_module_from_src` and `compile_module_from_file`."""
    request = _request(arguments, arguments.get("src_path"))
    if _ahead.get():
        store.get_or_build(_unlinked(request))
        raise BuiltAhead
    built = store.get_or_build(request, lambda: _built_ahead(request))
    try:
        return loader.load(built)
    except LoadError as error:
        if "libcuda.so.1: cannot open" not in str(error):
            raise
    # We found libcuda where the dynamic loader does not look. Once loaded, it is known by its name.
    _load_libcuda(os.RTLD_LOCAL)
    return loader.load(built)


def _unlinked(request: Request) -> Request:
    if not set(request.libraries).intersection(_LIBCUDA):
        return request
    from knobs.backends.build.libcuda import link_name

    return request._replace(
        libraries=tuple(name for name in request.libraries if name not in _LIBCUDA),
        library_dirs=tuple(folder for folder in request.library_dirs if not link_name([folder])),
    )


def _built_ahead(request: Request) -> loader.Built | None:
    if build.impl is not None or (unlinked := _unlinked(request)) is request:
        return None
    if built := store.prebuilt(unlinked):
        _load_libcuda(os.RTLD_GLOBAL)  # where the module will find its functions
    return built


def _load_libcuda(mode: int) -> None:
    import ctypes

    from knobs.backends.build import libcuda

    try:
        ctypes.CDLL(libcuda.find_libcuda(), mode)
    except OSError as error:
        raise LoadError(f"libcuda cannot be loaded: {error}. {libcuda.INSTALL_DRIVER}") from None


def library(arguments: Arguments) -> str:
    """For `compile_so_from_src` and `compile_so_from_file`."""
    return loader.loadable_path(store.get_or_build(_request(arguments, arguments.get("src_path"))))


def uncached(arguments: Arguments) -> str:
    """For `_build`, which backends outside Triton call."""
    from knobs.backends.build.run import compile_file

    request = _request(arguments, arguments["src"])
    assert request.path is not None
    return compile_file(request, impl.choose_compiler(request.language), request.path, arguments["srcdir"])[0]


def _request(arguments: Arguments, path: str | None) -> Request:
    library_dirs = list(arguments.get("library_dirs") or ())
    libraries = list(arguments.get("libraries") or ())
    for index, name in enumerate(libraries):
        if name in ("cuda", "libcuda.so.1") and build.impl is None:
            from knobs.backends.build.libcuda import link_name

            libraries[index] = link_name(library_dirs) or name
    return make_request(
        arguments["name"],
        source=arguments.get("src"),
        path=path,
        language=arguments.get("language") or (compilers.language_of(str(path)) if path else "c"),
        include_dirs=arguments.get("include_dirs"),
        library_dirs=library_dirs,
        libraries=libraries,
        flags=arguments.get("ccflags"),
    )
