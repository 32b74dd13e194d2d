"""Which Triton this is. Forks and nightly builds share version numbers, so its digest of its own files counts too."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping

from knobs.backends.adapters import triton
from knobs.namespaces import release


def digest(text: str, length: int = 12) -> str:
    """Return the first `length` hexadecimal digits of a text's SHA-256."""
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:length]


def digest_of_texts(texts: Mapping[str, str]) -> str:
    """Return a whole SHA-256 of named texts, in whatever order they come."""
    return digest(ascii(sorted(texts.items())), 64)


def triton_build() -> str:
    """Return Triton's version with a digest of its files, for a message."""
    return f"{release.full_version()} (build {digest(triton.own_key())})"
