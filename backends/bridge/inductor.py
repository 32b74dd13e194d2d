"""Carries the knobs through `torch.compile`.

Inductor keeps graphs and kernels in caches of its own, in front of Triton's, and compiles in worker processes that
know only the environment that they started with.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from knobs.backends import bridge
from knobs.backends.bridge.conditions import Conditions
from knobs.backends.bridge.patching import Patches
from knobs.core import environ, registry, state
from knobs.core.blocks import refresh_knobs
from knobs.core.slots import Slot


def apply(patches: Patches) -> None:
    patches.when_imported("torch._inductor.codecache", _graph_keys)
    patches.when_imported("torch._inductor.codegen.triton", _kernel_keys)
    patches.when_imported("torch._inductor.async_compile", _workers)


def inductors_own(slot: Slot) -> bool:
    """Whether Inductor chose this value: at its first compile it points Triton at tools that come with torch."""
    if slot.name == "nvidia.ptxas_blackwell" and slot.top()[1] is None:
        slot = registry.find("nvidia.ptxas")  # which it follows
    if "torch" not in sys.modules or slot.name not in ("nvidia.ptxas", "nvidia.libdevice_path"):
        return False
    layers = list(slot.layers())
    if len(layers) != 1:  # Inductor also assigns what the user's own variable says, which then stands in two.
        return False
    origin, write = layers[0]
    folder = sys.modules["torch"].__path__[0] + os.sep
    return write.where.startswith(folder) or str(slot.setting(origin, write)).startswith(folder)


def _salt() -> str:
    """Empty while every knob is at its default, so that Inductor's keys stay its own."""
    conditions = Conditions()
    if conditions.forced:
        return os.urandom(8).hex()
    chosen = {slot.name: text for slot, text in conditions.ingredients.items() if not inductors_own(slot)}
    return ",".join(f"{name}={text}" for name, text in sorted(chosen.items()))


def _graph_keys(patches: Patches) -> None:
    def salted(stock: Callable[..., None]) -> Callable[..., None]:
        def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
            stock(self, *args, **kwargs)
            if salt := _salt():
                self.triton_knobs = salt

        return __init__

    patches.wrap(sys.modules["torch._inductor.codecache"].FxGraphHashDetails, "__init__", salted, params=("gm",))


def _kernel_keys(patches: Patches) -> None:
    """Inductor knows a kernel by its source text, of which this dict is a part."""
    kernel = sys.modules["torch._inductor.codegen.triton"].TritonKernel
    stock = vars(kernel)["inductor_meta_common"]

    def salted(*args: Any) -> dict[str, Any]:
        meta: dict[str, Any] = stock.__func__(*args)
        return {**meta, "triton_knobs": salt} if (salt := _salt()) else meta

    patches.set(kernel, "inductor_meta_common", type(stock)(salted))


def _workers(patches: Patches) -> None:
    def carrying(stock: Callable[..., Any]) -> Callable[..., Any]:
        def submit(self: Any, job: Any, /, *args: Any, **kwargs: Any) -> Any:
            if getattr(job, "__name__", None) == "_worker_compile_triton":
                job = functools.partial(run_as_parent_would, _texts(), bridge.installed(), job)
            return stock(self, job, *args, **kwargs)

        return submit

    module = sys.modules["torch._inductor.async_compile"]
    patches.wrap(module.SubprocPool, "submit", carrying)
    if hasattr(module, "TrackedProcessPoolExecutor"):
        patches.wrap(module.TrackedProcessPoolExecutor, "submit", carrying)


def _text(slot: Slot) -> str | None:
    """The text for a variable that gives its knob the value that it has in this thread."""
    origin, write = slot.top()
    if write is not None and origin in ("local", "assigned"):
        text = slot.knob.to_env(write.value)
        return text and text[0]
    return os.fsdecode(write.text) if write is not None and write.text else None


def _texts() -> dict[str, str | None]:
    return {slot.knob.key: _text(slot) for slot in registry.slots() if slot.key}


def run_as_parent_would(texts: dict[str, str | None], installed: bool, job: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Runs in a worker, one job at a time.

    The worker may have inherited a file's values or, by fork, assignments and local values, that have ended since.
    """
    state.local_writes.set(None)
    slots = {slot.knob.key: slot for slot in registry.slots()}
    with state.lock:
        for variable, text in texts.items():
            slot = slots.get(variable)
            if slot is not None:
                if text == _text(slot) or (text is None and inductors_own(slot)):
                    continue
                slot.writes = slot.files = ()
                slot.changed()
            environ.put(os.fsencode(variable), None if text is None else os.fsencode(text))
    refresh_knobs()
    if installed != bridge.installed():
        (bridge.install if installed else bridge.uninstall)()
    return job(*args, **kwargs)
