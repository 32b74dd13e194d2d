"""Imports a built module, also from a file system that does not allow it."""

import os
import sys
import threading
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType
from typing import NamedTuple

from knobs.backends.build.errors import LoadError
from knobs.backends.disk.files import delete_at_exit
from knobs.core.environ import getenv
from knobs.namespaces import build

NOEXEC_ERROR = "failed to map segment from shared object"


class Built(NamedTuple):
    """A shared object whose bytes have been checked."""

    name: str
    filename: str  # holds a digest of the content, since the dynamic loader knows a library by its path
    data: bytes
    path: str | None  # None if the cache does not hold it
    inputs: tuple[str, ...] = ()  # the files and folders that the build depended on


_modules: dict[str, ModuleType] = {}
_copies: dict[str, str] = {}
_lock = threading.RLock()
os.register_at_fork(after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]


def is_noexec(path: str) -> bool:
    """Return whether `path` is on a file system that is mounted noexec."""
    try:
        return bool(os.statvfs(path).f_flag & os.ST_NOEXEC)
    except OSError:
        return False


def load(built: Built) -> ModuleType:
    """Import `built`. The same bytes give the same module; `sys.modules` is left as it was."""
    with _lock:
        if built.filename not in _modules:
            try:
                _modules[built.filename] = _import_anywhere(built)
            except LoadError:
                raise
            except ImportError as error:
                raise LoadError(
                    f"{built.name} was built, but cannot be loaded: {error}.{_advice(built, error)}"
                ) from error
        return _modules[built.filename]


def loadable_path(built: Built) -> str:
    """Return a path from which the dynamic loader accepts `built`. That may be a copy, which is deleted at exit."""
    return built.path if built.path and not is_noexec(built.path) else _private_copy(built)


def _import_anywhere(built: Built) -> ModuleType:
    """Import the module from the cache, or from a copy if it cannot be loaded there."""
    if built.path is not None:
        try:
            return _import(built.name, built.path)
        except ImportError as error:
            if NOEXEC_ERROR not in str(error) and not is_noexec(built.path) and os.path.exists(built.path):
                raise
    return _import(built.name, _private_copy(built))


def _import(name: str, path: str) -> ModuleType:
    """Import the extension at `path`, and leave `sys.modules` as it was."""
    # CPython enters an old-style extension in sys.modules by itself, and would pour a later one into that entry.
    previous = sys.modules.get(name)
    loader = ExtensionFileLoader(name, path)
    try:
        module = module_from_spec(ModuleSpec(name, loader, origin=path))
        module.__file__ = path
        loader.exec_module(module)
        return module
    finally:
        if previous is None:
            sys.modules.pop(name, None)
        else:
            sys.modules[name] = previous


def exec_folders() -> list[str]:
    """Return the folders to which a module may be copied to be loaded."""
    if build.exec_dir:
        return [build.exec_dir]
    usual = [getenv("TMPDIR"), "/tmp", getenv("XDG_RUNTIME_DIR"), "/var/tmp", "/dev/shm"]
    return list(dict.fromkeys(filter(None, usual)))


def _private_copy(built: Built) -> str:
    """Return the path of a copy of `built` in a folder that allows programs. It is deleted at exit."""
    import tempfile

    if os.path.exists(_copies.get(built.filename, "")):
        return _copies[built.filename]
    refusals = []
    for folder in exec_folders():
        try:
            if build.exec_dir:
                os.makedirs(folder, exist_ok=True)
            if is_noexec(folder):
                refusals.append(f"{folder} (noexec)")
                continue
            descriptor, path = tempfile.mkstemp(prefix="knobs-", suffix=f"-{built.filename}", dir=folder)
            delete_at_exit(path)
            with open(descriptor, "wb") as file:
                file.write(built.data)
        except OSError as error:
            refusals.append(f"{folder} ({error.strerror})")
        else:
            _copies[built.filename] = path
            return path
    if built.path and is_noexec(built.path):
        cause = f"{NOEXEC_ERROR}: the cache folder {os.path.dirname(os.path.dirname(built.path))} is mounted noexec"
    else:
        cause = "it cannot be loaded from the cache"
    raise LoadError(
        f"{built.name}: {cause}, and no other folder can take a copy: {', '.join(refusals)}. Set cache.dir "
        "(TRITON_CACHE_DIR) or build.exec_dir (KNOBS_BUILD_EXEC_DIR) to a writable folder that is not mounted noexec."
    )


def _advice(built: Built, error: ImportError) -> str:
    """Return the fix for a failed import, or "" if none is known."""
    text = str(error)
    if "PyInit_" in text:
        return f" The source must define PyInit_{built.name}."
    if "libcuda.so" in text:
        return " Add the folder that holds the driver's libcuda.so.1 to LD_LIBRARY_PATH before Python starts."
    if "undefined symbol" in text:
        return " Add the library that defines it to `libraries`."
    if "cannot open shared object" in text:
        return " Add that library's folder to `library_dirs` or LD_LIBRARY_PATH."
    return ""
