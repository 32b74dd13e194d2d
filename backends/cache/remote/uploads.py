"""Runs writes in the background of the job. The process waits for them at exit, each until its deadline."""

from __future__ import annotations

import contextvars
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from knobs.backends import log
from knobs.core.frozen_knobs import FrozenKnobs
from knobs.namespaces import cache

_THREADS = 16

deadline: contextvars.ContextVar[float | None] = contextvars.ContextVar("knobs.upload", default=None)
"""Within an upload, the `time.monotonic()` by which its requests must end."""

_queue: deque[tuple[str, Callable[[], None]]] = deque()
_busy: set[str] = set()
_threads = 0
_changed = threading.Condition()


def _after_fork() -> None:
    global _threads, _changed
    _queue.clear()
    _busy.clear()
    _threads, _changed = 0, threading.Condition()


os.register_at_fork(after_in_child=_after_fork)


def start(key: str, work: Callable[[], object]) -> None:
    """Run `work` after all that was started for the same key. Within an upload, it runs at once."""
    global _threads
    if deadline.get() is not None:
        work()
        return
    context, frozen, until = contextvars.copy_context(), FrozenKnobs(), time.monotonic() + cache.transfer_timeout

    def with_the_knobs_of_now() -> None:
        deadline.set(until)
        with frozen:
            work()

    with _changed:
        _queue.append((key, lambda: context.run(with_the_knobs_of_now)))
        if _threads >= _THREADS:
            return
        _threads += 1
    with suppress(RuntimeError):  # no thread to be had
        if threading.main_thread().is_alive():  # Else Python may be past waiting for threads.
            # No daemon: unlike `atexit`, that also holds back the children of `multiprocessing`.
            threading.Thread(target=_work, name="knobs-upload", daemon=False).start()
            return
    _work()


def _work() -> None:
    """Run queued writes, one at a time for each key, until none is left for this thread."""
    global _threads
    key = None
    while True:
        with _changed:
            _busy.discard(key)
            task = next((each for each in _queue if each[0] not in _busy), None)
            if task is None:
                _threads -= 1
                _changed.notify_all()
                return
            _queue.remove(task)
            key = task[0]
            _busy.add(key)
        try:
            task[1]()
        except Exception as error:  # a warning that the job has made an error
            log.info("an upload ended with: %s", error)


def finish() -> None:
    """Wait for all that has been started."""
    with _changed:
        _changed.wait_for(lambda: not _threads)
