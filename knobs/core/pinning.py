"""Holds the knobs still for one thread or task, while others go on changing them."""

from __future__ import annotations

from knobs.core import environ, mirrors, registry, state
from knobs.core.lean import TYPE_CHECKING
from knobs.core.slots import NO_MEMO

if TYPE_CHECKING:
    from collections.abc import Iterable

    from knobs.core.slots import Layer, Slot

_UNSET: state.Shared = ((), (), None)


def _in_force() -> state.Pinned | None:
    local = state.local_writes.get()
    return local.pin if local is not None and id(local.pin) in state.pins else None


def _own_direct_write(key: bytes, raw: bytes | None) -> None:
    for pin in state.my_pins():
        for slot in registry.slots():
            if slot._key == key and slot in pin:
                pin[slot] = (*pin[slot][:2], raw)
                with state.lock:
                    slot._set_memo(NO_MEMO)


environ.before_direct_write.append(_own_direct_write)


class Pin:
    """Inside `with`, knobs read as they did when this was made, except for what the block writes itself.

    Hooks, and knobs that cannot be `local`, are not held. A pin that is made inside another copies it.
    """

    def __init__(self) -> None:
        self._pinned = pinned = state.Pinned()
        if (outer := _in_force()) is not None:
            pinned.update(outer)
        slots, texts = registry.slots(), environ.data
        with state.lock:
            for slot in slots if outer is None else ():
                raw = texts.get(slot._key)
                if slot._memo is not NO_MEMO and slot._memo[0] is not raw:  # The variable could change back.
                    slot._set_memo(NO_MEMO)
                if slot._key and slot.knob.local:
                    touched = slot._writes or slot._files or raw is not None
                    pinned[slot] = (slot._writes, slot._files, mirrors.outside(slot._key, slot)) if touched else _UNSET
            state.pins[id(pinned)] = pinned

    def __enter__(self) -> None:
        self._pinned.outer = _in_force()
        state.set_locals(state.local_writes.get() or (), self._pinned)

    def __exit__(self, *_: object) -> None:
        state.set_locals(state.local_writes.get() or (), self._pinned.outer)
        self.__del__()

    def __del__(self) -> None:
        state.pins.pop(id(self._pinned), None)


def deciding_layers(slots: Iterable[Slot]) -> list[Layer]:
    """`top()` of those of `slots` that may be off their default. Each compile asks, and nearly all are untouched."""
    texts, pinned = environ.data, _in_force() or state.Pinned()
    return [
        slot.top()
        for slot in slots
        if slot._writes or slot._files or slot._key in texts or slot.ever_local or slot.knob.key_varies
        or pinned.get(slot, _UNSET) is not _UNSET
    ]  # fmt: skip
