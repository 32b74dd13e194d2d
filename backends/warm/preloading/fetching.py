"""The first half of preloading: workers bring a record's variants into the cache. No device is touched."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from concurrent.futures import Future

from knobs.backends.adapters import triton
from knobs.backends.warm.preloading.preloaded import PreloadedKernel
from knobs.backends.warm.record import running
from knobs.backends.warm.record.plan import Plan
from knobs.backends.warm.record.report import COMPILED, FAILED, Outcome
from knobs.backends.workers import sending, width
from knobs.core.errors import KnobError, warn_once

_TIMEOUT = 900.0
# A kernel's module may use a GPU when it is imported.
_NO_GPUS = dict.fromkeys(["CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"], "")


class Fetch:
    """The fetching of one record for one target.

    It takes the knobs of the thread that makes it, and waits for `start`.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan, self._jobs = plan, width.jobs()
        self._variables = sending.variables() | _NO_GPUS
        self._changed = threading.Condition()
        self.target: str | None = None
        self.cancelled = False
        self.kernels: dict[str, PreloadedKernel] = {}
        self.compiled = 0
        self.problems: list[str] = []
        self.ended: Future[None] = Future()

    def start(self, target: str) -> None:
        """Begin to fetch for this target, in a thread. If no thread can be started, end with that problem."""
        self.target = target
        try:
            threading.Thread(target=self._run, args=(target,), name="knobs", daemon=True).start()
        except RuntimeError as error:
            self.problems.append(str(error))
            self.ended.set_result(None)

    def find(self, key: str, wait: bool) -> PreloadedKernel | None:
        """Return the kernel with this hash if it has arrived. With `wait`, first wait for it or for the end."""
        with self._changed:
            self._changed.wait_for(lambda: not wait or key in self.kernels or self.ended.done())
        return self.kernels.get(key)

    def __iter__(self) -> Iterator[PreloadedKernel]:
        """Yield each kernel as it arrives."""
        seen = 0
        while True:
            with self._changed:
                self._changed.wait_for(lambda: len(self.kernels) > seen or self.ended.done())  # noqa: B023
                new = list(self.kernels.values())[seen:]
            if not new:
                return
            seen += len(new)
            yield from new

    def _run(self, target: str) -> None:
        """Have workers fetch or compile each variant, and then set `ended`. An error is added to `problems`."""
        try:
            triton.own_key()  # A first launch needs it, and so does each worker.
            tasks = self._plan.tasks(target, everything=target not in self._plan.targets)
            outcomes = running.run(tasks, self._jobs, _TIMEOUT, self._variables, "preload")
            with contextlib.closing(outcomes):
                for task, outcome in outcomes:
                    if self.cancelled:
                        break
                    self._take(f"{task.variant['variant']} (line {task.line})", outcome)
        except Exception as error:
            self.problems.append(str(error) if isinstance(error, KnobError) else f"{type(error).__name__}: {error}")
        finally:
            with self._changed:
                self.ended.set_result(None)
                self._changed.notify_all()

    def _take(self, label: str, outcome: Outcome) -> None:
        """Keep the kernels of one variant's outcome, or its problem. `label` names the variant in messages."""
        self.compiled += outcome.status == COMPILED
        for warning in outcome.notes:  # such as of a remote tier that is down, or of cache.on_miss
            warn_once(("preload", warning), f"Preloading {self._plan.path}: {warning}")
        if outcome.status == FAILED:
            self.problems.append(f"{label}: {outcome.problem}")
        for compiled in outcome.kernels:
            try:
                preloaded = PreloadedKernel(compiled, label)
            except OSError as error:  # It was evicted just now.
                self.problems.append(f"{label}: {error}")
                continue
            with self._changed:
                self.kernels.setdefault(compiled.hash, preloaded)
                self._changed.notify_all()
