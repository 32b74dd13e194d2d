"""One knob of one namespace object: its logs of writes, and the order of the layers."""

from __future__ import annotations

import os

from knobs.core import environ, handoff, mirrors, state
from knobs.core.errors import user_frame, warn_once
from knobs.core.lean import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from types import CodeType
    from typing import Any

    from knobs.core.descriptor import env_base

    # Text, or a code object and the offset of an instruction: finding its line can wait until someone asks.
    Place = str | tuple[CodeType, int]
    # The variable's text at the last read, and the value then; or else the function that gives the default.
    Memo = tuple[object, Any, Callable[[Any], Any] | None]


class Env:
    """The type of `knobs.env`. Assigning it hands a knob back to the layers below."""

    def __repr__(self) -> str:
        return "knobs.env"


env = Env()

NO_MEMO: Memo = (object(), None, None)


class Write:
    """An entry of a log. One from a file has only its text, which is parsed like a variable's."""

    __slots__ = ("mirrored", "owner", "place", "text", "value")

    def __init__(self, value: Any, place: Place, text: bytes | None = None, mirrored: bool = False) -> None:
        self.value = value
        self.place = place
        self.text = text
        self.mirrored = mirrored
        self.owner: state.Block | None = None

    @property
    def where(self) -> str:
        """A file and line, or a variable."""
        if isinstance(self.place, str):
            return self.place
        code, offset = self.place
        line = next((line for start, end, line in code.co_lines() if start <= offset < end), None)
        return f"{code.co_filename}:{line}"


def _with(log: tuple[Write, ...], write: Write) -> tuple[Write, ...]:
    if not log or write.owner is None:
        return (write,)
    return (*_without(log, write.owner), write)


def _without(log: tuple[Write, ...], owner: state.Block) -> tuple[Write, ...]:
    if log and log[-1].owner is owner:  # the usual case; an owner has one entry at most
        return log[:-1]
    return tuple([write for write in log if write.owner is not owner])


def caller() -> Place:
    """Where the user's code stands."""
    frame = user_frame()
    return frame.f_code, frame.f_lasti


def slot_of(holder: Any, knob: env_base[Any, Any]) -> Slot:
    """The state of `knob` in `holder`, made on first use."""
    try:
        return holder._slots[knob.name]  # type: ignore[no-any-return]
    except (AttributeError, KeyError):
        with state.lock:
            if not hasattr(holder, "_slots"):
                holder._slots = {}
            slots: dict[str, Slot] = holder._slots
            return slots.get(knob.name) or slots.setdefault(knob.name, Slot(holder, knob))


class Slot:
    def __init__(self, holder: Any, knob: env_base[Any, Any], source: Slot | None = None) -> None:
        self.holder = holder
        self.knob = knob
        self.source = source or self  # a copy's slot names the one it was copied from, and touches nothing else
        self.key = knob.raw_key
        self.in_key: bool = knob.enters_key(holder)
        self.writes: tuple[Write, ...] = ()
        self.files: tuple[Write, ...] = ()
        self.memo = NO_MEMO
        self.readers: list[Callable[[Memo], None]] = []  # each keeps a copy of the memo
        self.localised = False  # a `local` has named it, and tasks that began in that block may outlive it
        self.observers: tuple[object, list[Callable[[Slot | None], object]]] = (None, [])
        self.announce = getattr(holder, "_announce", None)
        self.parsed: tuple[bytes | None, Any] = (None, None)
        self.checked: tuple[Any, Any, bytes | None, bool] = (NO_MEMO, None, None, False)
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
            raw = mirrors.outside(self.key, self.source)
        if writes and writes[-1].value is not env:
            yield "assigned", writes[-1]
        if raw and not raw.isspace():
            yield "env", Write(None, self.knob.key, raw)
        for old in self.knob.old_keys:
            if text := environ.getenv(old):
                warn_once(old, f"{old} has been renamed: set {self.knob.key} instead.", FutureWarning)
                yield "env", Write(None, old, os.fsencode(text))
        if files and files[-1].text is not None:  # one without text withdraws an earlier file's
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
        """The value, which is remembered until the next write or change of the variable."""
        knob = self.knob
        writes, files, raw = self.writes, self.files, environ.data.get(self.key)
        text, value, derive = self.memo
        if text is raw and self not in (state.local_writes.get() or ()):
            return value if derive is None else derive(self.holder)
        origin, write = self.top()
        value = self.value(origin, write)
        if knob.stable and origin != "local" and self.source is self and not knob.old_keys:
            with state.lock:
                if writes is self.writes and files is self.files and raw is environ.data.get(self.key):
                    self.set_memo((raw, value, knob.derive if write is None else None))
        return value

    def set_memo(self, memo: Memo) -> None:
        self.memo = memo
        for remember in self.readers:
            remember(NO_MEMO if self.localised else memo)

    # Writing

    def prepare(self, value: Any, where: Place, local: bool = False, mirror: bool = True) -> Write:
        """Check a value and give any warning about it. Nothing changes yet."""
        last, checked, text, has_text = self.checked
        if value is not last:
            if isinstance(value, Env):
                return Write(env, where)
            checked, text, has_text = self._check(value)
        if self.source is not self:
            return Write(checked, where)
        write = Write(checked, where, text, has_text and mirror and not local and environ.propagating())
        if self.announce is not None:
            self.announce(self, checked, write.mirrored)
        return write

    def _check(self, value: Any) -> tuple[Any, bytes | None, bool]:
        """A value as it is kept, its text, and whether it has one. Loops tend to assign the same one again."""
        knob = self.knob
        checked = knob.accept(value, self)
        text = knob.to_env(checked) if self.key else None
        found = checked, None if text is None or text[0] is None else os.fsencode(text[0]), text is not None
        if knob.stable and type(value) in (bool, int, str) and checked == value:
            self.checked = (value, *found)
        return found

    def prepare_file(self, text: str, where: str) -> Write:
        """The same for text from a settings file."""
        value = self.knob.accept(self.knob.parse(text, name=self.name, source=where), self)
        write = Write(None, where, os.fsencode(text), environ.propagating())
        if self.announce is not None:
            self.announce(self, value, write.mirrored)
        return write

    def assign(self, value: Any, mirror: bool = True, place: Place | None = None) -> None:
        place = place or caller()
        if state.before_use and self.source is self:
            state.using()
        block = state.owning_local(self) if state.local_writes.get() is not None else None
        if block is None or (block.named is None and not self.knob.local):
            write = self.prepare(value, place, False, mirror)
            with state.lock:
                self.commit(write, state.owning_scope(self))
        else:
            self.knob.require_local(self.name)
            self.commit_local(self.prepare(value, place, True), block)
        state.notify(self)

    def commit(self, write: Write, owner: state.Block | None, file: bool = False) -> None:
        """Log a prepared write. The caller holds the lock."""
        write.owner = owner
        if owner is not None:
            owner.written[self] = None
        if file:
            self.files = _with(self.files, write)
        else:
            self.writes = _with(self.writes, write) if self.writes else (write,)
        self.changed()

    def commit_local(self, write: Write, owner: state.Block) -> None:
        write.owner = owner
        if not self.localised:
            with state.lock:
                self.localised = True
                self.set_memo(self.memo)
        local = state.Locals(state.local_writes.get() or ())
        local[self] = _with(local.get(self, ()), write)
        state.local_writes.set(local)

    def drop(self, owner: state.Block) -> Slot:
        self.writes = _without(self.writes, owner)
        if self.files:
            self.files = _without(self.files, owner)
        self.changed()
        return self

    def changed(self) -> None:
        """Bring the variable in line with the logs. The caller holds the lock."""
        if self.memo is not NO_MEMO:
            self.set_memo(NO_MEMO)
        if self.source is not self:
            return
        if self.in_key or self.knob.recompiles:
            state.generation += 1
            if self.knob.recompiles:
                state.switches += 1
            if (own := state.own_writes.get()) is not None:
                own.append(self)
        key, from_file = self.key, None
        write = self.writes[-1] if self.writes else None
        if write is None or write.value is env:
            write = None
            if self.files and self.files[-1].text is not None and not (mirrors.outside(key, self) or b"").strip():
                write = self.files[-1]
                from_file = (write.text, write.where) if write.mirrored and write.text else None
        if write is not None and write.mirrored:
            mirrors.cover(key, self, write.text)
        else:
            mirrors.withdraw(key, self)
        if from_file or handoff.shown:
            handoff.note(key, from_file)
