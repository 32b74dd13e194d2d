"""Turns each namespace of `triton.knobs` into a view of the same one of `knobs`, for reads and for writes.

Programs and Triton's own modules hold these objects by name, so the objects must stay, and only their class can change.
Hooks are kept as plain attributes, since Triton reads several at each launch.
"""

from __future__ import annotations

import contextlib
import contextvars
import sys
from collections.abc import Iterator
from typing import Any

from knobs import namespaces
from knobs.backends.adapters import triton
from knobs.backends.bridge.patching import Group
from knobs.backends.bridge.replacing import Changes
from knobs.backends.kernels import snapshot
from knobs.backends.kernels.compiling import current
from knobs.core import environ, observers, registry, state
from knobs.core.blocks import Scope, refresh_knobs
from knobs.core.errors import KnobError, warn_once
from knobs.core.holder import Holder
from knobs.core.hooks import HookChain, proxy_of
from knobs.core.reading import Traceable, reader
from knobs.core.slots import Slot, env
from knobs.namespaces import protocols, tools
from knobs.namespaces.base import why_unsupported

_views: dict[str, Any] = {}  # the objects of `triton.knobs` that show our values, by name


_hooks: dict[Slot, tuple[View, str]] = {}

group = Group("views", lost="Triton sees only the knobs that reach it through the environment")


def _make_a_view(changes: Changes, settings: Any, name: str) -> None:
    """Turn the namespace `name` of `triton.knobs` into a view of ours."""
    view = View(settings, getattr(settings, name), registry.by_name()[name], changes)
    changes.set_item(_views, name, view.target)
    _hooks.update({slot: (view, hook) for hook, slot in view.slots.items() if not slot.knob.key})


for _name in ("build", "redis", "cache", "compilation", "autotuning", "runtime", "language", "nvidia", "amd", "proton"):
    group.custom(f"triton.knobs:{_name}")(_make_a_view)

group.assign("triton.knobs:CompileTimes", lambda _: protocols.CompileTimes)
group.assign("triton.knobs:NvidiaTool", lambda _: tools.NvidiaTool)
group.replace("triton.knobs:refresh_knobs", when=triton.has_refresh_knobs)(lambda _: _refresh)


@group.setup
def _connect(changes: Changes) -> None:
    """Finish the views' own classes, and show Triton each change of a hook."""

    def push(slot: Slot | None) -> None:
        if slot is not None:
            view, name = _hooks[slot]
            view.push(name)

    settings = triton.settings()
    changes.observe(push, _hooks.__contains__)
    changes.append(snapshot.mismatches, _read_from_copies)
    type(settings.compilation).always_compile = Traceable(_always_compile, registry.find("compilation.always_compile"))
    type(settings.cache).redis = settings.redis  # where Triton's Redis backend looks for it
    for slot in registry.slots():
        message = why_unsupported(slot) if slot.top().origin == "env" else None
        if message:
            warn_once(slot.name, message)


def shows(namespace: str, *names: str) -> bool:
    """Return whether `triton.knobs` shows these knobs' values. A program may have replaced a namespace or a knob."""
    found = getattr(triton.settings(), namespace)
    return found is _views.get(namespace) and all(type(vars(type(found)).get(name)) is Traceable for name in names)


def _refresh() -> None:
    """Refresh the knobs, and also each copy that a program has put in place of a namespace, as Triton would."""
    refresh_knobs()
    for name, frozen in (("runtime", "debug"), ("compilation", "instrumentation_mode")):
        other = getattr(triton.settings(), name)
        if other is not _views[name]:
            setattr(other, frozen, getattr(registry.by_name()[name], frozen))


def _always_compile(_: object) -> bool:
    """Return what Triton reads as `always_compile`: the knob, or true in a compile that another knob forces."""
    call = current.get()
    return namespaces.compilation.always_compile or (call is not None and bool(call.snapshot.forcing))


def _read_from_copies() -> dict[Slot, str]:
    """Return what Triton reads instead of the knobs' values, where a program has replaced a namespace by a copy."""
    found, settings = {}, triton.if_imported("knobs")
    for name, view in _views.items():
        other = getattr(settings, name, view)
        if other is view:
            continue
        for slot in registry.slots(registry.by_name()[name]):
            written = slot.top().written
            if not (slot.knob.key and (slot.in_key or written) and hasattr(view, slot.knob.name)):
                continue
            value = getattr(other, slot.knob.name, None)
            if value == slot.read():
                continue
            if slot.in_key:
                text = slot.knob.key_text(getattr(value, "path", value), slot.holder) or "the default"
                found[slot] = f"Triton sees {text!r}"
            if written:
                warn_once(
                    ("replaced", slot.name),
                    f"{slot.name} does not reach Triton while triton.knobs.{name} is replaced by another object. "
                    f"Put the original back, and use knobs.{name}.scope() to undo changes.",
                )
    return found


def _lenient(slot: Slot, value: Any) -> Any:
    """Return a value in the knob's type. Triton checks no write, so programs give it text for numbers and the like."""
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
        """Return a knob's assigned value. `mock.patch` looks here for the value to put back."""
        return vars(self.view.holder)[self.view.slots[name].knob.name]

    def update(self, *args: Any, **kwargs: Any) -> None:
        """Take the items, and turn those that are knobs into assignments."""
        super().update(*args, **kwargs)
        self.view.adopt()


class View:
    """Ties a namespace of `triton.knobs`, `target`, to the same namespace of `knobs`, `holder`."""

    def __init__(self, settings: Any, target: Any, holder: Holder, changes: Changes) -> None:
        self.settings, self.target, self.holder = settings, target, holder
        self.stock = stock = type(target)
        self.slots = {
            name: slot
            for name, slot in registry.spellings(holder).items()
            if any(name in vars(base) for base in stock.__mro__)
        }
        self.descriptors = dict(target.knob_descriptors)
        for name, slot in self.slots.items():
            chain = None if slot.knob.key else getattr(stock, name)
            if isinstance(chain, getattr(settings, "HookChain", ())):
                proxy_of(slot.default().setting(), lambda chain=chain: chain)  # type: ignore[misc]

        members = {name: Traceable(reader(slot.knob, slot), slot) for name, slot in self.slots.items() if slot.knob.key}
        attributes = _Attributes(vars(target))
        attributes.view = self
        target.__dict__ = attributes
        target.__class__ = type(stock.__name__, (stock,), {**members, **self._methods()})
        changes.on_undo(self._undo)
        self.adopt()

    def _undo(self) -> None:
        """Give Triton's object its own class again, with the values that it shows now."""
        object.__setattr__(self.target, "__dict__", self._assigned())
        object.__setattr__(self.target, "__class__", self.stock)

    def _methods(self) -> dict[str, Any]:
        """Return the members of the view's class, which pass writes, copies and scopes on to our namespace."""

        def write(target: Any, name: str, value: Any) -> None:
            if name in self.slots:
                frame, slot = sys._getframe(1), self.slots[name]
                value = value if type(value) is bool else self._inward(name, value)
                slot.assign(value, self.settings.propagate_env, (frame.f_code, frame.f_lasti))
            else:
                object.__setattr__(target, name, value)
                observers.notify(None)  # It may be a knob that we do not know.

        def delete(target: Any, name: str) -> None:
            if name in self.slots:
                self.slots[name].assign(env)
            else:
                object.__delattr__(target, name)
                observers.notify(None)

        def copy(_: Any) -> Any:
            duplicate = self.stock()
            duplicate.__dict__.update(self._assigned())
            return duplicate

        return {
            "__module__": self.stock.__module__,
            "__setattr__": write,
            "__delattr__": delete,
            "__new__": lambda _: self.stock(),
            "__reduce__": lambda _: (self.stock, (), self._assigned()),
            "copy": copy,
            "scope": (lambda _: self._scope())
            if self.descriptors.keys() - self.slots.keys()
            else lambda _: Scope(self.holder, None),
            "knob_descriptors": property(lambda _: dict(self.descriptors)),
        }

    @contextlib.contextmanager
    def _scope(self) -> Iterator[None]:
        """Open a scope that also restores the knobs of a newer Triton, which have no declaration here."""
        attributes = vars(self.target)
        unknown = {name: value for name, value in attributes.items() if name not in self.slots}
        texts = {
            knob.key: environ.getenv(knob.key) for name, knob in self.descriptors.items() if name not in self.slots
        }
        try:
            with Scope(self.holder, None):
                yield
        finally:
            for name in attributes.keys() - self.slots.keys():
                del attributes[name]
            dict.update(attributes, unknown)
            for key, text in texts.items():
                environ.setenv(key, text)
            if texts:
                observers.notify(None)

    def _assigned(self) -> dict[str, Any]:
        """Return the `__dict__` with which an object of Triton's own class reads as this view does."""
        found = dict(vars(self.target))
        for name, slot in self.slots.items():
            if slot.knob.key:
                source = slot.top()
                if source.written or name not in self.descriptors:
                    found[name] = source.setting()
        return found

    def adopt(self) -> None:
        """Turn earlier writes to Triton's object into assignments. Triton has already set their variables."""
        attributes = vars(self.target)
        found = {self.slots[name]: (name, attributes.pop(name)) for name in attributes.keys() & self.slots.keys()}
        for slot in set(self.slots.values()):
            slot.adopt(env, "")
            if slot in found:
                name, value = found[slot]
                try:
                    value = self._inward(name, value)
                    # Triton's `refresh_knobs()` stores the variable's own value, which is no assignment.
                    if not slot.knob.key or name in self.descriptors or slot.top().written or value != slot.read():
                        slot.adopt(value, "triton.knobs")
                except KnobError as error:
                    warn_once(("adopted", slot.name), f"A write to triton.knobs is ignored: {error}")
        for name, slot in self.slots.items():
            if not slot.knob.key:
                self.push(name)

    def push(self, name: str) -> None:
        """Show Triton a hook's value. Once a `local` has named the hook, Triton asks for it each time instead."""
        slot = self.slots[name]
        if slot.ever_local:
            setattr(type(self.target), name, Traceable(lambda _: self._outward(getattr(self.holder, name)), slot))
        with state.lock:  # What stands here serves the whole process, so it is read outside any `local`.
            vars(self.target)[name] = self._outward(contextvars.Context().run(slot.read))

    def _outward(self, value: Any) -> Any:
        """Return a hook's value as Triton expects it."""
        if type(value) is not HookChain:
            return value
        if not hasattr(self.settings, "HookChain"):
            return value if value.calls else None
        # Triton and Inductor know only Triton's own class.
        return proxy_of(value, lambda: self.settings.HookChain(value.reversed))

    def _inward(self, name: str, value: Any) -> Any:
        """Return a value that was written to `triton.knobs` as the knob expects it."""
        if value is env or isinstance(value, self.settings.Env):
            return env
        chain = getattr(getattr(value, "add", None), "__self__", None)
        if isinstance(chain, HookChain) and proxy_of(chain) is value:
            return chain
        return _lenient(self.slots[name], value)
