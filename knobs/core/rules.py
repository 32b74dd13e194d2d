"""Rules: values for the kernels whose name matches a pattern.

Child processes get them in `KNOBS_KERNELS`, as JSON: `{"version": 1, "rules": [[pattern, knob, text, origin, where]]}`.
"""

from __future__ import annotations

import atexit
import contextlib
import fnmatch
import json
import os
import sys
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from knobs.core import environ, mirrors, observers, registry, state
from knobs.core.blocks import Scope, named_values
from knobs.core.errors import KnobError, did_you_mean, warn, warn_once
from knobs.core.slots import Slot, ValueSource, caller, env
from knobs.core.state import Rule, Write

if TYPE_CHECKING:
    from knobs.core.blocks import Prepared
    from knobs.core.state import Location

VARIABLE = "KNOBS_KERNELS"
MAX_BYTES = 100_000  # a longer variable would keep children from starting
_KEY = VARIABLE.encode()
_STRENGTH = {"file": 0, "env": 1, "assigned": 2, "local": 3, "default": -1}

_own: list[Rule] = []  # replaced, never changed
_replaced: dict[Rule, state.Block | None] = {}  # by a later load of their file, with the scope that will undo that
_inherited: tuple[bytes | None, list[Rule]] = (None, [])
_by_kernel: dict[str, state.Locals | None] = {}
_patterns: dict[str, tuple[str, bool]] = {}  # where each was given, and whether in this process
_kernels: set[str] = set()  # the kernels that were compiled or launched while there was a rule
_matched: set[str] = set()  # the patterns that one of them has matched


def make(pattern: object, slot: Slot, origin: str, write: Write) -> Rule:
    """Build a rule. Raise if the pattern is invalid, or the knob cannot be set for one kernel."""
    if not isinstance(pattern, str) or not pattern.strip() or len(pattern) > 1000:
        raise KnobError(f"{pattern!r:.100} is no pattern of kernel names. Give a name, or one such as 'attn_*'.")
    knob = slot.knob
    also = getattr(slot.holder, "_per_kernel", ())
    if not (knob.local and (slot.in_key or knob.recompiles or also is True or knob.name in also)):
        raise KnobError(
            f"{slot.name} cannot be set for one kernel ({pattern}): it acts on the process, not on a compile or on "
            "tuning. Set it without a pattern."
        )
    return Rule(pattern.strip(), slot, origin, write)


def everything() -> list[Rule]:
    """Return the inherited rules and this process's own, earliest first."""
    global _inherited
    raw = mirrors.outside(_KEY, _Log)
    if raw != _inherited[0]:
        _inherited = (raw, list(_parse(raw)) if raw and raw.strip() else [])
        _announce(_inherited[1], own=False)
    return [rule for rule in (*_inherited[1], *_own) if rule not in _replaced]


def _parse(raw: bytes) -> Iterator[Rule]:
    """Yield the rules in the text of `KNOBS_KERNELS`.

    Unknown knobs are passed over; any other fault warns and ends it.
    """
    try:
        received = json.loads(raw)
        if received["version"] != 1:
            raise KnobError("it was written by a newer knobs")
        for pattern, name, text, origin, where in received["rules"]:
            with contextlib.suppress(AttributeError):  # a knob that only the parent has
                write = Write(None, str(where), os.fsencode(text))
                yield make(pattern, registry.find(name), "file" if origin == "file" else "env", write)
    except (KnobError, ValueError, TypeError, KeyError, RecursionError) as error:
        warn_once((VARIABLE, raw), f"{VARIABLE} is passed over: {error}. Unset it, and use `knobs run --set`.")


def as_text(rules: Iterable[Rule]) -> str | None:
    """Return the text of `KNOBS_KERNELS` for these rules, or `None` if no child could get any of them."""
    rows = []
    for rule in rules:
        source = source_of(rule)
        if rule.slot.knob.key and (source.text() is not None or not source.written or rule.write.value is None):
            rows.append([rule.pattern, rule.slot.name, source.text_for_children() or "", rule.origin, source.where])
    return json.dumps({"version": 1, "rules": rows}) if rows else None


def source_of(rule: Rule) -> ValueSource:
    """Return a rule as a source of its knob's value."""
    return ValueSource(rule.slot, rule.origin, rule.write, rule.pattern)


def effective() -> list[Rule]:
    """Return the rules that no stronger source hides in this thread, weakest first."""
    with applied(None):
        tops = [(rule, rule.slot.top()) for rule in everything()]
    kept = [rule for rule, top in tops if _STRENGTH[rule.origin] >= _STRENGTH[top.origin] and not top.locked_at]
    return sorted(kept, key=lambda rule: _STRENGTH[rule.origin])


class _Log:
    """The entry in `Block.written` through which a scope undoes its rules."""

    @staticmethod
    def _drop(owner: state.Block) -> None:
        replaced = {rule: scope for rule, scope in _replaced.items() if scope is not owner}
        _set([rule for rule in _own if rule.write.owner is not owner], replaced)


def _set(rules: list[Rule], replaced: dict[Rule, state.Block | None]) -> None:
    """Replace this process's rules, and mirror them into `KNOBS_KERNELS`. The caller holds the lock."""
    global _own, _replaced
    everything()  # which looks at the variable again
    rules = [rule for rule in rules if replaced.get(rule, rule) is not None]
    mirrored = [*_inherited[1], *(rule for rule in rules if rule.write.mirrored)]
    for_children = [rule for rule in mirrored if rule not in replaced]
    text = as_text(for_children)
    if len(text or "") > MAX_BYTES:
        raise KnobError(
            f"The rules for single kernels take more than {MAX_BYTES} bytes. Use fewer, with wider patterns."
        )
    replaced = {rule: replaced[rule] for rule in (*_inherited[1], *rules) if rule in replaced}
    _own, _replaced = rules, replaced
    if for_children != _inherited[1]:
        mirrors.cover(_KEY, _Log, text.encode() if text else None)
    else:
        mirrors.withdraw(_KEY, _Log)
    _announce(rules, own=True)


def _announce(rules: list[Rule], own: bool) -> None:
    """Note the patterns of new rules, and tell their slots that a value may now differ by kernel."""
    _by_kernel.clear()
    for rule in rules:
        _patterns.setdefault(rule.pattern, (source_of(rule).where or VARIABLE, own))
        if not rule.slot.ever_local:
            rule.slot._may_differ_by_context()
            observers.notify(rule.slot)


def sources(slots: Container[Slot]) -> list[ValueSource]:
    """Return the effective rules for these knobs, weakest first. Of equal patterns, only the winner is kept."""
    winners: dict[tuple[str, Slot], Rule] = {}
    for rule in reversed(effective()):
        winners.setdefault((rule.pattern, rule.slot), rule)
    return [source_of(rule) for rule in reversed(winners.values()) if rule.slot in slots]


def of_compiles() -> list[str]:
    """Return the rules that may change a binary, as texts for the key of something that holds several kernels."""
    found = []
    for rule in effective():
        slot = rule.slot
        source = source_of(rule)
        if slot.knob.recompiles and source.setting():
            found.append(os.urandom(8).hex())
        elif slot.in_key or slot.name.startswith("build."):
            found.append(f"{rule.pattern}:{slot.name}={slot.knob.key_text(source.setting(), slot.holder)}")
    return found


def forget() -> None:
    """Drop this process's own rules, as a forked worker must."""
    with state.lock:
        if _own or _replaced:
            _set([], {})


def set_from_files(rules: list[Rule], replacing: tuple[str, ...]) -> None:
    """Add files' rules, in place of those whose location starts with one of `replacing`."""
    if rules:
        state.using()
    for rule in rules:
        if rule.slot._announce is not None:
            rule.slot._announce(rule.slot, source_of(rule).setting(), True)
    with state.lock:
        stale = [
            rule for rule in everything() if rule.origin == "file" and str(rule.write.location).startswith(replacing)
        ]
        owners = {rule: rule.slot._owning_scope() for rule in (*stale, *rules)}
        if not owners:
            return
        for owner in filter(None, owners.values()):
            owner.written[_Log] = None
        for rule in rules:
            rule.write.owner = owners[rule]
        _set([*_own, *rules], _replaced | {rule: owners[rule] for rule in stale})
    observers.notify(None)


class ForKernels(Scope):
    """A scope that adds rules. It undoes no other write that is made inside it."""

    __slots__ = ("_pattern",)

    def __init__(self, pattern: str, values: Mapping[str, Any], where: Location = "") -> None:
        super().__init__(_NO_KNOBS, values, where)
        self._pattern = pattern

    def _again(self, where: Location) -> ForKernels:
        return ForKernels(self._pattern, self._values or {}, where)

    def _attach(self) -> None:
        state.using()

    def _prepare(self) -> Prepared:
        where = self._where or caller()
        prepared = []
        for name, value in (self._values or {}).items():
            slot = make(self._pattern, registry.find(name), "assigned", Write(None, where)).slot
            write = slot._prepare(value, where, local=True)
            if write.value is env:
                raise KnobError(f"for_kernels() needs a value for {slot.name}. Leave it out to keep the usual one.")
            write.mirrored = environ.propagating()
            prepared.append((slot, write))
        return prepared

    def _open(self, block: state.Block, prepared: Prepared) -> None:
        with state.lock:
            block.written[_Log] = None
            for _, write in prepared:
                write.owner = block
            _set([*_own, *(make(self._pattern, slot, "assigned", write) for slot, write in prepared)], _replaced)
        observers.notify(None)


_NO_KNOBS: Any = type("rules", (), {"_variables": ()})()


def for_kernels(pattern: str, values: Mapping[str, Any]) -> ForKernels:
    """Give knobs values for the kernels whose name matches `pattern`, process-wide, until the block ends.

    `*` in the pattern stands for any text, and `?` for one character: `for_kernels("attn_*", {"runtime.debug": True})`.
    """
    return ForKernels(pattern, named_values(values, "for_kernels"))


def _view(kernel: str) -> state.Locals | None:
    """Collect the rules that match a kernel, in the form in which a thread sees them."""
    found: dict[object, list[Rule]] = {}
    for rule in reversed(everything()):
        if fnmatch.fnmatchcase(kernel, rule.pattern):
            found.setdefault(rule.slot, []).append(rule)
    return state.Locals((), None, (kernel, found)) if found else None


def view_of(kernel: str) -> state.Locals | None:
    """Return the rules that a thread sees while it compiles or launches this kernel, or `None` if there are none.

    The answer is remembered, since each launch asks.

    The kernel then counts as used, for the warning of patterns that matched nothing.
    """
    try:
        return _by_kernel[kernel]
    except KeyError:
        with state.lock:
            _kernels.add(kernel)
            view = _by_kernel[kernel] = _view(kernel)
            _matched.update(pattern for pattern in _patterns if fnmatch.fnmatchcase(kernel, pattern))
            return view


class applied:
    """A block in which this thread sees the knobs as `kernel` does.

    With `used=False`, the kernel does not count as having matched any pattern.
    """

    __slots__ = ("_kernel", "_outer", "_used")

    def __init__(self, kernel: str | None, used: bool = True) -> None:
        self._kernel = kernel
        self._used = used

    def __enter__(self) -> None:
        self._outer = outer = state.local_writes.get()
        # Inside a block for the same kernel, the rules stay as they were when that block began.
        if outer is None or outer.rules is None or outer.rules[0] != self._kernel:
            if self._kernel is None:
                view = None
            elif self._used:
                view = view_of(self._kernel)
            else:
                view = _view(self._kernel)
            if outer is None:
                state.local_writes.set(view)
            elif view is not None or outer.rules is not None:
                state.local_writes.set(state.Locals(outer, outer.frozen, None if view is None else view.rules))

    def __exit__(self, *_: object) -> None:
        inner = state.local_writes.get()
        outer = self._outer
        if inner and inner != outer:  # A hook has written to a `local` that is still open.
            outer = state.Locals(inner, inner.frozen, None if outer is None else outer.rules)
        state.local_writes.set(outer)


@atexit.register
def _warn_of_idle_patterns(pid: int = os.getpid()) -> None:
    """Warn at exit of each pattern that matched no kernel.

    A process that only starts others, such as torchrun, has no kernels, and stays silent.
    """
    for pattern, (where, own) in _patterns.items():
        if pattern not in _matched and pid == os.getpid() and (_kernels or (own and "triton" in sys.modules)):
            hint = did_you_mean(pattern, _kernels, f"Its kernels were: {', '.join(sorted(_kernels)[:10]) or 'none'}.")
            message = f"The settings for the kernels {pattern!r} ({where}) matched no kernel of this process. {hint}"
            warn(message)
