"""`explain`: a knob's value, where it came from and what it hides."""

from __future__ import annotations

import os

from knobs.core import environ, mirrors, registry, rules, state
from knobs.core.errors import KnobError
from knobs.core.hooks import function_name
from knobs.core.lean import TYPE_CHECKING
from knobs.core.printable import MASK, printable, without_passwords

if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from knobs.core.slots import Slot, ValueSource


class ShownSource:
    """One source of a knob's value, with secrets masked.

    `where` is a file and line, or a variable. `error` is set if the source's text is no valid value.
    """

    def __init__(self, source: ValueSource, read: Callable[[ValueSource], Any] | None = None) -> None:
        slot = source.slot
        knob = source.slot.knob
        self.value: Any = None
        self.origin, self.where = source.origin, source.where
        if source.pattern:
            self.where = f"{source.where}, for the kernels {source.pattern}"
        if source.locked_at:
            self.where = f"{source.where}, locked at {source.locked_at}"
        self.error: str | None = None
        try:
            if source.origin != "default" and knob.kind == "tool":  # a read would fall back to Triton's own
                knob.accept(source.setting(), slot.name)
            where = knob.found_in() if source.origin == "default" else None
            if where and slot.top().origin == "default":
                self.origin, self.where = "env", where
            value = source.value() if read is None else read(source)
            self.value = MASK if knob.secret and value is not None else without_passwords(value)
        except KnobError as error:
            self.error = str(error)
        except Exception as error:  # a descriptor of someone else's may raise anything
            cause = type(error).__name__ + ("" if knob.secret else f": {error}")
            self.error = printable(f"{knob.key} cannot be read ({slot.name}): {cause}")

    def __repr__(self) -> str:
        location = f", {self.where}" if self.where else ""
        return f"{self.error or repr(self.value)} ({self.origin}{location})"


def summary(slot: Slot) -> tuple[str, str]:
    """Return a knob's value as one line of text, and where it came from.

    A tool is given by its path, and a hook by its name.
    """
    shown = ShownSource(slot.top(), None if slot.knob.reads_itself else _setting_or_names)
    value = f"<{shown.error}>" if shown.error else repr(shown.value)
    location = f"{shown.origin}, {shown.where}" if shown.where else shown.origin
    return printable(value, keep=""), printable(location, keep="")


def _setting_or_names(source: ValueSource) -> Any:
    """Return a source's setting, with hooks by name: a hook's `repr` may hold the namespace's, and so never end."""
    setting = source.setting()
    if source.slot.knob.key or setting is None:
        return setting
    return [*map(function_name, setting.calls)] if hasattr(setting, "calls") else function_name(setting)


def all_sources(slot: Slot) -> list[ValueSource]:
    """Return a knob's sources, strongest first. The default is last, unless a user's descriptor hides it."""
    sources = list(slot.sources())
    hidden = sources and slot.knob.reads_itself and slot.knob._foreign and not sources[-1].written
    return sources if hidden else [*sources, slot.default()]


class Explanation:
    """Why a knob has its value. A secret's value is masked, and an invalid one is reported in `error`, not raised.

    `origin` is "local", "assigned", "env", "file" or "default". `hides` lists the weaker sources, the default last.
    `overwritten` is the text that the variable had at start-up, if other code has changed it since.
    """

    def __init__(self, slot: Slot) -> None:
        knob = slot.knob
        top, *self.hides = map(ShownSource, all_sources(slot))
        self.value = top.value
        self.origin = top.origin
        self.where = top.where
        self.error = top.error
        self.name = slot.name
        self.variable = knob.key or None
        self.help = knob.help
        self.in_key = slot.in_key
        self._slot = slot

    @property
    def overwritten(self) -> str | None:
        """The variable's text at start-up, masked, if other code has changed it since; or else `None`."""
        slot = self._slot
        original = environ.at_startup(slot.knob.key) if slot._key else None
        texts = [mirrors.outside(slot._key, slot), *(write.text for write in slot._files)]
        if not original or any(text is not None and os.fsdecode(text).strip() == original for text in texts):
            return None
        return MASK if slot.knob.secret else str(without_passwords(original))

    def __repr__(self) -> str:
        location = f", {self.where}" if self.where else ""
        lines = [f"{self.name} = {self.error or repr(self.value)} ({self.origin}{location})"]
        lines += [f"  hides {source}" for source in self.hides]
        original = self.overwritten
        if original is not None:
            lines.append(f"  {self.variable} was {original!r} at start-up; this process has changed it")
        return printable("\n".join(lines))


def explain(name: str, kernel: str | None = None) -> Explanation:
    """Explain the knob called `name`: `cache.dir` or `TRITON_CACHE_DIR`. With `kernel`, as that kernel sees it."""
    slot = registry.find(name)
    if slot._attaches:
        state.using()
    if kernel is None:
        return Explanation(slot)
    with rules.applied(getattr(kernel, "__name__", kernel), used=False):
        return Explanation(slot)
