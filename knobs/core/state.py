"""What all knobs of a process share: the lock, the open blocks, the local values and the observers."""

from __future__ import annotations

import _thread
import os
from contextvars import ContextVar

from knobs.core.lean import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Callable, Container, Sequence
    from typing import Any, Protocol

    from knobs.core.direct import Seen
    from knobs.core.slots import Slot, Write

    class Undoable(Protocol):
        def drop(self, owner: Block, /) -> Slot | None:
            """Forget what `owner` wrote; return the knob whose value that changes."""


lock = _thread.RLock()
os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


class Block:
    """One open `scope` or `local`: the owner of the writes made in it."""

    # Of a scope: the variables when it began, and the namespaces' ordinary attributes.
    before: tuple[Any, Any]
    inherited: dict[bytes, Seen] = {}  # noqa: RUF012  # earlier texts, left to it by scopes that ended first
    attributes: Sequence[tuple[object, dict[str, Any]]]

    def __init__(self, holder: Any, named: Container[Slot] | None = None) -> None:
        self.holder = holder  # the namespace, or None for all of them
        self.named = named  # the knobs of a `local`; None for a `scope`
        self.open = True
        self.written: dict[Undoable, None] = {}


class Locals(dict["Slot", "tuple[Write, ...]"]):
    """The local writes of one thread or task. Never changed once set, so `memo` may hold what derives from it."""

    memo: Any = None


scopes: list[Block] = []
blocks: ContextVar[tuple[Block, ...]] = ContextVar("knobs.blocks", default=())
local_writes: ContextVar[Locals | None] = ContextVar("knobs.locals", default=None)

# Counts the process-wide writes to knobs that a compile depends on.
generation = 0
# While it holds a list, that gets each of those knobs that this thread or task writes.
own_writes: ContextVar[list[Slot] | None] = ContextVar("knobs.own_writes", default=None)
# Counts the writes to knobs that act only during a compile.
switches = 0

# Called before every write, `scope` and `local`; one that has done its job removes itself.
before_use: list[Callable[[], None]] = []
# Each observer is called after a knob that it wants may have changed; with None, after any knob may have.
observers: dict[Callable[[Slot | None], object], Callable[[Slot], bool]] = {}  # replaced, never changed


def using() -> None:
    for callback in tuple(before_use):
        callback()


def notify(slot: Slot | None) -> None:
    if slot is None:
        for observer in observers:
            observer(None)
        return
    if slot.observers[0] is not (everyone := observers):
        slot.observers = (everyone, [each for each, wants in everyone.items() if slot.source is slot and wants(slot)])
    for observer in slot.observers[1]:
        observer(slot)


def observe(observer: Callable[[Slot | None], object], wants: Callable[[Slot], bool] | None) -> None:
    """Add an observer, or remove it for `None`."""
    global observers
    with lock:
        others = {each: wanted for each, wanted in observers.items() if each is not observer}
        observers = others if wants is None else others | {observer: wants}


def owning_scope(slot: Slot) -> Block | None:
    """The writer's innermost open scope that covers the knob, or else the newest such scope in the process."""
    if scopes:
        holder, mine = slot.holder, blocks.get()
        if mine and (block := mine[-1]).holder is holder and block is scopes[-1]:  # the usual case
            return block
        everything = None if slot.source is slot else holder  # a copy belongs to no scope but its own
        for block in (*scopes, *mine)[::-1]:
            if (block.holder is holder or block.holder is everything) and block.named is None and block.open:
                return block
    return None


def owning_local(slot: Slot) -> Block | None:
    """If a `local` of the writer names the knob: that block, or an open scope inside it that covers the knob."""
    inner = None
    for block in reversed(blocks.get()):
        if block.named is not None:
            if slot in block.named:
                return inner or block
        elif inner is None and block.open and (block.holder is None or block.holder is slot.holder):
            inner = block
    return None
