"""Writes a job's spans in Chrome's trace format, which Perfetto opens."""

from __future__ import annotations

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from knobs.backends.timeline.spans import IMPORT, WORKER, Span
from knobs.core.errors import KnobError
from knobs.core.printable import printable

_HEAD = '{"otherData": {"writer": "knobs", "version": 1}, "displayTimeUnit": "ms", "traceEvents": [\n'


def check(path: str) -> None:
    """Raise `KnobError` unless a trace can be written to `path` without destroying a file of another kind."""
    try:
        with open(path, "ab"):
            pass
        if os.path.isfile(path):
            with open(path, "rb") as file:
                start = file.read(len(_HEAD))
            if start not in (b"", _HEAD.encode()):
                raise KnobError(
                    f"--trace {path} would overwrite a file that is not a trace of this version of knobs. "
                    "Give another name, or delete that file."
                )
    except OSError as error:
        raise _unwritable(path, error) from None


def write(path: str, spans: Sequence[Span], began: int) -> None:
    """Write the spans with a track for each process and thread, and times since `began`. Raises `KnobError`."""
    events = [*_tracks(spans), *(_event(span, began) for span in spans if span.kind != WORKER)]
    try:
        with open(path, "w", encoding="utf-8") as file:
            file.write(_HEAD + ",\n".join(map(json.dumps, events)) + "\n]}\n")
    except OSError as error:
        raise _unwritable(path, error) from None


def _unwritable(path: str, error: OSError) -> KnobError:
    return KnobError(f"--trace {path} cannot be written ({error.strerror}). Name a file in a writable folder.")


def _event(span: Span, began: int) -> dict[str, Any]:
    return {
        "ph": "X",
        "cat": span.kind,
        "name": printable(f"{span.kind} {span.name}".strip()),
        "ts": (span.start - began) / 1000,
        "dur": (span.end - span.start) / 1000,
        "pid": span.process,
        "tid": span.thread,
    }


def _tracks(spans: Sequence[Span]) -> Iterator[dict[str, Any]]:
    """Yield the events that name the processes and threads, and put ranks first and workers last."""
    by_process = defaultdict(list)
    for span in spans:
        by_process[span.process].append(span)
    titles = {process: _title(own) for process, own in by_process.items()}
    for index, process in enumerate(sorted(titles, key=lambda each: _order(titles[each]))):
        yield {"ph": "M", "name": "process_name", "pid": process, "args": {"name": printable(titles[process])}}
        yield {"ph": "M", "name": "process_sort_index", "pid": process, "args": {"sort_index": index}}
        names = {span.thread: span.thread_name for span in by_process[process] if span.thread_name}
        for thread, name in (names | {process: "main"}).items():
            yield {"ph": "M", "name": "thread_name", "pid": process, "tid": thread, "args": {"name": printable(name)}}


def _title(spans: Sequence[Span]) -> str:
    """Return a process's latest role, or else the name of its program."""
    roles = [span.role for span in spans if span.kind != IMPORT and span.role]
    programs = [span.role for span in spans if span.role and not span.role.startswith("-")]  # not `python -c`
    return (roles or programs or ["python"])[-1]


def _order(title: str) -> tuple[bool, bool, int]:
    rank = re.search(r"rank (\d{1,9})$", title)
    return title.startswith(WORKER), rank is None, int(rank[1]) if rank else 0
