"""Sends one compile to a worker, with the knobs of this thread, and stores what comes back."""

from __future__ import annotations

import functools
import itertools
import json
import os
import pickle
import sys
import threading
import time
import types
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

from knobs.backends.cache.local import places
from knobs.backends.kernels.compiling import Compile, Delivered
from knobs.backends.kernels.values import is_library
from knobs.backends.workers import pool, worker
from knobs.backends.workers.definitions import Describer
from knobs.backends.workers.pool import Answer, Hung, Lost, Unavailable
from knobs.backends.workers.values import Encoder, Irreproducible, reference
from knobs.core import environ, handoff, registry, rules, transfer
from knobs.core.errors import KnobError
from knobs.namespaces import autotuning, build, compilation, runtime
from knobs.namespaces.protocols import CompileTimes

_PARENTS = ("cache.per_process", "cache.record", "cache.preload", "runtime.log")  # The parent sees to these.
_MANAGERS = ("cache.manager_class", "cache.remote_manager_class")  # They would import the program's modules.
_COMPILER = ("triton.compiler", "triton.language", "triton.backends.nvidia.compiler", "triton.backends.amd.compiler")

_searching = threading.Lock()  # or else all threads of a batch would, side by side
os.register_at_fork(after_in_child=_searching._at_fork_reinit)  # type: ignore[attr-defined]


class _SelfContained(Encoder):
    """Names only what a worker has loaded anyway. Importing torch, or the program's modules, takes seconds."""

    copies_modules = True

    def reference(self, value: Any) -> str | None:
        name = reference(value) or ""
        package = name.partition(":")[0].partition(".")[0]
        return name if package == "triton" or package in sys.stdlib_module_names else None


def _obstacle() -> str | None:
    """Why a worker would compile otherwise than this process, though it found the same key."""
    for name, hook in (("build.impl", build.impl), ("add_stages_inspection_hook", runtime.add_stages_inspection_hook)):
        if hook is not None:
            return f"{name} is set, and exists only in this process"
    with _searching:
        return _replacement(int(time.monotonic()))


@functools.lru_cache(1)
def _replacement(second: int) -> str | None:
    """A function of Triton's compiler that the program has replaced. The search is too slow for every candidate."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(_COMPILER) and module]
    classes = {each for module in modules for each in list(vars(module).values()) if isinstance(each, type)}
    owners: list[Any] = [*modules, *(each for each in classes if each.__module__.startswith(_COMPILER))]
    for owner in owners:
        for name, member in list(vars(owner).items()):
            function = getattr(member, "__func__", member) if isinstance(member, staticmethod | classmethod) else member
            if type(function) is types.FunctionType and _is_foreign(function) and name != "compile":
                return f"{function.__globals__['__name__']} has replaced Triton's {owner.__name__}.{name}"
    return None


def _is_foreign(function: types.FunctionType) -> bool:
    module = sys.modules.get(function.__globals__.get("__name__", ""))
    return module is not None and not is_library(module)


class Parcel:
    """A compile as a worker needs it. Making one raises `Irreproducible` if the kernel cannot travel."""

    def __init__(self, src: Any, target: Any, options: Any) -> None:
        if reason := _obstacle():
            raise Irreproducible(reason)
        self._backend = target.backend
        describer = Describer(getattr(src, "fn", None), _SelfContained)
        if not (kind := describer.encoder.reference(type(src))) or not describer.functions:
            raise Irreproducible("it is not a plain @triton.jit function")
        try:
            source_hash = src.hash()
            values = {"signature": src.signature, "constants": src.constants, "attrs": src.attrs, "options": options}
            call = {
                "class": kind,
                "name": _symbol(src),
                "target": [target.backend, target.arch, target.warp_size],
                "values": {name: describer.encoder.constant(dict(each or {})) for name, each in values.items()},
            }
            texts = json.dumps(describer.definition()), json.dumps(call)
            self._request = worker.Request(_variables(), os.getcwd(), *texts, source_hash, "")
        except Exception as error:  # A value's own code may raise anything.
            raise Irreproducible(f"it cannot be described ({type(error).__name__}: {error})") from error

    def send(self, key: str, **callbacks: Callable[[], None]) -> Answer:
        """The result is a `worker.Reply`. May raise `Lost`, and `Irreproducible` if no worker starts.

        `callbacks` are those of `Pool.call`.
        """
        workers, request = pool.shared(self._request.variables), self._request._replace(key=key)
        try:
            return workers.call(worker.compile, request, timeout=autotuning.timeout, kind=self._backend, **callbacks)
        except Unavailable as error:
            raise Irreproducible(str(error)) from None
        except Hung as error:
            raise Hung(f"{error} (autotuning.timeout)") from None


def _symbol(src: Any) -> str:
    """The kernel's name in its binary, which `@triton.jit(repr=...)` may compute."""
    constants = {src.fn.arg_names[path[0]]: value for path, value in src.constants.items() if len(path) == 1}
    return str(src.fn.repr(types.SimpleNamespace(constants=constants, signature=src.signature)))


def variables() -> dict[str, str]:
    """The environment that gives a worker the knobs of this thread, and its cache."""
    fixed = {registry.find(name).knob.key: None for name in _PARENTS}
    folder = {registry.find("cache.dir").knob.key: places.own_store().root}
    decided = dict.fromkeys([handoff.VARIABLE, handoff.LOCKS_VARIABLE])  # The values say it all.
    texts = {**environ.snapshot(), **transfer.variables(), **folder, **fixed, **decided}
    return {name: text for name, text in texts.items() if text is not None}


def _variables() -> dict[str, str]:
    """For one compile, whose rules have been applied, and which stores nothing."""
    dropped = {rules.VARIABLE, *(registry.find(name).knob.key for name in _MANAGERS)}
    return {name: text for name, text in variables().items() if name not in dropped}


def pass_on(answer: Answer) -> None:
    """Say here what the compile said there."""
    for text, stream in ((answer.stdout, sys.stdout), (answer.stderr, sys.stderr)):
        if text:
            print(text, end="", file=stream, flush=True)
    for text, category, file, line in answer.result.warnings:
        warnings.warn_explicit(text, category, file, line, registry=_shown(file))


@functools.cache
def _shown(file: str) -> dict[Any, Any]:
    return {}


def deliver(call: Compile, manager: Any, filename: str, **callbacks: Callable[[], None]) -> Answer:
    """End a compile that the cache did not answer with a worker's files. Returns only if the worker made none."""
    answer = Parcel(call.src, call.target, call.options).send(call.hash, **callbacks)
    if (reply := answer.result).files is None:
        return answer
    pass_on(answer)
    group = {name: manager.put(data, name) for name, data in reply.files.items()}
    manager.put_group(filename, group)
    if listener := compilation.listener:
        metadata, times = pickle.loads(reply.metadata), CompileTimes(*reply.times)
        listener(src=call.src, metadata=metadata, metadata_group=group, times=times, cache_hit=False)
    raise Delivered(sys.modules["triton.compiler.compiler"].CompiledKernel(call.src, group, call.hash))


def insist(call: Compile, manager: Any, filename: str) -> NoReturn:
    """`deliver`, for a compile that this process cannot do. Raises Triton's error if that is why the worker failed."""
    try:
        answer = deliver(call, manager, filename)
        if answer.result.error:
            pass_on(answer)
            raise _unpickled(answer.result.error)
        raise Irreproducible(answer.result.refusal)
    except (Irreproducible, Lost) as error:
        raise KnobError(
            f"Kernel {getattr(call.src, 'name', call.src)} needs a worker process, since Triton's C++ reads "
            f"{' and '.join(call.needs_a_worker)} from the environment. It cannot be compiled there: {error}. Set "
            "the value for the whole process, with scope()."
        ) from None


def _unpickled(data: bytes) -> BaseException:
    chain: list[BaseException] = pickle.loads(data)
    for error, cause in itertools.pairwise(chain):
        error.__cause__ = cause
    return chain[0]
