"""One knob of one namespace object: its logs of writes, and the order of the sources.

Outside `core`, only the names without an underscore are used.
"""

from __future__ import annotations

import os

from knobs.core import environ, handoff, mirrors, observers, secret_sources, secret_store, state
from knobs.core.errors import KnobError, KnobValueError, user_frame, warn_once
from knobs.core.lean import TYPE_CHECKING
from knobs.core.state import Write

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

    from knobs.core.declaration import Declaration
    from knobs.core.state import Block, Location

    # The variable's text at the last read, and the value then; or else the function that gives the default.
    Memo = tuple[object, Any, Callable[[Any], Any] | None]


class Env:
    """The type of `knobs.env`. Assigning it hands a knob back to the sources below."""

    def __repr__(self) -> str:
        return "knobs.env"


env = Env()

NO_MEMO: Memo = (object(), None, None)


class ValueSource:
    """One source of a knob's value. `origin` is "local", "assigned", "env", "file" or "default".

    `pattern` is set if it is a rule for some kernels, and `locked_at` if a file has locked the value.
    """

    __slots__ = ("_write", "locked_at", "origin", "pattern", "slot", "written")

    def __init__(self, slot: Slot, origin: str, write: Write | None = None, pattern: str | None = None) -> None:
        self.slot = slot
        self.origin = origin
        self._write = write
        self.pattern = pattern
        self.locked_at = None if write is None else write.locked_at
        self.written = origin == "assigned" or origin == "local"  # by the program, as opposed to parsed or default

    @property
    def where(self) -> str | None:
        """The file and line that set the value, or the variable."""
        location = None if self._write is None else self._write.location
        if not isinstance(location, tuple):
            return location
        code, offset = location
        line = next((line for start, end, line in code.co_lines() if start <= offset < end), None)
        return f"{code.co_filename}:{line}"

    @property
    def in_environment(self) -> bool:
        """Whether the variable shows this source's value, while no stronger source hides it."""
        return not self.pattern and (self.origin == "env" or (self._write is not None and self._write.mirrored))

    def text(self) -> str | None:
        """Return the text for a variable that would give the same value, if there is one. It is not checked."""
        if self._write is None:
            return None
        if self.written:
            text = self.slot.knob.to_env(self._write.value)
            return text and text[0]
        raw = self._write.text or b""
        return os.fsdecode(secret_store.reveal(raw) or raw) or None

    def text_for_children(self) -> str | None:
        """Return `text()`, with a handle in place of a secret."""
        text = self.text()
        return text and os.fsdecode(self.slot.concealed(os.fsencode(text)))

    @property
    def is_indirect(self) -> bool:
        """Whether the source is the environment, but the knob's own variable does not give the value."""
        knob = self.slot.knob
        is_faulty = isinstance(self._write, state.FaultyWrite)
        return self.origin == "env" and (is_faulty or self.where in (knob.file_key, knob.handle_key))

    def _revealed(self, text: bytes) -> bytes:
        """Return the secret of a handle, or any other text as it is. Raise if the secret is out of reach."""
        secret = secret_store.reveal(text)
        if secret is None:
            knob = self.slot.knob
            raise KnobValueError(
                f"{self.slot.name} is a secret that a parent process set, and this one cannot reach it: it is on "
                f"another host, in another container or of another user. Set {knob.file_key or knob.key} here."
            )
        return secret

    def setting(self) -> Any:
        """Return the value in the form in which it is set. Raise if a variable's or file's text is invalid."""
        slot = self.slot
        write = self._write
        knob = self.slot.knob
        if write is None:
            return knob.default_for(slot.holder)
        if self.written:
            return write.value
        if isinstance(write, state.FaultyWrite):
            raise KnobValueError(write.fault)
        if not write.text:  # a rule or a lock that holds a knob unset
            return None if knob.optional else knob.default_for(slot.holder)
        text, value = slot._parsed
        if text != write.text:
            where = self.where or ""
            if self.origin == "env" and not self.pattern:
                variable, source = where, "the environment"
            else:
                variable, source = knob.key, where
            revealed = os.fsdecode(self._revealed(write.text))
            value = knob.parse(revealed, name=slot.name, source=source, variable=variable)
            if knob.plain:
                slot._parsed = (write.text, value)
        return value

    def value(self) -> Any:
        """Return the value in the form in which it is read."""
        knob = self.slot.knob
        return knob.value_in(self) if knob.reads_itself and not self.written else knob.transform(self.setting())


def _under_lock(locked: ValueSource, others: Iterator[ValueSource]) -> list[ValueSource]:
    """Return a locked knob's sources, the locked one first. Warn once of each source that it overrules."""
    if locked._write is not None and secret_store.reveal(locked._write.text or b"") is None:
        return [*others, locked]  # A secret from another host: what is set here can take its place.
    sources = [locked, *others]
    slot = locked.slot
    for source in sources[1:]:
        try:
            agrees = source.setting() == locked.setting()
        except KnobError:
            agrees = False
        if not agrees:
            what = source.where if source.origin == "env" and not source.pattern else f"The value from {source.where}"
            message = f"{locked.locked_at} locks {slot.name} at {slot.knob.shown(locked.setting())}."
            warn_once((slot.name, source.where, locked.locked_at), f"{what} is passed over: {message}")
    return sources


def _with(log: tuple[Write, ...], write: Write) -> tuple[Write, ...]:
    """Return a log with `write` added in place of its owner's earlier one. A write with no owner replaces all."""
    if not log or write.owner is None:
        return (write,)
    return (*_without(log, write.owner), write)


def _without(log: tuple[Write, ...], owner: Block) -> tuple[Write, ...]:
    """Return a log without the write of `owner`."""
    if log and log[-1].owner is owner:  # the usual case; an owner has one entry at most
        return log[:-1]
    return tuple([write for write in log if write.owner is not owner])


def caller() -> Location:
    """Return the location of the user's code that called into this package."""
    frame = user_frame()
    return frame.f_code, frame.f_lasti


def slot_of(holder: Any, knob: Declaration[Any, Any]) -> Slot:
    """Return the slot of `knob` in `holder`, which is made on first use."""
    try:
        return holder._slots[knob.name]  # type: ignore[no-any-return]
    except (AttributeError, KeyError):
        with state.lock:
            if not hasattr(holder, "_slots"):
                holder._slots = {}
            slots: dict[str, Slot] = holder._slots
            return slots.get(knob.name) or slots.setdefault(knob.name, Slot(holder, knob))


class Slot:
    """The state of one knob in one namespace.

    `knob` is the declaration and `holder` the namespace. If `backend` is set, the knob enters only that backend's keys.
    """

    def __init__(self, holder: Any, knob: Declaration[Any, Any], original: Slot | None = None) -> None:
        self.holder = holder
        self.knob = knob
        self.in_key: bool = knob.enters_key(holder)
        self.backend: str | None = getattr(holder, "_backend", None)
        self.ever_local = False  # a rule or a `local` has named it, and tasks that began there may outlive that
        # Whether a write matters to Triton, so that the bridge must attach. A library's own knob usually does not.
        self._attaches = original is None and (self.in_key or knob.recompiles or hasattr(holder, "_announce"))
        self._original = original or self  # a copy's slot names the slot it was copied from, and touches nothing else
        self._key = knob.raw_key
        self._writes: tuple[Write, ...] = ()
        self._files: tuple[Write, ...] = ()
        self._memo = NO_MEMO
        self._readers: list[Callable[[Memo, bool], None]] = []  # each keeps a copy of the memo
        self._observers: tuple[object, list[Callable[[Any], object]]] = (None, [])
        self._announce = getattr(holder, "_announce", None)
        self._parsed: tuple[bytes | None, Any] = (None, None)
        self._checked: tuple[Any, Any, bytes | None, bool, bool] = (NO_MEMO, None, None, False, False)
        self._chain: Any = None
        self._adopted: Write | None = None
        self._handle_key = os.fsencode(knob.handle_key)
        self._file_key = os.fsencode(knob.file_key)
        # Whether any of `knob.variables` may set it. Most knobs are never secret, and look only at their own.
        self._may_be_secret = bool(knob.file_key) or knob.refuses_blank
        if self._handle_key in environ.data or (original is not None and original._may_be_secret):
            self._expect_secret()
        if original is None:
            self._inherit()

    def _inherit(self) -> None:
        """Take over what a parent process has from settings files."""
        if handoff.shown:
            for key in (self._handle_key, self._key):
                inherited = handoff.claim(key, self)
                if inherited:
                    text, where = inherited
                    self._files = (Write(None, where, text, mirrored=True),)
        if self._key in handoff.locks:
            text, where, locked_at = handoff.locks[self._key]
            self._files = (state.LockedWrite(where, text, mirrored=True, locked_at=locked_at),)
        if self._files:
            state.in_use.add(self._key)
            self._may_be_secret |= secret_store.is_handle(self._files[-1].text)

    def _expect_secret(self) -> None:
        """Look at all of `knob.variables` from now on."""
        self._may_be_secret = True
        state.in_use.add(self._key)

    def concealed(self, text: bytes) -> bytes:
        """Return what may stand in the environment for this text: itself, or for a secret its handle."""
        if not secret_store.is_handle(text) and not self.knob.conceals(os.fsdecode(text)):
            return text
        self._expect_secret()
        return secret_store.conceal(text)

    @property
    def name(self) -> str:
        """The knob's full name, such as `cache.dir`."""
        return f"{getattr(self.holder, '_name', None) or type(self.holder).__name__}.{self.knob.name}"

    def sources(self) -> Iterator[ValueSource]:
        """Yield the sources that set this knob, strongest first. The default is not among them."""
        writes, files, raw = self._shared()
        if files and files[-1].locked_at:
            yield from _under_lock(ValueSource(self, "file", files[-1]), self._unlocked_sources(writes, (), raw))
        else:
            yield from self._unlocked_sources(writes, files, raw)

    def _unlocked_sources(
        self, writes: tuple[Write, ...], files: tuple[Write, ...], raw: bytes | None
    ) -> Iterator[ValueSource]:
        """Yield the sources in the order local, assigned, environment, file.

        A rule comes before others of its origin.
        """
        local = state.local_writes.get()
        rules = []
        log = None if local is None else local.get(self)
        if log and log[-1].value is not env:
            yield ValueSource(self, "local", log[-1])
        if local is not None and local.rules:
            rules = [ValueSource(self, rule.origin, rule.write, rule.pattern) for rule in local.rules[1].get(self, ())]
            yield from (rule for rule in rules if rule.origin == "assigned")
        if writes and writes[-1].value is not env:
            yield ValueSource(self, "assigned", writes[-1])
        if rules:
            yield from [rule for rule in rules if rule.origin == "env"]
        if self._may_be_secret:
            write = self._secret_variables(raw)
            if write:
                yield ValueSource(self, "env", write)
        elif raw and not raw.isspace():
            yield ValueSource(self, "env", Write(None, self.knob.key, raw))
        for old in self.knob.old_keys:
            text = environ.getenv(old)
            if text:
                if self.knob.renamed:
                    warn_once(old, f"{old} has been renamed: set {self.knob.key} instead.", FutureWarning)
                yield ValueSource(self, "env", Write(None, old, os.fsencode(text)))
        if rules:
            yield from [rule for rule in rules if rule.origin == "file"]
        if files and files[-1].text is not None:  # one without text withdraws an earlier file's
            yield ValueSource(self, "file", files[-1])

    def _secret_variables(self, raw: bytes | None) -> Write | None:
        """Return what `knob.variables` set, under our mirrors. `raw` is the text of the knob's own variable."""
        with state.lock:
            path = mirrors.outside(self._file_key, self._original)
            handle = mirrors.outside(self._handle_key, self._original)
        if raw is None and path is None and handle is None:
            return None
        return secret_sources.given(self.knob, self.name, raw, path, handle)

    def variables(self) -> dict[str, str | None]:
        """Return the variables that give another process the value that this thread sees. `None` means unset."""
        top = self.top()
        knob = self.knob
        if self._may_be_secret and top.origin == "env" and top.where in knob.variables:
            texts = {name: mirrors.outside(os.fsencode(name), self) for name in knob.variables}
            return {name: None if raw is None else os.fsdecode(raw) for name, raw in texts.items()}
        text = top.text() if top.origin == "env" and not top.pattern else top.text_for_children()
        if not self._may_be_secret:
            return {knob.key: text}
        variable = knob.handle_key if text and secret_store.is_handle(os.fsencode(text)) else knob.key
        return dict.fromkeys(knob.variables) | {variable: text}

    def top(self) -> ValueSource:
        """Return the source that decides the value."""
        local = state.local_writes.get()
        has_variable = self._key in environ.data or self.knob.old_keys or self._may_be_secret
        if self._writes or self._files or has_variable or local is not None:
            for source in self.sources():
                return source
        return ValueSource(self, "default")

    def default(self) -> ValueSource:
        """Return the default as a source."""
        return ValueSource(self, "default")

    def read(self) -> Any:
        """Return the value. It is remembered until the next write or change of the variable."""
        knob = self.knob
        writes, files, raw = self._writes, self._files, environ.data.get(self._key)
        text, value, derive = self._memo
        local = state.local_writes.get()
        shared = local is None or not (self in local or (local.rules and self in local.rules[1]))
        if text is raw and shared:
            return value if derive is None else derive(self.holder)
        all_frozen = tuple(state.all_frozen.values())
        source = self.top()
        value = source.value()
        if knob.stable and shared and self._original is self and not (knob.old_keys or knob.file_key):
            with state.lock:
                if raw is not None:
                    state.in_use.add(self._key)
                now = (writes, files, mirrors.outside(self._key, self))
                still = writes is self._writes and files is self._files and raw is environ.data.get(self._key)
                # Every thread reads the memo, so it must be right under each `FrozenKnobs` too.
                if still and all(frozen.get(self, now) == now for frozen in (*all_frozen, *state.all_frozen.values())):
                    self._set_memo((raw, value, knob.derive if source.origin == "default" else None))
        return value

    def stamp(self) -> tuple[Slot, Any, bytes | None]:
        """Return a token that stays equal while the process-wide value does and no file is loaded.

        This is quicker than a read.
        """
        return self, self._writes[-1].value if self._writes else env, environ.data.get(self._key)

    def parse(self, text: str, source: str) -> Any:
        """Return text from `source` as a setting that may be assigned. Raise if the text is invalid."""
        return self.knob.accept(self.knob.parse(text, name=self.name, source=source), self.name)

    def assign(self, value: Any, mirror: bool = True, location: Location | None = None) -> None:
        """Write a value, as part of the `local` or `scope` that covers the knob. `env` withdraws the assignment."""
        location = location or caller()
        if state.before_use and self._attaches:
            state.using()
        block = self._owning_local() if state.local_writes.get() is not None else None
        if block is None or (block.named is None and not self.knob.local):
            write = self._prepare(value, location, False, mirror)
            with state.lock:
                self._commit(write, self._owning_scope())
        else:
            self.knob.require_local(self.name)
            self._commit_local(self._prepare(value, location, True), block)
        observers.notify(self)

    def require_unlocked(self, setting: Any) -> None:
        """Raise if a settings file has locked the knob at another value."""
        top = self.top()
        if top.locked_at and setting != top.setting():
            raise KnobError(
                f"{self.name} cannot be {self.knob.shown(setting)}: {top.locked_at} locks it at "
                f"{self.knob.shown(top.setting())}. Take it out of `locked` there to change it."
            )

    def adopt(self, value: Any, where: str) -> None:
        """Take `value` as the earliest assignment, in place of the one adopted before. No scope undoes it."""
        write = None if value is env else Write(self._check(value)[0], where)
        if write or self._adopted:
            state.in_use.add(self._key)
            with state.lock:
                others = [each for each in self._writes if each is not self._adopted]
                self._writes = (write, *others) if write else tuple(others)
                self._adopted = write
                self._changed()
            observers.notify(self)

    def set_default(self, value: Any) -> None:
        """Replace the declaration's default."""
        with state.lock:
            self.knob.default = self.knob._default = value
            self.knob.derive = None
            self._set_memo(NO_MEMO)

    def _shared(self) -> state.Shared:
        """Return the process-wide sources, as this thread or task sees them."""
        local = state.local_writes.get()
        frozen = None if local is None else local.frozen
        if frozen is not None and id(frozen) in state.all_frozen and self in frozen:
            return frozen[self]
        with state.lock:
            return self._writes, self._files, mirrors.outside(self._key, self._original)

    def _set_memo(self, memo: Memo) -> None:
        """Replace the remembered value, here and in each getter that keeps a copy."""
        if memo is not NO_MEMO:  # Even if this is interrupted, no reader has a memo while the slot has none.
            self._memo = memo
        for remember in self._readers:
            remember(memo, self.ever_local)
        self._memo = memo

    def _prepare(self, value: Any, where: Location, local: bool = False, mirror: bool = True) -> Write:
        """Check a value, give any warning about it, and return its write. Nothing changes yet."""
        last, checked, text, has_text, is_secret = self._checked
        if value is not last:
            if isinstance(value, Env):
                return Write(env, where)
            checked, text, has_text, is_secret = self._check(value)
        if self._original is not self:
            return Write(checked, where)
        if self._files and self._files[-1].locked_at:
            self.require_unlocked(checked)
        write = Write(checked, where, text, has_text and mirror and not local and environ.propagating())
        if is_secret and text and write.mirrored:
            write.text = self.concealed(text)
        if self._announce is not None:
            self._announce(self, checked, write.mirrored or local)
        return write

    def _check(self, value: Any) -> tuple[Any, bytes | None, bool, bool]:
        """Return a value as it is kept, its text, whether it has a text, and whether that is a secret.

        The answer is remembered, since loops tend to assign the same value again.
        """
        knob = self.knob
        checked = knob.accept(value, self.name)
        knob.kept(checked, self)
        text = knob.to_env(checked) if self._key else None
        if text is None or text[0] is None:
            found: tuple[Any, bytes | None, bool, bool] = checked, None, text is not None, False
        else:
            found = checked, os.fsencode(text[0]), True, knob.conceals(text[0])
        if knob.stable and type(value) in (bool, int, str) and checked == value:
            self._checked = (value, *found)
        return found

    def _owning_scope(self) -> Block | None:
        """Return the writer's innermost open scope that covers the knob, or else the process's newest such scope."""
        scopes = state.scopes
        if scopes:
            holder = self.holder
            entered = state.blocks.get()
            if entered:
                block = entered[-1]
                if block.holder is holder and block is scopes[-1]:  # the usual case
                    return block
            everything = None if self._original is self else holder  # a copy belongs to no scope but its own
            for block in (*scopes, *entered)[::-1]:
                if (block.holder is holder or block.holder is everything) and block.named is None and block.open:
                    return block
        return None

    def _owning_local(self) -> Block | None:
        """Return the writer's `local` that names the knob, or an open scope inside it that covers the knob."""
        inner = None
        for block in reversed(state.blocks.get()):
            if block.named is not None:
                if self in block.named:
                    return inner or block
            elif inner is None and block.open and (block.holder is None or block.holder is self.holder):
                inner = block
        return None

    def _commit(self, write: Write, owner: Block | None, file: bool = False) -> None:
        """Log a prepared write. The caller holds the lock."""
        write.owner = owner
        state.in_use.add(self._key)
        if owner is not None:
            owner.written[self] = None
        if state.all_frozen:
            for frozen in state.my_frozen():
                if self in frozen:
                    writes, files, raw = frozen[self]
                    frozen[self] = (writes, _with(files, write), raw) if file else (_with(writes, write), files, raw)
        if file:
            self._files = _with(self._files, write)
        else:
            self._writes = _with(self._writes, write) if self._writes else (write,)
        self._changed()

    def _may_differ_by_context(self) -> None:
        """Make the getters check, from now on, whether a `local` or a rule gives their thread another value."""
        state.in_use.add(self._key)
        with state.lock:
            self._set_memo(NO_MEMO)
            self.ever_local = True

    def _commit_local(self, write: Write, owner: Block) -> None:
        """Log a prepared write for this thread or task alone."""
        write.owner = owner
        if not self.ever_local:
            self._may_differ_by_context()
        local = state.local_writes.get()
        logs = dict(local or ())
        state.set_locals({**logs, self: _with(logs.get(self, ()), write)}, None if local is None else local.frozen)

    def _drop(self, owner: Block) -> Slot:
        """Undo the writes of the scope `owner`. Return this slot. The caller holds the lock."""
        if state.all_frozen:
            for frozen in state.my_frozen():
                if self in frozen:
                    writes, files, raw = frozen[self]
                    frozen[self] = (_without(writes, owner), _without(files, owner), raw)
        self._writes = _without(self._writes, owner)
        if self._files:
            self._files = _without(self._files, owner)
        self._changed()
        return self

    def _changed(self) -> None:
        """Bring the variable in line with the logs. The caller holds the lock."""
        if self._memo is not NO_MEMO:
            self._set_memo(NO_MEMO)
        if self._original is not self:
            return
        key = self._key
        from_file = None
        write = self._writes[-1] if self._writes else None
        if write is not None and write.value is env:
            write = None
        last = self._files[-1] if self._files and self._files[-1].text is not None else None
        if last and (last.locked_at or not (write or self._is_set_outside())):
            write = last
            if last.mirrored and last.text:
                from_file = (last.text, str(last.location))
        if handoff.locks or (write is not None and write.locked_at):
            handoff.note_lock(key, write)
        if self._may_be_secret:
            self._mirror_in_all_variables(write, from_file)
            return
        if write is not None and write.mirrored:
            mirrors.cover(key, self, (write.text or None) if write.locked_at else write.text)
        else:
            mirrors.withdraw(key, self)
        if from_file or handoff.shown:
            handoff.note(key, from_file)

    def _is_set_outside(self) -> bool:
        """Whether the environment sets the knob, apart from our mirrors."""
        raw = mirrors.outside(self._key, self)
        return bool(self._secret_variables(raw) if self._may_be_secret else raw and raw.strip())

    def _mirror_in_all_variables(self, write: Write | None, from_file: tuple[bytes, str] | None) -> None:
        """Put the write's text in the one of `knob.variables` that is for it, and unset the others."""
        text = None if write is None else write.text or None
        chosen = self._handle_key if secret_store.is_handle(text) else self._key
        for key in map(os.fsencode, self.knob.variables):
            if write is not None and write.mirrored:
                mirrors.cover(key, self, text if key == chosen else None)
            else:
                mirrors.withdraw(key, self)
            handoff.note(key, from_file if key == chosen else None)
