"""Puts the knobs in the key of each compile, and stores no binary that was made while they changed."""

from __future__ import annotations

import contextlib
import contextvars
import os
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any

from knobs.backends.bridge import memory
from knobs.backends.bridge.conditions import Conditions, compiling, watched
from knobs.backends.bridge.patching import Patches
from knobs.core import environ, registry, state
from knobs.core.errors import warn_once
from knobs.core.slots import Slot, Write
from knobs.namespaces import compilation, release, runtime

_ATTEMPTS = 3

# The options that a `@triton.jit` launch takes from a knob. A direct `triton.compile` gets them from us.
_OPTIONS = [
    holder._slot(name)
    for holder, name in (
        (runtime, "debug"),
        (compilation, "instrumentation_mode"),
        (compilation, "fpsan_homomorphic_casts"),
    )
]


class _Changed(Exception):
    """Another thread changed a knob under this compile."""


def apply(patches: Patches) -> None:
    compiler = sys.modules["triton.compiler.compiler"]
    known = {slot.knob.key for slot in registry.slots() if slot.key and release.has(slot.knob.releases)}
    read_by_cpp = {slot.knob.key for slot in registry.slots() if slot.knob.native and slot.in_key}

    def keyed(stock: Mapping[str, str]) -> dict[str, str]:
        """Triton keys variables by their text; those that we know are keyed by value, and only if it is no default."""
        conditions = compiling.get() or Conditions()
        ours = {_field(slot): text for slot, text in conditions.ingredients.items()}
        if conditions.salt:
            ours["KNOBS_UNSETTLED"] = conditions.salt
        return {name: text for name, text in stock.items() if name not in known} | ours

    def guarded(key: str, stock: Callable[[str], Any] = compiler.get_cache_manager) -> Any:
        conditions = compiling.get()
        return stock(key) if conditions is None or conditions.salt else _Guarded(stock(key), conditions)

    def with_hidden(stock: dict[str, str]) -> dict[str, str]:
        """C code and `os.putenv` can set a variable that Triton's C++ obeys and no knob sees."""
        hidden = [key for key in stock if key in read_by_cpp and not environ.accounts_for(key)]
        return stock | {f"{key}_IN_C": stock[key] for key in hidden}

    patches.wrap(compiler, "get_cache_invalidating_env_vars", lambda stock: lambda: keyed(with_hidden(stock())))
    patches.set(compiler, "get_cache_manager", guarded)
    patches.wrap(compiler, "compile", lambda stock: _compile(stock, keyed), params=("src", "target", "options"))
    if module := sys.modules.get("triton.runtime._async_compile"):
        patches.wrap(module.AsyncCompileMode, "submit", _submit, params=("key", "compile_fn"))


def _field(slot: Slot) -> str:
    """Triton makes each name in the key a field of the kernel's metadata, so it must be an identifier."""
    key = slot.knob.key
    return key if key.isidentifier() and key.isupper() and key[0] != "_" else "KNOBS_" + re.sub(r"\W", "_", slot.name)


def _compile(stock: Callable[..., Any], keyed: Callable[[Mapping[str, str]], dict[str, str]]) -> Callable[..., Any]:
    driver = sys.modules["triton.runtime.driver"].driver

    def compile(src: Any, target: Any = None, options: Any = None, _env_vars: Any = None, **more: Any) -> Any:
        if target is None:
            target = driver.active.get_current_target()
        attempt = 0
        while True:
            conditions = Conditions(getattr(target, "backend", None))
            attempt += 1
            if attempt > _ATTEMPTS:  # The knobs will not hold still: use a key that is never asked for again.
                conditions.salt = conditions.identity = os.urandom(16).hex()
                warn_once(
                    "unsettled",
                    f"The knobs changed during each of {_ATTEMPTS} compiles of a kernel, so the cache will not serve "
                    "it. Where threads need different values, use local() in place of scope() or an assignment.",
                )
            implied = {slot.knob.name: slot.read() for slot in _OPTIONS if slot in conditions.ingredients}
            token, tally = compiling.set(conditions), state.own_writes.set(conditions.own_writes)
            try:
                if _env_vars is not None:
                    more["_env_vars"] = keyed(_env_vars)
                kernel = stock(src, target, {**implied, **(options or {})} if implied else options, **more)
            except _Changed:
                continue
            finally:
                compiling.reset(token)
                state.own_writes.reset(tally)
            memory.compiled(kernel, conditions)
            return kernel

    return compile


class _Guarded:
    """A cache manager that takes no file once the knobs differ from those in its key."""

    def __init__(self, manager: Any, conditions: Conditions) -> None:
        self._manager = manager
        self._conditions = conditions

    def __getattr__(self, name: str) -> Any:
        return getattr(self._manager, name)

    def put(self, *args: Any, **kwargs: Any) -> Any:
        if not self._conditions.still_hold():
            getattr(self._manager, "abort", lambda: None)()
            raise _Changed
        return self._manager.put(*args, **kwargs)


def _submit(stock: Callable[..., Any]) -> Callable[..., Any]:
    """An asynchronous compile runs later and in another thread, but with the knobs of the moment it was asked for."""

    def submit(self: Any, key: str, compile_fn: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
        context = contextvars.copy_context()
        if any(slot.knob.native for slot in Conditions().ingredients):  # Those cannot travel: compile now.
            with contextlib.suppress(Exception):  # the executor meets the error again, and reports it
                kernel = compile_fn()
                return stock(self, key, lambda: kernel, *args, **kwargs)
        context.run(_pin)
        return stock(self, key, lambda: context.run(compile_fn), *args, **kwargs)

    return submit


def _pin() -> None:
    """Give this context local copies of the knobs that a compile depends on, and of all that are assigned."""
    block = state.Block(None, ())
    for slot in {*watched(), *(slot for slot in registry.slots() if slot.writes and slot.key)}:
        if slot.knob.local and not slot.knob.reads_itself:
            slot.commit_local(Write(slot.setting(*slot.top()), "an asynchronous compile"), block)
