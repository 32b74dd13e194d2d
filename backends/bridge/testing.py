"""Lets tests see real compiles, and start without the kernels in memory."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from knobs.backends.bridge.patching import Patches

# Called with a kernel's name when its compile gets past every cache.
observers: list[Callable[[str], None]] = []
watching = False


def apply(patches: Patches) -> None:
    global watching
    compiler = sys.modules["triton.compiler.compiler"]
    gluon = "triton.experimental.gluon._runtime"
    for source in (compiler.ASTSource, compiler.IRSource):
        patches.wrap(source, "make_ir", _observed)
    patches.when_imported(gluon, lambda later: later.wrap(sys.modules[gluon].GluonASTSource, "make_ir", _observed))
    watching = True


def _observed(stock: Callable[..., Any]) -> Callable[..., Any]:
    def make_ir(self: Any, *args: Any, **kwargs: Any) -> Any:
        for observer in tuple(observers):
            observer(self.name)
        return stock(self, *args, **kwargs)

    return make_ir


def forget_kernels() -> None:
    """Make every `@triton.jit` function go to the cache on disk for its next launch."""
    import gc

    if (jit := sys.modules.get("triton.runtime.jit")) is None:
        return
    classes = [jit.JITFunction]
    for cls in classes:
        classes += cls.__subclasses__()
    for function in gc.get_referrers(*classes):  # Triton keeps no list of them
        if type(function) in classes:
            function.device_caches = defaultdict(function.create_binder)
