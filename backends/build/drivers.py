"""The builder behind the calling conventions of `triton.runtime.build`."""

from __future__ import annotations

from collections.abc import Mapping
from types import ModuleType
from typing import Any

from knobs.backends.build import compilers, impl, loader, store
from knobs.backends.build.errors import LoadError
from knobs.backends.build.request import Request, make_request
from knobs.namespaces import build

Arguments = Mapping[str, Any]


def module(arguments: Arguments) -> ModuleType:
    """For `compile_module_from_src` and `compile_module_from_file`."""
    built = store.get_or_build(_request(arguments, arguments.get("src_path")))
    try:
        return loader.load(built)
    except LoadError as error:
        if "libcuda.so.1: cannot open" not in str(error):
            raise
    # We found libcuda where the dynamic loader does not look. Once loaded, it is known by its name.
    import ctypes

    from knobs.backends.build import libcuda

    try:
        ctypes.CDLL(libcuda.find_libcuda())
    except OSError as error:
        raise LoadError(f"libcuda cannot be loaded: {error}. {libcuda.INSTALL_DRIVER}") from None
    return loader.load(built)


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
