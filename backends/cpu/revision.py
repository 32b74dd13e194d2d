"""Gives the code generator's part of a CPU kernel's key."""

from __future__ import annotations

import functools
import hashlib
from pathlib import Path

_HERE = Path(__file__).resolve().parent

# These only select, load and launch, so an edit of them leaves users' kernels warm.
_NOT_GENERATING = {"__init__", "compiler", "driver", "errors", "from_ir", "launch", "revision", "toolchain"}


@functools.cache
def generator_digest() -> str:
    """Return a digest of the source files that decide what C a kernel becomes."""
    files = sorted(path for pattern in ("*.py", "emit/*.py", "include/*.h") for path in _HERE.glob(pattern))
    sources = [path.read_bytes() for path in files if path.stem not in _NOT_GENERATING]
    return hashlib.sha256(b"\0".join(sources)).hexdigest()
