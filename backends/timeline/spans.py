"""Writes down what each thread of a job does, and reads that back.

A span is one line in a file that all processes of the job append to. `knobs run` makes the file, and deletes it at the
end. In any other job nothing is written. `bridge/startup/sitecustomize.py` adds the imports, in the same format, since
they begin before knobs is loaded.
"""

from __future__ import annotations

import functools
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, TypeVar, cast

from knobs.backends.adapters import torch
from knobs.backends.timeline import FILE, JOB_FOLDER
from knobs.core.environ import getenv

F = TypeVar("F", bound=Callable[..., Any])

# The kinds of span.
IMPORT = "import"
COMPILE = "compile"
BUILD = "build"  # of a C or C++ module
WAIT = "wait"  # for a compile of another thread, process or machine
PICK = "pick"  # of an autotuned kernel's candidate: a look for a stored result, and the tuning if there is none
TUNE = "tune"
LOAD = "load"
GRAPH = "torch.compile"

WORKER = "worker"
_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID")
_SHORTEST_WAIT = 500_000  # ns. A launch with a guess polls for compiles, and must not fill the file.

_folder = getenv(JOB_FOLDER)
_path = os.path.join(_folder, FILE) if _folder else None
_is_worker = False


class Span(NamedTuple):
    """One stretch of one thread's time."""

    kind: str
    start: int
    """In nanoseconds, by `time.monotonic_ns`, which all processes of a machine share."""
    end: int
    process: int
    thread: int
    thread_name: str
    """Empty for an import."""
    role: str
    """What the process is, such as "rank 1" or "worker of rank 1". For an import, the name of the program."""
    name: str
    """The kernel, function or module. It may be empty."""


def is_on() -> bool:
    """Return whether this process belongs to a job whose timeline is kept."""
    return bool(_path)


def add(kind: str, name: str, start: int) -> None:
    """Write a span of this thread that ends now. This never fails."""
    if not _path:
        return
    end = time.monotonic_ns()
    if kind == WAIT and end - start < _SHORTEST_WAIT:
        return
    thread = threading.current_thread()
    span = Span(kind, start, end, os.getpid(), threading.get_native_id(), thread.name, _role(), name)
    line = "\t".join(" ".join(str(field).split()) for field in span)
    with suppress(OSError):
        descriptor = os.open(_path, os.O_WRONLY | os.O_APPEND)
        try:
            os.write(descriptor, f"\n{line}".encode(errors="replace"))
        finally:
            os.close(descriptor)


def add_past(kind: str, name: str, seconds: float) -> None:
    """Write a span for the last `seconds` of this thread."""
    add(kind, name, time.monotonic_ns() - int(seconds * 1e9))


@contextmanager
def span(kind: str, name: str = "") -> Iterator[None]:
    """Write a span for the block."""
    start = time.monotonic_ns()
    try:
        yield
    finally:
        add(kind, name, start)


def around(kind: str, name_of: Callable[[Any], str] = lambda _: "") -> Callable[[F], F]:
    """Return a decorator that writes a span for each call. `name_of` gets the call's first argument.

    If no timeline is kept, the function stays as it is.
    """

    def decorate(function: F) -> F:
        @functools.wraps(function)
        def timed(*args: Any, **kwargs: Any) -> Any:
            with span(kind, name_of(args[0])):
                return function(*args, **kwargs)

        return cast(F, timed) if _path else function

    return decorate


def become_a_worker() -> None:
    """Mark this process and its forks as workers, whose time counts only where the program waits for them."""
    global _is_worker
    if not _is_worker:
        _is_worker = True
        add_past(WORKER, "", 0)  # This tells the role of a process that otherwise only imports.


def _role() -> str:
    rank = _rank()
    if _is_worker:
        return f"{WORKER} of rank {rank}" if rank else WORKER
    return f"rank {rank}" if rank else ""


def _rank() -> str:
    """Return this process's rank as text, or nothing if it has none."""
    with suppress(Exception):  # torch may be half imported.
        distributed = torch.distributed()
        if distributed is not None and distributed.is_initialized():
            return str(distributed.get_rank())
    return next(filter(None, map(getenv, _RANK_VARIABLES)), "")


def read(path: str) -> list[Span]:
    """Return the spans of a file, ordered so that each comes before those inside it. Cut lines are passed over."""
    spans = []
    with suppress(OSError), open(path, encoding="utf-8", errors="replace") as file:
        for line in file:
            with suppress(ValueError):
                kind, start, end, process, thread, thread_name, role, name = line.rstrip("\n").split("\t")
                spans.append(Span(kind, int(start), int(end), int(process), int(thread), thread_name, role, name))
    return sorted(spans, key=lambda each: (each.start, -each.end))
