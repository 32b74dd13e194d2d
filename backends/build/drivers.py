"""Offers the builder under the calling conventions of `triton.runtime.build`."""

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
_for_another_machine = ContextVar("knobs.building_ahead", default=False)


class BuiltAhead(BaseException):
    """Ends a driver's set-up once its module is in the cache."""


@contextlib.contextmanager
def building_ahead() -> Iterator[None]:
    """Within this block, build a driver's module for another machine: neither link it to libcuda nor load it."""
    token = _for_another_machine.set(True)
    try:
        yield
    finally:
        _for_another_machine.reset(token)


def libcuda_dirs() -> list[str]:
    """Return the folder of libcuda in a list, which is empty while building for another machine."""
    from knobs.backends.build.libcuda import find_libcuda

    return [] if _for_another_machine.get() else [os.path.dirname(find_libcuda())]


def module(arguments: Arguments) -> ModuleType:
    """Build and import a module, as Triton's `compile_module_from_src` and `compile_module_from_file` do.

    Within `building_ahead`, it raises `BuiltAhead` in place of the import.
    """
    request = _request(arguments, arguments.get("src_path"))
    if _for_another_machine.get():
        store.get_or_build(_unlinked(request))
        raise BuiltAhead
    built = store.get_or_build(request, lambda: _prebuilt_unlinked(request))
    try:
        return loader.load(built)
    except LoadError as error:
        if "libcuda.so.1: cannot open" not in str(error):
            raise
    # We found libcuda where the dynamic loader does not look. Once loaded, it is known by its name.
    _load_libcuda(os.RTLD_LOCAL)
    return loader.load(built)


def _unlinked(request: Request) -> Request:
    """Return the request without libcuda among its libraries."""
    if not set(request.libraries).intersection(_LIBCUDA):
        return request
    from knobs.backends.build.libcuda import link_name

    return request._replace(
        libraries=tuple(name for name in request.libraries if name not in _LIBCUDA),
        library_dirs=tuple(folder for folder in request.library_dirs if not link_name([folder])),
    )


def _prebuilt_unlinked(request: Request) -> loader.Built | None:
    """Return the module that `knobs warm` built without libcuda, if there is one, and load libcuda for it."""
    if build.impl is not None:
        return None
    unlinked = _unlinked(request)
    if unlinked is request:
        return None
    built = store.prebuilt(unlinked)
    if built:
        _load_libcuda(os.RTLD_GLOBAL)  # where the module will find its functions
    return built


def _load_libcuda(mode: int) -> None:
    """Load libcuda into this process with these `dlopen` flags. Raises `LoadError` or `BuildError`."""
    import ctypes

    from knobs.backends.build import libcuda

    try:
        ctypes.CDLL(libcuda.find_libcuda(), mode)
    except OSError as error:
        raise LoadError(f"libcuda cannot be loaded: {error}. {libcuda.INSTALL_DRIVER}") from None


def library(arguments: Arguments) -> str:
    """Build a library and return its path, as Triton's `compile_so_from_src` and `compile_so_from_file` do."""
    return loader.loadable_path(store.get_or_build(_request(arguments, arguments.get("src_path"))))


def uncached(arguments: Arguments) -> str:
    """Build a file and return the result's path, as Triton's `_build` does. Backends outside Triton call that."""
    from knobs.backends.build.run import compile_file

    request = _request(arguments, arguments["src"])
    assert request.path is not None
    return compile_file(request, impl.choose_compiler(request.language), request.path, arguments["srcdir"])[0]


def _request(arguments: Arguments, path: str | None) -> Request:
    """Return the request that the arguments of one of Triton's functions describe."""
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
