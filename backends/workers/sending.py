"""Sends the later stages of one compile to a worker, with the knobs of this thread, and stores what comes back."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import pathlib
import pickle
import sys
import warnings
from typing import Any, NoReturn

from knobs.backends import log, start_dir
from knobs.backends.adapters import triton
from knobs.backends.cache.local import cache_folders
from knobs.backends.kernels import front_end, replacements
from knobs.backends.kernels.compiling import Compile, Delivered
from knobs.backends.kernels.key import HOOK, Key, stages_hook
from knobs.backends.workers import cores, pool, worker
from knobs.backends.workers.messages import Request
from knobs.backends.workers.pool import Answer, Hung, Lost, Unavailable
from knobs.core import environ, handoff, registry, rules, transfer
from knobs.core.errors import KnobError
from knobs.namespaces import autotuning, build, cache, compilation
from knobs.namespaces.base import triton_namespace
from knobs.namespaces.protocols import CompileTimes


class CannotSend(Exception):
    """No worker can make this compile. The text says why."""


def changed_stage(key: Key) -> str | None:
    """Return how the program has changed the later stages, which then run only in this process; or `None`."""
    if stages_hook():
        return f"{HOOK} is set"
    changed = key.replaced_stages or replacements.instrumentation(key.snapshot.backend)
    return f"the program has changed {next(iter(changed))}" if changed else None


def start_workers() -> None:
    """Let the workers for this thread's knobs start now, since they will be needed."""
    pool.shared(_variables()).start()


def request_for(call: Compile) -> Request:
    """Return what a worker needs to make this compile. Raises `CannotSend`."""
    reason = changed_stage(call.key)
    if reason:
        raise CannotSend(reason)
    if build.impl is not None and call.target.backend == "cpu":
        raise CannotSend("build.impl is set, and exists only in this process")
    if not _is_data(call.options):
        raise CannotSend("one of its options is an object of the program's")
    source = call.src
    if call.source is not None:
        source = (call.source.text(), front_end.interface_of(call.src), call.source.hash)
    own = [
        item
        for item in call.key.part("knobs")
        if not isinstance(item.source and item.source.slot.holder, triton_namespace)
    ]
    own_knobs = {item.field: item.text for item in own}
    return Request(_variables(), os.getcwd(), source, call.target, call.options, own_knobs, call.hash)


def _is_data(value: Any) -> bool:
    """Return whether a worker can unpickle a value without importing one of the program's modules."""
    if type(value) in (tuple, list, dict):
        return all(map(_is_data, value.items() if isinstance(value, dict) else value))
    return type(value) in (type(None), bool, int, float, str) or isinstance(value, pathlib.PurePath)


def send(request: Request, **callbacks: Any) -> Answer:
    """Have a worker compile, and return its answer, whose result is a `Reply`.

    `callbacks` go to `Pool.call`. Raises `Lost` or `CannotSend`.
    """
    workers = pool.shared(request.variables)
    backend = request.target.backend
    call = functools.partial(workers.call, worker.compile, request, timeout=autotuning.timeout, kind=backend)
    check = callbacks.get("check", lambda: None)
    try:
        with cores.hold_a_core(check) if compilation.jobs is None else contextlib.nullcontext():
            try:
                return call(**callbacks)
            except Hung:
                raise
            except Lost as error:  # It may have been killed from outside, as when memory is short.
                log.info("compiling %s once more: %s", request.key[:12], error)
                return call(**callbacks)
    except Unavailable as error:
        raise CannotSend(str(error)) from None
    except Hung as error:
        raise Hung(f"{error} (autotuning.timeout)") from None


def variables() -> dict[str, str]:
    """Return the environment that gives a worker the knobs of this thread, and its cache."""
    fixed = {slot.knob.key: None for slot in transfer.not_for_workers()}
    folder = {
        registry.find("cache.dir").knob.key: cache_folders.own_store().root,
        start_dir.VARIABLE: start_dir.if_moved(),
    }
    decided = dict.fromkeys([handoff.VARIABLE, handoff.LOCKS_VARIABLE])  # The values say it all.
    texts = {**environ.snapshot(), **transfer.variables(), **folder, **fixed, **decided}
    return {name: text for name, text in texts.items() if text is not None}


def _variables() -> dict[str, str]:
    """Return the environment for one compile, whose rules have been applied, and which stores nothing."""
    classes = [slot.knob.key for slot in registry.slots(cache) if slot.knob.kind == "class"]  # of the program's modules
    dropped = {rules.VARIABLE, *classes}
    return {name: text for name, text in variables().items() if name not in dropped}


def replay_output(answer: Answer) -> None:
    """Print the worker's output, and issue its warnings, in this process."""
    for text, stream in ((answer.stdout, sys.stdout), (answer.stderr, sys.stderr)):
        if text:
            print(text, end="", file=stream, flush=True)
    for text, category, file, line in answer.result.warnings:
        warnings.warn_explicit(text, category, file, line, registry=_shown(file))


@functools.cache
def _shown(file: str) -> dict[Any, Any]:
    """Return the registry in which `warnings` notes what it has shown for a file."""
    return {}


def deliver(call: Compile, manager: Any, filename: str, answer: Answer) -> NoReturn:
    """End a compile that the cache did not answer with a worker's files, by raising `Delivered`."""
    reply = answer.result
    replay_output(answer)
    group = {name: manager.put(data, name) for name, data in reply.files.items()}
    manager.put_group(filename, group)
    listener = compilation.listener
    if listener:
        metadata = pickle.loads(reply.metadata)
        times = CompileTimes(*reply.times)
        listener(src=call.src, metadata=metadata, metadata_group=group, times=times, cache_hit=False)
    compiler = triton.compiler()
    src = call.src
    if isinstance(src, str):
        src = compiler.IRSource(src, compiler.ir.context(), compiler.make_backend(call.target))
    raise Delivered(compiler.CompiledKernel(src, group, call.hash))


def compile_in_worker_or_raise(call: Compile, manager: Any, filename: str) -> NoReturn:
    """Compile in a worker, with no fallback to this process.

    It always raises: `Delivered` on success, or else Triton's error or a `KnobError`.
    """
    try:
        answer = send(request_for(call))
        if answer.result.files is not None:
            deliver(call, manager, filename, answer)
        if answer.result.error:
            replay_output(answer)
            raise _unpickled(answer.result.error)
        raise CannotSend(answer.result.refusal)
    except (CannotSend, Lost) as error:
        raise KnobError(
            f"Kernel {getattr(call.src, 'name', call.src)} needs a worker process, since Triton's C++ reads "
            f"{' and '.join(call.needs_a_worker)} from the environment. It cannot be compiled there: {error}. Set "
            "the value for the whole process, with scope()."
        ) from None


def _unpickled(data: bytes) -> BaseException:
    """Return the error that `worker._pickled` packed, with its causes."""
    chain: list[BaseException] = pickle.loads(data)
    for error, cause in itertools.pairwise(chain):
        error.__cause__ = cause
    return chain[0]
