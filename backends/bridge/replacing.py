"""Changes functions and attributes for the patches, so that each change can be undone."""

from __future__ import annotations

import functools
import gc
import inspect
import sys
import types
from collections.abc import Callable, MutableMapping
from typing import Any

from knobs.backends.kernels.compiling import Listener
from knobs.core import observers, registry
from knobs.core.errors import KnobValueError, warn_once
from knobs.core.slots import Slot

_ABSENT = object()

listeners: list[type[Listener]] = []
"""The classes of which each compile makes one, to tell it what happens."""


def _redirect(*args: Any, _knobs_target: Callable[..., Any], **kwargs: Any) -> Any:
    """Pass a call on to `_knobs_target`. This is the code that `swap_body` gives a function by default."""
    return _knobs_target(*args, **kwargs)


class Changes:
    """Makes changes, and remembers how to undo them."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []

    def undo(self) -> None:
        """Undo every change, the latest first."""
        while self._undo:
            self._undo.pop()()

    def on_undo(self, callback: Callable[[], object]) -> None:
        self._undo.append(callback)

    def assign(self, owner: Any, name: str, value: object) -> None:
        """Set an attribute of a module or class. If another library then sets it too, undoing leaves it so."""
        original, own = inspect.getattr_static(owner, name, None), vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)

        def put_back() -> None:
            if vars(owner).get(name, _ABSENT) is not value:
                _pass_through(value, original)
            elif own is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, own)

        self.on_undo(put_back)

    def set_item(self, mapping: MutableMapping[Any, Any], key: object, value: object) -> None:
        before = mapping.get(key, _ABSENT)
        mapping[key] = value
        self.on_undo(lambda: mapping.pop(key, None) if before is _ABSENT else mapping.update({key: before}))

    def append(self, items: list[Any], item: object) -> None:
        items.append(item)
        self.on_undo(lambda: items.remove(item))

    def listen(self, listener: type[Listener]) -> None:
        """Have each compile make a listener of this class, until `undo`."""
        self.append(listeners, listener)

    def replace(self, owner: Any, name: str, make: Callable[[Any], Any]) -> None:
        """Replace a function or method by `make(original)`. Code that imported a function by name follows too."""
        original = under_wrappers(owner, name)
        if not isinstance(owner, types.ModuleType):
            replacement = _named_like(original, make(original))
            is_static = isinstance(inspect.getattr_static(owner, name), staticmethod | classmethod)
            self.assign(owner, name, staticmethod(replacement) if is_static else replacement)
        elif isinstance(original, types.FunctionType) and original.__closure__ is None:
            self.swap_body(original, make)
        else:
            replacement = _named_like(original, make(original))
            setattr(owner, name, replacement)
            _rebind(owner, name, original, replacement)
            self.on_undo(lambda: _rebind(owner, name, replacement, original))
            self.on_undo(lambda: _pass_through(replacement, original))

    def swap_body(self, function: types.FunctionType, make: Callable[[Any], Any], body: Any = _redirect) -> None:
        """Give a function the code of `body`, which gets `make(a clone of the function)` as `_knobs_target`.

        Setting the module's name would miss all who hold the function already: a program's `from triton import
        compile`, each `@triton.jit` function that has run, another library's wrapper.
        """
        clone = types.FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__)
        clone.__kwdefaults__, clone.__qualname__ = function.__kwdefaults__, function.__qualname__
        clone.__dict__.update(function.__dict__)
        self.set_item(vars(function), "__wrapped__", clone)
        function.__kwdefaults__ = {**(clone.__kwdefaults__ or {}), "_knobs_target": make(clone)}
        function.__code__ = body.__code__

        def restore() -> None:
            function.__code__, function.__kwdefaults__ = clone.__code__, clone.__kwdefaults__

        self.on_undo(restore)

    def observe(self, observer: Callable[[Slot | None], object], wants: Callable[[Slot], bool]) -> None:
        """Call `observer` with each knob that it `wants` when that may have changed; with `None` when any may have."""
        observers.observe(observer, wants)
        self.on_undo(lambda: observers.observe(observer, None))

    def follow(self, knob: str, callback: Callable[[], None]) -> None:
        """Call `callback` now, and whenever the knob may have changed."""
        followed = registry.find(knob)
        self.observe(lambda _: callback(), lambda slot: slot is followed)
        try:
            callback()
        except KnobValueError as error:  # It must still follow once the variable is mended.
            warn_once(("followed", knob), f"{knob} is ignored while its value is invalid: {error}")


def without_memo(memo: Any) -> Callable[..., Any]:
    """Return the function under an `lru_cache`, with the same interface but remembering nothing."""
    return like_a_memo(memo.__wrapped__)


def like_a_memo(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function` with the `cache_clear` and `cache_info` that callers of the memo which it replaces may use."""
    return functools.lru_cache(0)(function)


def getter_of(owner: object, name: str) -> object:
    """Return the function behind a property of the object's class, or `None`. It tells whose property that is."""
    return getattr(getattr(type(owner), name, None), "fget", None)


def under_wrappers(owner: Any, name: str) -> Any:
    """Return a class's method; or a module's own function, even if another library has put a wrapper in its place.

    Triton's other modules still hold the function itself, and a wrapper need not say what it wraps: hence the search.
    """
    found, scope = getattr(owner, name), vars(owner)
    is_native = inspect.isbuiltin(found) or type(found).__module__ == "nanobind"
    is_own = getattr(found, "__globals__", None) is scope or hasattr(found, "cache_info")
    if is_own or is_native or not isinstance(owner, types.ModuleType):
        return found
    functions = (each for each in gc.get_referrers(scope) if isinstance(each, types.FunctionType))
    return next((each for each in functions if each.__code__.co_name == name and not each.__closure__), found)


def _pass_through(replacement: object, original: object) -> None:
    """Make a replacement, which another library's wrapper still calls, do nothing but call the original."""
    replacement, original = _plain_function(replacement), _plain_function(original)
    if not (isinstance(replacement, types.FunctionType) and callable(original)):
        return
    # The new code must use as many cells as the old.
    cells = "".join(f"cell{number}, " for number in range(len(replacement.__closure__ or ())))
    scope: dict[str, Any] = {}
    exec(f"make = lambda {cells}: lambda *args, _target, **kwargs: (({cells}), _target(*args, **kwargs))[1]", scope)
    replacement.__code__ = scope["make"](*replacement.__closure__ or ()).__code__
    replacement.__defaults__, replacement.__kwdefaults__ = None, {"_target": original}


def _plain_function(method: object) -> object:
    return method.__func__ if isinstance(method, staticmethod) else method


def _named_like(original: Any, replacement: Any) -> Any:
    """Give a replacement the original's name and signature."""
    if isinstance(replacement, types.FunctionType) and not hasattr(replacement, "__wrapped__"):
        functools.update_wrapper(replacement, original, updated=())
    return replacement


def _rebind(owner: types.ModuleType, name: str, old: object, new: object) -> None:
    """Put `new` wherever the owner, or a module that imported from it, has `old` under this name."""
    for module in (owner, *map(sys.modules.get, _importers(tuple(sys.modules)))):
        if (module is owner or type(module) is types.ModuleType) and vars(module).get(name) is old:
            setattr(module, name, new)


@functools.lru_cache(1)
def _importers(names: tuple[str, ...]) -> list[str]:
    """Return those of these modules that may have imported a function of Triton's by name."""
    candidates = [name for name in names if name.startswith(("triton", "torch._inductor", "torch.utils"))]
    return [name for name in candidates if not name.startswith("triton._C")]
