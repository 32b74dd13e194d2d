"""The code generator's share of a CPU kernel's key: a digest of the source that decides what a kernel becomes."""

from __future__ import annotations

import functools
import hashlib
from pathlib import Path

_HERE = Path(__file__).resolve().parent

# These only select, load and launch, so an edit of them leaves users' kernels warm.
_NOT_GENERATING = {"__init__", "compiler", "driver", "errors", "from_ir", "launch", "revision", "toolchain"}


@functools.cache
def generator_digest() -> str:
    files = sorted(path for pattern in ("*.py", "emit/*.py", "include/*.h") for path in _HERE.glob(pattern))
    sources = [path.read_bytes() for path in files if path.stem not in _NOT_GENERATING]
    return hashlib.sha256(b"\0".join(sources)).hexdigest()
