"""Finds a kernel's files for Inductor, which goes to them by path."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from knobs.backends import log
from knobs.backends.cache.adopt import check_unvouched
from knobs.backends.cache.entry import GROUP, STOCK, UNCONFIRMED, Damaged, Manifest, check_key, is_kernel
from knobs.backends.cache.local import cache_folders
from knobs.backends.cache.local.store import Store
from knobs.backends.disk.formats import NewerFormat
from knobs.backends.inductor import entries
from knobs.core.errors import warn_once
from knobs.namespaces import cache

_BINARIES = (".cubin", ".hsaco", ".zebin", ".spv")

graph_is_trusted = ContextVar("knobs.graph_is_trusted", default=True)
"""False while the latest graph is from a folder that other users can write. Its kernels then stay out of the cache."""

_of_workers: dict[str, Store] = {}


class FromWorker:
    """A worker's result. Unpickled, it is the result itself, and tells of the folders that only the worker has."""

    def __init__(self, result: Any) -> None:
        own = [cache_folders.own_store()] if cache.per_process else []
        self._arguments = result, [store.root for store in (*own, *cache_folders.private_stores())]

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrived, self._arguments


def _arrived(result: Any, roots: list[str]) -> Any:
    """Return a worker's result as it is unpickled, and remember the worker's folders."""
    _of_workers.update({root: Store(root) for root in roots})
    return result


def _own() -> list[Store]:
    """Return the folders that this process reads: `cache.dir`, its private ones and the layers."""
    return [cache_folders.own_store(), *cache_folders.private_stores(), *cache_folders.layers()]


def root_of(key: str) -> str | None:
    """Return the first cache folder that has an entry under this key. Nothing is checked."""
    return next((store.root for store in (*_own(), *_of_workers.copy().values()) if store.manifest_names(key)), None)


def binary(key: str, kernel: str) -> tuple[str, bytes] | None:
    """Return the path and the checked bytes of a kernel's binary, from any tier."""
    name = kernel[:150]  # as Triton cuts it
    entry, _, folder = entries.get(entries.Address(key, f"{GROUP}{name}.json"))
    if entry is not None:
        for file in (name + suffix for suffix in _BINARIES):
            if file in entry.files:
                return f"{folder}/{file}", entry.files[file]
    return None


def unpack(key: str, files: Mapping[str, bytes]) -> list[str]:
    """Store a kernel that came inside a graph, if we lack it and it passes its checks. Return its name if so.

    It is trusted as its graph is, also if Triton made it without knobs.
    """
    check_key(key)
    for name in filter(is_kernel, files):
        try:
            if any(_has_adopted(store, key, name) for store in _own()):
                return []
            entry = Manifest(key, name, files[name]).load(lambda file, _: files[file], notes=True)
            if not entry.vouched:
                check_unvouched(entry)
        except NewerFormat as error:
            log.info("passing over the kernel %s in a graph of Inductor's: %s", key, error)
        except Damaged as damage:
            warn_once(f"cache-damaged:{key}", f"Passing over a damaged kernel in a graph of Inductor's: {damage}.")
        else:
            if entry.origin == STOCK:
                entry.origin = UNCONFIRMED
            entries.put(entry, made_here=False)
            return [name.removeprefix(GROUP).removesuffix(".json")]
    return []


def _has_adopted(store: Store, key: str, name: str) -> bool:
    """Return whether the folder has this kernel, other than as stock Triton stored it."""
    with suppress(Damaged, OSError):
        manifest = store.manifest(key, name)
        return manifest is not None and manifest.origin != STOCK
    return False
