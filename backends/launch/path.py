"""Leads a launch to the C half, once a thread has loaded that. No launch waits for it.

A kernel is up to three layers, each with a `run`: heuristics, an autotuner and the `@triton.jit` function. A call
passes from one to the next as `(kernel, args, kwargs, grid)`.
"""

from __future__ import annotations

import itertools
import os
import threading
from collections.abc import Callable
from typing import Any

from knobs.backends import log
from knobs.backends.launch.known import RUNS

LAUNCHES_BEFORE_LOADING = 100  # A program with fewer would not win back what the loading costs.
_FORK_WAITS = 5.0  # seconds


class Layer:
    """`stock` does what one of Triton's `run` methods did."""

    stock: Callable[..., Any]

    def __init__(self, path: ShortPath, number: int) -> None:
        self.path, self.number = path, number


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
        self.settled = threading.Event()  # The C half is loaded, or will not be.
        self._settings, self._launches = settings, itertools.count(1)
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
        """Take the C half from the cache, or build it."""
        try:
            if self._native is None:
                from knobs.backends.launch.settings import native_module

                (native := native_module()).configure(self._settings(self))
                self._native = native
                native.configure(self._torch)
                self.launch, self.run = native.launch, native.run
                log.info("launches take the short path from here on")
        except Exception as error:
            log.info("every kernel takes Triton's own launch path: the short one cannot be built. %s", error)
        finally:
            self.settled.set()

    def _count_and_launch(self, kernel: Any, args: Any, kwargs: Any, grid: Any) -> Any:
        if self.settled.is_set():
            if self.run is None:
                self.give_up()
        elif next(self._launches) == LAUNCHES_BEFORE_LOADING:
            # A child must not inherit a half-done import.
            os.register_at_fork(before=lambda: self.settled.wait(_FORK_WAITS))
            try:
                threading.Thread(target=self.load, name="knobs-launch", daemon=True).start()
            except RuntimeError:  # There are no more threads to be had.
                self.load()
        return kernel.run(*args, grid=grid, warmup=False, **kwargs)
