"""`explain`: a knob's value, where it came from and what it hides."""

from __future__ import annotations

import os

from knobs.core import environ, mirrors, registry, state
from knobs.core.declaration import MASK
from knobs.core.errors import KnobError
from knobs.core.lean import TYPE_CHECKING

if TYPE_CHECKING:
    from typing import Any

    from knobs.core.slots import Layer, Slot


class ShownLayer:
    """What one layer says. `where` is a file and line, or a variable; `error` is set if its text is no value."""

    __slots__ = ("error", "origin", "value", "where")

    def __init__(self, layer: Layer) -> None:
        self.origin, self.where = layer.origin, layer.where
        self.value: Any = None
        self.error: str | None = None
        try:
            self.value = layer.value()
        except KnobError as error:
            self.error = str(error)
        if layer.slot.knob.secret and self.value is not None:
            self.value = MASK

    def __repr__(self) -> str:
        return f"{self.error or repr(self.value)} ({self.origin}{f', {self.where}' if self.where else ''})"


class Explanation:
    """Why a knob has its value. A secret's value is masked, and an invalid one is reported in `error`, not raised.

    `origin` is "local", "assigned", "env", "file" or "default". `hides` lists the weaker layers, the default last.
    `overwritten` is the text that the variable had at start-up, if other code has changed it since.
    """

    def __init__(self, slot: Slot) -> None:
        knob = slot.knob
        layers = list(map(ShownLayer, slot.layers()))
        if not (layers and knob.reads_itself and layers[-1].origin in ("env", "file")):
            layers.append(ShownLayer(slot.default()))
        top, *self.hides = layers
        self.value, self.origin, self.where, self.error = top.value, top.origin, top.where, top.error
        self.name = slot.name
        self.variable = knob.key or None
        self.help = knob.help
        self.in_key = slot.in_key
        self._slot = slot

    @property
    def overwritten(self) -> str | None:
        slot = self._slot
        original = environ.at_startup(slot.knob.key) if slot._key else None
        texts = [mirrors.outside(slot._key, slot), *(write.text for write in slot._files)]
        if not original or any(text is not None and os.fsdecode(text).strip() == original for text in texts):
            return None
        return MASK if slot.knob.secret else original

    def __repr__(self) -> str:
        place = f", {self.where}" if self.where else ""
        lines = [f"{self.name} = {self.error or repr(self.value)} ({self.origin}{place})"]
        lines += [f"  hides {layer}" for layer in self.hides]
        if (original := self.overwritten) is not None:
            lines.append(f"  {self.variable} was {original!r} at start-up; this process has changed it")
        return "\n".join(lines)


def explain(name: str) -> Explanation:
    """Explain the knob called `name`: either `cache.dir` or `TRITON_CACHE_DIR`."""
    state.using()
    return Explanation(registry.find(name))
