"""Runs a record's variants in the pool, so that one which crashes or hangs costs only itself."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, as_completed, wait
from typing import NamedTuple

from knobs.backends.cache.remote import uploads
from knobs.backends.warm.record import Line
from knobs.backends.warm.replay import Replayer
from knobs.backends.warm.report import FAILED, Outcome
from knobs.backends.workers.pool import Hung, Lost, Pool, Unavailable
from knobs.core import environ, registry


class Task(NamedTuple):
    target: str
    line: int
    definition: Line
    variant: Line
    keys_only: bool = False


_replayer = functools.cache(Replayer)


def in_worker(task: Task) -> Outcome:
    replayer = _replayer(task.target)
    try:
        return (replayer.keys if task.keys_only else replayer.warm)(task.definition, task.variant)
    finally:
        uploads.finish()  # An idle worker is simply killed.


def _kind(task: Task) -> str:
    """LLVM keeps a switch once it is on, so a worker serves only variants that agree on what C++ reads."""
    native = [task.variant["knobs"].get(slot.name) for slot in registry.slots() if slot.knob.native]
    return repr([task.target, native])


def run(tasks: Iterable[Task], jobs: int, timeout: float) -> Iterator[tuple[Task, Outcome]]:
    """Tasks are taken one at a time. A worker serves one target, so those of a target should come together."""
    interpret, stopping = registry.find("runtime.interpret").knob.key, False
    pool = Pool(environ.snapshot() | {interpret: "0"})

    def check() -> None:
        if stopping:
            raise Lost("it was interrupted")

    def warm(task: Task) -> tuple[Task, Outcome]:
        try:
            return task, pool.call(in_worker, task, timeout=timeout, kind=_kind(task), check=check).result
        except (Lost, Unavailable) as error:
            return task, Outcome(FAILED, f"{error}; raise --timeout" if isinstance(error, Hung) else str(error), [])

    busy: set[Future[tuple[Task, Outcome]]] = set()
    try:
        with ThreadPoolExecutor(jobs) as threads:
            try:
                for task in tasks:
                    if len(busy) >= jobs:
                        done, busy = wait(busy, return_when=FIRST_COMPLETED)
                        yield from (future.result() for future in done)
                    busy.add(threads.submit(warm, task))
                yield from (future.result() for future in as_completed(busy))
            finally:
                stopping = True
    finally:
        pool.close()
