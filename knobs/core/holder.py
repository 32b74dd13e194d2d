"""`Holder`: the object that holds the slots of a group of knobs, and knows their names."""

from __future__ import annotations

import os
import sys

from knobs.core.declaration import Declaration
from knobs.core.errors import KnobNameError, did_you_mean, warn
from knobs.core.lean import TYPE_CHECKING
from knobs.core.reading import untraced
from knobs.core.slots import Slot, env, slot_of

if TYPE_CHECKING:
    from typing import Any, ClassVar

    from typing_extensions import Self


def _alias(alias: str) -> property:
    """Return the property through which a knob's former name keeps working."""
    return property(
        lambda self: getattr(self, self._slot(alias).knob.name),
        lambda self, value: self._slot(alias).assign(value),
        lambda self: self._slot(alias).assign(env),
    )


class _Attributes(dict[str, "Any"]):
    """A namespace's `__dict__`. `mock.patch` looks there for the value to put back, and deletes a missing name."""

    __slots__ = ("slots",)
    slots: dict[str, Slot]

    def __missing__(self, name: str) -> Any:
        source = self.slots[name].top()
        if not source.written:
            raise KeyError(name)
        return source.setting()


class Holder:
    """The part of `base_knobs` that the registry and the scopes work with."""

    __slots__ = ("__dict__", "__weakref__", "_name", "_opaque", "_slots")

    _declared: ClassVar[dict[str, Declaration[Any, Any]]] = {}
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
        cls._declared = {name: member for name, member in members.items() if isinstance(member, Declaration)}
        if not cls.__module__.startswith("knobs."):
            from knobs.core.plain_attributes import refuse_plain_attributes

            refuse_plain_attributes(cls)
        keys = [key for knob in cls._declared.values() for key in (knob.key, *knob.old_keys) if key]
        for knob in cls._declared.values():
            if knob.file_key in keys:  # It is another knob's own variable.
                knob.file_key = ""
            elif knob.file_key:
                keys.append(knob.file_key)
        cls._variables = tuple(map(os.fsencode, keys))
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
        opaque = type(sys)("knobs.values")  # a module; see `Traceable`
        object.__setattr__(self, "_opaque", opaque)
        vars(opaque)["__getattr__"] = untraced(self.__getattribute__)
        return self

    if not TYPE_CHECKING:  # Hidden, so that type checkers report a misspelt name too.

        def __setattr__(self, name, value):
            frame = sys._getframe(1)
            slot = self._slots.get(name)
            if slot is not None and not slot.knob._foreign:
                return slot.assign(value, True, (frame.f_code, frame.f_lasti))
            known = name[0] == "_" or hasattr(type(self), name) or name in self.__dict__
            # A new name is a typo, unless the namespace's own method keeps something. Only the frame tells them apart.
            if not known and frame.f_locals.get("self") is not self:
                self._slot(name)
            object.__setattr__(self, name, value)

    def _slot(self, name: str) -> Slot:
        """Return the slot of the knob called `name`, now or formerly."""
        slot = self._slots.get(name)
        if slot:
            return slot
        if name in self._aliases:
            old = name
            name = self._aliases[name]
            if self._declared[name].releases is None:  # Triton's own old name is right for some of its releases
                warn(f"{self._name}.{old} has been renamed: use {self._name}.{name}.", DeprecationWarning)
        if name not in self._declared:
            hint = did_you_mean(name, self._declared, f"Its knobs are: {', '.join(self._declared)}.")
            raise KnobNameError(f"{self._name} has no knob {name!r}. {hint}")
        return slot_of(self, self._declared[name])
