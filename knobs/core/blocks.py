"""`scope` and `local`: blocks of code whose writes end with them."""

from __future__ import annotations

import os
from _thread import get_ident
from _weakref import ref

from knobs.core import direct_changes, environ, observers, registry, state
from knobs.core.errors import KnobError
from knobs.core.lean import TYPE_CHECKING, TypeVar
from knobs.core.mirrors import mirrors
from knobs.core.slots import caller
from knobs.core.state import Write

if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence
    from typing import Any

    from knobs.core.holder import Holder
    from knobs.core.slots import Slot
    from knobs.core.state import Location

    Prepared = Sequence[tuple[Slot, Write]]

F = TypeVar("F", bound="Callable[..., Any]")


class _Exit(property):
    """`__exit__`, which also notices when a `with` statement ends without its exit having run to the end.

    Ctrl-C or a timeout's signal can land before the first instruction of `__exit__`, where no `try` helps. But the
    statement holds the bound method for exactly as long as it lasts, and a weak reference tells when it lets go.
    """

    def __call__(self, block: Override, *error: object) -> None:  # as `ExitStack` calls it, by way of the class
        block._exit()


class Override:
    """A context manager, and a decorator for functions and generators, sync or async. It may be used many times."""

    __slots__ = ("_entered", "_holder", "_statement", "_values", "_where")
    _is_local = False

    def __init__(self, holder: Holder | None, values: Mapping[str, Any] | None, where: Location = "") -> None:
        self._holder = holder
        self._values = values
        self._where = where
        self._entered: list[state.Block] = []
        self._statement: tuple[Any, int] | None = None

    def __enter__(self) -> None:
        if state.before_use:
            self._attach()
        prepared = self._prepare() if self._values else ()
        block, statement = state.Block(self._holder), self._statement
        if statement is not None and statement[1] == get_ident():
            block.statement, self._statement = statement[0], None
        self._entered.append(block)
        try:
            self._open(block, prepared)
            for slot, _ in prepared:
                observers.notify(slot)
        except BaseException:
            self._repair(block)
            raise

    def _exit(self, *_: object) -> None:
        entered = self._entered
        if len(entered) == 1:
            block = entered[0]
        else:  # the one that this thread or task opened
            block = next((each for each in reversed(state.blocks.get()) if each in entered), entered[-1])
        try:
            self._close(block)
            block.statement = None
            entered.remove(block)
        except BaseException:
            self._repair(block)
            raise

    def _exit_for_statement(self) -> Callable[..., None]:
        self._statement = (ref(method := self._exit, self._abandoned), get_ident())
        return method

    if TYPE_CHECKING:

        def __exit__(self, *_: object) -> None: ...
    else:
        __exit__ = _Exit(_exit_for_statement)

    def _abandoned(self, statement: object) -> None:
        for block in [each for each in self._entered if each.statement is statement]:
            self._repair(block)

    def _repair(self, block: state.Block) -> None:
        """Close a block whose opening or closing was cut short, at whatever point."""
        block.statement, self._entered[:] = None, [each for each in self._entered if each is not block]
        for key in registry.variables(block.holder) if block.written else ():
            environ.put(key, environ.data.get(key))
        self._close(block)

    def _attach(self) -> None:
        if self._holder is not None:
            slots = registry.slots(self._holder)
        else:
            slots = tuple(map(registry.find, self._values)) if self._values else registry.slots()
        if any(slot._attaches for slot in slots):
            state.using()

    def _prepare(self) -> Prepared:
        """Check every value before any is written."""
        find = registry.find if self._holder is None else self._holder._slot
        where = self._where or caller()
        prepared = []
        for name, value in (self._values or {}).items():
            slot = find(name)
            if self._is_local:
                slot.knob.require_local(slot.name)
            prepared.append((slot, slot._prepare(value, where, self._is_local)))
        return prepared

    def _open(self, block: state.Block, prepared: Prepared) -> None:
        raise NotImplementedError

    def _close(self, block: state.Block) -> None:
        """Drop the local writes that it owns. Like every `_close`, it may be repeated."""
        block.open, mine = False, state.blocks.get()
        state.blocks.set(
            mine[:-1] if mine and mine[-1] is block else tuple([each for each in mine if each is not block])
        )
        if (local := state.local_writes.get()) is not None:
            logs = {slot: tuple([write for write in log if write.owner is not block]) for slot, log in local.items()}
            state.set_locals({slot: log for slot, log in logs.items() if log}, local.frozen)

    def __call__(self, function: F) -> F:
        from knobs.core.decorating import decorate

        where = caller()
        return decorate(function, lambda: self._again(where), self._is_local)

    def _again(self, where: Location) -> Override:
        return type(self)(self._holder, self._values, where)


class Scope(Override):
    """Undoes, process-wide, the writes to one namespace or to all, and direct changes to their variables."""

    __slots__ = ()

    def _open(self, block: state.Block, prepared: Prepared) -> None:
        if (holder := self._holder) is None:
            block.attributes = [(each, each.__dict__.copy()) for each in registry.holders()]
        else:
            block.attributes = ((holder, {**holder.__dict__}),)
        with state.lock:
            if mirrors or not environ.reporting:
                block.before = direct_changes.at_entry(holder)
            state.scopes.append(block)
            state.blocks.set((*state.blocks.get(), block))
            for slot, write in prepared:
                if state.local_writes.get() is not None and slot._owning_local() and slot.knob.local:
                    slot._commit_local(write, block)
                else:
                    slot._commit(write, block)

    def _close(self, block: state.Block) -> None:
        scopes, undone = state.scopes, False
        with state.lock:
            Override._close(self, block)
            changed = []
            for written in block.written:
                changed.append(written._drop(block))
            if block in scopes:
                if block.before is not None or block.inherited:
                    undone = direct_changes.undo(block)
                scopes.remove(block)
        for holder, attributes in block.attributes:
            if attributes or holder.__dict__:
                holder.__dict__.clear()
                holder.__dict__.update(attributes)
        if undone:
            _refresh()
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
    _is_local = True

    def _open(self, block: state.Block, prepared: Prepared) -> None:
        block.named = {slot for slot, _ in prepared} or _Everything(self._holder)
        state.blocks.set((*state.blocks.get(), block))
        if state.local_writes.get() is None:
            state.local_writes.set(state.Locals())
        for slot, write in prepared:
            slot._commit_local(write, block)


def named_values(values: Mapping[str, Any] | None, verb: str) -> dict[str, Any]:
    if values is not None and not hasattr(values, "items"):
        raise KnobError(
            f"knobs.{verb}() takes a dict such as {{'runtime.debug': True}}, not a {type(values).__name__}."
        )
    return dict(values or ())


def scope(values: Mapping[str, Any] | None = None) -> Scope:
    """Undo, when the block ends, every change to every knob. `values` are assigned first: `{"cache.dir": path}`."""
    return Scope(None, named_values(values, "scope"))


def local(values: Mapping[str, Any] | None = None) -> Local:
    """Give knobs values for this thread or task alone: `{"runtime.debug": True}`."""
    return Local(None, named_values(values, "local"))


def refresh_knobs() -> None:
    """Make all that remembers a value, such as the kernels in memory, see direct changes to `os.environ`."""
    state.using()
    _refresh()


def _refresh() -> None:
    with state.lock:
        for slot in registry.slots():
            if slot._files:
                slot._changed()
    observers.notify(None)


def _file_text(slot: Slot, text: str) -> bytes:
    """A file's value as its source keeps it, which is also how children get it."""
    return slot.concealed(os.fsencode(text)) if environ.propagating() else os.fsencode(text)


def set_from_files(values: Mapping[Slot, tuple[str, str] | None], locks: Mapping[Slot, str] | None = None) -> None:
    """Put each text, with its file and line, in the file source: all or none. `None` withdraws what a file has set.

    `locks` has the location of each lock. A locked knob without a text is held at its default.
    """
    writes = {slot: Write(None, "") for slot, found in values.items() if found is None and slot._files}
    for slot, (text, where) in ((slot, found) for slot, found in values.items() if found is not None):
        value, writes[slot] = slot.parse(text, where), Write(None, where, _file_text(slot, text), environ.propagating())
        if slot._announce is not None:
            slot._announce(slot, value, writes[slot].mirrored)
    for slot, locked_at in (locks or {}).items():
        default = slot.knob.to_env(slot.default().setting())
        text, where = values.get(slot) or ((default and default[0]) or "", locked_at)
        writes[slot] = state.LockedWrite(where, _file_text(slot, text), environ.propagating(), locked_at)
    if not writes or any(slot._attaches for slot in writes):
        state.using()
    with state.lock:
        for slot, write in writes.items():
            slot._commit(write, slot._owning_scope(), file=True)
    observers.notify(None)
    for slot in locks or ():
        slot.top()  # which warns of a variable that disagrees
