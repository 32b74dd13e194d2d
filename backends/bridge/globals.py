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
    from knobs.backends.kernels import functions

    language = sys.modules["triton.language"]
    plain = (language.constexpr, language.dtype, bool, int, float, str, tuple)

    def read_by(function: Any) -> list[tuple[str, str]]:
        """Triton's list also has the globals of those helpers that happened to be hashed earlier."""
        _ = function.cache_key  # which makes that list
        names = {name for name, _ in function.used_global_vals} & functions.chains(function.src).keys()
        closure, scope = functions.closure_of(function.fn), function.fn.__globals__
        values = {name: closure.get(name, scope.get(name)) for name in sorted(names)}
        return [(name, repr(value)) for name, value in values.items() if isinstance(value, plain)]

    def hash(self: Any) -> str:
        digest = stock(self)
        roots = filter(functions.is_jit, [self.fn, *self.constants.values()])
        used = [read_by(each) for each in functions.reachable(roots) if not functions.is_tritons(each)]
        return hashlib.sha256(repr((digest, used)).encode()).hexdigest() if any(used) else digest

    return hash
