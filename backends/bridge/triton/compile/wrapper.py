"""Wraps `triton.compile`: makes the key, looks in the cache, and tells the listeners."""

from __future__ import annotations

import contextlib
import contextvars
import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from knobs.backends import log
from knobs.backends.adapters import triton
from knobs.backends.bridge.patching import Group
from knobs.backends.bridge.replacing import Changes, listeners
from knobs.backends.bridge.triton.settings.native import Watch, beyond_this_process
from knobs.backends.kernels import front_end, named_files
from knobs.backends.kernels.compiling import Compile, Delivered, LeftToTheLaunch, NotCached, Reach, current
from knobs.backends.kernels.in_memory import outdated
from knobs.backends.kernels.key import Key, Use, stages_hook
from knobs.backends.kernels.snapshot import Snapshot
from knobs.backends.kernels.source_key import SourceKey, TextKey
from knobs.backends.kernels.sources import among_threads
from knobs.core import environ, registry, rules, state
from knobs.core.errors import warn_once
from knobs.core.frozen_knobs import FrozenKnobs
from knobs.namespaces import compilation, release

_ATTEMPTS = 3

_known: set[str] = set()  # the variables of the knobs that this Triton has
_read_by_cpp: set[str] = set()


class _Changed(Exception):
    """The signal to start a compile again, since its binary may not be the one that its key stands for."""


class _Watched(Compile):
    """A compile that notices if something in its key changes while it runs."""

    watch: Watch
    at_start: object


def _unfrozen_state(call: _Watched, key: Key) -> object:
    """Return what `FrozenKnobs` cannot hold: files, code, knobs that read themselves, and the compile's writes."""
    code = [stages_hook(), *map(id, key.replaced_stages.values())]
    return [entry[:2] for entry in key.snapshot.key], named_files.stamps(key.snapshot, call.options or {}), code


group = Group("compile", lost="a changed knob may return a binary that was compiled before the change")
parsing = Group("parsing", lost="on some Pythons, kernels that compile in threads may fail with a SystemError")

parsing.replace("triton.runtime.jit:JITCallable.parse", when=triton.hashes_globals)(among_threads)
parsing.replace("triton.runtime.jit:JITFunction.parse", when=lambda: not triton.hashes_globals())(among_threads)


@group.setup
def _list_the_variables(changes: Changes) -> None:
    """Note which variables belong to knobs, and which of those C++ reads for a compile."""
    _known.update(slot.knob.key for slot in registry.slots() if release.has(slot.knob.releases))
    _read_by_cpp.update(slot.knob.key for slot in registry.slots() if slot.knob.native and slot.in_key)


@group.wrap("triton.compiler.compiler:get_cache_invalidating_env_vars")
def _variables_for_the_key(original: Callable[[], dict[str, str]]) -> dict[str, str]:
    """Return the variables for Triton's key, with the knobs in place of their own variables."""
    return _keyed(_with_hidden(original))


@group.replace("triton.compiler.compiler:compile", ["src", "target", "options"])
def _compile(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Return the replacement for `triton.compile`, which takes our key and tells the listeners.

    A compile whose inputs change meanwhile starts again. After `_ATTEMPTS` such changes it gets a random key.
    """

    def compile(src: triton.Source, target: Any = None, options: Any = None, _env_vars: Any = None, **more: Any) -> Any:
        if target is None:
            target = triton.current_target()
        call, kernel, name = _Watched(src, target, options), None, getattr(src, "name", None)
        token = current.set(call)
        try:
            call.listeners = [listener(call) for listener in listeners]
            for attempt in range(_ATTEMPTS + 1):  # It begins again if something in its key changes meanwhile.
                if attempt == _ATTEMPTS:
                    _give_up_on_the_cache(call)
                with contextlib.suppress(_Changed), rules.applied(name), Watch(call) as call.watch, FrozenKnobs():
                    _take_the_key(call)
                    if _env_vars is not None:
                        more["_env_vars"] = _keyed(_env_vars)
                    for source in _sources_to_try(call):
                        try:
                            kernel = stock(source, target, _options_of(call), **more)
                        except NotCached:
                            continue
                        except Delivered as delivered:
                            kernel = delivered.kernel
                        kernel = _for_the_caller(call, kernel)
                        return kernel
        finally:
            current.reset(token)
            for clean_up in call.clean_ups:
                clean_up(kernel is None)
            for listener in call.listeners:
                listener.ended(kernel)

    return compile


def _options_of(call: Compile) -> Any:
    """Return a compile's options, with those that knobs imply under the caller's own."""
    implied = call.snapshot.options()
    return implied | (call.options or {}) if implied else call.options


def _take_the_key(call: _Watched) -> None:
    """Take a snapshot of the knobs, and set the compile's key and source key from it. That may run the front end."""
    call.snapshot = Snapshot(getattr(call.target, "backend", None))
    call.key = Key(call.snapshot, getattr(call.src, "name", None), call.options)
    call.needs_a_worker = beyond_this_process(call.snapshot.backend)
    call.at_start = _unfrozen_state(call, call.key)
    call.source = _source_key(call)


def _for_the_caller(call: Compile, kernel: triton.CompiledKernel) -> Any:
    """Return the kernel that the caller gets, with the caller's own source on it. A listener may swap it."""
    if call.source is not None:
        kernel.src = call.src  # in place of its stand-in
    for listener in call.listeners:
        kernel = listener.result(kernel)
    return kernel


def _source_key(call: Compile) -> SourceKey | None:
    """Return the key of a compile's source, or `None` for a file of IR or an invalid target.

    Raises `LeftToTheLaunch` if the key was prepared under other knobs.
    """
    setup = call.setup
    if not isinstance(call.src, triton.compiler().ASTSource):
        return None
    if not triton.is_target(call.target):  # Triton says what is wrong.
        return None
    if front_end.is_text(call.src):
        return TextKey(call.src)
    if setup.source is None:
        runs = None if setup.shared_runs is None else setup.shared_runs.setdefault(str(call.snapshot), {})
        return SourceKey(call.src, call.target, _options_of(call), runs)
    if setup.knobs != str(call.snapshot):
        raise LeftToTheLaunch
    return setup.source


def _sources_to_try(call: _Watched) -> Iterator[Any]:
    """Yield the sources to give to Triton's `compile`, until that returns. All but the last only look in the cache."""
    source, only_prepares = call.source, call.setup.shared_runs is not None
    if source is None:
        yield call.src
        return
    if only_prepares or (source.may_have_former_hashes and not _is_forced(call)):
        call.reach = Reach.FOLDERS if only_prepares else Reach.ALL_TIERS
        call.under_former_hash = False
        yield source.stand_in(source.hash)
        key, call.under_former_hash = call.hash, True
        yield from map(source.stand_in, source.former_hashes)
        call.setup.missing(key)
    call.reach, call.under_former_hash = Reach.COMPILE, False
    if not only_prepares:
        yield source.stand_in(source.hash)
    source.output()
    if source.is_outdated() or call.watch.saw_a_change():
        (call.setup.shared_runs or {}).clear()
        raise LeftToTheLaunch
    call.setup.source, call.setup.knobs = source, str(call.snapshot)
    raise NotCached


def _is_forced(call: Compile) -> bool:
    """Return whether a knob makes Triton compile even a kernel that the cache has."""
    return bool(call.snapshot.forcing) or compilation.always_compile


def _give_up_on_the_cache(call: Compile) -> None:
    """Give the compile a random key, so that no later look-up finds it, and warn."""
    call.salt = os.urandom(16).hex()
    warn_once(
        "unsettled",
        "A variable that Triton's C++ reads, a file that a knob names, a value that the kernel reads, or a knob that "
        f"the compile sets itself changed during each of {_ATTEMPTS} compiles of a kernel, so the cache will not serve "
        "it. Keep them still.",
    )


def _keyed(stock: Mapping[str, str]) -> dict[str, str]:
    """Return the variables for Triton's key. A knob goes in by its value, not its text, and only off its default."""
    call = current.get()
    items = (call.key if call else Key(Snapshot())).select(Use.DISK)
    fields = {item.field: item.text for item in items}
    for item in items:
        if not item.text and item.source is None:
            del fields[item.field]
    if call is not None:
        fields |= call.setup.own_knobs | ({"KNOBS_UNSETTLED": call.salt} if call.salt else {})
    return {name: text for name, text in stock.items() if name not in _known} | fields


def _with_hidden(read_stock: Callable[[], dict[str, str]]) -> dict[str, str]:
    """Return Triton's variables, with a mark for each that C code or `os.putenv` has set, which no knob sees."""
    with state.lock:  # A front end in another thread may change one for a moment.
        stock = read_stock()
    return stock | {f"{key}_IN_C": stock[key] for key in stock if key in _read_by_cpp and not environ.accounts_for(key)}


def _proxying(factory: Callable[[str], Any]) -> Callable[[str], Any]:
    """Return a `get_cache_manager` that wraps a compile's manager in a `_Manager`.

    Only the compiler's own name for the factory is replaced, so other managers within a compile stay plain.
    """

    def get_cache_manager(key: str) -> Any:
        call = current.get()
        if not isinstance(call, _Watched):
            return factory(key)
        call.hash = key
        manager = _Manager(factory(key), call)
        return call.setup.manager(call, manager) if call.reach is Reach.COMPILE else manager

    return get_cache_manager


group.assign("triton.compiler.compiler:get_cache_manager", _proxying)


class _Manager:
    """Wraps whichever cache manager a compile has, and refuses files that may differ from what the key says."""

    def __init__(self, manager: Any, call: _Watched) -> None:
        self._manager, self._call = manager, call
        self._front_end_ran_here = call.setup.source is None
        log.debug("key %s of %s: %s", call.hash, getattr(call.src, "name", call.src), call.snapshot)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._manager, name)

    def get_group(self, filename: str) -> Any:
        """Look the kernel up, tell the listeners, and return its files' paths or `None`.

        A look-up that may not compile raises `NotCached` at a miss. A compile that needs a worker is done there, and
        ends with `Delivered`.
        """
        call, group = self._call, self._manager.get_group(filename)
        if call.reach is not Reach.COMPILE and not self._may_serve(group or {}, filename):
            raise NotCached
        compiles = not group or _is_forced(call)
        for listener in call.listeners:
            listener.looked_up(filename, bool(group), compiles)
        if compiles and call.needs_a_worker:
            from knobs.backends.workers.sending import compile_in_worker_or_raise

            compile_in_worker_or_raise(call, self, filename)
        return group

    def _may_serve(self, group: Mapping[str, str], filename: str) -> bool:
        """Return whether an entry may be served.

        The cache of knobs judges its entries itself. Another manager's entry is compared here, if its key proves
        nothing.
        """
        call = self._call
        if filename not in group or _is_forced(call):
            return False
        if call.uses_our_cache or not call.under_former_hash or call.source is None:
            return True
        try:
            stored = Path(group[filename.removesuffix("json") + "source"]).read_text(encoding="utf-8")
        except (KeyError, OSError, ValueError):
            return False
        return call.source.agrees_with(front_end.digest_of(stored))

    def put(self, *args: Any, **kwargs: Any) -> Any:
        """Store one file. If something in the key has changed meanwhile, drop all files and raise `_Changed`."""
        call = self._call
        now = _unfrozen_state(call, Key(Snapshot(call.snapshot.backend)))
        changed = now != call.at_start or call.watch.saw_a_change()
        if self._front_end_ran_here and call.source is not None:  # The first file is the front end's output.
            changed = changed or call.source.is_outdated()
            self._front_end_ran_here = False
        if (changed or call.outdated) and not call.salt:
            log.info("compiling %s again: something in its key changed meanwhile", getattr(call.src, "name", call.src))
            call.outdated = False
            getattr(self._manager, "abort", lambda: None)()
            raise _Changed
        return self._manager.put(*args, **kwargs)


@group.replace("triton.runtime._async_compile:AsyncCompileMode.submit", ["key", "compile_fn"], triton.has_async_compile)
def _submit(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Return a `submit` whose compile, later and in another thread, has the knobs of the moment it was asked for."""

    def submit(self: Any, key: str, compile_fn: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
        src = inspect.getclosurevars(compile_fn).nonlocals.get("src")
        if src is not None:
            key = f"{key} {front_end.arguments_of(src)}"  # Triton takes compiles with equal keys for one.
        if outdated.get() is not None:  # A value that it reads has changed since the last such compile.
            key += os.urandom(8).hex()
        if any(entry.source.slot.knob.native for entry in Snapshot().key):  # These cannot be frozen: compile now.
            with contextlib.suppress(Exception):  # the executor meets the error again, and reports it
                kernel = compile_fn()
                return stock(self, key, lambda: kernel, *args, **kwargs)
        context, frozen = contextvars.copy_context(), FrozenKnobs()
        outdated.set(None)

        def compile_with_frozen_knobs() -> Any:
            with frozen:
                return compile_fn()

        return stock(self, key, lambda: context.run(compile_with_frozen_knobs), *args, **kwargs)

    return submit
