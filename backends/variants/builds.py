"""Tells which build of Triton made a kernel or a tuning result. Each serves only that build."""

from __future__ import annotations

import functools
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import NamedTuple

from knobs.backends.cache.entry import GROUP, MAX_MANIFEST_SIZE, Damaged, parse_json
from knobs.backends.cache.local.store import Store
from knobs.backends.kernels.identity import triton_build
from knobs.backends.why.nearest import NOTE
from knobs.core.errors import KnobValueError
from knobs.namespaces import release

INSTALLED = "installed"


class Build(NamedTuple):
    """One build of Triton: its version, and the start of the digest of its files."""

    version: str
    digest: str = ""
    """Empty for an entry that stock Triton wrote, which tells only the version."""

    @classmethod
    def parse(cls, text: str) -> Build:
        """Parse `3.9.0 (build DIGEST)`, as a kernel's note has it, or `3.9.0 DIGEST`, as a tuning result has."""
        version, _, rest = text.partition(" ")
        return cls(version.partition("+")[0], rest.removeprefix("(build ")[:12])

    def __str__(self) -> str:
        return f"{self.version} (build {self.digest})" if self.digest else self.version

    def is_installed(self) -> bool:
        """Return whether this is the installed Triton. Without a digest, only the version is compared."""
        same_version = self.version == Build.parse(release.full_version() or "").version
        return same_version and (not self.digest or self == _installed())

    def is_among(self, names: Sequence[str]) -> bool:
        """Return whether a name fits this build: `installed`, a version such as 3.6 or 3.6.0, or a digest's start."""
        return any(
            self.is_installed()
            if name == INSTALLED
            else f"{self.version}.".startswith(f"{name}.") or (len(name) > 3 and self.digest.startswith(name))
            for name in names
        )


@functools.cache
def _installed() -> Build:
    return Build.parse(triton_build())


def of_kernel(store: Store, key: str, kernel: str) -> Build | None:
    """Return the build that made a kernel's entry, or `None` if that cannot be read."""
    name = f"{kernel}.json"
    with suppress(Damaged, OSError, LookupError, TypeError):
        return Build.parse(str(parse_json(store.notes(key, GROUP + name)[NOTE], NOTE)["system"]["triton"]))
    with suppress(Damaged, OSError, LookupError):
        return Build.parse(str(parse_json(store.read(key, name, MAX_MANIFEST_SIZE), name)["triton_version"]))
    return None


def checked_names(texts: Sequence[str], present: Collection[Build]) -> list[str]:
    """Return the builds' names in their plain form. Refuse one that fits none of those that are `present`.

    A typo must not select nothing, or prune all.
    """
    names = [re.sub(r"^v|\+.*", "", text.strip().lower()) for text in texts]
    for text, name in zip(texts, names, strict=True):
        if name == INSTALLED and release.full_version() is None:
            raise KnobValueError("No Triton is installed. Name a version, such as 3.6.0, in place of 'installed'.")
        if name != INSTALLED and not any(build.is_among([name]) for build in present):
            there = ", ".join(map(str, sorted(present))) or "none"
            raise KnobValueError(
                f"{text!r} names no Triton that the cache has kernels of. It has: {there}. "
                "Name a version, the start of a build's digest, or 'installed'."
            )
    return names
