"""The candidates of one tuning, compiled side by side. All open batches share the process's width, newest first."""

from __future__ import annotations

import atexit
import contextlib
import math
import os
import threading
import time
from collections.abc import Iterator, Sequence

from knobs.backends.adapters import triton
from knobs.backends.kernels.compiling import LeftToTheLaunch
from knobs.backends.kernels.front_end import Unreadable
from knobs.backends.timeline import spans
from knobs.backends.workers import pool
from knobs.backends.workers.compiles import compile_cost
from knobs.backends.workers.jobs import Cancelled, Job
from knobs.backends.workers.limits import WouldSpill
from knobs.backends.workers.sharing import SharedCompiles
from knobs.core.errors import KnobError, warn

START_SECONDS = 0.6  # what starting workers costs
QUICK_SECONDS = 0.1  # the least that a compile takes
_NEXT_LAUNCH_SECONDS = 0.5  # A model that has just missed one kernel misses the next this soon.

_changed = threading.Condition()
_open: list[Batch] = []
_threads: dict[Job, threading.Thread] = {}
_working: set[Job] = set()  # the jobs that count towards the width, which a job that waits for a lock does not
_seconds_lost = 0.0  # the seconds that workers would have saved so far
_waiting_launches = 0
_last_wait = -math.inf  # when the last of them went on


def _forget_in_child() -> None:
    """Reset the batches in a forked child, leaving their candidates to their launches."""
    global _changed, _waiting_launches
    _changed, _waiting_launches = threading.Condition(), 0
    for batch in _open:  # Their threads stayed in the parent.
        batch._queued = []
        batch._ready = list(batch._pending)
    for each in (_open, _threads, _working):
        each.clear()


os.register_at_fork(after_in_child=_forget_in_child)


@atexit.register
def _stop_all() -> None:
    """Cancel every job and wait for its thread: Python must not end while a thread is inside the compiler."""
    with _changed:
        _open.clear()
        threads = dict(_threads)
        for job in threads:
            job.cancelled = True
        _changed.notify_all()
    for thread in threads.values():
        thread.join()


@contextlib.contextmanager
def serving_a_launch() -> Iterator[None]:
    """Mark a block that a launch waits for. Batches that no one awaits keep to a quarter of their width meanwhile.

    Free cores are not enough: their threads also compete with the launch for the interpreter.
    """
    global _waiting_launches, _last_wait
    with _changed:
        _waiting_launches += 1
    try:
        yield
    finally:
        with _changed:
            _waiting_launches, _last_wait = max(_waiting_launches - 1, 0), time.monotonic()


def _dispatch() -> None:
    """Start a thread for each queued job that there is room for. The caller holds `_changed`."""
    for batch in reversed(_open):
        while batch._queued and batch._has_room():
            job = batch._queued.pop(0)
            thread = threading.Thread(target=batch._run, args=(job,), name="knobs", daemon=True)
            try:
                thread.start()
            except RuntimeError:  # The process may have no more threads, so the launch compiles it.
                batch._ready.append(job)
            else:
                _threads[job] = thread
                _working.add(job)
    _changed.notify_all()


def workers_pay(count: int, width: int, each: float = QUICK_SECONDS) -> bool:
    """Return whether workers would be done sooner than this thread with `count` compiles that take `each` seconds."""
    saved = each * (count - math.ceil(count / width))
    return saved > 0 and (pool.is_running() or saved + _seconds_lost > START_SECONDS)


class Batch:
    """A `Compiles` that uses workers. Unless it is `eager`, it compiles in the caller's thread until they would pay.

    Either way, a candidate that another process is compiling is waited for last.
    """

    def __init__(self, width: int, eager: bool, is_awaited: bool = True) -> None:
        self.lost: list[triton.Config] = []
        self.spilling: dict[triton.Config, float] = {}
        self._width, self._is_eager, self._is_awaited = width, eager, is_awaited
        self._uses_workers = False
        self._jobs: dict[int, Job] = {}
        self._pending: list[Job] = []
        self._ready: list[Job] = []
        self._unbegun: list[Job] = []
        self._queued: list[Job] = []
        self._shared = SharedCompiles()

    def add(self, job: Job) -> None:
        """Take a job that has been prepared. If workers pay, it may begin at once, while the next is prepared."""
        with _changed:
            self._jobs[id(job.config)] = job
            self._pending.append(job)
            (self._unbegun if job.needs_compiling else self._ready).append(job)
        if self._unbegun and (self._is_eager or self._uses_workers or self._pays(QUICK_SECONDS)):
            self._begin()

    def put_in_order(self, configs: Sequence[triton.Config]) -> None:
        """Sort the jobs that are not with workers as their candidates were declared."""
        position = {id(config): index for index, config in enumerate(configs)}
        with _changed:
            for jobs in (self._pending, self._ready, self._unbegun):
                jobs.sort(key=lambda job: position[id(job.config)])

    @property
    def pending(self) -> list[triton.Config]:
        return [job.config for job in self._pending]

    def seconds(self, config: triton.Config) -> float:
        job = self._jobs.get(id(config))
        return job.seconds if job and not job.is_past_a_limit else 0.0

    def pressure(self, config: triton.Config) -> float | None:
        job = self._jobs.get(id(config))
        return job.needs.pressure if job else None

    @spans.around(spans.WAIT)
    def next(self, timeout: float | None = None) -> triton.Config | None:
        deadline = None if timeout is None else time.monotonic() + timeout
        while self._pending:
            while self._unbegun and not self._ready:
                self._compile_here()
            with _changed:
                if not _changed.wait_for(lambda: self._ready, deadline and max(deadline - time.monotonic(), 0)):
                    break
                job = self._ready.pop(0)
            if self._settle(job):
                return job.config
        return None

    def cancel(self) -> None:
        with _changed:
            if self in _open:
                _open.remove(self)
            ready = self._ready
            self._ready, self._queued, self._unbegun = [], [], []
            dropped = [job for job in self._pending if job not in ready]
            for job in dropped:
                job.cancelled = True
            _changed.notify_all()
        for job in dropped:
            self._pending.remove(job)
            if job.candidate is not None:
                job.candidate.deliver(None, None)
        for job in ready:
            self._settle(job)

    def __enter__(self) -> Batch:
        return self

    def __exit__(self, *error: object) -> None:
        self.cancel()

    def _pays(self, each: float) -> bool:
        """Return whether workers would finish the unbegun jobs sooner, if each takes this many seconds."""
        return workers_pay(len(self._unbegun), self._width, each)

    def _compile_here(self) -> None:
        """Compile the next job in the caller's thread. Hand the rest to workers if its time shows that they pay."""
        global _seconds_lost
        job = self._unbegun[0]
        began = time.monotonic()
        is_done = job.run_here()
        self._unbegun.pop(0)
        if is_done:
            self._ready.append(job)
        else:
            self._unbegun.append(job)
        seconds = time.monotonic() - began
        if not job.put_off and seconds > QUICK_SECONDS / 4:  # else it was cached
            if self._pays(seconds):
                self._begin()
            elif self._unbegun:
                _seconds_lost += seconds

    def _begin(self) -> None:
        """Queue the remaining jobs for threads and workers: the longest first, or else the last would run alone."""
        global _seconds_lost
        queued, self._unbegun = self._unbegun, []
        with _changed:
            self._queued = sorted([*self._queued, *queued], key=lambda job: compile_cost(job.config), reverse=True)
            self._uses_workers = True
            _seconds_lost = 0.0
            if self not in _open:
                _open.append(self)
            _dispatch()

    def _has_room(self) -> bool:
        """Return whether another job may work. An awaited batch may always run one, and so never queues last."""
        if self._is_awaited:
            return len(_working) < self._width or _working.isdisjoint(self._pending)
        gives_way = _waiting_launches or time.monotonic() - _last_wait < _NEXT_LAUNCH_SECONDS
        return len(_working) < (max(self._width // 4, 1) if gives_way else self._width)

    def _run(self, job: Job) -> None:
        """Run one job in its own thread, and make it ready."""

        def pause() -> None:
            with _changed:
                _working.discard(job)
                _dispatch()

        def resume() -> None:
            with _changed:
                _changed.wait_for(lambda: job in _working or job.cancelled or self._has_room())
                job.check()
                _working.add(job)

        job.run(self._shared, pause, resume)
        with _changed:
            _threads.pop(job, None)  # Ctrl-C may have come before it was noted.
            if not job.cancelled:
                self._ready.append(job)
            if not self._queued and _threads.keys().isdisjoint(self._pending) and self in _open:
                _open.remove(self)
            pause()

    def _settle(self, job: Job) -> bool:
        """Hand a job's kernel or error to the launch. Return `False` if it is not to be launched."""
        self._pending.remove(job)
        if job.candidate is None:
            return True
        if isinstance(job.error, WouldSpill):
            job.candidate.deliver(None, None)
            self.spilling[job.config] = job.needs.pressure or 0.0
            return False
        if job.is_past_a_limit and job.error is not None:
            job.candidate.reject(job.error)
            return True
        if not isinstance(job.error, pool.Lost):
            is_left_to_the_launch = isinstance(job.error, Cancelled | LeftToTheLaunch | Unreadable)
            job.candidate.deliver(job.kernel, None if is_left_to_the_launch else job.error)
            job.error = None  # The launch raises it, which gives it frames.
            return True
        message = f"Kernel {job.candidate.src.name} could not be compiled with {job.config}: {job.error}."
        advice = "Set compilation.jobs to 1 to compile it in this process."
        job.candidate.deliver(None, KnobError(f"{message} {advice}"), is_lost=True)
        self.lost.append(job.config)
        warn(f"{message} Tuning goes on without that candidate. {advice}")
        return False
