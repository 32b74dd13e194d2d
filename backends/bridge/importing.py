"""Runs a function once the program has imported a module, without importing it ourselves."""

from __future__ import annotations

import sys

from knobs.core.lean import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


class _Watcher:
    """A finder that lets the others find the module, and calls back when its code has run."""

    def __init__(self, name: str, callback: Callable[[], None]) -> None:
        self.name = name
        self.callback: Callable[[], None] | None = callback

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self.name:
            return None
        finders: list[Any] = list(sys.meta_path)
        for finder in finders[finders.index(self) + 1 :] if self in finders else ():
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _Loader(spec.loader, self)
                return spec
        return None

    def cancel(self) -> None:
        self.callback = None
        # A new list, since another thread may be in the middle of the old one.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]


class _Loader:
    def __init__(self, loader: Any, watcher: _Watcher) -> None:
        self._loader = loader
        self._watcher = watcher

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        callback = self._watcher.callback
        self._watcher.cancel()
        if callback is not None:
            callback()


def when_imported(name: str, callback: Callable[[], None]) -> Callable[[], None]:
    """Call `callback` now if `name` has been imported, or else right after it is. Returns a function that cancels."""
    watcher = _Watcher(name, callback)
    if sys.modules.get(name) is None:
        sys.meta_path = [watcher, *sys.meta_path]
    else:
        __import__(name)  # waits if another thread is still importing it
        callback()
    return watcher.cancel
