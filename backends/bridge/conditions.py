"""All that the knobs contribute to a compile, as it stands at one moment."""

from __future__ import annotations

import sys
from contextvars import ContextVar
from typing import Any

from knobs.backends.bridge import native
from knobs.core import environ, keys, registry, state
from knobs.core.errors import warn_once
from knobs.core.slots import Slot
from knobs.namespaces import build, cache

# They enter the keys of what the builder builds, and so they change the CPU backend's kernels.
C_COMPILER = (build._slot("cc"), build._slot("cflags"))

# The objects of `triton.knobs` that show our values, by name.
views: dict[str, Any] = {}

_watched: tuple[list[object], list[Slot], list[bytes]] = ([], [], [])


def watched() -> list[Slot]:
    """The knobs that a compile depends on."""
    global _watched
    holders = list[object](registry.holders())
    if holders != _watched[0]:
        slots = [slot for slot in registry.slots() if slot.in_key or slot.knob.recompiles]
        _watched = (holders, slots, [slot.key for slot in slots])
    return _watched[1]


def _texts() -> list[bytes | None]:
    return list(map(environ.data.get, _watched[2]))


def _disagreements() -> dict[Slot, str]:
    """What Triton reads in place of our values, where a program has replaced one of its namespaces by a copy."""
    found = {}
    for name, view in views.items():
        if (other := getattr(sys.modules.get("triton.knobs"), name, view)) is view:
            continue
        for slot in registry.slots(registry.by_name()[name]):
            written = slot.top()[0] in ("local", "assigned")
            if not (slot.key and (slot.in_key or written) and hasattr(view, slot.knob.name)):
                continue
            if (theirs := getattr(other, slot.knob.name, None)) == slot.read():
                continue
            if slot.in_key:
                found[slot] = slot.knob.key_text(getattr(theirs, "path", theirs), slot.holder) or "the default"
            if written:
                warn_once(
                    ("replaced", slot.name),
                    f"{slot.name} does not reach Triton while triton.knobs.{name} is replaced by another object. "
                    f"Put the original back, and use knobs.{name}.scope() to undo changes.",
                )
    return found


class Conditions:
    """`backend` is the one that compiles ("cuda", "hip", "cpu"), or `None` for any."""

    def __init__(self, backend: str | None = None) -> None:
        slots = watched()
        with state.lock:
            self._moment = (state.generation, _texts())
        self.own_writes: list[Slot] = []
        self._backend = backend
        unreached = native.align()
        found = keys.departures(slots)
        for slot, text in unreached.items():
            if slot.in_key:
                found[slot] = f"{found.get(slot, '')} (C++ sees {text!r})"
        for slot, text in _disagreements().items():
            found[slot] = f"{found.get(slot, '')} (Triton sees {text!r})"
        own = [slot for slot in found if keys.serves(slot, backend)]
        # What enters the key on disk.
        self.ingredients = {slot: found[slot] for slot in own if slot.in_key}
        # Whether a knob is on that acts only during a compile, so that the cache must not answer.
        self.forced = any(slot.knob.recompiles for slot in own)
        # Equal for two moments exactly if a kernel in memory may serve both.
        named = sorted((slot.name, text) for slot, text in found.items())
        if any(slot.knob.recompiles for slot in found):  # Each time that one is switched on, it acts again.
            named += [("cache.dump_dir", cache.dump_dir), ("switches", str(state.switches))]
        named += [(slot.name, text) for slot, text in keys.departures(C_COMPILER).items()]
        self.identity = sys.intern(repr(named))
        self.salt = ""

    def still_hold(self) -> bool:
        """A change that the compile made itself, as a hook or a backend may, counts only while it lasts."""
        with state.lock:
            if self._moment != (state.generation - len(self.own_writes), _texts()):
                return False
        return not self.own_writes or Conditions(self._backend).ingredients == self.ingredients


# The conditions of the compile that this thread is in.
compiling: ContextVar[Conditions | None] = ContextVar("knobs.compiling", default=None)
