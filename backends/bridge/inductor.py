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

from knobs.backends.bridge import status
from knobs.backends.bridge.patching import Patches
from knobs.backends.kernels.snapshot import Snapshot, chosen_by_inductor
from knobs.core import rules, transfer
from knobs.namespaces import runtime


def apply(patches: Patches) -> None:
    patches.when_imported("torch._inductor.codecache", _graph_keys)
    patches.when_imported("torch._inductor.codegen.triton", _kernel_keys)
    patches.when_imported("torch._inductor.async_compile", _workers)


def _salt() -> str:
    """Empty while every knob is at its default, so that Inductor's keys stay its own."""
    gpu = "hip" if sys.modules["torch"].version.hip else "cuda"
    snapshot = Snapshot("cpu" if runtime.backend == "cpu" else gpu)
    if snapshot.forcing:
        return os.urandom(8).hex()
    chosen = {entry.name: entry for entry in snapshot.entries if not chosen_by_inductor(entry.layer.slot)}
    return ",".join([*(str(chosen[name]) for name in sorted(chosen)), *rules.of_compiles()])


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
                job = functools.partial(run_as_parent_would, transfer.variables(), status.installed, job)
            return stock(self, job, *args, **kwargs)

        return submit

    module = sys.modules["torch._inductor.async_compile"]
    patches.wrap(module.SubprocPool, "submit", carrying)
    if hasattr(module, "TrackedProcessPoolExecutor"):
        patches.wrap(module.TrackedProcessPoolExecutor, "submit", carrying)


def run_as_parent_would(texts: dict[str, str | None], installed: bool, job: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Runs in a worker, one job at a time."""
    transfer.take_over(texts, chosen_by_inductor)
    if installed != status.installed:
        getattr(sys.modules["knobs"], "install" if installed else "uninstall")()
    return job(*args, **kwargs)
