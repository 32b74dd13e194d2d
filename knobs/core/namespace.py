"""`base_knobs`: a group of knobs."""

from __future__ import annotations

import os
import sys

from knobs.core import registry
from knobs.core.blocks import Local, Scope
from knobs.core.descriptor import env_base
from knobs.core.errors import KnobNameError, did_you_mean, warn
from knobs.core.hooks import HookChain
from knobs.core.lean import TYPE_CHECKING
from knobs.core.slots import Slot, Write, env, slot_of

if TYPE_CHECKING:
    from typing import Any, ClassVar

    from typing_extensions import Self

    # A namespace's ordinary attributes, its assigned values, and the functions in its hook chains.
    Settings = tuple[dict[str, Any], dict[str, Any], dict[str, list[Any]]]

_WRITTEN = ("local", "assigned")


def _alias(alias: str) -> property:
    return property(
        lambda self: getattr(self, self._slot(alias).knob.name),
        lambda self, value: self._slot(alias).assign(value),
        lambda self: self._slot(alias).assign(env),
    )


class _Attributes(dict[str, "Any"]):
    """A namespace's `__dict__`. `mock.patch` looks there for the value to put back, and deletes one that it lacks."""

    __slots__ = ("slots",)
    slots: dict[str, Slot]

    def __missing__(self, name: str) -> Any:
        origin, write = self.slots[name].top()
        if write is None or origin not in _WRITTEN:
            raise KeyError(name)
        return write.value


def _unpickled(cls: type[base_knobs], name: str, settings: Settings) -> base_knobs:
    original = registry.registered.get(name)
    twin = (original if original is not None and type(original) is cls else base_knobs.__new__(cls)).copy().reset()
    twin._name = name
    twin._take(settings)
    return twin


class base_knobs:
    """A namespace. Declare knobs as class attributes; a subclass inherits them.

    `class mine(base_knobs, in_key=True)` puts each of its knobs in the fingerprint unless the knob says otherwise.
    """

    __slots__ = ("__dict__", "__weakref__", "_name", "_slots")

    _declared: ClassVar[dict[str, env_base[Any, Any]]] = {}
    _aliases: ClassVar[dict[str, str]] = {}
    _variables: ClassVar[tuple[bytes, ...]] = ()
    _in_key: ClassVar[bool] = False
    _backend: ClassVar[str | None] = None  # the one backend whose keys these knobs enter

    _name: str
    _slots: dict[str, Slot]

    def __init_subclass__(cls, in_key: bool | None = None, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if in_key is not None:
            cls._in_key = in_key
        members = {name: member for base in reversed(cls.__mro__[:-1]) for name, member in vars(base).items()}
        cls._declared = {name: member for name, member in members.items() if isinstance(member, env_base)}
        cls._variables = tuple(
            [os.fsencode(key) for knob in cls._declared.values() for key in (knob.key, *knob.old_keys) if key]
        )
        cls._aliases = {alias: name for name, knob in cls._declared.items() for alias in knob.aliases}
        for alias in cls._aliases:
            setattr(cls, alias, _alias(alias))

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        attributes = _Attributes()
        attributes.slots = {}
        object.__setattr__(self, "__dict__", attributes)
        object.__setattr__(self, "_slots", attributes.slots)
        object.__setattr__(self, "_name", cls.__name__.removesuffix("_knobs"))
        return self

    if not TYPE_CHECKING:  # Hidden, so that type checkers report a misspelt name too.

        def __setattr__(self, name, value):
            frame, slot = sys._getframe(1), self._slots.get(name)
            if slot is not None and not slot.knob._foreign:
                return slot.assign(value, True, (frame.f_code, frame.f_lasti))
            known = name[0] == "_" or hasattr(type(self), name) or name in self.__dict__
            if not known and frame.f_locals.get("self") is not self:  # its own methods may keep what they like
                self._slot(name)
            object.__setattr__(self, name, value)

    def _slot(self, name: str) -> Slot:
        """The state of the knob called `name`, now or formerly."""
        if slot := self._slots.get(name):
            return slot
        if name in self._aliases:
            old, name = name, self._aliases[name]
            if self._declared[name].releases is None:  # Triton's own old name is right for some of its releases
                warn(f"{self._name}.{old} has been renamed: use {self._name}.{name}.", DeprecationWarning)
        if name not in self._declared:
            hint = did_you_mean(name, self._declared, f"Its knobs are: {', '.join(self._declared)}.")
            raise KnobNameError(f"{self._name} has no knob {name!r}. {hint}")
        return slot_of(self, self._declared[name])

    def __repr__(self) -> str:
        return f"<knobs namespace {self._name!r}>"

    @property
    def knob_descriptors(self) -> dict[str, env_base[Any, Any]]:
        """Each knob's declaration, by name. A hook's `key` is empty."""
        return dict(self._declared)

    @property
    def knobs(self) -> dict[str, Any]:
        """Each knob's value, by name."""
        return {name: getattr(self, name) for name in self._declared}

    def copy(self) -> Self:
        """A namespace with the same values. Writing to it changes neither this one, nor the environment, nor Triton."""
        from knobs.core import standins

        standins.expect()
        twin = base_knobs.__new__(type(self))
        twin.__dict__.update(self.__dict__)
        twin._name = self._name
        for name, knob in self._declared.items():
            original = self._slot(name)
            slot = twin._slots[name] = Slot(twin, knob, original.source)
            slot.files = tuple([Write(None, write.where, write.text) for write in original.files[-1:]])
            if original.chain is not None:
                slot.chain = original.chain._copy(slot)
            origin, write = original.top()
            if write is not None and origin in _WRITTEN:
                value = write.value._copy(slot) if isinstance(write.value, HookChain) else write.value
                slot.writes = (Write(value, write.where),)
        return twin

    def __copy__(self) -> Self:
        return self.copy()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (type(self), self._name, self._settings())

    def _settings(self) -> Settings:
        slots = list(registry.slots(self))
        tops = {slot.knob.name: slot.top() for slot in slots}
        assigned = {name: write.value for name, (origin, write) in tops.items() if write and origin in _WRITTEN}
        return dict(self.__dict__), assigned, {slot.knob.name: list(slot.chain.calls) for slot in slots if slot.chain}

    def _take(self, settings: Settings) -> None:
        attributes, assigned, chains = settings
        self.__dict__.update(attributes)
        for name, calls in chains.items():
            for call in calls:
                self._declared[name].default_for(self).add(call)
        for name, value in assigned.items():
            slot = self._slot(name)
            slot.assign(value._copy(slot) if isinstance(value, HookChain) else value)

    def reset(self) -> Self:
        """Withdraw every assignment and hook, so that the environment, files and defaults decide again."""
        for slot in list(self._slots.values()):
            if any(origin in _WRITTEN for origin, _ in slot.layers()):
                slot.assign(env)
            for hook in list(slot.chain.calls) if slot.chain is not None else ():
                slot.chain.remove(hook)
        return self

    def scope(self, /, **values: Any) -> Scope:
        """Undo, when the block ends, every change to this namespace and its variables. `values` are assigned first."""
        return Scope(self, values)

    def local(self, /, **values: Any) -> Local:
        """Give knobs values for this thread or task alone. Without values, every write to this namespace is local."""
        return Local(self, values)
