"""`scope` and `local`: blocks of code whose writes end with them."""

from __future__ import annotations

import os

from knobs.core import direct_changes, environ, observers, registry, state
from knobs.core.errors import KnobError
from knobs.core.lean import TYPE_CHECKING, TypeVar
from knobs.core.slots import caller
from knobs.core.state import Write

if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from typing import Any

    from knobs.core.holder import Holder
    from knobs.core.slots import Slot
    from knobs.core.state import Place

F = TypeVar("F", bound="Callable[..., Any]")


class Override:
    """A context manager, and a decorator for functions and generators, sync or async. It may be used many times."""

    __slots__ = ("_entered", "_holder", "_values", "_where")

    def __init__(self, holder: Holder | None, values: Mapping[str, Any] | None, where: Place = "") -> None:
        self._holder = holder
        self._values = values
        self._where = where
        self._entered: list[state.Block] = []

    def _prepare(self, local: bool) -> list[tuple[Slot, Write]]:
        """Check every value before any is written."""
        find = registry.find if self._holder is None else self._holder._slot
        where = self._where or caller()
        prepared = []
        for name, value in (self._values or {}).items():
            slot = find(name)
            if local:
                slot.knob.require_local(slot.name)
            prepared.append((slot, slot._prepare(value, where, local)))
        return prepared

    def _begin(self, block: state.Block) -> None:
        self._entered.append(block)
        state.blocks.set((*state.blocks.get(), block))

    def _announce(self, prepared: list[tuple[Slot, Write]]) -> None:
        try:
            for slot, _ in prepared:
                observers.notify(slot)
        except BaseException:
            self.__exit__()
            raise

    def _end(self) -> state.Block:
        """Close the block that this thread or task opened, and drop the local writes that it owns."""
        mine = state.blocks.get()
        block = self._entered.pop() if len(self._entered) == 1 else self._take(mine)
        block.open = False
        if mine and mine[-1] is block:
            state.blocks.set(mine[:-1])
        else:
            state.blocks.set(_others(mine, block))
        if (local := state.local_writes.get()) is not None:
            _drop_locals(local, block)
        return block

    def _take(self, mine: tuple[state.Block, ...]) -> state.Block:
        block = next((each for each in reversed(mine) if each in self._entered), self._entered[-1])
        self._entered.remove(block)
        return block

    def __enter__(self) -> None:
        raise NotImplementedError

    def __exit__(self, *_: object) -> None:
        raise NotImplementedError

    def __call__(self, function: F) -> F:
        from knobs.core.decorating import decorate

        where = caller()
        return decorate(function, lambda: type(self)(self._holder, self._values, where), isinstance(self, Local))


def _others(blocks: tuple[state.Block, ...], block: state.Block) -> tuple[state.Block, ...]:
    return tuple([each for each in blocks if each is not block])


def _drop_locals(local: state.Locals, block: state.Block) -> None:
    logs = {slot: tuple([write for write in log if write.owner is not block]) for slot, log in local.items()}
    state.set_locals({slot: log for slot, log in logs.items() if log}, local.pin)


class Scope(Override):
    """Undoes, process-wide, the writes to one namespace or to all, and direct changes to their variables."""

    __slots__ = ()

    def __enter__(self) -> None:
        if state.before_use:
            state.using()
        holder = self._holder
        prepared = self._prepare(False) if self._values else []
        block = state.Block(holder)
        if holder is None:
            block.attributes = [(each, each.__dict__.copy()) for each in registry.holders()]
        else:
            block.attributes = ((holder, {**holder.__dict__}),)
        with state.lock:
            block.before = direct_changes.variables_now(holder)
            state.scopes.append(block)
            self._begin(block)
            for slot, write in prepared:
                if state.local_writes.get() is not None and slot._owning_local() and slot.knob.local:
                    slot._commit_local(write, block)
                else:
                    slot._commit(write, block)
        if prepared:
            self._announce(prepared)

    def __exit__(self, *_: object) -> None:
        with state.lock:
            block = self._end()
            changed = []
            for written in block.written:
                changed.append(written._drop(block))
            position = state.scopes.index(block)
            del state.scopes[position]
            later = state.scopes[position:]
            touched = later or block.inherited or direct_changes.variables_now(block.holder) != block.before
            undone = touched and direct_changes.undo(block, later)
        for holder, attributes in block.attributes:
            if attributes or holder.__dict__:
                holder.__dict__.clear()
                holder.__dict__.update(attributes)
        if undone:
            refresh_knobs()
        for slot in changed:
            observers.notify(slot)


class _Everything:
    """What a `local` without values names: every knob of its namespace."""

    def __init__(self, holder: Holder | None) -> None:
        self.holder = holder

    def __contains__(self, slot: Any) -> bool:
        return self.holder is None or slot.holder is self.holder


class Local(Override):
    """Gives knobs values for this thread or task alone. The environment is not touched."""

    __slots__ = ()

    def __enter__(self) -> None:
        state.using()
        prepared = self._prepare(True)
        block = state.Block(self._holder, {slot for slot, _ in prepared} or _Everything(self._holder))
        self._begin(block)
        if state.local_writes.get() is None:
            state.local_writes.set(state.Locals())
        for slot, write in prepared:
            slot._commit_local(write, block)
        self._announce(prepared)

    def __exit__(self, *_: object) -> None:
        self._end()


def _named(values: Mapping[str, Any] | None, verb: str) -> dict[str, Any]:
    if values is not None and not hasattr(values, "items"):
        raise KnobError(
            f"knobs.{verb}() takes a dict such as {{'runtime.debug': True}}, not a {type(values).__name__}."
        )
    return dict(values or ())


def scope(values: Mapping[str, Any] | None = None) -> Scope:
    """Undo, when the block ends, every change to every knob. `values` are assigned first: `{"cache.dir": path}`."""
    return Scope(None, _named(values, "scope"))


def local(values: Mapping[str, Any] | None = None) -> Local:
    """Give knobs values for this thread or task alone: `{"runtime.debug": True}`."""
    return Local(None, _named(values, "local"))


def refresh_knobs() -> None:
    """Make all that remembers a value, such as the kernels in memory, see direct changes to `os.environ`."""
    state.using()
    with state.lock:
        for slot in registry.slots():
            if slot._files:
                slot._changed()
    observers.notify(None)


def set_from_files(values: Mapping[Slot, tuple[str, str] | None]) -> None:
    """Put each text, with its file and line, in the file layer: all or none. `None` withdraws what a file has set."""
    writes = {slot: Write(None, "") for slot, found in values.items() if found is None and slot._files}
    for slot, (text, where) in ((slot, found) for slot, found in values.items() if found is not None):
        value, writes[slot] = slot.parse(text, where), Write(None, where, os.fsencode(text), environ.propagating())
        if slot._announce is not None:
            slot._announce(slot, value, writes[slot].mirrored)
    state.using()
    with state.lock:
        for slot, write in writes.items():
            slot._commit(write, slot._owning_scope(), file=True)
    observers.notify(None)
