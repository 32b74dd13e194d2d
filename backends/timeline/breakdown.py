"""Divides the wall time of a job's start among the things that the program did.

Each moment goes to the innermost span of the program's busy threads, in equal parts if there are several. So a compile
within a tuning counts once, and two ranks that compile side by side count as long as the clock says. Workers and the
threads of knobs do not count: the program's wait for them does.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from knobs.backends.timeline.spans import BUILD, COMPILE, GRAPH, IMPORT, LOAD, PICK, TUNE, WAIT, WORKER, Span

IMPORTS, COMPILES, TUNING, LOADING = "imports", "waiting for compiles", "tuning", "loading"
GRAPHS, REST = "torch.compile", "the rest"

_PART_OF = {
    IMPORT: IMPORTS,
    COMPILE: COMPILES,
    BUILD: COMPILES,
    WAIT: COMPILES,
    TUNE: TUNING,
    LOAD: LOADING,
    PICK: LOADING,
    GRAPH: GRAPHS,
}
_OF_A_KERNEL = (COMPILE, PICK, TUNE, LOAD)
_OWN_THREADS = "knobs"  # how the name of each thread of knobs begins


class Breakdown(NamedTuple):
    """The seconds from a job's beginning to the end of its last compile or load."""

    total: float
    parts: dict[str, float]
    """By what was done, in the order in which to show them. They add up to `total`."""
    modules: dict[str, float]
    """The time of `IMPORTS`, by the package that the program asked for."""
    functions: dict[str, float]
    """The time of `GRAPHS`, by the function that was compiled."""
    kernels: dict[str, float]
    """The time of `COMPILES`, `TUNING` and `LOADING`, by kernel."""


def of(spans: Sequence[Span], began: int) -> Breakdown | None:
    """Return where the time went since `began`, or `None` if the program compiled and loaded nothing.

    `spans` must be in the order in which `spans.read` gives them.
    """
    own = _of_the_program(spans)
    uses_kernels = {span.process for span in own if span.kind != IMPORT}
    if not uses_kernels:
        return None
    ended = max(span.end for span in own if span.kind != IMPORT)
    parts = dict.fromkeys([*_PART_OF.values(), REST], 0.0)
    found = Breakdown((ended - began) / 1e9, parts, defaultdict(float), defaultdict(float), defaultdict(float))
    # The sort is stable, so a span opens before those inside it, and before it closes.
    edges = [(span.start, True, span) for span in own] + [(span.end, False, span) for span in own]
    edges.sort(key=lambda edge: edge[0])
    stacks: dict[tuple[int, int], list[Span]] = {}
    now = began
    for moment, opens, span in edges:
        until = min(max(moment, now), ended)
        busy = list(stacks.values())
        # A process that only imports, such as torchrun or a helper of Inductor's, counts while no other is busy.
        busy = [stack for stack in busy if stack[0].process in uses_kernels] or busy
        for stack in busy:
            _charge(found, stack, (until - now) / 1e9 / len(busy))
        if not busy:
            parts[REST] += (until - now) / 1e9
        now = until
        thread = span.process, span.thread
        if opens:
            stacks.setdefault(thread, []).append(span)
        else:
            stacks[thread].remove(span)
            if not stacks[thread]:
                del stacks[thread]
    return found


def _of_the_program(spans: Sequence[Span]) -> list[Span]:
    """Return the spans that belong neither to a worker nor to a thread of knobs."""
    workers = {span.process for span in spans if span.kind != IMPORT and span.role.startswith(WORKER)}
    threads = {span.thread for span in spans if span.thread_name.startswith(_OWN_THREADS)}
    known = [span for span in spans if span.kind in _PART_OF and span.start <= span.end]
    return [span for span in known if span.process not in workers and span.thread not in threads]


def _charge(found: Breakdown, stack: list[Span], seconds: float) -> None:
    """Add `seconds` to the accounts of a thread's open spans, of which the last is the innermost."""
    innermost = stack[-1]
    found.parts[_PART_OF[innermost.kind]] += seconds
    if innermost.kind == IMPORT:
        found.modules[innermost.name.partition(".")[0]] += seconds
    elif innermost.kind == GRAPH:
        found.functions[innermost.name] += seconds
    else:
        kernels = [span.name for span in stack if span.kind in _OF_A_KERNEL and span.name]
        if kernels:
            found.kernels[kernels[-1]] += seconds
