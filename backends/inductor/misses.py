"""Explains and counts a graph or a tuning result that no tier has, and obeys the `on_miss` knobs."""

from __future__ import annotations

import json
import time

from knobs.backends.cache.local.removals import ABSENT
from knobs.backends.inductor import entries
from knobs.backends.why import history, nearest
from knobs.backends.why.changes import Change
from knobs.backends.why.ingredients import Ingredients, place_of
from knobs.core import registry
from knobs.core.errors import KnobError, warn

_SHOWN = 6
_KNOWN = {
    "sizes": "the stored variants of this graph are for other sizes",
    "processor": "the stored graph has C++ for another processor",
    "not tuned": "no tuning result is stored for this kernel and device",
}
_REWORDED = {
    "source": "the traced code changed",
    "other": "Inductor's key changed (TORCH_LOGS=+torch._inductor.codecache prints its parts)",
}


def ingredients(name: str, origin: str, **tables: dict[str, str]) -> Ingredients:
    """Build `Ingredients` from the tables that are given. The others are empty."""
    return Ingredients(name, origin, *(tables.get(field, {}) for field in Ingredients._fields[2:]))


def notes(made_of: Ingredients | None) -> dict[str, bytes]:
    """Return the notes to store with an entry, which `knobs why` and `knobs cache ls` read."""
    return {nearest.NOTE: json.dumps(made_of.to_json()).encode()} if made_of else {}


class Missed:
    """One miss, from its report until the value has been made."""

    def __init__(self, address: entries.Address, reason: str, made_of: Ingredients) -> None:
        self._address, self._reason, self.made_of = address, reason, made_of
        self._event: history.Event | None = None

    def report_compile(self) -> None:
        """Count and explain the miss of a graph. Warn or raise `KnobError`, as `cache.on_miss` says."""
        self._report("cache.on_miss", "compile", "is not in the cache", "Compiling it")

    def report_tuning(self) -> None:
        """Count and explain the miss of a result. Warn or raise `KnobError`, as `autotuning.on_miss` says."""
        self._report("autotuning.on_miss", "tune", "has no result in the cache", "Benchmarking")

    def end(self, seconds: float) -> None:
        """Add the reported miss to the history of `knobs why`, with the time that making the value took."""
        if self._event:
            history.append(self._event._replace(outcome=history.COMPILED, seconds=round(seconds, 4)))

    def _report(self, knob: str, allowing: str, fault: str, doing: str) -> None:
        """Count and explain the miss, and obey the policy in `knob`. The other arguments word the message."""
        slot, name = registry.find(knob), self.made_of.kernel
        policy = slot.read()
        against, changes = self._explain(thorough=policy in ("warn", "error"))
        entries.count("miss", changes[0].kind)
        event = history.Event(name, self._address.key, time.time(), 0, history.REFUSED, against, changes, self.made_of)
        message = f"torch.compile's {name} {fault}: {'; '.join(change.text for change in changes)}."
        if policy == "error":
            history.append(event)
            raise KnobError(
                f"{message} {knob} is 'error', set {place_of(slot.top())}. Run this step once with {knob} = "
                f"'{allowing}', and bring that cache with `knobs cache export`, a layer or the remote tier."
            )
        if policy == "warn":
            warn(f"{message} {doing} now ({knob} is 'warn').")
        self._event = event

    def _explain(self, thorough: bool) -> tuple[str | None, list[Change]]:
        """Return the key of the nearest earlier entry, if any, and what has changed since."""
        if self._reason in _KNOWN:
            return None, [Change(self._reason, _KNOWN[self._reason])]
        against, changes = nearest.explain(*self._address, self._reason, self.made_of, thorough)
        if self._reason == ABSENT and any(change.kind == "signature" for change in changes):
            changes = [change for change in changes if change.kind != "source"]  # Sizes are written into the code.
        changes = [change._replace(text=_REWORDED.get(change.kind, change.text)) for change in changes]
        if len(changes) > _SHOWN:
            changes[_SHOWN - 1 :] = [Change(changes[-1].kind, f"and {len(changes) - _SHOWN + 1} more changes")]
        return against, changes
