"""Copies a cache folder as stock Triton would have written it."""

from __future__ import annotations

from knobs.backends.cache.entry import SINGLE, Damaged, is_kernel
from knobs.backends.cache.local import inventory
from knobs.backends.cache.local.store import STATE, Store
from knobs.backends.disk import files
from knobs.core.errors import warn


def copy_as_stock(source: str, target: str, binaries: tuple[str, ...]) -> None:
    """Copy the single files, and the kernels that have a file with a suffix in `binaries`, without notes or state."""
    original, copy = Store(source), Store(target)
    for key in inventory.keys(source):
        try:
            entries = inventory.load_all(original, key)
        except Damaged as damage:
            warn(f"Passing over the damaged cache entry {original.folder(key)}: {damage}.")
            continue
        for entry in entries:
            if entry.manifest_name.startswith(SINGLE):
                for name, data in entry.files.items():
                    copy.write(key, name, data)
            elif is_kernel(entry.manifest_name) and any(name.endswith(binaries) for name in entry.files):
                entry.notes = {}
                copy.save(entry)
    files.delete(f"{target}/{STATE}")
