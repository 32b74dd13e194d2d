"""Makes `knobs.cache = knobs.cache.copy()` work, with which tests written for `triton.knobs` get a clean namespace.

Much holds on to the namespace itself, so it stays. It takes the copy's values in a scope, which ends when the original
is put back.
"""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

from knobs.core.blocks import Scope

_open: dict[str, list[Scope]] = {}


class _Package(ModuleType):
    def __setattr__(self, name: str, value: Any) -> None:
        original: Any = getattr(self, name, None)
        if not hasattr(original, "_declared") or type(value) is not type(original):
            super().__setattr__(name, value)
        elif value is not original:
            settings, scope = value._settings(), original.scope()
            scope.__enter__()
            _open.setdefault(name, []).append(scope)
            original.reset()._take(settings)
        elif _open.get(name):
            _open[name].pop().__exit__()


def expect() -> None:
    """Watch the package's attributes, which only a module's class can. That slows them, so it waits for a copy."""
    sys.modules["knobs"].__class__ = _Package
