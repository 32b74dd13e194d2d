"""Which Triton this is. Forks and nightly builds share version numbers, so its digest of its own files counts too."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from importlib import import_module
from types import ModuleType

from knobs.namespaces import release


def digest(text: str, length: int = 12) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:length]


def digest_of_texts(texts: Mapping[str, str]) -> str:
    """A whole SHA-256 of named texts, in whatever order they come."""
    return digest(ascii(sorted(texts.items())), 64)


def home_of_triton_key() -> ModuleType:
    cache = import_module("triton.runtime.cache")
    return cache if hasattr(cache, "triton_key") else import_module("triton.compiler.compiler")


def triton_key() -> str:
    """What Triton puts in every key for itself."""
    return str(home_of_triton_key().triton_key())


def triton_build() -> str:
    return f"{release.full_version()} (build {digest(triton_key())})"
