"""Keeps the times that `torch.compile` compiled a function again, and says which argument made it do so."""

from __future__ import annotations

import os
import re
import time
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from knobs.backends.adapters import torch
from knobs.backends.why import history
from knobs.backends.why.changes import Change
from knobs.backends.why.churn import Churn
from knobs.backends.why.ingredients import text_of

THRESHOLD = 4
"""The recompiles for one argument that count as churn. By default Dynamo gives up after seven."""

GAVE_UP = "gave up"

_LOG = history.Log("recompiles-v1")
_RANDOM = os.urandom(4).hex()
_QUOTED = re.compile(r"""(['"])(.*?)\1""")
_HARMLESS_KEY = re.compile(r"[a-z_]{1,32}\d{0,2}|\d{1,3}")
_ADVICE = {
    "size": "Call torch._dynamo.mark_dynamic({argument}, {dimension}) or compile with dynamic=True, or pad it to a few "
    "sizes.",
    "stride": "Pass {argument} as a contiguous tensor, and compile with dynamic=True if its sizes vary.",
    "length": "Give {argument} a fixed length, or stack it into one tensor.",
    "value": "Pass {argument} as a tensor, or keep it out of the compiled function.",
}


class Recompile(NamedTuple):
    """One compile of a function that the process had compiled before."""

    kernel: str
    """`dynamo:` and the function's name."""
    defined_at: str
    process: str
    """A name that tells processes apart. Their numbers alone repeat from one container to the next."""
    time: float
    """When it ended."""
    seconds: float
    outcome: str
    aspect: str
    """What changed of the `argument`: its `size`, `stride`, `rank`, `dtype`, `length` or `value`. Empty if unknown."""
    argument: str
    dimension: str
    before: str
    after: str

    @property
    def subject(self) -> str:
        """What changed, such as "size 0 of x"."""
        if self.dimension:
            return f"{self.aspect} {self.dimension} of {self.argument}"
        return f"the {self.aspect} of {self.argument}"

    @property
    def changes(self) -> list[Change]:
        """The reason, in the form that a compile's has."""
        if not self.aspect:
            return [Change("other", "a guard failed (TORCH_LOGS=recompiles prints it)")]
        how = f"{self.before} → {self.after}" if self.before else "changed"
        return [Change(self.aspect, f"{self.subject} {how}", self.argument, self.before or None, self.after or None)]


def add(function: str, defined_at: str, failed_guard: str, seconds: float, *, gave_up: bool) -> None:
    """Add a recompile to the history. Dynamo's text of the `failed_guard` is not kept, since it may quote a secret."""
    guard = torch.parse_failed_guard(failed_guard)
    guard = guard._replace(argument=text_of(_QUOTED.sub(_masked_key, guard.argument)))
    outcome = GAVE_UP if gave_up else history.COMPILED
    process = f"{os.getpid()}-{_RANDOM}"
    event = Recompile(f"dynamo:{function}", defined_at, process, time.time(), round(seconds, 4), outcome, *guard)
    _LOG.append(event._asdict())


def _masked_key(quoted: re.Match[str]) -> str:
    """Return a dictionary's key if it looks like the name of a field, such as 'input_ids'; or else an ellipsis."""
    return quoted[0] if _HARMLESS_KEY.fullmatch(quoted[2]) else "…"


def of_all_processes() -> list[Recompile]:
    """Return the recompiles of all processes that use this cache, newest first."""
    return _LOG.read_all(Recompile)


def churn(events: Iterable[Recompile]) -> list[Churn]:
    """Return each argument that kept recompiling a function, with the figures of the process that suffered most.

    Processes are counted apart, since each may recompile once on its way from fixed to dynamic sizes.
    """
    groups: dict[tuple[str, str, str], dict[str, list[Recompile]]] = defaultdict(lambda: defaultdict(list))
    for event in events:
        if event.aspect in _ADVICE and event.outcome == history.COMPILED:
            groups[event.kernel, event.defined_at, event.subject][event.process].append(event)
    found = []
    for by_process in groups.values():
        blamed = max(by_process.values(), key=len)
        if len(blamed) >= THRESHOLD:
            last = blamed[0]
            seconds = round(sum(event.seconds for event in blamed), 3)
            cause = f"{last.subject} keeps changing"
            advice = _ADVICE[last.aspect].format(argument=last.argument, dimension=last.dimension)
            found.append(
                Churn(last.kernel, last.aspect, last.argument, len(blamed), seconds, cause, advice, "recompiled")
            )
    return found
