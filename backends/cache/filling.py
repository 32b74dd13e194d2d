"""Gives `cache.dir` the entry of a kernel that is in memory, and was compiled or found under another folder."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from knobs.backends.cache.copying import add_missing, copy_entry
from knobs.backends.cache.entry import GROUP, Entry, key_of
from knobs.backends.cache.local import limits, places


def fill(kernel: Any, stages: Mapping[str, str | bytes]) -> None:
    """`stages` is the kernel's `asm` as it was loaded. It stands in if the other folder is gone."""
    key, paths = key_of(kernel.hash), kernel.metadata_group
    name = next(name for name in paths if name.endswith(".json"))
    if copy_entry(key, os.path.dirname(os.path.dirname(paths[name]))):
        return
    contents = {**stages, "json": json.dumps(kernel.metadata._asdict(), default=vars)}
    with suppress(OSError, KeyError):  # The launch needs none of this.
        found = {each: contents[each.rpartition(".")[2]] for each in paths}
        files = {each: data if isinstance(data, bytes) else data.encode() for each, data in found.items()}
        if add_missing(config := places.config(), key, [Entry(key, GROUP + name, files)]):
            limits.after_store(config, key)
