"""The code generator's share of a CPU kernel's key: a digest of the source that decides what a kernel becomes."""

from __future__ import annotations

import functools
import hashlib
from pathlib import Path

_HERE = Path(__file__).resolve().parent

# These only select, load and launch, so an edit of them leaves users' kernels warm.
_NOT_GENERATING = {"__init__.py", "compiler.py", "driver.py", "errors.py", "launch.py", "revision.py", "toolchain.py"}

# Source that generates the very code of an earlier release keeps that release's digest. After an edit that changes no
# kernel, put the new `source_digest()` on the left; tests/released/test_upgrade.py compares the binaries.
_SAME_CODE_AS = {
    "3e4c3701adf2ea310ad7e8f28e3c0e07632fe51c60d5047a534116658a337f10": (
        "72e89a2d624882be9669034da2c84d811e55ba4c92873f94f411e70fc1638ac0"
    ),
}


def source_digest() -> str:
    files = sorted(path for pattern in ("*.py", "emit/*.py", "include/*.h") for path in _HERE.glob(pattern))
    sources = [path.read_bytes() for path in files if path.name not in _NOT_GENERATING]
    return hashlib.sha256(b"\0".join(sources)).hexdigest()


@functools.cache
def generator_digest() -> str:
    digest = source_digest()
    return _SAME_CODE_AS.get(digest, digest)
