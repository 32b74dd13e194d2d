"""Says so when `compilation.override` passes over a kernel's file because that lies in the wrong folder."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from knobs.backends.bridge.patching import Patches
from knobs.backends.kernels import named_files
from knobs.backends.kernels.compiling import current
from knobs.core.errors import warn_once


def apply(patches: Patches) -> None:
    from triton.compiler import compiler

    patches.set(compiler, "get_override_manager", _checking(compiler.get_override_manager))


def _checking(factory: Callable[[str], Any]) -> Callable[[str], Any]:
    def get_override_manager(key: str) -> Any:
        manager, name = factory(key), getattr(getattr(current.get(), "src", None), "name", None)
        if name and (folder := getattr(manager, "cache_dir", None)):
            found = named_files.overrides(name)
            if found and not any(
                os.path.samefile(os.path.dirname(path), folder) for path in found if os.path.isdir(folder)
            ):
                warn_once(
                    ("override", folder),
                    f"{found[0]} does not override this variant of {name} (compilation.override), whose files must be "
                    f"in {folder}. Move it there. That folder's name changes with the kernel's source and arguments.",
                )
        return manager

    return get_override_manager
