"""Says so when `compilation.override` passes over a kernel's file because that lies in the wrong folder."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from knobs.backends.bridge.patching import Patches
from knobs.backends.kernels import named_files
from knobs.backends.kernels.compiling import current
from knobs.core.digests import file_digest
from knobs.core.errors import warn_once
from knobs.namespaces import cache


def apply(patches: Patches) -> None:
    from triton.compiler import compiler

    patches.set(compiler, "get_override_manager", _checking(compiler.get_override_manager))


def _checking(factory: Callable[[str], Any]) -> Callable[[str], Any]:
    def get_override_manager(key: str) -> Any:
        manager, name = factory(key), getattr(getattr(current.get(), "src", None), "name", None)
        folder = getattr(manager, "cache_dir", None)
        if name and folder and (path := _passed_over(named_files.overrides(name), folder)):
            warn_once(
                ("override", folder, path),
                f"{path} does not override this variant of {name} (compilation.override), whose files must be "
                f"in {folder}. Move it there. That folder's name changes with the kernel's source and arguments.",
            )
        return manager

    return get_override_manager


def _passed_over(paths: list[str], folder: str) -> str | None:
    """A file that was meant to count, though only those in `folder` do."""
    if not os.path.isdir(folder) or not any(os.path.samefile(os.path.dirname(path), folder) for path in paths):
        return next(iter(paths), None)
    # A whole dump has each file twice. A second copy was edited if it is the newest of its name, and like no first.
    # One whose first has been deleted says nothing: that is how a user leaves a stage to the compiler.
    copies = os.path.join(cache.override_dir, named_files.DUMPS_BY_KERNEL, "")
    with suppress(OSError):
        firsts = {file_digest(path): os.path.basename(path) for path in paths if not path.startswith(copies)}
        newest = {os.path.basename(path): path for path in sorted(paths, key=os.path.getmtime)}
        return next((newest[name] for name in firsts.values() if file_digest(newest[name]) not in firsts), None)
    return None
