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
    """A descriptor for `__exit__` that notices when a `with` statement ends without its exit having finished.

    Ctrl-C or a timeout's signal can land before the first instruction of `__exit__`, where no `try` helps. But the
    statement holds the bound method for exactly as long as it lasts, and a weak reference tells when it lets go.
    """

    def __call__(self, block: Override, *error: object) -> None:  # as `ExitStack` calls it, by way of the class
        block._exit()


class Override:
    """The base of `Scope` and `Local`: a reusable context manager.

    It also decorates functions and generators, sync or async.
    """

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
        block = state.Block(self._holder)
        statement = self._statement
        if statement is not None and statement[1] == get_ident():
            block.statement = statement[0]
            self._statement = None
        self._entered.append(block)
        try:
            self._open(block, prepared)
            for slot, _ in prepared:
                observers.notify(slot)
        except BaseException:
            self._repair(block)
            raise

    def _exit(self, *_: object) -> None:
        """Close the block that this thread or task entered last. This is what `__exit__` calls."""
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
        """Return `_exit` for a `with` statement, and have `_abandoned` called once the statement lets go of it."""
        method = self._exit
        self._statement = (ref(method, self._abandoned), get_ident())
        return method

    if TYPE_CHECKING:

        def __exit__(self, *_: object) -> None: ...
    else:
        __exit__ = _Exit(_exit_for_statement)

    def _abandoned(self, statement: object) -> None:
        """Close the blocks that a finished `with` statement left open."""
        for block in [each for each in self._entered if each.statement is statement]:
            self._repair(block)

    def _repair(self, block: state.Block) -> None:
        """Close a block whose opening or closing was cut short, at whatever point."""
        block.statement = None
        self._entered[:] = [each for each in self._entered if each is not block]
        if block.written:
            for key in registry.variables(block.holder):
                environ.put(key, environ.data.get(key))
        self._close(block)

    def _attach(self) -> None:
        """Attach the bridge if the block covers a knob that Triton depends on."""
        if self._holder is not None:
            slots = registry.slots(self._holder)
        elif self._values:
            slots = tuple(map(registry.find, self._values))
        else:
            slots = registry.slots()
        if any(slot._attaches for slot in slots):
            state.using()

    def _prepare(self) -> Prepared:
        """Check every value before any is written. Return each slot with its write."""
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
        """Begin `block`, and commit the prepared writes as its own."""
        raise NotImplementedError

    def _close(self, block: state.Block) -> None:
        """Drop the local writes that `block` owns. Like every `_close`, this may be repeated."""
        block.open = False
        entered = state.blocks.get()
        if entered and entered[-1] is block:
            state.blocks.set(entered[:-1])
        else:
            state.blocks.set(tuple([each for each in entered if each is not block]))
        local = state.local_writes.get()
        if local is not None:
            logs = {slot: tuple([write for write in log if write.owner is not block]) for slot, log in local.items()}
            state.set_locals({slot: log for slot, log in logs.items() if log}, local.frozen)

    def __call__(self, function: F) -> F:
        """Decorate a function, so that each of its calls runs in a new block like this one."""
        from knobs.core.decorating import decorate

        where = caller()
        return decorate(function, lambda: self._again(where), self._is_local)

    def _again(self, where: Location) -> Override:
        """Return a new block with the same values, for one call of a decorated function."""
        return type(self)(self._holder, self._values, where)


class Scope(Override):
    """A block whose end undoes the writes to one namespace or to all, and direct changes to their variables."""

    __slots__ = ()

    def _open(self, block: state.Block, prepared: Prepared) -> None:
        holder = self._holder
        if holder is None:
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
        """Undo the block's writes and the direct changes that it owns, and tell the observers."""
        scopes = state.scopes
        undone = False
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
    """The slots that a `local` without values names: every knob of its namespace."""

    def __init__(self, holder: Holder | None) -> None:
        self.holder = holder

    def __contains__(self, slot: Any) -> bool:
        return self.holder is None or slot.holder is self.holder


class Local(Override):
    """A block that gives knobs values for this thread or task alone. The environment is not touched."""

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
    """Return a copy of the dict that `knobs.<verb>()` was given. Raise for anything but a mapping or `None`."""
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
    """Mirror the files' values again, and tell every observer that any knob may have changed."""
    with state.lock:
        for slot in registry.slots():
            if slot._files:
                slot._changed()
    observers.notify(None)


def _file_text(slot: Slot, text: str) -> bytes:
    """Return a file's value as its slot keeps it and as children get it: a secret becomes its handle."""
    return slot.concealed(os.fsencode(text)) if environ.propagating() else os.fsencode(text)


def set_from_files(values: Mapping[Slot, tuple[str, str] | None], locks: Mapping[Slot, str] | None = None) -> None:
    """Set knobs from texts, each with its file and line: all or none. `None` withdraws what a file has set.

    `locks` has the location of each lock. A locked knob without a text is held at its default.
    """
    writes = {slot: Write(None, "") for slot, found in values.items() if found is None and slot._files}
    for slot, found in values.items():
        if found is None:
            continue
        text, where = found
        value = slot.parse(text, where)
        writes[slot] = Write(None, where, _file_text(slot, text), environ.propagating())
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
