"""Keeps the latest tunings of `@triton.autotune` kernels, and says why each was needed.

A job only appends what it tuned. `knobs why` compares each tuning with the earlier ones when it is asked.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from knobs.backends.why import history
from knobs.backends.why.changes import Change, differing
from knobs.backends.why.churn import THRESHOLD, Churn, keeps_changing
from knobs.backends.why.ingredients import Table

DTYPE_OF = "the dtype of "
"""How the name of a dtype in a key begins."""

_LOG = history.Log("tunings-v1")
_COMPARED = 64  # with how many of a kernel's latest keys a tuning is compared

_FIRST = Change("first tuning", "first tuning")
_EDITED = Change("source", "the kernel, a helper or a value that it reads has changed")
_NOT_KEPT = Change("not kept", "it was tuned before, but autotuning.cache was off")
_UNNAMED = Change("no name", "its key or candidates hold an object that no stored result can name")
_UNFIT = Change("unfit", "the stored pick is wrong or unfit for this call")
_AT_ONCE = Change("at once", "another process tuned it at the same time")
_GONE = Change("removed", "it was tuned before, but that result is gone")

_REPEATS = {
    _NOT_KEPT.kind: ("its results are not kept", "Set autotuning.cache = true."),
    _UNNAMED.kind: (_UNNAMED.text, "Use numbers, text or dtypes there."),
    _GONE.kind: ("its results were removed", "Keep autotuning.dir and cache.dir where nothing cleans them up."),
}


class Tuning(NamedTuple):
    """One search for a key's best candidate."""

    kernel: str
    """`tuning:` and the kernel's name."""
    module: str
    time: float
    """When it ended."""
    seconds: float
    outcome: str
    key: Table
    """The text of each value in the key, by its argument. A string stands as its digest."""
    system: Table
    """The `target`, `device`, `Triton` and `autotuning.tag`."""
    knobs: Table
    source: str
    """A digest of the kernel's code. Empty if the result could not be named."""
    candidates: int
    """How many there were after pruning."""
    candidates_digest: str
    is_kept: bool
    """Whether the store was asked for a result, and given the new one."""
    was_unfit: bool
    """Whether a stored result was found, and could not be used."""


class Explained(NamedTuple):
    """A tuning with its reasons."""

    tuning: Tuning
    changes: list[Change]


def add(tuning: Tuning) -> None:
    """Add a tuning to the history."""
    _LOG.append(tuning._asdict())


def of_all_processes() -> list[Explained]:
    """Return the tunings of all processes that use this cache, newest first."""
    explained = []
    known: dict[tuple[str, str], dict[str, Tuning]] = defaultdict(dict)  # by kernel, the latest for each result
    for tuning in reversed(_LOG.read_all(Tuning)):
        earlier = known[tuning.kernel, tuning.module]
        identity = repr((tuning.key, tuning.system, tuning.knobs, tuning.source, tuning.candidates_digest))
        explained.append(Explained(tuning, _explain(tuning, earlier.get(identity), list(earlier.values()))))
        if tuning.outcome != history.FAILED:
            earlier.pop(identity, None)
            earlier[identity] = tuning
    return explained[::-1]


def _explain(new: Tuning, same: Tuning | None, earlier: Sequence[Tuning]) -> list[Change]:
    """Return why `new` was needed. `same` is the latest tuning for the very same result, if there was one."""
    if new.was_unfit:
        return [_UNFIT]
    if same is None:
        return min((_between(old, new) for old in reversed(earlier[-_COMPARED:])), key=len, default=[_FIRST])
    if not new.source:
        return [_UNNAMED]
    if not (new.is_kept and same.is_kept):
        return [_NOT_KEPT]
    return [_AT_ONCE] if new.time - new.seconds < same.time else [_GONE]


def _between(old: Tuning, new: Tuning) -> list[Change]:
    """Return how two tunings differ. Other candidates count only alone, since pruning may go by all the rest."""
    changes = []
    system = list(differing(old.system, new.system))
    for name, before, after in system:
        if name != "target" or len(system) == 1:  # Another device says it better.
            changes.append(
                Change(name.lower(), f"{name} {before or 'unset'} → {after or 'unset'}", name, before, after)
            )
    for name, before, after in differing(old.knobs, new.knobs):
        changes.append(Change("knob", f"{name} {before or 'default'} → {after or 'default'}", name, before, after))
    if old.source != new.source:
        changes.append(_EDITED)
    for name, before, after in differing(old.key, new.key):
        changes.append(Change("key", f"{name} {before or 'absent'} → {after or 'absent'}", name, before, after))
    return changes or [Change("candidates", f"its candidates changed ({old.candidates} → {new.candidates})")]


def churn(events: Iterable[Explained]) -> list[Churn]:
    """Return each reason for which a kernel keeps being tuned."""
    by_kernel = defaultdict(list)
    for event in events:
        if event.tuning.outcome != history.FAILED:
            by_kernel[event.tuning.kernel, event.tuning.module].append(event)
    return [each for tunings in by_kernel.values() for each in (*_changing_keys(tunings), *_repeats(tunings))]


def _changing_keys(events: Sequence[Explained]) -> Iterator[Churn]:
    """Yield a `Churn` for each argument in the key that keeps taking new values."""
    blamed_on = defaultdict(list)
    for event in events:
        changed = [change.name for change in event.changes if change.kind == "key" and change.name]
        for name in event.tuning.key if event.changes == [_FIRST] else changed:
            blamed_on[name].append(event)
    for name, blamed in blamed_on.items():
        values = {event.tuning.key.get(name, "") for event in blamed}
        if keeps_changing(values) and not name.startswith(DTYPE_OF):
            advice = f"Take {name} out of key=[...], or key on a rounded copy of it (triton.next_power_of_2)."
            yield _churn(blamed, "key", name, f"{name} is in its key and took {len(values)} values", advice)


def _repeats(events: Sequence[Explained]) -> Iterator[Churn]:
    """Yield a `Churn` for each reason that made the kernel tune many times for keys that it had tuned before."""
    for kind, (cause, advice) in _REPEATS.items():
        blamed = [event for event in events if event.changes[0].kind == kind]
        if len(blamed) >= THRESHOLD:
            yield _churn(blamed, kind, None, cause, advice)


def _churn(blamed: Sequence[Explained], kind: str, name: str | None, cause: str, advice: str) -> Churn:
    seconds = round(sum(event.tuning.seconds for event in blamed), 3)
    return Churn(blamed[0].tuning.kernel, kind, name, len(blamed), seconds, cause, advice, "tuned")
