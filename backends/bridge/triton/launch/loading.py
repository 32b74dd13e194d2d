"""Shows each load of a kernel onto a device to `warm/loads.py`, and keeps preloading out of graph captures."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from knobs.backends.bridge.patching import Patches
from knobs.backends.warm import loads

# torch's classes that capture a CUDA graph, by module. Neither calls the other.
_GRAPHS = {"torch.cuda.graphs": "CUDAGraph", "torch.accelerator.graphs": "Graph"}


def apply(patches: Patches) -> None:
    kernel = sys.modules["triton.compiler.compiler"].CompiledKernel
    patches.wrap(kernel, "_init_handles", _asking_first)
    preloading = patches.branch()

    def prepare() -> None:
        if not preloading.applied:
            if hasattr(kernel, "__del__"):
                preloading.wrap(kernel, "__del__", _unloading_only_its_own)
            for module, name in _GRAPHS.items():
                preloading.when_imported(module, functools.partial(_announce_captures, module, name))

    patches.append(loads.before_preloading, prepare)
    patches.follow("cache.preload", loads.follow_the_knob)


def _asking_first(stock: Callable[[Any], None]) -> Callable[[Any], None]:
    def _init_handles(self: Any) -> None:
        if self.module is not None:
            return
        if hasattr(self, "_knobs_twin"):
            return stock(self)
        device = sys.modules["triton.runtime.driver"].driver.active.get_current_device()
        if not (handles := loads.handles_for(self, device)):
            return stock(self)
        self._knobs_borrows = True
        for name, value in handles.items():
            setattr(self, name, value)

    return _init_handles


def _unloading_only_its_own(stock: Callable[[Any], None]) -> Callable[[Any], None]:
    def __del__(self: Any) -> None:
        if not hasattr(self, "_knobs_borrows"):
            stock(self)

    return __del__


def _announce_captures(module: str, name: str, patches: Patches) -> None:
    from knobs.backends.warm.preloading import devices

    def beginning(stock: Callable[..., Any]) -> Callable[..., Any]:
        def capture_begin(self: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                devices.capture_begins(self)
                return stock(self, *args, **kwargs)
            except BaseException:
                devices.capture_ended(self)
                raise

        return capture_begin

    def ending(stock: Callable[..., Any]) -> Callable[..., Any]:
        def capture_end(self: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                return stock(self, *args, **kwargs)
            finally:
                devices.capture_ended(self)

        return capture_end

    graph = getattr(sys.modules[module], name)
    patches.wrap(graph, "capture_begin", beginning)
    patches.wrap(graph, "capture_end", ending)
