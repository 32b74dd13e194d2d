"""Runs a function once the program has imported a module, without importing it ourselves."""

from __future__ import annotations

import sys
from _thread import get_ident

from knobs.core.lean import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_waiting: dict[_Watcher, str] = {}
_asking: set[tuple[int, str]] = set()  # Another finder may ask all the others too, and so this one again.


class _Finder:
    """Wraps the loader of each module that is waited for. There is only one such finder, since every import asks it."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        waiting = _waiting.copy()
        if not name.startswith(tuple(waiting.values())):
            return None
        question = (get_ident(), name)
        if question in _asking:
            return None
        try:
            _asking.add(question)
            return self._find(waiting, name, path, target)
        finally:
            _asking.discard(question)

    def _find(self, waiting: dict[_Watcher, str], name: str, path: Any, target: Any) -> Any:
        """Return the spec that the later finders give for an awaited module, with its loader wrapped; or else `None`.

        For a submodule of an awaited package, the watcher joins the package's running import.
        """
        for watcher in reversed(waiting):
            if name.startswith(f"{watcher.name}."):
                watcher.join()  # Another thread may have been past the finders when we came.
        finders: list[Any] = list(sys.meta_path)
        watchers = [watcher for watcher in waiting if watcher.name == name]
        if not watchers or self not in finders:
            return None
        for finder in finders[finders.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if hasattr(spec.loader, "exec_module"):
                    for watcher in watchers:
                        spec.loader = _Loader(spec.loader, watcher)
                return spec
        return None


_finder = _Finder()


class _Watcher:
    """Calls back when a module's code has run."""

    def __init__(self, name: str, callback: Callable[[], None]) -> None:
        self.name = name
        self._callbacks = [callback]  # a list, so that one thread alone can take it
        self._joined: Any = None

    def join(self) -> None:
        """Arrange to finish when an import that is already running ends, which Python marks on the module's spec.

        Waiting for it will not do: this thread may be part of that import, or hold a lock that it needs. Nor does the
        import call anything at its end, so the spec's class is changed for that while to see the mark.
        """
        spec = _running(self.name)
        if spec is None or spec is self._joined:
            return
        self._joined = spec
        usual: Any = type(spec)

        def __setattr__(spec: Any, name: str, value: Any) -> None:
            try:
                if name == "_initializing" and not value:
                    object.__setattr__(spec, "__class__", usual)
                    if sys.modules.get(self.name) is not None:
                        self.finish()
            finally:
                usual.__setattr__(spec, name, value)

        spec.__class__ = type(usual.__name__, (usual,), {"__setattr__": __setattr__, "__slots__": ()})

    def finish(self) -> None:
        """Stop waiting and call the callback, unless it has been called or cancelled already."""
        try:
            callback = self._callbacks.pop()
        except IndexError:
            return
        self.cancel()
        callback()

    def cancel(self) -> None:
        self._callbacks.clear()
        _waiting.pop(self, None)


class _Loader:
    """Wraps a module's loader, and finishes the watcher once the module's code has run."""

    def __init__(self, loader: Any, watcher: _Watcher) -> None:
        self._loader = loader
        self._watcher = watcher

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._watcher._joined = module.__spec__
        self._loader.exec_module(module)
        self._watcher.finish()


def when_imported(name: str, callback: Callable[[], None]) -> Callable[[], None]:
    """Call `callback` now if `name` has been imported, or else right after it is. Returns a function that cancels."""
    watcher = _Watcher(name, callback)
    if sys.modules.get(name) is None or _running(name):
        _waiting[watcher] = name  # also for a running import, which may fail and be tried again
        # A new list, since another thread may be in the middle of the old one.
        sys.meta_path = [_finder, *(finder for finder in sys.meta_path if finder is not _finder)]
        watcher.join()
    if sys.modules.get(name) is not None and not _running(name):
        watcher.finish()
    return watcher.cancel


def _running(name: str) -> Any:
    """Return the spec of a module whose import has begun and not ended, or else `None`."""
    spec = getattr(sys.modules.get(name), "__spec__", None)
    return spec if getattr(spec, "_initializing", False) else None
