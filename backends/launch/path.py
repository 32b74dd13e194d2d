"""Leads a launch to the C half, once that is loaded. No launch waits for the compiler.

A kernel is up to three objects, each with a `run`: heuristics, an autotuner and the `@triton.jit` function. A call
passes from one to the next as `(kernel, args, kwargs, grid)`.
"""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from knobs.backends import log
from knobs.backends.adapters import torch
from knobs.backends.launch.known import AUTOTUNER, RUNS, Args, Kwargs

if TYPE_CHECKING:
    from knobs.backends.launch.building import Elsewhere

StepsFor = Callable[[int, Any], Callable[..., Any] | None]
"""Gets a method's number and a kernel, and returns what its launch must pass through, or `None`."""

LAUNCHES_BEFORE_LOOKING = 2
LAUNCHES_BEFORE_BUILDING = 16  # A test that launches a kernel or two should not start a compiler.


class Run:
    """One of Triton's three `run` methods, once the bridge has given it another body."""

    original: Callable[..., Any]
    """Does what the method did."""

    def __init__(self, path: ShortPath, number: int) -> None:
        self.path, self.number = path, number

    def take_over(self, original: Callable[..., Any]) -> Run:
        """Keep the method's original body, and return this object as its replacement."""
        self.original = original
        return self

    def enter(self, kernel: Any, args: Args, kwargs: Kwargs) -> Any:
        """Take a call through the steps that apply to its kernel, if any, and then onward."""
        steps_for = self.path.steps_for[0]
        steps = steps_for and steps_for(self.number, kernel)
        if not steps:
            return self._onward(kernel, args, kwargs)
        return steps(lambda kernel, /, *args, **kwargs: self._onward(kernel, args, kwargs), kernel, *args, **kwargs)

    def _onward(self, kernel: Any, args: Args, kwargs: Kwargs) -> Any:
        """Pass a launch to the C half if that stands in for this method; any other call to Triton's own `run`."""
        path = self.path
        if path.run is not None and path.known[self.number] is not None and not kwargs.get("warmup", True):
            return path.run(kernel, args, kwargs, self.number)
        try:
            return self.original(kernel, *args, **kwargs)
        except BaseException:
            self.after_an_error(kernel)
            raise

    def after_an_error(self, kernel: Any) -> None:
        """Let go of the arguments, which Triton would leave on an autotuner when the program may be short of memory."""
        if self.number == AUTOTUNER:
            kernel.nargs = None


class ShortPath:
    """The state of the short path in this process.

    `settings` makes what the C half is given. `give_up` removes the patches, and is called if there can be no C half.
    """

    def __init__(self, settings: Callable[[ShortPath], Kwargs], give_up: Callable[[], None]) -> None:
        self.methods = [Run(self, number) for number in range(len(RUNS))]
        self.known: list[Any] = [None] * len(RUNS)
        """The functions that the C half may stand in for. It holds this very list, and the next."""
        self.steps_for: list[StepsFor | None] = [None]
        self.tracing: Callable[[], bool] = bool
        """Tells whether `torch.compile` is reading the code rather than running it."""
        self.has_failed = False
        # The two ways in. Once the C half is loaded, they are its functions.
        self.launch: Callable[[Any, Any, Any, Any], Any] = self._count_and_launch
        self.run: Callable[[Any, Any, Any, int], Any] | None = None
        self._settings, self._give_up, self._launches = settings, give_up, 0
        self._build: Elsewhere | None = None
        self._loading = threading.Lock()
        self._torch: Kwargs = {}
        self._native: Any = None
        os.register_at_fork(after_in_child=self._start_again)

    def open(self, known: Mapping[int, Callable[..., Any]], steps_for: StepsFor | None) -> None:
        """Set the methods that the C half may stand in for, and the steps that a launch must pass before."""
        self.known[:] = map(known.get, range(len(RUNS)))
        self.steps_for[0] = steps_for

    def meet_torch(self) -> None:
        """Tell the C half of torch's types, once the program has imported that."""
        package = torch.package()
        self.tracing = package.compiler.is_dynamo_compiling
        self._torch = {"tensor": package.Tensor, "parameter": package.nn.Parameter, "size": package.Size}
        if torch.current_device_in_c() is not None:
            self._torch |= {"torchs_device": package.cuda.current_device, "quick_device": torch.current_device_in_c()}
        if self._native is not None:
            self._native.configure(self._torch)

    def load(self) -> None:
        """Take the C half from the cache, or build it now."""
        from knobs.backends.launch import building

        self._take(building.here)

    def _take(self, get: Callable[[], Any]) -> None:
        """Start to use the C half that `get` gives. `get` gives `None` if that is not there yet.

        If it fails, the next launch gives the short path up.
        """
        try:
            if self._native is not None:
                return
            native = get()
            if native is not None:
                native.configure(self._settings(self))
                self._native = native
                native.configure(self._torch)
                self.launch, self.run = native.launch, native.run
                log.info("launches take the short path from here on")
        except Exception as error:
            log.info("every kernel takes Triton's own launch path: the short one cannot be built. %s", error)
            self.has_failed, self.launch = True, self._give_up_and_launch

    def _next_step(self) -> Any:
        """Return the C module if it can be had now; or else `None`, perhaps after starting its build elsewhere.

        Where no other process can build it, this thread does.
        """
        from knobs.backends.launch import building

        if self._build is not None:
            return self._build.module()
        if self._launches < LAUNCHES_BEFORE_BUILDING:
            return building.cached()
        if building.can_be_elsewhere():
            with contextlib.suppress(OSError):
                self._build = building.Elsewhere()
                return None
        return building.here()

    def _start_again(self) -> None:
        """Forget the build in a forked child, which cannot wait for it but will find its module in the cache."""
        if self._build is not None:
            self._build.leave()
        self._build, self._launches, self._loading = None, 0, threading.Lock()

    def _count_and_launch(self, kernel: Any, args: Any, kwargs: Any, grid: Any) -> Any:
        """Launch by Triton's own way. At the second launch look for the C half, and later have it built."""
        self._launches += 1
        is_due = self._launches == LAUNCHES_BEFORE_LOOKING or self._launches >= LAUNCHES_BEFORE_BUILDING
        if is_due and (self._build is None or self._build.has_ended()) and self._loading.acquire(blocking=False):
            try:
                self._take(self._next_step)
            finally:
                self._loading.release()
        return kernel.run(*args, grid=grid, warmup=False, **kwargs)

    def _give_up_and_launch(self, kernel: Any, args: Any, kwargs: Any, grid: Any) -> Any:
        """Remove the short path's patches, and launch by Triton's own way."""
        self._give_up()
        return kernel.run(*args, grid=grid, warmup=False, **kwargs)
