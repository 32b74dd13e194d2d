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
    kernel: str
    kind: str
    name: str | None
    compiles: int
    seconds: float
    cause: str
    advice: str


def find(events: Iterable[Event]) -> list[Churn]:
    """The costliest first."""
    by_kernel = defaultdict(list)
    for event in events:
        if event.outcome == COMPILED:
            by_kernel[event.kernel, event.ingredients.module].append(event)
    found = [churn for compiles in by_kernel.values() for churn in (*_values(compiles), *_repeats(compiles))]
    return sorted(found, key=lambda churn: -churn.seconds)


def _churn(compiles: list[Event], kind: str, name: str | None, cause: str) -> Churn:
    seconds = round(sum(event.seconds for event in compiles), 3)
    return Churn(compiles[0].kernel, kind, name, len(compiles), seconds, cause, _ADVICE[kind].format(name=name))


def _values(compiles: list[Event]) -> Iterator[Churn]:
    """An ingredient that takes ever new values. Powers of two are few, and are what a block size should be."""
    causes = {"constant": "{} is a constexpr and", "global": "the global {}", "option": "{}", "knob": "{}"}
    for kind, table in (("constant", "constants"), ("global", "globals"), ("option", "chosen"), ("knob", "knobs")):
        values = defaultdict(set)
        for event in compiles:
            for name, text in getattr(event.ingredients, table).items():
                values[name].add(text)
        for name, texts in values.items():
            if len(texts) >= THRESHOLD and not all(text.isdecimal() and int(text).bit_count() == 1 for text in texts):
                guilty = [event for event in compiles if _blames(event, kind, name) or event.against is None]
                if len(guilty) >= THRESHOLD:
                    yield _churn(guilty, kind, name, f"{causes[kind].format(name)} took {len(texts)} values")


def _blames(event: Event, kind: str, name: str) -> bool:
    return any(change.kind == kind and change.name == name for change in event.changes)


def _repeats(compiles: list[Event]) -> Iterator[Churn]:
    """One kind of reason that alone explains many compiles."""
    by_kind = defaultdict(list)
    for event in compiles:
        if len(kinds := {change.kind for change in event.changes}) == 1:
            by_kind[kinds.pop()].append(event)
    for kind, guilty in by_kind.items():
        if len(guilty) < THRESHOLD:
            continue
        if kind == "specialisation":
            names = sorted({str(change.name).partition("[")[0] for event in guilty for change in event.changes})
            yield _churn(guilty, kind, str(names), f"Triton specialises on the values of {', '.join(names)}")
        elif kind == "forced":
            yield _churn(guilty, kind, name := guilty[0].changes[0].name, f"{name} is set")
        elif kind in ("evicted", "removed", "damaged", "unreadable"):
            yield _churn(guilty, kind, None, f"its entries were {kind}")
