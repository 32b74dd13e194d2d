"""`compilation.dump_ir` also writes to a folder that is named by kernel and variant."""

from __future__ import annotations

from typing import Any

from knobs.backends.bridge.patching import Patches
from knobs.backends.kernels.compiling import current


def apply(patches: Patches) -> None:
    from triton.compiler import compiler

    factory = compiler.get_dump_manager

    def get_dump_manager(key: str) -> Any:
        from knobs.backends.variants.dumps import AlsoByName

        call = current.get()
        return factory(key) if call is None else AlsoByName(factory(key), call)

    patches.set(compiler, "get_dump_manager", get_dump_manager)
