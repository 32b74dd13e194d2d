"""`knobs run --summary` and `--trace`: stays as the program's parent, and reports on the job at its end."""

from __future__ import annotations

import os
import tempfile
import time
from collections.abc import Iterator, Mapping
from typing import NoReturn

from knobs.backends.timeline import FILE, JOB_FOLDER, breakdown, chrome, spans
from knobs.cli import output, parent
from knobs.core.errors import KnobError

_COSTLIEST = 5
_NEGLIGIBLE = 0.005  # seconds, which would show as 0.00


def run_and_sum_up(start: parent.Start, variables: dict[str, str], *, summary: bool, trace: str | None) -> NoReturn:
    """Run the program in a child, report on it, and exit as it did. `start` replaces the child by the program."""
    if trace is not None:
        chrome.check(trace)
    with tempfile.TemporaryDirectory(prefix="knobs-summary-", ignore_cleanup_errors=True) as folder:
        timeline = os.path.join(folder, FILE)
        open(timeline, "wb").close()
        began = time.monotonic_ns()
        status = parent.run_in_a_child(start, variables | {JOB_FOLDER: folder})
        recorded = spans.read(timeline)
        has_started = bool(recorded) or status not in (126, 127)
        if summary and has_started:
            for line in (*_time_lines(breakdown.of(recorded, began)), *_count_lines(folder)):
                parent.say(line)
        if trace is not None and has_started:
            try:
                chrome.check(trace)  # The program may have written a file of that name.
                chrome.write(trace, recorded, began)
            except KnobError as error:  # The status stays the program's.
                parent.say(f"warning: {error}")
    parent.exit_with(status)


def _time_lines(found: breakdown.Breakdown | None) -> Iterator[str]:
    """Yield the lines that say where the start went. Their times add up to the total, also as they are rounded."""
    if found is None:
        return
    total = f"{found.total:.2f}"
    yield f"{total} s until the last compile or load"
    details = {breakdown.IMPORTS: _costliest(found.modules, 3), breakdown.GRAPHS: _costliest(found.functions, 3)}
    so_far, shown_so_far = 0.0, 0.0
    for part, seconds in found.parts.items():
        so_far += seconds
        shown = round(so_far, 2) - shown_so_far
        shown_so_far += shown
        if seconds:
            detail = f" ({details[part]})" if details.get(part) else ""
            yield f"  {abs(shown):{len(total)}.2f} s {seconds / found.total:4.0%}  {part}{detail}"
    kernels = _costliest(found.kernels, _COSTLIEST)
    if kernels:
        yield f"the costliest kernels: {kernels}"


def _costliest(seconds_by_name: Mapping[str, float], count: int) -> str:
    """Return the `count` names that took longest, each with its time."""
    ranked = sorted(seconds_by_name.items(), key=lambda item: -item[1])
    return ", ".join(f"{name} {seconds:.2f} s" for name, seconds in ranked[:count] if name and seconds >= _NEGLIGIBLE)


def _count_lines(folder: str) -> Iterator[str]:
    """Yield the lines that say what was compiled, reused and tuned."""
    from knobs.backends.cache.local import counters  # only now, so that the program starts sooner
    from knobs.backends.cache.local.store import Store

    counts = counters.of_folder(Store(folder))

    def total(verb: str, amounts: dict[str, int], took: str) -> str:
        parts = ", ".join(f"{label}: {count}" for label, count in amounts.items())
        return f"{verb} {sum(amounts.values())}{took} ({parts})" if amounts else f"{verb} nothing"

    def timed(words: str, seconds: float) -> str:
        return f"{words} {output.duration(seconds)}" if seconds else ""

    compiles = {reason: count for reason, count in counts.misses.items() if reason != "not tuned"}
    yield total("compiled", compiles, timed(" in", counts.seconds_compiling))
    yield total("reused", counts.hits, timed(" and saved", counts.seconds_saved))
    yield timed("tuned for", counts.seconds_tuning) or "tuned nothing"
    if counts.seconds_waiting:
        yield f"{timed('waited', counts.seconds_waiting)} for the compiles of others"
    if counts.remote_faults:
        yield f"the remote tier failed {counts.remote_faults} time(s)"
