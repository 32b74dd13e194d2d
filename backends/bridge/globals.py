"""Puts the values of a kernel's globals in its key. Triton 3.4 would serve the binary for an earlier value."""

from __future__ import annotations

import hashlib
import sys
from collections.abc import Callable
from typing import Any

from knobs.backends.bridge.patching import Patches
from knobs.namespaces import release


def apply(patches: Patches) -> None:
    if release.version() == (3, 4):
        patches.wrap(sys.modules["triton.compiler.compiler"].ASTSource, "hash", _with_globals)


def _with_globals(stock: Callable[[Any], str]) -> Callable[[Any], str]:
    language = sys.modules["triton.language"]
    plain = (language.constexpr, language.dtype, bool, int, float, str, tuple)

    def hash(self: Any) -> str:
        digest = stock(self)  # which also finds the globals
        used = [
            (name, repr(value))
            for (name, _), (value, scope) in getattr(self.fn, "used_global_vals", {}).items()
            if isinstance(value, plain) and not scope.get("__name__", "").startswith("triton.")
        ]
        return hashlib.sha256(repr((digest, sorted(used))).encode()).hexdigest() if used else digest

    return hash
