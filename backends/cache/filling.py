"""Gives `cache.dir` the entry of a kernel that is in memory, and was compiled or found under another folder."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from contextlib import suppress

from knobs.backends.adapters import triton
from knobs.backends.cache.copying import add_missing, copy_entry
from knobs.backends.cache.entry import GROUP, Entry, key_of
from knobs.backends.cache.local import cache_folders, limits


def fill(kernel: triton.CompiledKernel, stages: Mapping[str, str | bytes]) -> None:
    """Store a loaded kernel's entry in `cache.dir`, by copying it from the folder that it came from.

    `stages` is the kernel's `asm` as it was loaded. It is stored instead if that folder is gone.
    """
    key, name = key_of(kernel.hash), kernel.src.name[:150]
    path = getattr(kernel, "metadata_group", {}).get(f"{name}.json")  # Triton 3.4 does not keep it
    if path and copy_entry(key, os.path.dirname(os.path.dirname(path))):
        return
    contents = {**stages, "json": json.dumps(kernel.metadata._asdict(), default=vars)}
    files = {f"{name}.{kind}": data if isinstance(data, bytes) else data.encode() for kind, data in contents.items()}
    with suppress(OSError):  # The launch needs none of this.
        config = cache_folders.config()
        if add_missing(config, key, [Entry(key, f"{GROUP}{name}.json", files)]):
            limits.after_store(config, key)
