"""Lets the front end obey a `compilation.disable_line_info` that is for one thread or kernel only.

Triton's C++ reads that variable when the front end makes its IR builder. No worker can do that for us.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from knobs.backends.bridge.patching import Patches
from knobs.core import environ, registry, state
from knobs.namespaces import compilation

_MODULE = "triton.compiler.code_generator"


def apply(patches: Patches) -> None:
    patches.when_imported(_MODULE, lambda later: later.wrap(sys.modules[_MODULE].CodeGenerator, "__init__", _obeying))


def _obeying(stock: Callable[..., None]) -> Callable[..., None]:
    slot = registry.find("compilation.disable_line_info")

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        with state.lock:  # No other thread may see the variable while it is changed.
            top = slot.top()
            if top.origin != "local" and top.pattern is None:
                return stock(self, *args, **kwargs)
            with environ.shown_briefly(slot.knob.raw_key, b"1" if compilation.disable_line_info else None):
                return stock(self, *args, **kwargs)

    return __init__
