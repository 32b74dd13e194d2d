"""What all knobs of a process share: the lock, the open blocks, the local values and the frozen ones."""

from __future__ import annotations

import _thread
import os
from contextvars import ContextVar

from knobs.core.lean import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Callable, Container, Sequence
    from types import CodeType
    from typing import Any

    # Text, or a code object and the offset of an instruction: finding its line can wait until someone asks.
    Location = str | tuple[CodeType, int]
    # The kernel that is being compiled or launched, and by slot the rules for it, latest first.
    KernelRules = tuple[str, dict[object, list["Rule"]]]
    # A knob's process-wide sources: its assignments, its values from files, and its variable's text.
    Shared = tuple[tuple["Write", ...], tuple["Write", ...], bytes | None]


lock = _thread.RLock()
os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


class Block:
    """One open `scope` or `local`: the owner of the writes made in it."""

    named: Container[Any] | None = None  # the slots of a `local`; None for a `scope`
    open = True
    statement: object = None  # a weak reference that ends with its `with` statement
    # Of a scope: the variables when it began, once one has been changed directly; and the ordinary attributes.
    before: tuple[Any, Any] | None = None
    inherited: dict[bytes, Any] = {}  # noqa: RUF012  # earlier texts, left to it by scopes that ended first
    attributes: Sequence[tuple[object, dict[str, Any]]] = ()

    def __init__(self, holder: Any) -> None:
        self.holder = holder  # the namespace, or None for all of them
        self.written: dict[Any, None] = {}  # the slots and hook chains that must `_drop` its writes


class Write:
    """An entry of a knob's log. A write from a file has only its text, which is parsed like a variable's."""

    __slots__ = ("location", "mirrored", "owner", "text", "value")
    locked_at: str | None = None

    def __init__(self, value: Any, location: Location, text: bytes | None = None, mirrored: bool = False) -> None:
        self.value = value
        self.location = location
        self.text = text
        self.mirrored = mirrored
        self.owner: Block | None = None


class LockedWrite(Write):
    """A file's value that nothing overrules."""

    __slots__ = ("locked_at",)

    def __init__(self, location: str, text: bytes, mirrored: bool, locked_at: str) -> None:
        super().__init__(None, location, text, mirrored)
        self.locked_at = locked_at


class FaultyWrite(Write):
    """A variable that sets a knob, but gives no value. `fault` is the message for whoever reads the knob."""

    __slots__ = ("fault",)

    def __init__(self, location: str, fault: str) -> None:
        super().__init__(None, location)
        self.fault = fault


class Rule:
    """A write that holds for the kernels whose name matches `pattern`."""

    def __init__(self, pattern: str, slot: Any, origin: str, write: Write) -> None:
        self.pattern = pattern
        self.slot = slot
        self.origin = origin
        self.write = write


class FrozenSources(dict[object, "Shared"]):
    """By slot, the process-wide sources at one moment, with the later writes of the `FrozenKnobs` block itself."""

    outer: FrozenSources | None = None


class Locals(dict[object, "tuple[Write, ...]"]):
    """The writes that one thread or task sees and others do not.

    It is never changed once set, so `memo` may hold what derives from it.
    """

    memo: Any = None

    def __init__(self, writes: Any = (), frozen: FrozenSources | None = None, rules: KernelRules | None = None) -> None:
        super().__init__(writes)
        self.frozen = frozen
        self.rules = rules


scopes: list[Block] = []
blocks: ContextVar[tuple[Block, ...]] = ContextVar("knobs.blocks", default=())
local_writes: ContextVar[Locals | None] = ContextVar("knobs.locals", default=None)
in_use: set[bytes] = set()  # the variables of the knobs that have been seen set, in any source
all_frozen: dict[int, FrozenSources] = {}  # those of every thread and task, by `id`
os.register_at_fork(after_in_child=all_frozen.clear)

# Called before every write, `scope` and `local`; one that has done its job removes itself.
before_use: list[Callable[[], None]] = []


def using() -> None:
    """Run the `before_use` callbacks, which attach the bridge."""
    for callback in tuple(before_use):
        callback()


def set_locals(writes: Any, frozen: FrozenSources | None) -> None:
    """Replace this thread's or task's local writes and frozen sources. Its kernel's rules stay."""
    naming = any(block.named is not None for block in blocks.get())
    local = local_writes.get()
    rules = None if local is None else local.rules
    local_writes.set(Locals(writes, frozen, rules) if writes or frozen is not None or naming or rules else None)


def my_frozen() -> list[FrozenSources]:
    """Return the frozen sources that this thread or task is under, innermost first."""
    local = local_writes.get()
    found = []
    frozen = None if local is None else local.frozen
    while frozen is not None and id(frozen) in all_frozen:
        found.append(frozen)
        frozen = frozen.outer
    return found
