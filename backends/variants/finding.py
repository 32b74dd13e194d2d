"""Finds variants in cache folders: by the kernel's name, or by the start of a key."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from knobs.backends.cache.entry import GROUP, Damaged, is_kernel, key_of
from knobs.backends.cache.local import inventory
from knobs.backends.cache.local.store import Store
from knobs.backends.disk.formats import NewerFormat
from knobs.backends.variants import variant
from knobs.backends.variants.variant import Variant
from knobs.core.errors import KnobError, warn


class Listed(NamedTuple):
    """A kernel's entry that has not been read yet."""

    store: Store
    key: str
    kernel: str


def listing(stores: Sequence[Store], key: str = "") -> list[Listed]:
    """Return every kernel's entry whose key starts with `key`, from the first folder that has it.

    `key` may be in either letter case, or be the `hash` of a compiled kernel.
    """
    start = key_of(key) if re.fullmatch(r"[0-9a-f]{64}", key) else key.upper()
    found: dict[str, Listed] = {}
    for store in stores:
        for name in inventory.keys(store.root):
            if name.startswith(start) and name not in found:
                for manifest in filter(is_kernel, store.manifest_names(name)):
                    found[name] = Listed(store, name, manifest.removeprefix(GROUP).removesuffix(".json"))
    return sorted(found.values(), key=lambda each: (each.kernel, each.key))


def read_all(entries: Iterable[Listed], advance: Callable[[], object] = lambda: None) -> list[Variant]:
    """Read the variants of the entries. One that cannot be read is passed over with a warning."""
    variants = []
    for entry in entries:
        try:
            variants.append(_read(entry))
        except KnobError as error:
            warn(str(error))
        advance()
    return variants


def only(entries: Sequence[Listed], asked: str) -> Variant:
    """Return the one variant that `asked` has found. Raises `KnobError` if it has found several."""
    if len(entries) > 1:
        some = ", ".join(
            f"{each.key[: max(variant.SHORT_KEY, len(asked) + 2)]} ({each.kernel})" for each in entries[:6]
        )
        raise KnobError(
            f"{asked!r} fits {len(entries)} variants: {some}{', ...' * (len(entries) > 6)}. Name one by its key."
        )
    return _read(entries[0])


def _read(entry: Listed) -> Variant:
    """Read an entry's variant. Raises `KnobError` if it is damaged, newer or unreadable."""
    try:
        return variant.read(*entry)
    except (Damaged, NewerFormat, OSError) as error:
        raise KnobError(f"Cannot read {entry.kernel} in {entry.store.folder(entry.key)}: {error}.") from None
