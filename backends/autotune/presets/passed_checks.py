"""Remembers that a preset's winner has passed its check here, by an empty file beside the results.

The file's name covers all that a result depends on, and the winner. It is no result, so a new preset still counts.
"""

from __future__ import annotations

import os
from contextlib import suppress

from knobs.backends.autotune.results import store
from knobs.backends.autotune.results.model import Address, digest
from knobs.backends.disk import files

_FOLDER = "checked-presets-v1"


def has(address: Address, winner: str) -> bool:
    """Return whether this candidate has passed for this address, in the store or in one of its layers."""
    return any(os.path.isfile(_file_of(address, winner, top)) for top in store.roots())


def add(address: Address, winner: str) -> None:
    """Note that this candidate has passed. If that cannot be written, the next start checks it again."""
    with suppress(OSError):
        os.close(files.create(_file_of(address, winner, store.root()), os.O_WRONLY))


def _file_of(address: Address, winner: str, top: str) -> str:
    folder = os.path.dirname(store.file_of(address.configuration, top))
    return os.path.join(folder, _FOLDER, digest([address.digest(), winner])[:32])
