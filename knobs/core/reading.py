"""The quick getters of knobs. Every step here shows in the time of a read, and Triton reads at each launch."""

from __future__ import annotations

import sys

from knobs.core import environ, state
from knobs.core.lean import TYPE_CHECKING
from knobs.core.slots import NO_MEMO, slot_of

if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from knobs.core.declaration import Declaration
    from knobs.core.slots import Memo, Slot


def reader(knob: Declaration[Any, Any], shown: Slot | None = None) -> Callable[[Any], Any]:
    """Build a getter for `knob`, or for the slot `shown` whatever the getter is called on.

    It holds the memo of the first object that it serves, and answers from that while the variable holds the very same
    text. Any other object goes by `Slot.read`, as does a thread that a `local` or a rule may give another value.
    """
    key = knob.raw_key
    data = environ.data
    local_writes = state.local_writes.get
    owner: Any = None
    unset_for: Any = None  # the owner, while the memo is for an unset variable and a fixed value
    text, value, derive = NO_MEMO
    for_all = True

    def remember(memo: Memo, ever_local: bool) -> None:
        nonlocal text, value, derive, unset_for, for_all
        unset_for, text = None, NO_MEMO[0]  # Other threads read meanwhile: never pair the old text with the new value.
        value, derive, for_all = memo[1], memo[2], not ever_local
        text = memo[0]
        if text is None and derive is None and for_all:
            unset_for = owner

    def look_up(holder: Any) -> Any:
        nonlocal owner
        slot = shown or slot_of(holder, knob)
        if owner is None and slot._original is slot:
            with state.lock:
                if owner is None:
                    owner = holder
                    slot._readers.append(remember)
                    slot._set_memo(slot._memo)
        return slot.read()

    def read(holder: Any) -> Any:
        if holder is unset_for and key not in data:
            return value
        if holder is owner and data.get(key) is text and (for_all or local_writes() is None):
            return value
        return look_up(holder)

    def read_derived(holder: Any) -> Any:
        if holder is owner and data.get(key) is text and (for_all or local_writes() is None):
            return value if derive is None else derive(holder if shown is None else shown.holder)
        return look_up(holder)

    return read if knob.derive is None else read_derived


class Traceable(property):
    """A property that `torch.compile` can read: it traces `fget`, which Python itself never asks for.

    Our getters take a lock and keep memos, which it cannot trace. A module's attribute is opaque to it, so it reads
    that for real, and again before each call of the graph to see whether it has changed.
    """

    fget = None

    def __init__(self, getter: Callable[[Any], Any], slot: Slot) -> None:
        super().__init__(getter)
        opaque = slot.holder._opaque
        name = slot.knob.name
        self._trace(lambda _: getattr(opaque, name))

    def _trace(self, getter: Callable[[Any], Any]) -> None:
        """Give `torch.compile` this getter to trace. Python goes on calling the first one."""
        self.fget = getter


def untraced(get: Callable[[str], Any]) -> Callable[[str], Any]:
    """Return `get` for a graph's guards. torch 2.8 would try to compile the frames under it, and refuse a generator."""

    def get_untraced(name: str) -> Any:
        dynamo: Any = sys.modules.get("torch._C._dynamo.eval_frame")
        if not hasattr(dynamo, "set_eval_frame"):
            return get(name)
        hook = dynamo.set_eval_frame(None)
        try:
            return get(name)
        finally:
            dynamo.set_eval_frame(hook)

    return get_untraced
