"""`scope` and `local`: blocks of code whose writes end with them."""

from __future__ import annotations

from knobs.core import direct, registry, state
from knobs.core.errors import KnobError
from knobs.core.lean import TYPE_CHECKING, TypeVar
from knobs.core.slots import caller

if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from typing import Any

    from knobs.core.namespace import base_knobs
    from knobs.core.slots import Place, Slot, Write

F = TypeVar("F", bound="Callable[..., Any]")


class Override:
    """A context manager, and a decorator for functions and generators, sync or async. It may be used many times."""

    __slots__ = ("_entered", "_holder", "_values", "_where")

    def __init__(self, holder: base_knobs | None, values: Mapping[str, Any] | None, where: Place = "") -> None:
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
            prepared.append((slot, slot.prepare(value, where, local)))
        return prepared

    def _begin(self, block: state.Block) -> None:
        self._entered.append(block)
        state.blocks.set((*state.blocks.get(), block))

    def _announce(self, prepared: list[tuple[Slot, Write]]) -> None:
        try:
            for slot, _ in prepared:
                state.notify(slot)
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
    naming = any(each.named is not None for each in state.blocks.get())
    kept = state.Locals({slot: log for slot, log in logs.items() if log})
    state.local_writes.set(kept if kept or naming else None)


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
            block.before = direct.glance(holder)
            state.scopes.append(block)
            self._begin(block)
            for slot, write in prepared:
                if state.local_writes.get() is not None and state.owning_local(slot) and slot.knob.local:
                    slot.commit_local(write, block)
                else:
                    slot.commit(write, block)
        if prepared:
            self._announce(prepared)

    def __exit__(self, *_: object) -> None:
        with state.lock:
            block = self._end()
            changed = []
            for written in block.written:
                changed.append(written.drop(block))
            position = state.scopes.index(block)
            del state.scopes[position]
            later = state.scopes[position:]
            untouched = not later and not block.inherited and direct.glance(block.holder) == block.before
            undone = not untouched and direct.undo(block, later)
        for holder, attributes in block.attributes:
            if attributes or holder.__dict__:
                holder.__dict__.clear()
                holder.__dict__.update(attributes)
        if undone:
            refresh_knobs()
        for slot in changed:
            state.notify(slot)


class _Everything:
    """What a `local` without values names: every knob of its namespace."""

    def __init__(self, holder: base_knobs | None) -> None:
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
            slot.commit_local(write, block)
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
            if slot.files:
                slot.changed()
    state.notify(None)


def commit_file(prepared: list[tuple[Slot, Write]]) -> None:
    """Put the results of `Slot.prepare_file` in the file layer, all at once. Open scopes undo this too."""
    state.using()
    with state.lock:
        for slot, write in prepared:
            slot.commit(write, state.owning_scope(slot), file=True)
    state.notify(None)
