"""Makes the code that reads a variable with C's `getenv` see the value that its knob has, and watches for changes.

Triton's C++ takes only 1, true and on as true, and knows nothing of assignments. So it is shown each value in the
plainest spelling, beside `os.environ`, which keeps what the user wrote.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any

from knobs.backends.adapters import triton
from knobs.backends.bridge.patching import Group
from knobs.backends.bridge.replacing import Changes
from knobs.backends.kernels import snapshot
from knobs.backends.kernels.compiling import Compile, current
from knobs.core import environ, observers, registry, rules, state
from knobs.core.errors import KnobError
from knobs.core.frozen_knobs import deciding_sources
from knobs.core.slots import Slot, ValueSource
from knobs.namespaces import compilation, release, runtime
from knobs.namespaces.base import late_write_checks

_slots: dict[bytes, Slot] = {}
_wanted: set[Slot] = set()


group = Group("native", lost="Triton's C++ may read a variable differently from its knob", after="triton")
line_info = Group("line info", lost="compilation.disable_line_info cannot differ for one thread or kernel")


@group.replace("os:unsetenv")
@group.replace("os:putenv")
def _reporting(original: Callable[..., None]) -> Callable[..., None]:
    """Return a `putenv` or `unsetenv` that reports each write. Nothing else tells of one that is undone later."""
    return functools.partial(environ.reported, original)


@group.setup
def _show_the_knobs(changes: Changes) -> None:
    """Show C++ the knobs' values, now and after each change."""
    _slots.update({slot.knob.raw_key: slot for slot in registry.slots() if slot.knob.native and slot.knob.releases})
    _wanted.update(_slots.values())
    changes.observe(lambda _: _align(), _wanted.__contains__)
    changes.append(snapshot.mismatches, _align)
    changes.set_item(late_write_checks, registry.find("runtime.default_backend"), _driver_is_chosen)
    changes.set_item(vars(environ), "reporting", True)
    _align()


@line_info.wrap("triton.compiler.code_generator:CodeGenerator.__init__")
def _with_own_line_info(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """Obey a value for one thread or kernel. C++ reads the variable here, in the front end, which no worker runs."""
    slot = registry.find("compilation.disable_line_info")
    with state.lock:  # No other thread may see the variable while it is changed.
        if not _is_for_some(slot.top()):
            return original(*args, **kwargs)
        with environ.shown_briefly(slot.knob.raw_key, b"1" if compilation.disable_line_info else None):
            return original(*args, **kwargs)


@group.replace("os:_Environ.__delitem__")
@group.replace("os:_Environ.__setitem__")
def _telling_observers(stock: Callable[..., None]) -> Callable[..., None]:
    """Return a method of `os.environ` that also notifies a knob's observers when its variable is written."""

    def write(self: Any, key: Any, *text: Any) -> None:
        stock(self, key, *text)
        is_the_environment = self._data is environ.data
        slots = _slots_by_variable(registry.slots()).get(self.encodekey(key)) if is_the_environment else None
        if slots:
            for slot in slots:
                with contextlib.suppress(KnobError):  # Whoever reads the knob is told.
                    observers.notify(slot)
        elif os.fsdecode(key) in (rules.VARIABLE, *(slot.knob.key for slot in snapshot.unregistered)):
            with contextlib.suppress(KnobError):
                observers.notify(None)

    return write


_by_variable: tuple[object, dict[bytes, list[Slot]]] = (None, {})


def _slots_by_variable(slots: tuple[Slot, ...]) -> dict[bytes, list[Slot]]:
    global _by_variable
    if _by_variable[0] is not slots:
        found: dict[bytes, list[Slot]] = {}
        for slot in slots:
            found.setdefault(slot.knob.raw_key, []).append(slot)
        _by_variable = (slots, found)
    return _by_variable[1]


def _driver_is_chosen(backend: str | None) -> str | None:
    """Return a warning if it is too late to set `runtime.default_backend` to this value."""
    if backend == runtime.default_backend or not triton.has_default_driver():
        return None
    return (
        "runtime.default_backend is read once, when Triton first needs a driver, so it now affects only child "
        "processes. Set it earlier."
    )


def _plainest(source: ValueSource) -> str:
    """Return a source's value in the spelling that C++ understands."""
    text = source.slot.knob.to_env(source.setting())
    return (text and text[0]) or ""


def _align() -> dict[Slot, str]:
    """Show C++ the knobs' values. Return what it sees instead, for each knob whose value does not reach it.

    That happens where an assignment is not mirrored to the environment, or after a direct `putenv`.
    """
    unreached = {}
    with state.lock:
        tops = {top.slot.knob.raw_key: top for top in deciding_sources(_wanted)}
        environ.native_only.intersection_update(tops)  # the others have been removed, for C too
        for key, top in tops.items():
            try:
                shown = next((_plainest(source) for source in top.slot.sources() if source.in_environment), "")
                environ.show_native(key, os.fsencode(shown) or None)
                for_all = top.origin != "default" and not _is_for_some(top)
                if for_all and top.slot.in_key:
                    seen = environ.native_text(key)
                    if not _reads_as(seen, top):
                        unreached[top.slot] = f"C++ sees {seen!r}"
            except KnobError:
                pass  # whoever reads the knob is told
    return unreached


def _is_for_some(source: ValueSource) -> bool:
    """Return whether a source applies only to some threads or kernels."""
    return source.origin == "local" or source.pattern is not None


def beyond_this_process(backend: str | None) -> list[str]:
    """Return the knobs that only a worker can obey: a rule or a `local` gives them another value than C++ sees here."""
    local = state.local_writes.get()
    if local is None or not (local or local.rules):
        return []
    return [
        top.slot.name
        for top in deciding_sources(_wanted)
        if _is_for_some(top)
        and top.slot.backend in (None, backend)
        and release.has(top.slot.knob.releases)
        and not _reads_as(environ.native_text(top.slot.knob.raw_key), top)
    ]


class Watch:
    """Notes what others write, during a compile, to the variables in its key that C++ reads."""

    def __init__(self, call: Compile) -> None:
        self._call = call
        self._written: set[tuple[Slot, bytes | None]] = set()

    def __enter__(self) -> Watch:
        with state.lock:  # not in the middle of a knob's write
            environ.watchers[self] = self._note
        return self

    def __exit__(self, *_: object) -> None:
        environ.watchers.pop(self, None)

    def _note(self, key: bytes, raw: bytes | None) -> None:
        """Remember a write to a variable in the key, unless the compile itself makes it."""
        slot = _slots.get(key) or next((each for each in snapshot.unregistered if each.knob.raw_key == key), None)
        if slot and slot.in_key and current.get() is not self._call:
            self._written.add((slot, raw))

    def saw_a_change(self) -> bool:
        """Return whether a watched variable had, for however short a time, another value than in the snapshot."""
        taken = self._call.snapshot
        for slot, raw in self._written.copy():
            if slot.backend in (None, taken.backend):
                source = next((entry.source for entry in taken.key if entry.source.slot is slot), slot.default())
                if not _reads_as(os.fsdecode(raw or b""), source):
                    return True
        return False


def _reads_as(text: str, source: ValueSource) -> bool:
    """Return whether C++ would read this text as the source's value."""
    setting = source.setting()
    if not text or not isinstance(setting, bool):
        return text == _plainest(source) or (not text and source.origin == "default")
    return text.lower() in (("1", "true", "on") if setting else ("0", "false", "off"))
