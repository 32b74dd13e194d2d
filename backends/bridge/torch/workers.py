"""Gives Inductor's worker processes and threads the knobs of the thread that asks them to compile."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

from knobs.backends import bridge, start_dir
from knobs.backends.adapters import torch
from knobs.backends.bridge import status
from knobs.backends.bridge.patching import Group
from knobs.backends.kernels.snapshot import chosen_by_inductor
from knobs.backends.timeline import spans
from knobs.core import state, transfer
from knobs.core.frozen_knobs import FrozenKnobs
from knobs.namespaces import runtime

Job = Callable[..., Any]

_LOST = "Inductor's {} may compile without a changed knob"
_COMPILE, _TUNING = "torch._inductor.async_compile", "torch._inductor.autotune_process"
_COMPILING_JOBS = ("_worker_compile_triton", "_run_in_child_subprocess")

processes = Group("compile workers", lost=_LOST.format("workers"))
threads = Group("compile threads", lost=_LOST.format("threads"), after=_COMPILE)
tuning = Group("tuning workers", lost=_LOST.format("tuning processes"))


def _as_asked() -> Job:
    """Return a function that runs a job, in a worker, with the knobs that this thread has now."""
    texts = transfer.variables() | {start_dir.VARIABLE: start_dir.if_moved()}
    return functools.partial(run_as_parent_would, os.getpid(), texts, status.installed)


@processes.wrap(f"{_COMPILE}:TrackedProcessPoolExecutor.submit", when=torch.has_tracked_process_pool)
@processes.wrap(f"{_COMPILE}:SubprocPool.submit")
def _submitting_with_knobs(original: Job, pool: object, job: Job, /, *args: Any, **kwargs: Any) -> object:
    """Submit a job to a worker process. One that compiles runs there with the caller's knobs."""
    if getattr(job, "__name__", None) not in _COMPILING_JOBS:
        return original(pool, job, *args, **kwargs)
    work, variables, *more = args
    # The job begins by applying these variables, which may disagree with the knobs.
    texts = variables | transfer.variables()
    variables = {name: texts[name] for name in variables if texts[name] is not None}
    return original(pool, functools.partial(_as_asked(), telling_where, job), work, variables, *more, **kwargs)


@processes.wrap(f"{_COMPILE}:AsyncCompile.use_process_pool")
def _unless_on_the_cpu_backend(original: Callable[..., bool], *instance: object) -> bool:
    """Return whether Inductor may use its workers: never with the CPU backend.

    Inductor's workers may be older than the choice of backend, and would not know it.

    In torch 2.8 this is an ordinary method, and later a class method.
    """
    return runtime.backend != "cpu" and original(*instance)


@threads.wrap("concurrent.futures.thread:ThreadPoolExecutor.submit")
def _submitting_to_a_thread(original: Job, pool: object, job: Any, /, *args: Any, **kwargs: Any) -> object:
    """Submit a job to a thread, with the caller's knobs if it is Inductor's.

    Inductor has several pools of threads, some made for one use. So its jobs are told by their module.
    """
    inner = getattr(job, "func", job)
    if inner is run_as_parent_would:
        inner = job.args[3]
    if str(getattr(inner, "__module__", "")).startswith("torch._inductor"):
        job = functools.partial(_run_with, state.local_writes.get(), FrozenKnobs(), job)
    return original(pool, job, *args, **kwargs)


def _run_with(local: Any, frozen: FrozenKnobs, job: Job, /, *args: Any, **kwargs: Any) -> object:
    """Run a job in this thread, with another thread's local values and frozen knobs."""
    token = state.local_writes.set(local)
    try:
        with frozen:
            return job(*args, **kwargs)
    finally:
        state.local_writes.reset(token)


@tuning.wrap(f"{_TUNING}:AutotuneProcessPool.submit", ["fn"], torch.has_pipelined_tuning_pool)
@tuning.wrap(f"{_TUNING}:TuningProcess.put", ["req"])
def _sending_with_knobs(original: Job, process: object, job: Job | None, /, *args: Any, **kwargs: Any) -> object:
    """Send a job to a tuning process, with the caller's knobs.

    This serves `autotune_in_subproc`, whose helper threads have the knobs, and `pipeline_max_autotune_gemm`.
    """
    return original(process, job and functools.partial(_as_asked(), job), *args, **kwargs)


def run_as_parent_would(
    parent: int, texts: dict[str, str | None], installed: bool, job: Job, /, *args: Any, **kwargs: Any
) -> object:
    """Run a job in a worker, with these knobs. In a thread of the parent, it has them already."""
    if os.getpid() != parent:
        spans.become_a_worker()
        transfer.take_over(texts, chosen_by_inductor)
        if installed != status.installed:
            (bridge.install if installed else bridge.uninstall)()
    return job(*args, **kwargs)


def telling_where(job: Job, /, *args: Any, **kwargs: Any) -> object:
    """Run a job in a worker, and add where its kernels are: the folder may be this process's alone."""
    result = job(*args, **kwargs)
    if not status.installed:
        return result
    from knobs.backends.inductor.kernels import FromWorker

    return FromWorker(result)
