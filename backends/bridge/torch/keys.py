"""Carries the knobs through `torch.compile`.

Inductor keeps graphs and kernels in caches of its own, in front of Triton's, and compiles in worker processes that
know only the environment that they started with.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

from knobs.backends import start_dir
from knobs.backends.bridge import status
from knobs.backends.bridge.patching import Patches
from knobs.backends.disk import files
from knobs.backends.kernels.identity import digest
from knobs.backends.kernels.key import Key, Use
from knobs.backends.kernels.snapshot import Snapshot, chosen_by_inductor
from knobs.core import environ, state, transfer
from knobs.core.pinning import Pin
from knobs.namespaces import runtime

_COMPILING_JOBS = ("_worker_compile_triton", "_run_in_child_subprocess")


def apply(patches: Patches) -> None:
    patches.when_imported("torch._inductor.codecache", _graph_keys)
    patches.when_imported("torch._inductor.codecache", _outer_keys)
    patches.when_imported("torch._inductor.codegen.triton", _kernel_keys)
    patches.when_imported("torch._functorch._aot_autograd.autograd_cache", _late_backward)
    patches.when_imported("torch._inductor.async_compile", _workers)
    patches.when_imported("torch._inductor.async_compile", _threads)
    patches.when_imported("torch._inductor.autotune_process", _tuning_workers)


def _salt() -> str:
    """Empty while every knob is at its default, so that Inductor's keys stay its own."""
    gpu = "hip" if sys.modules["torch"].version.hip else "cuda"
    snapshot = Snapshot("cpu" if runtime.backend == "cpu" else gpu)
    if snapshot.forcing:
        return os.urandom(8).hex()
    items = Key(snapshot).select(Use.GRAPH)
    knobs = sorted((item for item in items if item.layer), key=lambda item: item.name)
    return ",".join(map(str, [*knobs, *(item for item in items if not item.layer)]))


def unsalted_system() -> dict[str, Any]:
    """Inductor's own description of the device and of Triton."""
    get_system = import_module("torch._inductor.codecache").CacheBase.get_system
    return getattr(get_system, "unsalted", get_system)()  # type: ignore[no-any-return]


def is_open_to_others(*paths: str) -> bool:
    """Whether other users can write to Inductor's folder, or to these paths in it. Nothing is copied from there."""
    root = environ.getenv("TORCHINDUCTOR_CACHE_DIR")
    root = root or import_module("torch._inductor.runtime.cache_dir_utils").default_cache_dir()
    return files.others_can_write(os.path.abspath(root), *paths)


def target() -> str:
    """As in "sm90 (NVIDIA H100)", since Inductor keys on the model. It asks the driver, which a worker must not."""
    torch, model = sys.modules["torch"], unsalted_system().get("device", {}).get("name")
    if not model or runtime.backend == "cpu":
        return "cpu"
    if torch.version.hip:
        return f"{model.partition(':')[0]} ({model})"
    return "sm{}{} ({})".format(*torch.cuda.get_device_capability(), model)


def _graph_keys(patches: Patches) -> None:
    def salted(stock: Callable[..., None]) -> Callable[..., None]:
        def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
            stock(self, *args, **kwargs)
            if salt := _salt():
                self.triton_knobs, self.system_info = salt, unsalted_system()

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


def _outer_keys(patches: Patches) -> None:
    """vLLM and SGLang keep graphs under keys of their own, of which this description of the machine is a part."""

    def salted(stock: Any) -> Callable[[], dict[str, Any]]:
        def get_system() -> dict[str, Any]:
            system: dict[str, Any] = stock()
            if not (salt := _salt()):
                return system
            return {**system, "triton_knobs": salt, "hash": digest(system["hash"] + salt, len(system["hash"]))}

        vars(get_system).update(cache_clear=stock.cache_clear, cache_info=stock.cache_info, unsalted=stock)
        return get_system

    patches.wrap(sys.modules["torch._inductor.codecache"].CacheBase, "get_system", salted)


def _late_backward(patches: Patches) -> None:
    """AOTAutograd takes one key at the forward. It compiles the backward at its first use, and then saves both."""
    salts: dict[str, str] = {}

    def noting(stock: Callable[..., Any]) -> Callable[..., Any]:
        def autograd_cache_key(*args: Any, **kwargs: Any) -> Any:
            found = stock(*args, **kwargs)
            salts[found[0]] = _salt()
            return found

        return autograd_cache_key

    def if_unchanged(stock: Callable[..., None]) -> Callable[..., None]:
        def save(key: str, *args: Any, **kwargs: Any) -> None:
            if key not in salts or salts[key] == _salt():
                stock(key, *args, **kwargs)

        return save

    module = sys.modules["torch._functorch._aot_autograd.autograd_cache"]
    patches.wrap(module, "autograd_cache_key", noting)
    patches.wrap(module.AOTAutogradCache, "save", if_unchanged, params=("key",))


def _as_asked() -> Callable[..., Any]:
    """Runs a job, in a worker, with the knobs that this thread has now."""
    texts = transfer.variables() | {start_dir.VARIABLE: start_dir.if_moved()}
    return functools.partial(run_as_parent_would, os.getpid(), texts, status.installed)


def _workers(patches: Patches) -> None:
    def carrying(stock: Callable[..., Any]) -> Callable[..., Any]:
        def submit(self: Any, job: Any, /, *args: Any, **kwargs: Any) -> Any:
            if getattr(job, "__name__", None) in _COMPILING_JOBS:
                work, variables, *more = args
                # The job begins by applying these, and the environment may not say what the knobs do.
                texts = transfer.variables()
                variables = {name: text for name in variables if (text := texts.get(name, variables[name])) is not None}
                return stock(self, functools.partial(_as_asked(), telling_where, job), work, variables, *more, **kwargs)
            return stock(self, job, *args, **kwargs)

        return submit

    module = sys.modules["torch._inductor.async_compile"]
    patches.wrap(module.SubprocPool, "submit", carrying)
    if hasattr(module, "TrackedProcessPoolExecutor"):
        patches.wrap(module.TrackedProcessPoolExecutor, "submit", carrying)


def _threads(patches: Patches) -> None:
    """Inductor has several pools of threads, some made for one use. Its jobs get the knobs of the thread that asks."""

    def carrying(stock: Callable[..., Any]) -> Callable[..., Any]:
        def submit(self: Any, job: Any, /, *args: Any, **kwargs: Any) -> Any:
            inner = job.args[3] if getattr(job, "func", None) is run_as_parent_would else getattr(job, "func", job)
            if str(getattr(inner, "__module__", "")).startswith("torch._inductor"):
                job = functools.partial(_run_with, state.local_writes.get(), Pin(), job)
            return stock(self, job, *args, **kwargs)

        return submit

    patches.wrap(import_module("concurrent.futures").ThreadPoolExecutor, "submit", carrying)


def _run_with(local: Any, pin: Pin, job: Any, /, *args: Any, **kwargs: Any) -> Any:
    token = state.local_writes.set(local)
    try:
        with pin:
            return job(*args, **kwargs)
    finally:
        state.local_writes.reset(token)


def _tuning_workers(patches: Patches) -> None:
    """Those of `autotune_in_subproc`, which helper threads feed, and those of `pipeline_max_autotune_gemm`."""

    def noting(stock: Callable[..., Any]) -> Callable[..., Any]:
        def benchmark(self: Any, *args: Any, **kwargs: Any) -> Any:
            as_asked = _as_asked()
            for process in self.processes:
                process.knobs_as_asked = as_asked
            return stock(self, *args, **kwargs)

        return benchmark

    def carrying(stock: Callable[..., Any]) -> Callable[..., Any]:
        def put(self: Any, job: Any, /, *args: Any, **kwargs: Any) -> Any:
            as_asked = vars(self).get("knobs_as_asked") or _as_asked()
            return stock(self, job and functools.partial(as_asked, job), *args, **kwargs)

        return put

    module = sys.modules["torch._inductor.autotune_process"]
    patches.wrap(module.TuningProcessPool, "benchmark", noting)
    patches.wrap(module.TuningProcess, "put", carrying, params=("req",))
    if hasattr(module, "AutotuneProcessPool"):
        patches.wrap(module.AutotuneProcessPool, "submit", carrying, params=("fn",))


def run_as_parent_would(
    parent: int, texts: dict[str, str | None], installed: bool, job: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Runs in a worker, one job at a time. In a thread of the parent, `_threads` has seen to the knobs."""
    if os.getpid() == parent:
        return job(*args, **kwargs)
    transfer.take_over(texts, chosen_by_inductor)
    if installed != status.installed:
        getattr(sys.modules["knobs"], "install" if installed else "uninstall")()
    return job(*args, **kwargs)


def telling_where(job: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Runs in a worker. The parent must find its kernels, also in a folder that is this process's alone."""
    result = job(*args, **kwargs)
    if not status.installed:
        return result
    from knobs.backends.inductor.kernels import FromWorker

    return FromWorker(result)
