"""Puts in a kernel's key the values that it reads and that Triton leaves out. Without any, the key stays Triton's."""

from __future__ import annotations

import hashlib
import sys
from collections.abc import Callable
from typing import Any

from knobs.backends.bridge.patching import Patches
from knobs.backends.kernels import functions, reads


def apply(patches: Patches) -> None:
    patches.wrap(sys.modules["triton.compiler.compiler"].ASTSource, "hash", _with_values)


def _with_values(stock: Callable[[Any], str]) -> Callable[[Any], str]:
    keys_no_globals = len(functions.keyed_globals()) > 1

    def hash(self: Any) -> str:
        digest = stock(self)
        if keys_no_globals:
            roots = filter(functions.is_jit, [self.fn, *self.constants.values()])
            used = [functions.globals_of(each) for each in functions.reachable(roots) if not functions.is_tritons(each)]
            digest = hashlib.sha256(repr((digest, used)).encode()).hexdigest() if any(used) else digest
        found = reads.unkeyed_in(self)
        return reads.digest_of({**found, "": digest}) if found else digest

    return hash
