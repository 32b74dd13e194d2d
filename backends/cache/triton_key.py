"""Finds Triton's own key, without hashing half a gigabyte in every process."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator

from knobs.backends.cache.memo import remembered

_HASHED_PACKAGES = ("compiler", "backends", "language")
_MODULE_SUFFIXES = (".py", ".pyc", ".so")


def remembered_triton_key(folder: str, version: str, compute: Callable[[], str]) -> str:
    """Return what `compute`, the stock `triton_key` of the Triton in `folder`, returns."""
    try:
        paths = [os.path.join(folder, "runtime", "cache.py"), *_modules(os.path.join(folder, "_C"))]
        for package in _HASHED_PACKAGES:
            paths += _modules(os.path.join(folder, package))
    except OSError:
        return compute()
    return remembered(f"triton_key {version}", sorted(paths), compute)


def _modules(folder: str) -> Iterator[str]:
    """Yield every module in a package and its subpackages. Links are followed: an editable install is made of them."""
    with os.scandir(folder) as listing:
        children = list(listing)
    for child in children:
        if child.name.endswith(_MODULE_SUFFIXES):
            yield child.path
        elif child.name != "__pycache__" and child.is_dir() and _is_package(child.path):
            yield from _modules(child.path)


def _is_package(folder: str) -> bool:
    return any(name.startswith("__init__.") for name in os.listdir(folder))
