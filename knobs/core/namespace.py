"""`base_knobs`: a group of knobs."""

from __future__ import annotations

from knobs.core import registry
from knobs.core.blocks import Local, Scope
from knobs.core.holder import Holder
from knobs.core.hooks import HookChain
from knobs.core.lean import TYPE_CHECKING
from knobs.core.slots import Slot, env
from knobs.core.state import Write

if TYPE_CHECKING:
    from typing import Any

    from typing_extensions import Self

    from knobs.core.descriptor import env_base

    # A namespace's ordinary attributes, its assigned values, and the functions in its hook chains.
    Settings = tuple[dict[str, Any], dict[str, Any], dict[str, list[Any]]]


def _unpickled(cls: type[base_knobs], name: str, settings: Settings) -> base_knobs:
    """Rebuild a pickled namespace as a copy, which changes nothing else in this process."""
    original = registry.registered.get(name)
    template = original if isinstance(original, cls) and type(original) is cls else base_knobs.__new__(cls)
    copy = template.copy().reset()
    copy._name = name
    copy._take(settings)
    return copy


class base_knobs(Holder):
    """A namespace. Declare knobs as class attributes; a subclass inherits them.

    `class mine(base_knobs, in_key=True)` puts each of its knobs in the fingerprint unless the knob says otherwise.
    """

    __slots__ = ()

    @property
    def knob_descriptors(self) -> dict[str, env_base[Any, Any]]:
        """Each knob's declaration, by name. A hook's `key` is empty."""
        return {name: getattr(type(self), name) for name in self._declared}

    @property
    def knobs(self) -> dict[str, Any]:
        """Each knob's value, by name."""
        return {name: getattr(self, name) for name in self._declared}

    def copy(self) -> Self:
        """Return a namespace with the same values. Writes to it reach neither this one, the environment nor Triton."""
        copy = base_knobs.__new__(type(self))
        copy.__dict__.update(self.__dict__)
        copy._name = self._name
        for name, knob in self._declared.items():
            original = self._slot(name)
            slot = copy._slots[name] = Slot(copy, knob, original._original)
            slot._files = tuple([Write(None, write.location, write.text) for write in original._files[-1:]])
            if original._chain is not None:
                slot._chain = original._chain._copy(slot)
            source = original.top()
            if source.written:
                value = source.setting()
                if isinstance(value, HookChain):
                    value = value._copy(slot)
                slot._writes = (Write(value, source.where or ""),)
        return copy

    def __repr__(self) -> str:
        """List each knob's value, with secrets masked."""
        from knobs.core.explaining import summary

        values = ", ".join(f"{name}={summary(self._slot(name))[0]}" for name in self._declared)
        return f"{type(self).__name__}({values})"

    def __str__(self) -> str:
        """Give a line for each knob, with its value and where that came from."""
        from knobs.core.explaining import summary

        return "\n".join("{} = {} ({})".format(slot.name, *summary(slot)) for slot in registry.slots(self))

    def __copy__(self) -> Self:
        return self.copy()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (type(self), self._name, self._settings())

    def _settings(self) -> Settings:
        """Return what the program has set in this namespace, for `_take`."""
        slots = {slot.knob.name: slot for slot in registry.slots(self)}
        tops = {name: slot.top() for name, slot in slots.items()}
        assigned = {name: top.setting() for name, top in tops.items() if top.written}
        chains = {name: list(slot._chain.calls) for name, slot in slots.items() if slot._chain}
        return dict(self.__dict__), assigned, chains

    def _take(self, settings: Settings) -> None:
        """Apply what `_settings` returned for another namespace."""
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
            if any(source.written for source in slot.sources()):
                slot.assign(env)
            if slot._chain is not None:
                for hook in list(slot._chain.calls):
                    slot._chain.remove(hook)
        return self

    def scope(self, /, **values: Any) -> Scope:
        """Undo, when the block ends, every change to this namespace and its variables. `values` are assigned first."""
        return Scope(self, values)

    def local(self, /, **values: Any) -> Local:
        """Give knobs values for this thread or task alone. Without values, every write to this namespace is local."""
        return Local(self, values)


def at_defaults(namespace: base_knobs) -> base_knobs:
    """Return a copy in which each knob with a fixed default has that value, whatever the environment says."""
    copy = namespace.copy()
    for slot in registry.slots(copy):
        if slot.knob.derive is None and slot.knob.key:
            slot._writes = (Write(slot.default().setting(), "the default"),)
    return copy
