"""Gives Triton our cache managers, unless the user chose one, and lets it remember its own key across processes.

The functions that make managers are replaced, and not the class: other code derives from that, and `manager_class` is
the user's.
"""

from __future__ import annotations

import functools
import io
from collections.abc import Callable
from pathlib import PosixPath
from typing import Any

from knobs.backends.adapters import triton
from knobs.backends.bridge import status
from knobs.backends.bridge.patching import Group, Misfit, Stage
from knobs.backends.bridge.replacing import Changes
from knobs.backends.kernels import named_files
from knobs.backends.kernels.compiling import current
from knobs.core import digests

MakeManager = Callable[[str], Any]

large_files = Group("digests", lost="each process hashes a chosen ptxas or libdevice afresh")
folders = Group("dumps and overrides", lost="dumps get no folder by kernel, and nothing warns of a misplaced override")
manager = Group("cache", lost="Triton keeps its own cache manager", stage=Stage.INSTALLED)
remote = Group(
    "remote manager", lost="an outage stops a job that uses Triton's own RemoteCacheManager", stage=Stage.INSTALLED
)


@large_files.setup
def _remember_digests(changes: Changes) -> None:
    """Let the cache remember the digests of large files. This group comes first, since attaching takes some."""
    changes.assign(digests, "hash_large_file", _hash_large_file)


def _hash_large_file(path: str) -> str:
    """Return a file's SHA-256. After `install()` it is remembered in the cache, for other processes too."""
    if not status.installed:
        return digests.hash_file(path)
    from knobs.backends.cache.memo import remembered

    return remembered("sha256", [path], lambda: digests.hash_file(path))


def _choose_manager(original: MakeManager, key: str, **kind: bool) -> Any:
    """Return a cache manager of knobs after `install()`, unless the user has chosen another class."""
    if not status.installed or triton.settings().cache.manager_class:
        return original(key)
    from knobs.backends.cache.entry import key_of
    from knobs.backends.cache.manager import FileCacheManager

    return FileCacheManager(key_of(key), **kind)


manager.wrap("triton.runtime.cache:get_cache_manager", ["key"])(_choose_manager)


@folders.wrap("triton.runtime.cache:get_dump_manager", ["key"])
def _also_dumping_by_name(original: MakeManager, key: str) -> Any:
    """Return the dump manager. Within a compile, it also writes each file to a folder named for the variant."""
    from knobs.backends.variants.dumps import AlsoByName

    dumps, call = _choose_manager(original, key, dump=True), current.get()
    return dumps if call is None else AlsoByName(dumps, call)


@folders.wrap("triton.runtime.cache:get_override_manager", ["key"])
def _checking_the_overrides(original: MakeManager, key: str) -> Any:
    """Return the override manager, and warn if the kernel's override file lies in the wrong folder."""
    overrides = _choose_manager(original, key, override=True)
    name, folder = getattr(getattr(current.get(), "src", None), "name", None), getattr(overrides, "cache_dir", None)
    if name and folder:
        named_files.warn_of_misplaced_override(name, folder)
    return overrides


@manager.replace("triton.runtime.cache:triton_key", when=triton.has_own_key_in_cache)
@manager.replace("triton.compiler.compiler:triton_key", when=lambda: not triton.has_own_key_in_cache())
def _remembering(original: Any) -> Callable[[], str]:
    """Return a `triton_key` whose answer is kept in the cache, so that few processes hash Triton's files."""
    compute, cache_info = original.__wrapped__, original.cache_info

    @functools.lru_cache
    def triton_key() -> str:
        from knobs.backends.cache.triton_key import remembered_triton_key

        if cache_info().currsize:  # It may be older than the files, and must not be stored as theirs.
            return str(original())
        return remembered_triton_key(triton.folder(), triton.package().__version__, compute)

    return triton_key


class _CheckedPath(PosixPath):
    """A path that reads the bytes which the cache has checked. Triton reads an entry's files again after that check."""

    def _checked(self) -> bytes | None:
        """Return this file's bytes as the cache checked them for the running compile, or `None`."""
        call = current.get()
        return None if call is None else call.checked.get(str(self))

    def read_bytes(self) -> bytes:
        data = self._checked()
        return super().read_bytes() if data is None else data

    def read_text(self, *args: Any, **kwargs: Any) -> str:
        data = self._checked()
        if data is None or args or kwargs:
            return super().read_text(*args, **kwargs)
        return io.TextIOWrapper(io.BytesIO(data), encoding="utf-8").read() if b"\r" in data else data.decode()


manager.assign("triton.compiler.compiler:Path", lambda _: _CheckedPath)


@remote.replace("triton.runtime.cache:RemoteCacheManager.__init__", ["key", "override", "dump"])
def _forgiving(original: Callable[..., None]) -> Callable[..., None]:
    """Make a backend that fails or stalls a miss. The original would construct it, which may be what connects."""
    if not triton.has_known_remote_manager():
        raise Misfit("RemoteCacheManager has other fields")

    def __init__(self: Any, key: str, override: bool = False, dump: bool = False) -> None:
        from knobs.backends.cache.redis_backend import ForgivingBackend, RedisBackend

        backend = triton.settings().cache.remote_manager_class
        if not backend or issubclass(backend, RedisBackend):
            return original(self, key, override, dump)
        self._backend, self._override, self._dump = ForgivingBackend(key, backend), override, dump
        self._file_cache_manager = triton.cache().FileCacheManager(key, override=override, dump=dump)

    return __init__
