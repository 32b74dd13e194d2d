"""Replaces things of Triton's: each is checked first, and each can be put back."""

from __future__ import annotations

import functools
import gc
import inspect
import sys
import types
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any

from knobs.backends.bridge.importing import when_imported
from knobs.backends.kernels.compiling import Listener
from knobs.core import observers, registry
from knobs.core.errors import KnobError, KnobValueError, warn_after, warn_once
from knobs.core.slots import Slot
from knobs.namespaces import release

_ABSENT = object()

listeners: list[type[Listener]] = []


class Unverified(KnobError):
    """Something that a part replaces is not as expected."""


def _redirect(*args: Any, _knobs_target: Callable[..., Any], **kwargs: Any) -> Any:
    return _knobs_target(*args, **kwargs)


class Patches:
    """The replacements of one part of the bridge."""

    def __init__(self, loss: str = "", part: str = "") -> None:
        self._loss, self.part = loss, part
        self.labels: list[str] = []  # what was replaced, for the docs
        self._undo: list[Callable[[], object]] = []

    def attempt(self, apply: Callable[[Patches], None]) -> None:
        """Run `apply`; if it fails, put everything back and warn of what is lost."""
        warn_after(lambda: self._attempt(apply))

    def _attempt(self, apply: Callable[[Patches], None]) -> None:
        try:
            apply(self)
        except Exception as error:
            self.undo()
            warn_once(
                ("unverified", self._loss),
                f"A part of knobs does not fit Triton {release.full_version()} or this torch, so {self._loss} "
                f"({type(error).__name__}: {error}).",
            )

    @property
    def applied(self) -> bool:
        return bool(self._undo)

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()

    def on_undo(self, callback: Callable[[], object]) -> None:
        self._undo.append(callback)

    def note(self, owner: Any, name: str) -> None:
        path = f"{owner.__module__}.{owner.__name__}" if isinstance(owner, type) else owner.__name__
        self.labels.append(label := f"{path}.{name}")
        self.on_undo(lambda: self.labels.remove(label))

    def set(self, owner: Any, name: str, value: Any, *, new: bool = False) -> None:
        """Replace an attribute. It must exist, unless it is `new`."""
        if not new and inspect.getattr_static(owner, name, _ABSENT) is _ABSENT:
            raise Unverified(f"{getattr(owner, '__name__', owner)} has no {name}")
        before = getattr(owner, "__dict__", {}).get(name, _ABSENT)
        original = inspect.getattr_static(owner, name, None)
        setattr(owner, name, value)
        self.note(owner, name)
        placed = getattr(owner, "__dict__", {}).get(name, _ABSENT)

        def put_back() -> None:
            if getattr(owner, "__dict__", {}).get(name, _ABSENT) is not placed:  # Another library came after us.
                _pass_through(value, original)
            elif before is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, before)

        self.on_undo(put_back)

    def set_item(self, mapping: MutableMapping[Any, Any], key: Any, value: Any) -> None:
        before = mapping.get(key, _ABSENT)
        mapping[key] = value
        self.on_undo(lambda: mapping.pop(key, None) if before is _ABSENT else mapping.update({key: before}))

    def append(self, items: list[Any], item: Any) -> None:
        items.append(item)
        self.on_undo(lambda: items.remove(item))

    def listen(self, listener: type[Listener]) -> None:
        self.append(listeners, listener)

    def wrap(self, owner: Any, name: str, make: Callable[[Any], Any], *, params: Sequence[str] | None = None) -> None:
        """Replace a function or method by `make(original)`, if its parameters (after `self`) begin with `params`.

        Code that imported a module's function by name follows too.
        """
        original = getattr(owner, name, None)
        if isinstance(owner, types.ModuleType):
            original = _under_wrappers(owner, name, original)
        label = f"{getattr(owner, '__name__', owner)}.{name}"
        if not callable(original):
            raise Unverified(f"there is no function {label}")
        if params:
            found = [each for each in inspect.signature(original).parameters if each != "self"]
            if found[: len(params)] != list(params):
                raise Unverified(f"{label} takes ({', '.join(found)}), not ({', '.join(params)})")
        if not isinstance(owner, types.ModuleType):
            replacement = _like(original, make(original))
            static = isinstance(inspect.getattr_static(owner, name), staticmethod) and isinstance(owner, type)
            self.set(owner, name, staticmethod(replacement) if static else replacement)
        elif isinstance(original, types.FunctionType) and original.__closure__ is None:
            self.swap_body(original, make)
            self.note(owner, name)
        else:
            replacement = _like(original, make(original))
            setattr(owner, name, replacement)
            _rebind(owner, name, original, replacement)
            self.on_undo(lambda: _rebind(owner, name, replacement, original))
            self.on_undo(lambda: _pass_through(replacement, original))
            self.note(owner, name)

    def swap_body(self, function: types.FunctionType, make: Callable[[Any], Any], body: Any = _redirect) -> None:
        """Make the function object itself call the replacement, which `body` knows as `_knobs_target`.

        Setting the module's name would miss all who hold it already: a program's `from triton import compile`, each
        `@triton.jit` function that has run, another library's wrapper. Their binaries would lack our keys.
        """
        twin = types.FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__)
        twin.__kwdefaults__, twin.__qualname__ = function.__kwdefaults__, function.__qualname__
        twin.__dict__.update(function.__dict__)
        self.set_item(vars(function), "__wrapped__", twin)
        function.__kwdefaults__ = {**(twin.__kwdefaults__ or {}), "_knobs_target": make(twin)}
        function.__code__ = body.__code__

        def restore() -> None:
            function.__code__, function.__kwdefaults__ = twin.__code__, twin.__kwdefaults__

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
        except KnobValueError as error:  # The part fits, and must follow once the variable is mended.
            warn_once(("followed", knob), f"{knob} is ignored while its value is invalid: {error}")

    def branch(self) -> Patches:
        """Further patches of this part, which can be undone alone."""
        later = Patches(self._loss)
        later.labels = self.labels
        self.on_undo(later.undo)
        return later

    def when_imported(self, module: str, apply: Callable[[Patches], None]) -> None:
        """Apply further patches once the program has imported `module`."""
        later = self.branch()
        self.on_undo(when_imported(module, lambda: later.attempt(apply)))


def forgetful(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` with the interface of the memo that it replaces, remembering nothing."""
    return functools.lru_cache(0)(function)


def getter_of(owner: object, name: str) -> Any:
    """The function behind a property of the object's class, or `None`. It tells whose property that is by now."""
    return getattr(getattr(type(owner), name, None), "fget", None)


def _under_wrappers(module: types.ModuleType, name: str, found: Any) -> Any:
    """The module's own function, if another library has put a wrapper in its place. That then goes on around ours.

    Triton's other modules still hold the function itself, and a wrapper need not say what it wraps: hence the search.
    """
    scope = vars(module)
    is_native = inspect.isbuiltin(found) or type(found).__module__ == "nanobind"
    if getattr(found, "__globals__", None) is scope or hasattr(found, "cache_info") or is_native:
        return found
    functions = (each for each in gc.get_referrers(scope) if isinstance(each, types.FunctionType))
    return next((each for each in functions if each.__code__.co_name == name and not each.__closure__), found)


def _pass_through(ours: Any, original: Any) -> None:
    """Make a function of ours, which another library's wrapper still calls, do nothing but call the original."""
    ours, original = (each.__func__ if isinstance(each, staticmethod) else each for each in (ours, original))
    if not (isinstance(ours, types.FunctionType) and callable(original)):
        return
    cells = "".join(f"cell{number}, " for number in range(len(ours.__closure__ or ())))  # New code needs as many.
    scope: dict[str, Any] = {}
    exec(f"make = lambda {cells}: lambda *args, _target, **kwargs: (({cells}), _target(*args, **kwargs))[1]", scope)
    ours.__code__ = scope["make"](*ours.__closure__ or ()).__code__
    ours.__defaults__, ours.__kwdefaults__ = None, {"_target": original}


def _like(original: Any, replacement: Any) -> Any:
    """Give a replacement the original's name and signature, so that a later part can verify it too."""
    if isinstance(replacement, types.FunctionType) and not hasattr(replacement, "__wrapped__"):
        functools.update_wrapper(replacement, original, updated=())
    return replacement


def _rebind(owner: types.ModuleType, name: str, old: Any, new: Any) -> None:
    for module in (owner, *map(sys.modules.get, _importers(tuple(sys.modules)))):
        if (module is owner or type(module) is types.ModuleType) and vars(module).get(name) is old:
            setattr(module, name, new)


@functools.lru_cache(1)
def _importers(labels: tuple[str, ...]) -> list[str]:
    """The modules that may have imported a function of Triton's by name."""
    ours = [label for label in labels if label.startswith(("triton", "torch._inductor", "torch.utils"))]
    return [label for label in ours if not label.startswith("triton._C")]
