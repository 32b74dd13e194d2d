"""The second half of preloading: once the program uses a device, a thread loads what was fetched onto it."""

from __future__ import annotations

import threading
from concurrent.futures import Future
from typing import Any, NamedTuple

from knobs.backends.adapters import triton
from knobs.backends.kernels import targets
from knobs.backends.warm.preloading import devices
from knobs.backends.warm.preloading.fetching import Fetch
from knobs.backends.warm.preloading.preloaded import Handles
from knobs.backends.warm.record.plan import Plan
from knobs.core.errors import KnobError, warn
from knobs.namespaces import runtime


class Preloaded(NamedTuple):
    """What preloading a record did."""

    loaded: int
    """The kernels that are on the device."""
    compiled: int
    """The variants that no tier of the cache had."""
    problems: list[str]
    """Each variant that could not be compiled or loaded, with the reason."""


class _Future(Future[Preloaded]):
    """A future that knows when the thread that asked is waiting for it, and so will not create a context."""

    def __init__(self) -> None:
        super().__init__()
        self._asker, self.is_awaited = threading.get_ident(), False
        self.set_running_or_notify_cancel()

    def result(self, timeout: float | None = None) -> Preloaded:
        """Wait for the report of the whole preload. Set `is_awaited` if the thread that asked waits with no timeout."""
        self.is_awaited |= timeout is None and threading.get_ident() == self._asker
        return super().result(timeout)


class Preload:
    """Preloads one record: on the first launch's device or, unless `at_launch`, on one that has a context sooner."""

    def __init__(self, path: str, winners: bool, at_launch: bool) -> None:
        self._plan, self._at_launch = Plan(path, winners_only=winners), at_launch
        self.future, self.fetch = _Future(), Fetch(self._plan)
        self._device = None if at_launch else devices.in_use(current=True)
        self._lock, self._settled = threading.Lock(), threading.Event()
        try:
            threading.Thread(target=self._run, name="knobs", daemon=True).start()
        except RuntimeError as error:
            raise KnobError(f"Cannot preload {path}: {error}. Raise the limit on threads.") from None

    def serves(self, device: Any) -> bool:
        """Return whether this preloads for a launch's device. The first launch may decide which device that is."""
        if self._device in (None, device):
            self._settle(device)
        return bool(self._device == device)

    def handles_for(self, kernel: triton.CompiledKernel, wait: bool) -> Handles | None:
        """Return the preloaded kernel's handles, or `None` if there is no such kernel.

        One whose turn has not come is loaded now. With `wait`, so is one that is still being fetched.
        """
        preloaded = self.fetch.find(kernel.hash, wait)
        if preloaded is None or not preloaded.stands_for(kernel):
            return None
        if preloaded.handles is None:
            with devices.turn:
                preloaded.load()
        return preloaded.handles

    def why_not(self, kernel: triton.CompiledKernel) -> str:
        """Return why the kernel was not preloaded."""
        preloaded = self.fetch.kernels.get(kernel.hash)
        if preloaded is not None:
            return (
                f"preloading it failed ({preloaded.problem})"
                if preloaded.problem
                else "another binary was preloaded for it"
            )
        name = getattr(kernel.src, "name", kernel.name)
        failed = [each for each in self.fetch.problems if each.startswith(f"{name} (")]
        if failed:
            return f"preloading failed for {failed[0].rstrip('.')}"
        return f"{self._plan.path} does not have this variant"

    def _settle(self, device: Any) -> None:
        """Decide on `device`, which is this thread's current one, and fetch for its target."""
        if self._settled.is_set():
            return
        found = triton.driver().get_current_target()
        target = targets.name_of(found.backend, found.arch)
        with self._lock:
            if not self._settled.is_set():
                if self.fetch.target not in (None, target):
                    self.fetch.cancelled = True
                    self.fetch = Fetch(self._plan)
                if self.fetch.target is None:
                    self.fetch.start(target)
                self._device = device
                self._settled.set()

    def _run(self) -> None:
        """Wait for a device, load each kernel onto it as it arrives, and report. This is the preload's own thread."""
        try:
            self._await_a_device()
            for preloaded in self.fetch:
                with devices.between_captures():
                    if (runtime.backend == "cpu") != (self.fetch.target == "cpu"):
                        raise KnobError("runtime.backend has changed")
                    triton.driver().set_current_device(self._device)
                    preloaded.load()
        except Exception as error:
            self.fetch.problems.insert(0, f"loading has stopped ({type(error).__name__}: {error})")
        self._finish()

    def _await_a_device(self) -> None:
        """Start fetching for the likely target, and wait until the device is decided."""
        target = devices.likely_target(self._plan.targets) if self._device is None else None
        if target:
            with self._lock:
                if self.fetch.target is None:
                    self.fetch.start(target)
        while not self._settled.wait(None if self._at_launch else devices.POLL_SECONDS):
            device = devices.in_use(current=False) if self._device is None else self._device
            if device is not None:
                with devices.between_captures():
                    triton.driver().set_current_device(device)
                    self._settle(device)
            elif self.future.is_awaited and (self.fetch.target is None or self.fetch.ended.done()):
                self._finish("nothing is loaded yet, since the program uses no device; loading begins once it does")

    def _finish(self, *more: str) -> None:
        """Give the future its report, once, and warn of the first problem. `more` are problems to list first."""
        if self.future.done():
            return
        kernels = list(self.fetch.kernels.values())
        problems = [*more, *self.fetch.problems, *(f"{each.label}: {each.problem}" for each in kernels if each.problem)]
        try:
            if problems:
                others = f" There are {len(problems) - 1} more problems." if problems[1:] else ""
                warn(f"Preloading {self._plan.path}: {problems[0].rstrip('.')}.{others}")
        finally:
            self.future.set_result(
                Preloaded(sum(bool(each.handles) for each in kernels), self.fetch.compiled, problems)
            )
