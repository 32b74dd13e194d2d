"""The one wrapper of `triton.compile`: it takes the snapshot, puts it in the key, and tells the listeners."""

from __future__ import annotations

import contextlib
import contextvars
import os
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any

from knobs.backends import log
from knobs.backends.bridge.native import Watch, beyond_this_process
from knobs.backends.bridge.patching import Patches, listeners
from knobs.backends.kernels import named_files
from knobs.backends.kernels.compiling import Compile, Delivered, current, interposed
from knobs.backends.kernels.snapshot import Snapshot
from knobs.core import environ, registry, rules
from knobs.core.errors import warn_once
from knobs.core.pinning import Pin
from knobs.core.slots import Slot
from knobs.namespaces import compilation, release, runtime

_ATTEMPTS = 3

_known: set[str] = set()  # the variables of the knobs that this Triton has
_read_by_cpp: set[str] = set()


class _Changed(Exception):
    """The binary may not be the one that its key stands for."""


class _Watched(Compile):
    watch: Watch
    beyond_knobs: dict[str, str]  # what else we add to the key
    at_start: object


def _unpinned(call: _Watched, snapshot: Snapshot) -> object:
    """What no pin holds still: files, a hook, what reads itself, and the compile's own writes while they last."""
    return [entry[:2] for entry in snapshot.key], named_files.stamps(call), runtime.add_stages_inspection_hook


def apply(patches: Patches) -> None:
    compiler = sys.modules["triton.compiler.compiler"]
    _known.update(slot.knob.key for slot in registry.slots() if release.has(slot.knob.releases))
    _read_by_cpp.update(slot.knob.key for slot in registry.slots() if slot.knob.native and slot.in_key)
    patches.wrap(compiler, "get_cache_invalidating_env_vars", lambda stock: lambda: _keyed(_with_hidden(stock())))
    patches.set(compiler, "get_cache_manager", _proxying(compiler.get_cache_manager))
    patches.wrap(compiler, "compile", _compile, params=("src", "target", "options"))
    if module := sys.modules.get("triton.runtime._async_compile"):
        patches.wrap(module.AsyncCompileMode, "submit", _submit, params=("key", "compile_fn"))


def _compile(stock: Callable[..., Any]) -> Callable[..., Any]:
    keys_the_hook = "add_stages_inspection_hook" in stock.__code__.co_names

    def compile(src: Any, target: Any = None, options: Any = None, _env_vars: Any = None, **more: Any) -> Any:
        if target is None:
            target = sys.modules["triton.runtime.driver"].driver.active.get_current_target()
        call, kernel, name = _Watched(src, target, options), None, getattr(src, "name", None)
        token = current.set(call)
        try:
            call.listeners = [listener(call) for listener in listeners]
            for attempt in range(_ATTEMPTS + 1):
                if attempt == _ATTEMPTS:
                    _give_up_on_the_cache(call)
                with contextlib.suppress(_Changed), rules.applied(name), Watch(call) as call.watch, Pin():
                    call.snapshot = Snapshot(getattr(target, "backend", None))
                    call.needs_a_worker = beyond_this_process(call.snapshot.backend)
                    call.beyond_knobs = _beyond_knobs(call, keys_the_hook)
                    call.at_start, implied = _unpinned(call, call.snapshot), call.snapshot.options()
                    if _env_vars is not None:
                        more["_env_vars"] = _keyed(_env_vars)
                    return (kernel := stock(src, target, implied | (options or {}) if implied else options, **more))
        except Delivered as delivered:
            return (kernel := delivered.kernel)
        finally:
            current.reset(token)
            for clean_up in call.clean_ups:
                clean_up(kernel is None)
            for listener in call.listeners:
                listener.ended(kernel)

    return compile


def _beyond_knobs(call: Compile, keys_the_hook: bool) -> dict[str, str]:
    found = {f"KNOBS_FILES_IN_{name}": text for name, text in named_files.unkeyed(call).items()}
    if hasattr(call.src, "name") and any(entry.name == "compilation.override" for entry in call.snapshot.key):
        found["TRITON_KERNEL_OVERRIDE"] = named_files.override_key(call.src.name)
    if not keys_the_hook and (hook := runtime.add_stages_inspection_hook) and release.has("3.6+"):
        from knobs.backends.kernels.reads import describe

        found["KNOBS_STAGES_HOOK"] = describe(hook)
    return found


def _give_up_on_the_cache(call: Compile) -> None:
    call.salt = os.urandom(16).hex()
    warn_once(
        "unsettled",
        f"A variable that Triton's C++ reads, a file that a knob names, or a knob that the compile sets itself changed "
        f"during each of {_ATTEMPTS} compiles of a kernel, so the cache will not serve it. Keep them still.",
    )


def _keyed(stock: Mapping[str, str]) -> dict[str, str]:
    """Triton keys variables by their text; those that we know are keyed by value, and only if it is no default."""
    call = current.get()
    ours = {_field(entry.layer.slot): entry.text for entry in (call.snapshot if call else Snapshot()).key}
    if isinstance(call, _Watched):
        ours |= call.beyond_knobs | ({"KNOBS_UNSETTLED": call.salt} if call.salt else {})
        ours = {name: text for name, text in ours.items() if text or name not in call.beyond_knobs}
    return {name: text for name, text in stock.items() if name not in _known} | ours


def _with_hidden(stock: dict[str, str]) -> dict[str, str]:
    """C code and `os.putenv` can set a variable that Triton's C++ obeys and no knob sees."""
    return stock | {f"{key}_IN_C": stock[key] for key in stock if key in _read_by_cpp and not environ.accounts_for(key)}


def _field(slot: Slot) -> str:
    """Triton makes each name in the key a field of the kernel's metadata, so it must be an identifier."""
    key = slot.knob.key
    return key if key.isidentifier() and key.isupper() and key[0] != "_" else "KNOBS_" + re.sub(r"\W", "_", slot.name)


def _proxying(factory: Callable[[str], Any]) -> Callable[[str], Any]:
    """Only the compiler's own name for the factory is replaced, so other managers within a compile stay plain."""

    def get_cache_manager(key: str) -> Any:
        call = current.get()
        return interposed(call, _Manager(factory(key), call, key)) if isinstance(call, _Watched) else factory(key)

    return get_cache_manager


class _Manager:
    """Stands for a compile's cache manager, ours or not. It takes no file that may differ from what the key says."""

    def __init__(self, manager: Any, call: _Watched, key: str) -> None:
        self._manager, self._call = manager, call
        call.hash = key
        log.debug("key %s of %s: %s", key, getattr(call.src, "name", call.src), call.snapshot)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._manager, name)

    def get_group(self, filename: str) -> Any:
        call, group = self._call, self._manager.get_group(filename)
        compiles = not group or bool(call.snapshot.forcing) or compilation.always_compile
        for listener in call.listeners:
            listener.looked_up(filename, bool(group), compiles)
        if compiles and call.needs_a_worker:
            from knobs.backends.workers.sending import insist

            insist(call, self._manager, filename)
        return group

    def put(self, *args: Any, **kwargs: Any) -> Any:
        call = self._call
        changed = _unpinned(call, Snapshot(call.snapshot.backend)) != call.at_start or call.watch.saw_a_change()
        if (changed or call.outdated) and not call.salt:
            log.info("compiling %s again: a knob or a file changed meanwhile", getattr(call.src, "name", call.src))
            call.outdated = False
            getattr(self._manager, "abort", lambda: None)()
            raise _Changed
        return self._manager.put(*args, **kwargs)


def _submit(stock: Callable[..., Any]) -> Callable[..., Any]:
    """An asynchronous compile runs later and in another thread, but with the knobs of the moment it was asked for."""

    def submit(self: Any, key: str, compile_fn: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
        if any(entry.layer.slot.knob.native for entry in Snapshot().key):  # No pin holds those: compile now.
            with contextlib.suppress(Exception):  # the executor meets the error again, and reports it
                kernel = compile_fn()
                return stock(self, key, lambda: kernel, *args, **kwargs)
        context, pin = contextvars.copy_context(), Pin()

        def pinned() -> Any:
            with pin:
                return compile_fn()

        return stock(self, key, lambda: context.run(pinned), *args, **kwargs)

    return submit
