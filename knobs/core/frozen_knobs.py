"""Holds the knobs still for one thread or task, while others go on changing them."""

from __future__ import annotations

from knobs.core import environ, mirrors, registry, state
from knobs.core.lean import TYPE_CHECKING
from knobs.core.slots import NO_MEMO

if TYPE_CHECKING:
    from collections.abc import Container

    from knobs.core.slots import Slot, ValueSource


class _Index:
    """The registered knobs, sorted by whether they have ever been set.

    Each compile, also a hit, looks at all of them, and nearly all have never been set.
    """

    def __init__(self, slots: tuple[Slot, ...]) -> None:
        self.slots = slots
        self.unset: dict[object, state.Shared] = {
            slot: ((), (), None) for slot in slots if slot._key and slot.knob.local and not slot.knob.native
        }
        self._keys = {slot._key for slot in slots}
        self._in_use: tuple[object, list[Slot]] = (None, [])

    def in_use(self) -> list[Slot]:
        """Return the slots that may be off their default."""
        state.in_use.update(self._keys & environ.data.keys())
        count = len(state.in_use)
        if self._in_use[0] != count:
            self._in_use = (count, [slot for slot in self.slots if slot._key in state.in_use or slot.knob.key_varies])
        return self._in_use[1]


_latest = _Index(())


def _index() -> _Index:
    """Return the index of the registered knobs. It is made again after a namespace registers."""
    global _latest
    slots = registry.slots()
    if _latest.slots is not slots:
        _latest = _Index(slots)
    return _latest


def _in_force() -> state.FrozenSources | None:
    """Return the frozen sources that this thread or task reads from, if any."""
    local = state.local_writes.get()
    return local.frozen if local is not None and id(local.frozen) in state.all_frozen else None


def _own_direct_write(key: bytes, raw: bytes | None) -> None:
    """Let a thread whose knobs are frozen see its own write to `os.environ`."""
    for frozen in state.my_frozen():
        state.in_use.add(key)
        for slot in registry.slots():
            if slot._key == key and slot in frozen:
                frozen[slot] = (*frozen[slot][:2], raw)
                with state.lock:
                    slot._set_memo(NO_MEMO)


environ.before_direct_write.append(_own_direct_write)


class FrozenKnobs:
    """A block in which knobs read as they did when this object was made, except for the block's own writes.

    Hooks, knobs that C++ reads and knobs that cannot be `local` are not frozen. A `FrozenKnobs` made inside another
    takes the outer one's values.
    """

    def __init__(self) -> None:
        self._frozen = frozen = state.FrozenSources()
        outer = _in_force()
        if outer is not None:
            frozen.update(outer)
        index = _index()
        texts = environ.data
        with state.lock:
            if outer is None:
                frozen.update(index.unset)
                for slot in index.in_use():
                    if slot._memo is not NO_MEMO and slot._memo[0] is not texts.get(slot._key):
                        slot._set_memo(NO_MEMO)  # The variable could change back.
                    if slot in frozen:
                        frozen[slot] = (slot._writes, slot._files, mirrors.outside(slot._key, slot))
            state.all_frozen[id(frozen)] = frozen

    def __enter__(self) -> None:
        self._frozen.outer = _in_force()
        state.set_locals(state.local_writes.get() or (), self._frozen)

    def __exit__(self, *_: object) -> None:
        state.set_locals(state.local_writes.get() or (), self._frozen.outer)
        self.__del__()

    def __del__(self) -> None:
        state.all_frozen.pop(id(self._frozen), None)


def deciding_sources(wanted: Container[Slot]) -> list[ValueSource]:
    """Return `top()` of each registered knob that is `wanted` and may be off its default."""
    return [slot.top() for slot in _index().in_use() if slot in wanted]
