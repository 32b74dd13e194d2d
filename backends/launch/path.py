"""Leads a launch to the C half, once that is loaded. No launch waits for the compiler.

A kernel is up to three layers, each with a `run`: heuristics, an autotuner and the `@triton.jit` function. A call
passes from one to the next as `(kernel, args, kwargs, grid)`.
"""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from knobs.backends import log
from knobs.backends.launch.known import AUTOTUNER, RUNS

if TYPE_CHECKING:
    from knobs.backends.launch.building import Elsewhere

LAUNCHES_BEFORE_LOOKING = 2
LAUNCHES_BEFORE_BUILDING = 16  # A test that launches a kernel or two should not start a compiler.


class Layer:
    """`stock` does what one of Triton's `run` methods did."""

    stock: Callable[..., Any]

    def __init__(self, path: ShortPath, number: int) -> None:
        self.path, self.number = path, number

    def after_an_error(self, kernel: Any) -> None:
        """Triton would leave the arguments on an autotuner, when the program may be short of memory."""
        if self.number == AUTOTUNER:
            kernel.nargs = None


class ShortPath:
    """A process has one. `settings` makes what the C half is given, and `give_up` takes all out of Triton's way."""

    def __init__(self, settings: Callable[[ShortPath], dict[str, Any]]) -> None:
        self.layers = [Layer(self, number) for number in range(len(RUNS))]
        self.runs: list[Any] = [None] * len(RUNS)  # the functions that Triton's classes hold, while they lead here
        self.tracing: Callable[[], bool] = bool  # whether `torch.compile` is reading the code rather than running it
        self.give_up: Callable[[], None] = self.close
        # The two ways in. Once the C half is loaded, they are its functions.
        self.launch: Callable[[Any, Any, Any, Any], Any] = self._count_and_launch
        self.run: Callable[[Any, Any, Any, int], Any] | None = None
        self._settings, self._launches = settings, 0
        self._build: Elsewhere | None = None
        self._loading = threading.Lock()
        os.register_at_fork(after_in_child=self._start_again)
        self._torch: dict[str, Any] = {}
        self._native: Any = None

    def open(self, number: int, method: Callable[..., Any], stock: Callable[..., Any]) -> Layer:
        """From now on `method`, the `run` of the class at that place in `RUNS`, leads here."""
        self.layers[number].stock, self.runs[number] = stock, method
        return self.layers[number]

    def close(self) -> None:
        """Also for a `kernel[grid]` that the program has kept."""
        self.runs[:] = [None] * len(RUNS)

    def meet_torch(self, torch: Any) -> None:
        """Any other subclass of a tensor may compute its address or type."""
        self.tracing = torch.compiler.is_dynamo_compiling
        self._torch = {"tensor": torch.Tensor, "parameter": torch.nn.Parameter, "size": torch.Size}
        # It starts CUDA if need be, as the Python around it does.
        if quick := getattr(torch._C, "_cuda_getDevice", None):
            self._torch |= {"torchs_device": torch.cuda.current_device, "quick_device": quick}
        if self._native is not None:
            self._native.configure(self._torch)

    def load(self) -> None:
        """Take the C half from the cache, or build it now."""
        from knobs.backends.launch import building

        self._take(building.here)

    def _take(self, get: Callable[[], Any]) -> None:
        """`get` gives the C half, or `None` if it is not there yet."""
        try:
            if self._native is None and (native := get()) is not None:
                native.configure(self._settings(self))
                self._native = native
                native.configure(self._torch)
                self.launch, self.run = native.launch, native.run
                log.info("launches take the short path from here on")
        except Exception as error:
            log.info("every kernel takes Triton's own launch path: the short one cannot be built. %s", error)
            self.launch = self._give_up_and_launch

    def _next_step(self) -> Any:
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
        """A forked child cannot wait for its parent's build, but will find it in the cache."""
        if self._build is not None:
            self._build.leave()
        self._build, self._launches, self._loading = None, 0, threading.Lock()

    def _count_and_launch(self, kernel: Any, args: Any, kwargs: Any, grid: Any) -> Any:
        self._launches += 1
        is_due = self._launches == LAUNCHES_BEFORE_LOOKING or self._launches >= LAUNCHES_BEFORE_BUILDING
        if is_due and (self._build is None or self._build.has_ended()) and self._loading.acquire(blocking=False):
            try:
                self._take(self._next_step)
            finally:
                self._loading.release()
        return kernel.run(*args, grid=grid, warmup=False, **kwargs)

    def _give_up_and_launch(self, kernel: Any, args: Any, kwargs: Any, grid: Any) -> Any:
        self.give_up()
        return kernel.run(*args, grid=grid, warmup=False, **kwargs)
