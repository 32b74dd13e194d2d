"""One knob of one namespace object: its logs of writes, and the order of the layers."""

from __future__ import annotations

import os

from knobs.core import environ, handoff, state
from knobs.core.errors import user_frame, warn_once
from knobs.core.lean import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

    from knobs.core.descriptor import env_base


class Env:
    """The type of `knobs.env`. Assigning it hands a knob back to the layers below."""

    def __repr__(self) -> str:
        return "knobs.env"


env = Env()

# First items of a `Slot.memo` that are no variable's text: the value holds whatever the text is, or nothing is known.
ANY_TEXT = object()
NO_MEMO = (object(), None, None)


class Write:
    """An entry of a log. One from a file has only its text, which is parsed like a variable's."""

    __slots__ = ("mirrored", "owner", "text", "value", "where")

    def __init__(self, value: Any, where: str, text: bytes | None = None, mirrored: bool = False) -> None:
        self.value = value
        self.where = where
        self.text = text
        self.mirrored = mirrored
        self.owner: state.Block | None = None


def _with(log: tuple[Write, ...], write: Write) -> tuple[Write, ...]:
    if not log or write.owner is None:
        return (write,)
    return (*[earlier for earlier in log if earlier.owner is not write.owner], write)


def caller() -> str:
    frame = user_frame()[0]
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


class Slot:
    __slots__ = ("chain", "files", "holder", "in_key", "key", "knob", "memo", "parsed", "source", "writes")

    def __init__(self, holder: Any, knob: env_base[Any, Any], source: Slot | None = None) -> None:
        self.holder = holder
        self.knob = knob
        self.source = source or self  # a copy's slot names the one it was copied from, and touches nothing else
        self.key = knob.raw_key
        self.in_key: bool = knob.enters_key(holder)
        self.writes: tuple[Write, ...] = ()
        self.files: tuple[Write, ...] = ()
        self.memo: tuple[Any, Any, Any] = NO_MEMO  # the variable's text; the value, or else a function that gives it
        self.parsed: tuple[bytes | None, Any] = (None, None)
        self.chain: Any = None
        if source is None and handoff.shown and (inherited := handoff.claim(self.key, self)):
            self.files = (Write(None, inherited[1], inherited[0], True),)

    @property
    def name(self) -> str:
        """The knob's full name, such as `cache.dir`."""
        return f"{getattr(self.holder, '_name', None) or type(self.holder).__name__}.{self.knob.name}"

    # Reading

    def layers(self) -> Iterator[tuple[str, Write]]:
        """The layers that set this knob, strongest first. Those of "env" and "file" hold unparsed text."""
        local = state.local_writes.get()
        if local is not None and (log := local.get(self)) and log[-1].value is not env:
            yield "local", log[-1]
        with state.lock:
            writes, files = self.writes, self.files
            raw = environ.outside(self.key, self.source)
        if writes and writes[-1].value is not env:
            yield "assigned", writes[-1]
        if raw and not raw.isspace():
            yield "env", Write(None, self.knob.key, raw)
        for old in self.knob.old_keys:
            if text := environ.getenv(old):
                warn_once(old, f"{old} has been renamed: set {self.knob.key} instead.", FutureWarning)
                yield "env", Write(None, old, os.fsencode(text))
        if files:
            yield "file", files[-1]

    def top(self) -> tuple[str, Write | None]:
        """The layer that decides the value."""
        local = state.local_writes.get()
        if self.writes or self.files or self.key in environ.data or self.knob.old_keys or (local and self in local):
            for layer in self.layers():
                return layer
        return "default", None

    def setting(self, origin: str, write: Write | None) -> Any:
        """One layer's value, in the form in which it is set."""
        if write is None:
            return self.knob.default_for(self.holder)
        if origin == "assigned" or origin == "local":
            return write.value
        text, value = self.parsed
        if text != write.text:
            assert write.text is not None
            variable, source = (write.where, "the environment") if origin == "env" else (self.knob.key, write.where)
            value = self.knob.parse(os.fsdecode(write.text), name=self.name, source=source, variable=variable)
            if self.knob.plain:
                self.parsed = (write.text, value)
        return value

    def value(self, origin: str, write: Write | None) -> Any:
        """One layer's value, in the form in which it is read."""
        if self.knob.reads_itself and origin != "assigned" and origin != "local":
            return self.knob.get()
        return self.knob.transform(self.setting(origin, write))

    def read(self) -> Any:
        """Find the value the long way, and remember it for the short way (see `descriptor.reader`)."""
        knob = self.knob
        writes, files, raw = self.writes, self.files, environ.data.get(self.key)
        origin, write = self.top()
        value = self.value(origin, write)
        if knob.stable and origin != "local" and self.source is self and not knob.old_keys:
            with state.lock:
                if writes is self.writes and files is self.files and raw is environ.data.get(self.key):
                    derive = knob.derive if write is None else None
                    self.memo = (ANY_TEXT if origin == "assigned" else raw, value, derive)
        return value

    # Writing

    def prepare(self, value: Any, where: str, local: bool = False, mirror: bool = True) -> Write:
        """Check a value and give any warning about it. Nothing changes yet."""
        if isinstance(value, Env):
            return Write(env, where)
        knob = self.knob
        write = Write(knob.accept(value, self), where)
        if self.source is self:
            if not local and self.key and (text := knob.to_env(write.value)) is not None:
                write.text = None if text[0] is None else os.fsencode(text[0])
                write.mirrored = mirror and environ.propagating()
            self._announce(write.value, write.mirrored)
        return write

    def prepare_file(self, text: str, where: str) -> Write:
        """The same for text from a settings file."""
        value = self.knob.accept(self.knob.parse(text, name=self.name, source=where), self)
        write = Write(None, where, os.fsencode(text), environ.propagating())
        self._announce(value, write.mirrored)
        return write

    def _announce(self, value: Any, mirrored: bool) -> None:
        if announce := getattr(self.holder, "_announce", None):
            announce(self, value, mirrored)

    def assign(self, value: Any, mirror: bool = True) -> None:
        if state.before_use and self.source is self:
            state.using()
        block = state.owning_local(self) if state.local_writes.get() is not None else None
        if block is None:
            write = self.prepare(value, caller(), False, mirror)
            with state.lock:
                self.commit(write, state.owning_scope(self))
        else:
            self.knob.require_local(self.name)
            self.commit_local(self.prepare(value, caller(), True), block)
        state.notify(self)

    def commit(self, write: Write, owner: state.Block | None, file: bool = False) -> None:
        """Log a prepared write. The caller holds the lock."""
        write.owner = owner
        if owner is not None:
            owner.written[self] = None
        if file:
            self.files = _with(self.files, write)
        else:
            self.writes = _with(self.writes, write)
        self.changed()

    def commit_local(self, write: Write, owner: state.Block) -> None:
        write.owner = owner
        local = state.Locals(state.local_writes.get() or ())
        local[self] = _with(local.get(self, ()), write)
        state.local_writes.set(local)

    def drop(self, owner: state.Block) -> Slot:
        self.writes = tuple([write for write in self.writes if write.owner is not owner])
        if self.files:
            self.files = tuple([write for write in self.files if write.owner is not owner])
        self.changed()
        return self

    def changed(self) -> None:
        """Bring the variable in line with the logs. The caller holds the lock."""
        self.memo = NO_MEMO
        if self.source is not self:
            return
        if self.in_key or self.knob.recompiles:
            state.generation += 1
        key, from_file = self.key, None
        write = self.writes[-1] if self.writes else None
        if write is None or write.value is env:
            write = None
            if self.files and not (environ.outside(key, self) or b"").strip():
                write = self.files[-1]
                from_file = (write.text, write.where) if write.mirrored and write.text else None
        if write is not None and write.mirrored:
            environ.cover(key, self, write.text)
        else:
            environ.withdraw(key, self)
        if from_file or handoff.shown:
            handoff.note(key, from_file)
