"""Runs a record's variants in the pool, so that one which crashes or hangs costs only itself."""

from __future__ import annotations

import collections
import functools
import queue
import threading
from collections.abc import Generator, Iterable, Mapping
from typing import NamedTuple

from knobs.backends.cache.local import moves
from knobs.backends.warm.record.record_file import Line
from knobs.backends.warm.record.replay import SET_HERE, Purpose, Replayer
from knobs.backends.warm.record.report import BUSY, FAILED, Outcome
from knobs.backends.workers.pool import Hung, Lost, Pool, Unavailable
from knobs.core import handoff, registry, transfer


class Task(NamedTuple):
    """One variant to compile for one target, with its line number in the record."""

    target: str
    line: int
    definition: Line
    variant: Line


_MAX_POSTPONED = 10_000  # They are kept in memory.
_replayer = functools.cache(Replayer)


def in_worker(task: Task, purpose: Purpose, waits: bool) -> Outcome:
    """Do one task. This runs in a worker."""
    if purpose == "preload":
        moves.read_all_from_now_on()
    replayer = _replayer(task.target, purpose)
    if purpose == "keys":
        return replayer.keys(task.definition, task.variant)
    return replayer.warm(task.definition, task.variant, waits)


def _kind(task: Task) -> str:
    """Return which kind of worker may do the task.

    LLVM keeps a switch once it is on, so a worker serves only variants that agree on what C++ reads.
    """
    native = [task.variant["knobs"].get(slot.name) for slot in registry.slots() if slot.knob.native]
    return repr([task.target, native])


def run(
    tasks: Iterable[Task], jobs: int, timeout: float, variables: Mapping[str, str], purpose: Purpose
) -> Generator[tuple[Task, Outcome]]:
    """Do the tasks in `jobs` workers, and yield each with its outcome as it ends.

    Tasks are taken one at a time. A worker serves one target, so those of a target should come together.
    In warming, a variant whose lock or lease another process holds is postponed to the end, when it is usually there
    to fetch. So processes that share a folder or a remote tier divide the work, with no need to know of each other.
    """
    fixed = {slot.knob.key: "0" if slot.knob.kind == "boolean" else "" for slot in transfer.not_for_workers()}
    if handoff.LOCKS_VARIABLE in variables:  # The locks are for the job. A worker must be free to do its own.
        own = {slot.knob.raw_key for slot in (*transfer.not_for_workers(), *map(registry.find, SET_HERE))}
        fixed[handoff.LOCKS_VARIABLE] = handoff.locks_as_text(without=own)
    pool, stopping, running = Pool({**variables, **fixed}), False, 0
    fresh, postponed = iter(tasks), collections.deque[Task]()
    done: queue.SimpleQueue[tuple[Task, Outcome]] = queue.SimpleQueue()

    def check() -> None:
        if stopping:
            raise Lost("it was interrupted")

    def warm(task: Task, waits: bool) -> None:
        try:
            outcome = pool.call(in_worker, task, purpose, waits, timeout=timeout, kind=_kind(task), check=check).result
        except (Lost, Unavailable) as error:
            advice = "; raise --timeout" if isinstance(error, Hung) and purpose.startswith("kernels") else ""
            outcome = Outcome(FAILED, f"{error}{advice}", [])
        except Exception as error:
            outcome = Outcome(FAILED, f"{type(error).__name__}: {error}", [])
        done.put((task, outcome))

    def start_next() -> bool:
        """Start a task that has not been tried, or else a postponed one. Return whether there was any."""
        task = next(fresh, None)
        waits = task is None or purpose == "preload" or len(postponed) >= _MAX_POSTPONED
        if task is None and postponed:
            task = postponed.popleft()
        if task is not None:
            # Not an executor's, for which a program that is preloading would wait at its exit.
            threading.Thread(target=warm, args=(task, waits), name="knobs", daemon=True).start()
        return task is not None

    try:
        while True:
            while running < jobs and start_next():
                running += 1
            if not running:
                return
            task, outcome = done.get()
            running -= 1
            if outcome.status == BUSY:
                postponed.append(task)
            else:
                yield task, outcome
    finally:
        stopping = True
        pool.close()
