"""Turns each namespace of `triton.knobs` into a view of ours: Triton reads our values, and its writes are ours.

The objects stay, so code that holds one follows; only their class changes. Hooks are kept as plain attributes, since
Triton reads several at each launch.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from knobs import namespaces
from knobs.backends.bridge import conditions
from knobs.backends.bridge.patching import Patches
from knobs.core import environ, registry, state
from knobs.core.blocks import refresh_knobs
from knobs.core.errors import KnobError, warn_once
from knobs.core.hooks import HookChain
from knobs.core.namespace import base_knobs
from knobs.core.reading import reader
from knobs.core.slots import Slot, Write, env
from knobs.namespaces import protocols, tools
from knobs.namespaces.base import lacking


def apply(patches: Patches) -> None:
    theirs = sys.modules["triton.knobs"]
    hooks: dict[Slot, tuple[View, str]] = {}
    for name, holder in list(registry.by_name().items()):
        if isinstance(target := getattr(theirs, name, None), theirs.base_knobs):
            view = View(theirs, target, holder, patches)
            patches.set_item(conditions.views, name, target)
            hooks |= {slot: (view, name) for name, slot in view.slots.items() if not slot.key}

    def push(slot: Slot | None) -> None:
        if slot is not None:
            view, name = hooks[slot]
            view.push(name)

    patches.observe(push, hooks.__contains__)
    patches.set(theirs, "CompileTimes", protocols.CompileTimes)
    patches.set(theirs, "NvidiaTool", tools.NvidiaTool)
    patches.set(type(theirs.compilation), "always_compile", property(_always_compile))
    patches.set(type(theirs.cache), "redis", theirs.redis, new=True)  # where Triton's Redis backend looks for it
    if hasattr(theirs, "refresh_knobs"):
        patches.wrap(theirs, "refresh_knobs", lambda _: _refresh)
    for slot in registry.slots():
        if slot.top()[0] == "env" and (message := lacking(slot)):
            warn_once(slot.name, message)


def _refresh() -> None:
    """Ours, and what Triton's does for a copy that stands in for one of its namespaces."""
    refresh_knobs()
    for name, frozen in (("runtime", "debug"), ("compilation", "instrumentation_mode")):
        if (other := getattr(sys.modules["triton.knobs"], name)) is not conditions.views[name]:
            setattr(other, frozen, getattr(registry.by_name()[name], frozen))


def _always_compile(_: object) -> bool:
    compiling = conditions.compiling.get()
    return namespaces.compilation.always_compile or (compiling is not None and compiling.forced)


def _lenient(slot: Slot, value: Any) -> Any:
    """Triton checks no write, so programs give it text for numbers and any object for a boolean."""
    knob = slot.knob
    if isinstance(value, str) and knob.kind in ("boolean", "integer", "choice"):
        return knob.parse(value, name=slot.name, source="a write to triton.knobs") if value.strip() else env
    if value is None and not knob.optional:
        return False if knob.kind == "boolean" else env
    return bool(value) if knob.kind == "boolean" and value is not None else value


class _Attributes(dict[str, Any]):
    """A view's `__dict__`. A `scope()` of Triton's that began before the bridge attached ends by refilling it."""

    view: View

    def __missing__(self, name: str) -> Any:
        """`mock.patch` looks here for the value to put back."""
        return vars(self.view.holder)[self.view.slots[name].knob.name]

    def update(self, *args: Any, **kwargs: Any) -> None:
        super().update(*args, **kwargs)
        self.view.adopt()


class View:
    """Ties one of Triton's namespaces, `target`, to ours, `holder`."""

    def __init__(self, theirs: Any, target: Any, holder: base_knobs, patches: Patches) -> None:
        self.theirs, self.target, self.holder = theirs, target, holder
        self.stock = stock = type(target)
        self.slots = {
            name: holder._slot(name)
            for name in (*holder._declared, *holder._aliases)
            if any(name in vars(base) for base in stock.__mro__)
        }
        self.descriptors = dict(target.knob_descriptors)
        self.adopted: list[tuple[Slot, Write]] = []
        for name, slot in self.slots.items():
            if not slot.key and isinstance(chain := getattr(stock, name), getattr(theirs, "HookChain", ())):
                self._link(slot.knob.default_for(holder), chain)

        members = {name: property(reader(slot.knob, slot)) for name, slot in self.slots.items() if slot.key}
        attributes = _Attributes(vars(target))
        attributes.view = self
        target.__dict__ = attributes
        target.__class__ = type(stock.__name__, (stock,), {**members, **self._methods()})
        patches.on_undo(self._undo)
        self.adopt()

    def _undo(self) -> None:
        object.__setattr__(self.target, "__dict__", self._assigned())
        object.__setattr__(self.target, "__class__", self.stock)

    def _methods(self) -> dict[str, Any]:
        def write(target: Any, name: str, value: Any) -> None:
            if name in self.slots:
                self.slots[name].assign(self._inward(name, value), mirror=self.theirs.propagate_env)
            else:
                object.__setattr__(target, name, value)

        def delete(target: Any, name: str) -> None:
            if name in self.slots:
                self.slots[name].assign(env)
            else:
                object.__delattr__(target, name)

        def copy(_: Any) -> Any:
            twin = self.stock()
            twin.__dict__.update(self._assigned())
            return twin

        return {
            "__module__": self.stock.__module__,
            "__setattr__": write,
            "__delattr__": delete,
            "__new__": lambda _: self.stock(),
            "__reduce__": lambda _: (self.stock, (), self._assigned()),
            "copy": copy,
            "scope": lambda _: self._scope(),
            "knob_descriptors": property(lambda _: dict(self.descriptors)),
        }

    @contextlib.contextmanager
    def _scope(self) -> Iterator[None]:
        """Our scope, and beside it the knobs of a newer Triton that we do not know."""
        attributes = vars(self.target)
        unknown = {name: value for name, value in attributes.items() if name not in self.slots}
        texts = {
            knob.key: environ.getenv(knob.key) for name, knob in self.descriptors.items() if name not in self.slots
        }
        try:
            with self.holder.scope():
                yield
        finally:
            for name in attributes.keys() - self.slots.keys():
                del attributes[name]
            dict.update(attributes, unknown)
            for key, text in texts.items():
                environ.setenv(key, text)

    def _assigned(self) -> dict[str, Any]:
        """The `__dict__` with which an object of Triton's own class reads as this view does."""
        found = dict(vars(self.target))
        for name, slot in self.slots.items():
            origin, write = slot.top()
            if slot.key and (origin in ("local", "assigned") or name not in self.descriptors):
                found[name] = slot.setting(origin, write)
        return found

    def adopt(self) -> None:
        """Take what was written to Triton's object before we came as assignments. Triton has mirrored them itself."""
        attributes = vars(self.target)
        adopted = []
        for name in attributes.keys() & self.slots.keys():
            slot = self.slots[name]
            try:
                value = self._inward(name, attributes.pop(name))
                refreshed = slot.key and name not in self.descriptors and not slot.writes and value == slot.read()
                if value is not env and not refreshed:  # Triton's `refresh_knobs()` stores the variable's own value
                    adopted.append((slot, Write(slot.knob.accept(value, slot), "triton.knobs")))
            except KnobError as error:
                warn_once(("adopted", slot.name), f"A write to triton.knobs is ignored: {error}")
        earlier, self.adopted = self.adopted, adopted
        with state.lock:
            for slot, write in earlier:
                slot.writes = tuple(each for each in slot.writes if each is not write)
                slot.changed()
            for slot, write in adopted:
                slot.writes = (write, *slot.writes)
                slot.changed()
        for name, slot in self.slots.items():
            if not slot.key:
                self.push(name)
        for slot, _ in earlier:
            state.notify(slot)

    def push(self, name: str) -> None:
        """Show Triton a hook's value. Once a `local` has named the hook, Triton asks for it each time instead."""
        slot = self.slots[name]
        if slot.localised:
            setattr(type(self.target), name, property(lambda _: self._outward(getattr(self.holder, name))))
        with state.lock:
            vars(self.target)[name] = self._outward(slot.read())

    def _link(self, ours: HookChain[Any], theirs: Any) -> Any:
        """Make a chain of Triton's share its attributes with one of ours: Triton and Inductor know only their class."""
        ours.calls[:0] = [call for call in theirs.calls if call not in ours.calls]
        vars(ours).update(add=ours.add, remove=ours.remove)
        theirs.__dict__, ours._twin = vars(ours), theirs
        return theirs

    def _outward(self, value: Any) -> Any:
        if type(value) is not HookChain:
            return value
        if not hasattr(self.theirs, "HookChain"):
            return value if value.calls else None
        return value._twin or self._link(value, self.theirs.HookChain(value.reversed))

    def _inward(self, name: str, value: Any) -> Any:
        if value is env or isinstance(value, self.theirs.Env):
            return env
        ours = getattr(getattr(value, "add", None), "__self__", None)
        if isinstance(ours, HookChain) and ours._twin is value:
            return ours
        return _lenient(self.slots[name], value)
