"""Lets a launch use a kernel that preloading has put on the device, and keeps Triton from unloading such a kernel."""

from __future__ import annotations

from collections.abc import Callable

from knobs.backends.adapters import triton
from knobs.backends.bridge.patching import Group
from knobs.backends.bridge.replacing import Changes
from knobs.backends.timeline import spans
from knobs.backends.warm import loads

group = Group("loading", lost="kernels cannot be preloaded, and runtime.on_load has no effect")


@group.replace("triton.compiler.compiler:CompiledKernel._init_handles")
def _asking_preloading_first(original: Callable[..., None]) -> Callable[..., None]:
    """Return an `_init_handles` that borrows a preloaded copy's handles, and else loads the kernel.

    It raises `KnobError` if `runtime.on_load` forbids that load.
    """

    def _init_handles(self: triton.CompiledKernel) -> None:
        if self.module is None:
            load(self)

    @spans.around(spans.LOAD, lambda kernel: kernel.name)
    def load(self: triton.CompiledKernel) -> None:
        is_preloading = hasattr(self, "_knobs_preloaded")
        handles = {} if is_preloading else loads.handles_for(self, triton.driver().get_current_device())
        if not handles:
            return original(self)
        self._knobs_borrows = True
        for name, value in handles.items():
            setattr(self, name, value)

    return _init_handles


@group.wrap("triton.compiler.compiler:CompiledKernel.__del__", when=triton.unloads_kernels)
def _unloading_only_its_own(original: Callable[..., None], kernel: triton.CompiledKernel) -> None:
    """Unload a kernel, unless its handles are borrowed or it is for the CPU, whose driver may be gone by now."""
    is_for_the_cpu = hasattr(getattr(kernel, "metadata", None), "check_bounds")
    if not (is_for_the_cpu or hasattr(kernel, "_knobs_borrows")):
        original(kernel)


@group.setup
def _offer_preloading(changes: Changes) -> None:
    """Mark preloading as supported, and begin it whenever `cache.preload` names a record."""
    changes.set_item(vars(loads), "is_supported", True)
    changes.follow("cache.preload", loads.follow_the_knob)
