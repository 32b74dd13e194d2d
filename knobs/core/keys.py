"""What the knobs add to a cache key."""

from __future__ import annotations

from knobs.core import environ, registry, state
from knobs.core.lean import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Iterable

    from knobs.core.namespace import base_knobs
    from knobs.core.slots import Slot


def departures(slots: Iterable[Slot]) -> dict[Slot, str]:
    """Those of `slots` that can take effect and are not at their default, each with the text that stands for it."""
    found, texts = {}, environ.data
    for slot in slots:
        knob = slot.knob
        if not (slot.writes or slot.files or slot.localised or slot.key in texts or knob.old_keys or knob.key_varies):
            continue  # Each compile asks, also on a hit, and nearly every knob is untouched.
        origin, write = slot.top()
        if (applies := getattr(slot.holder, "_applies", None)) and not applies(knob):
            continue
        setting = slot.value(origin, write) if knob.reads_itself else slot.setting(origin, write)
        if (text := knob.key_text(setting, slot.holder)) is not None:
            found[slot] = text
    return found


def ingredients(namespace: base_knobs | None = None, *, backend: str | None = None) -> dict[Slot, str]:
    """The knobs that change generated code now. `backend` ("cuda", "hip", "cpu") leaves out the other backends'."""
    return departures(slot for slot in registry.slots(namespace) if slot.in_key and serves(slot, backend))


def serves(slot: Slot, backend: str | None) -> bool:
    return backend is None or slot.holder._backend in (None, backend)


def fingerprint(namespace: str | base_knobs | None = None) -> str:
    """A SHA-256 of all that changes generated code, or of one namespace's share. A default adds nothing to it."""
    import hashlib

    state.using()
    holder = registry.namespace(namespace) if isinstance(namespace, str) else namespace
    named = sorted((slot.name, text) for slot, text in ingredients(holder).items())
    return hashlib.sha256(ascii(named).encode()).hexdigest()
