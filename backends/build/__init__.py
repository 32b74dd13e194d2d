"""Builds C and C++ extension modules, for Triton's drivers and for anyone who writes a backend."""

from __future__ import annotations

import os
from collections.abc import Iterable
from types import ModuleType

from knobs.backends.build import compilers, impl, loader, store
from knobs.backends.build.errors import BuildError, LoadError
from knobs.backends.build.request import StrPath, make_request
from knobs.core.errors import KnobValueError

__all__ = ["BuildError", "LoadError", "build_for_backend", "build_library", "compiler_identity", "load_module"]


def load_module(
    name: str,
    source: str,
    *,
    include_dirs: Iterable[StrPath] = (),
    library_dirs: Iterable[StrPath] = (),
    libraries: Iterable[str] = (),
    flags: Iterable[str] = (),
    language: str = "c",
) -> ModuleType:
    """Compile `source`, which defines `PyInit_<name>`, and import it.

    The result is cached under the source, the headers that it reads, the compiler, the flags, the libraries and
    Python's ABI. A hit starts no process. The module is not entered in `sys.modules`, so builds may share a name.
    """
    request = make_request(name, include_dirs, library_dirs, libraries, flags, language, source=source)
    return loader.load(store.get_or_build(request.with_run_path()))


def build_library(
    name: str,
    source: str,
    *,
    include_dirs: Iterable[StrPath] = (),
    library_dirs: Iterable[StrPath] = (),
    libraries: Iterable[str] = (),
    flags: Iterable[str] = (),
    language: str = "c",
) -> str:
    """Compile `source` to a plain shared library, cached as in `load_module`. Return a path that `dlopen` accepts."""
    request = make_request(name, include_dirs, library_dirs, libraries, flags, language, source=source)
    return loader.loadable_path(store.get_or_build(request.with_run_path()))


def build_for_backend(
    name: str,
    src: StrPath,
    srcdir: StrPath,
    library_dirs: Iterable[StrPath] = (),
    include_dirs: Iterable[StrPath] = (),
    libraries: Iterable[str] = (),
    *,
    flags: Iterable[str] = (),
) -> str:
    """Compile the C or C++ file `src` into the folder `srcdir`, and return the shared object's path.

    Nothing is cached. The positional parameters are those of `build.impl`, so an impl can hand its work on.
    """
    from knobs.backends.build.run import compile_file

    src, srcdir = os.path.abspath(src), os.path.abspath(srcdir)
    request = make_request(name, include_dirs, library_dirs, libraries, flags, compilers.language_of(src), path=src)
    if not os.path.isdir(srcdir) or not os.access(srcdir, os.W_OK):
        raise KnobValueError(f"srcdir={srcdir!r} is not a writable folder. Give one for the shared object to go in.")
    return compile_file(request.with_run_path(), impl.choose_compiler(request.language), src, srcdir)[0]


def compiler_identity(language: str = "c", flags: Iterable[str] = ()) -> str:
    """Return a digest of the compiler, the `build` knobs, `flags` and the files they name, for a backend's hash.

    With `-march=native` and its kin, it covers this machine's processor too. It starts no process, except one cached
    run of the compiler if flags or variables name files or header folders.
    """
    return store.toolchain_state(language, flags)[0]
