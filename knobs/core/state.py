"""What all knobs of a process share: the lock, the open blocks, the local values and the pins."""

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
    Place = str | tuple[CodeType, int]
    # A knob's process-wide layers: its assignments, its values from files, and its variable's text.
    Shared = tuple[tuple["Write", ...], tuple["Write", ...], bytes | None]


lock = _thread.RLock()
os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


class Block:
    """One open `scope` or `local`: the owner of the writes made in it."""

    # Of a scope: the variables when it began, and the namespaces' ordinary attributes.
    before: tuple[Any, Any]
    inherited: dict[bytes, Any] = {}  # noqa: RUF012  # earlier texts, left to it by scopes that ended first
    attributes: Sequence[tuple[object, dict[str, Any]]]

    def __init__(self, holder: Any, named: Container[Any] | None = None) -> None:
        self.holder = holder  # the namespace, or None for all of them
        self.named = named  # the slots of a `local`; None for a `scope`
        self.open = True
        self.written: dict[Any, None] = {}  # the slots and hook chains that must `_drop` its writes


class Write:
    """An entry of a knob's log. One from a file has only its text, which is parsed like a variable's."""

    __slots__ = ("mirrored", "owner", "place", "text", "value")

    def __init__(self, value: Any, place: Place, text: bytes | None = None, mirrored: bool = False) -> None:
        self.value = value
        self.place = place
        self.text = text
        self.mirrored = mirrored
        self.owner: Block | None = None


class Pinned(dict[object, "Shared"]):
    """By slot, the process-wide layers at one moment. `own` are the later writes of the code that runs under it."""

    own: tuple[Write, ...] = ()


class Locals(dict[object, "tuple[Write, ...]"]):
    """What one thread or task sees and others do not. Never changed once set, so `memo` may hold what derives."""

    memo: Any = None

    def __init__(self, writes: Any = (), pin: Pinned | None = None) -> None:
        super().__init__(writes)
        self.pin = pin


scopes: list[Block] = []
blocks: ContextVar[tuple[Block, ...]] = ContextVar("knobs.blocks", default=())
local_writes: ContextVar[Locals | None] = ContextVar("knobs.locals", default=None)
pins: dict[int, Pinned] = {}  # those in force, by `id`
os.register_at_fork(after_in_child=pins.clear)

# Called before every write, `scope` and `local`; one that has done its job removes itself.
before_use: list[Callable[[], None]] = []


def using() -> None:
    for callback in tuple(before_use):
        callback()


def set_locals(writes: Any, pin: Pinned | None) -> None:
    naming = any(block.named is not None for block in blocks.get())
    local_writes.set(Locals(writes, pin) if writes or pin is not None or naming else None)
