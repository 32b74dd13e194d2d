"""Tells `knobs.backends.why` of each kernel that the cache does not answer. A hit loads none of that."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from knobs.backends.bridge.conditions import compiling
from knobs.backends.bridge.patching import Patches
from knobs.namespaces import cache, compilation

if TYPE_CHECKING:
    from knobs.backends.cache.misses import Miss
    from knobs.backends.why.missing import Compile

_MISSES = "knobs.backends.cache.misses"


class _Call:
    """One `triton.compile`. It also stands in for that call's cache manager, to see a miss whatever the manager."""

    __slots__ = ("arguments", "compile", "digest", "manager")

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments
        self.compile: Compile | None = None
        self.digest = ""
        self.manager: Any = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.manager, name)

    def begin(self) -> Compile:
        from knobs.backends.why.missing import Compile

        src, target, options = self.arguments
        target = target or sys.modules["triton.runtime.driver"].driver.active.get_current_target()
        conditions = compiling.get()
        self.compile = Compile(src, target, options, conditions.ingredients if conditions else {})
        return self.compile

    def get_group(self, filename: str) -> Any:
        self.compile = None
        group = self.manager.get_group(filename)
        if not group:
            if self.compile is None and cache.on_miss != "compile":  # Our own manager would have told us.
                self.begin().missed(self._miss(filename))
        elif (compilation.always_compile or getattr(compiling.get(), "forced", False)) and hasattr(self, "abort"):
            self.begin().forced(self._miss(filename))
        return group

    def _miss(self, filename: str) -> Miss:
        from knobs.backends.cache import key_of, misses

        return misses.Miss(key_of(self.digest), filename, misses.ABSENT)


_current: ContextVar[_Call | None] = ContextVar("knobs.why", default=None)


def apply(patches: Patches) -> None:
    compiler = sys.modules["triton.compiler.compiler"]

    def watched(key: str, stock: Callable[[str], Any] = compiler.get_cache_manager) -> Any:
        if (call := _current.get()) is None:
            return stock(key)
        call.digest, call.manager = key, stock(key)
        return call

    patches.set(compiler, "get_cache_manager", watched)
    patches.wrap(compiler, "compile", _compile, params=("src", "target", "options"))
    patches.when_imported(_MISSES, _listen)


def _listen(patches: Patches) -> None:
    def missed(miss: Miss) -> None:
        if (call := _current.get()) is not None and call.compile is None:
            call.begin().missed(miss)

    listeners = sys.modules[_MISSES].listeners
    listeners.append(missed)
    patches.on_undo(lambda: listeners.remove(missed))


def _compile(stock: Callable[..., Any]) -> Callable[..., Any]:
    def compile(src: Any, target: Any = None, options: Any = None, *args: Any, **kwargs: Any) -> Any:
        call, kernel = _Call(src, target, options), None
        token = _current.set(call)
        try:
            kernel = stock(src, target, options, *args, **kwargs)
        finally:
            _current.reset(token)
            if call.compile is not None:
                call.compile.end(kernel is not None)
        return kernel

    return compile
