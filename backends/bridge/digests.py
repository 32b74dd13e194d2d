"""After `install()`, the digest of a large file that enters a key is remembered across processes.

This part comes first, since attaching already takes such digests.
"""

from __future__ import annotations

from knobs.backends.bridge import status
from knobs.backends.bridge.patching import Patches
from knobs.core import digests


def apply(patches: Patches) -> None:
    patches.set(digests, "hash_large_file", _hash_large_file)


def _hash_large_file(path: str) -> str:
    if not status.installed:
        return digests.hash_file(path)
    from knobs.backends.cache.memo import remembered

    return remembered("sha256", [path], lambda: digests.hash_file(path))
