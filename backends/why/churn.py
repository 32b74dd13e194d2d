"""Finds kernels that keep compiling for one reason, and says what to change."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from knobs.backends.why.history import COMPILED, Event

THRESHOLD = 8

_ADVICE = {
    "constant": "Make {name} an ordinary argument, or round it (triton.next_power_of_2) and mask.",
    "global": "Pass {name} as an ordinary argument.",
    "option": "Choose {name} from a few fixed values.",
    "knob": "Give {name} one value for the whole job.",
    "specialisation": "Use @triton.jit(do_not_specialize={name}) for those whose alignment matters little.",
    "evicted": "Raise cache.max_size or cache.max_entries.",
    "removed": "Keep cache.dir where nothing cleans it up.",
    "damaged": "Run `knobs cache verify`, and look for what else writes to cache.dir.",
    "unreadable": "Mend the permissions of cache.dir.",
    "forced": "Unset {name}.",
}


class Churn(NamedTuple):
    """One reason for which a kernel keeps being compiled or tuned, with its cost and the remedy."""

    kernel: str
    kind: str
    name: str | None
    compiles: int
    seconds: float
    cause: str
    advice: str
    verb: str = "compiled"
    """What was done `compiles` times: "compiled", "tuned" or "recompiled"."""


def find(events: Iterable[Event]) -> list[Churn]:
    """Return each reason for which a kernel keeps compiling, the costliest first."""
    by_kernel = defaultdict(list)
    for event in events:
        if event.outcome == COMPILED:
            by_kernel[event.kernel, event.ingredients.module].append(event)
    found = [churn for compiles in by_kernel.values() for churn in (*_values(compiles), *_repeats(compiles))]
    return sorted(found, key=lambda churn: -churn.seconds)


def keeps_changing(texts: set[str]) -> bool:
    """Return whether these are many values. Powers of two do not count: they are few, and are what rounding gives."""
    return len(texts) >= THRESHOLD and not all(text.isdecimal() and int(text).bit_count() == 1 for text in texts)


def _churn(compiles: list[Event], kind: str, name: str | None, cause: str) -> Churn:
    seconds = round(sum(event.seconds for event in compiles), 3)
    return Churn(compiles[0].kernel, kind, name, len(compiles), seconds, cause, _ADVICE[kind].format(name=name))


def _values(compiles: list[Event]) -> Iterator[Churn]:
    """Yield a `Churn` for each ingredient that keeps taking new values."""
    causes = {"constant": "{} is a constexpr and", "global": "the global {}", "option": "{}", "knob": "{}"}
    for kind, table in (("constant", "constants"), ("global", "globals"), ("option", "chosen"), ("knob", "knobs")):
        values = defaultdict(set)
        for event in compiles:
            for name, text in getattr(event.ingredients, table).items():
                values[name].add(text)
        for name, texts in values.items():
            if keeps_changing(texts):
                blamed = [event for event in compiles if _blames(event, kind, name) or event.against is None]
                if len(blamed) >= THRESHOLD:
                    yield _churn(blamed, kind, name, f"{causes[kind].format(name)} took {len(texts)} values")


def _blames(event: Event, kind: str, name: str) -> bool:
    return any(change.kind == kind and change.name == name for change in event.changes)


def _repeats(compiles: list[Event]) -> Iterator[Churn]:
    """Yield a `Churn` for each kind of reason that alone explains many compiles."""
    by_kind = defaultdict(list)
    for event in compiles:
        kinds = {change.kind for change in event.changes}
        if len(kinds) == 1:
            by_kind[kinds.pop()].append(event)
    for kind, blamed in by_kind.items():
        if len(blamed) < THRESHOLD:
            continue
        if kind == "specialisation":
            names = sorted({str(change.name).partition("[")[0] for event in blamed for change in event.changes})
            yield _churn(blamed, kind, str(names), f"Triton specialises on the values of {', '.join(names)}")
        elif kind == "forced":
            name = blamed[0].changes[0].name
            yield _churn(blamed, kind, name, f"{name} is set")
        elif kind in ("evicted", "removed", "damaged", "unreadable"):
            yield _churn(blamed, kind, None, f"its entries were {kind}")
