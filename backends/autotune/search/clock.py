"""Times single launches as Triton's benchmark does: by the device's events, each on a cold cache."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from knobs.backends.adapters import triton

_HEAD_START, _MOST_CLEARS = 3, 8
_HOPELESS = 6  # times in a row: the launch itself waits for the device
_TURN_MS = 20.0  # for one candidate at a time, unless a single run takes longer
_BRIEF_RUNS = (3, 60)


class Clock:
    """Times launches on the device.

    A device that waits for the host would count the host's time. So if it catches up, it gets more cache clears to do,
    and the launch runs again. Ranks in step must launch equally often, so theirs may not repeat.
    """

    def __init__(self, *, may_repeat: bool = True) -> None:
        self._may_repeat = may_repeat
        self._driver = triton.driver()
        self._device = self._driver.get_device_interface()
        self._scratch = self._driver.get_empty_cache_for_benchmark()
        self._clears = 1
        self._overtaken = 0

    def times(self, launches: Sequence[Callable[[], None]]) -> list[float]:
        """Run each launch, and return their times in ms."""
        for _ in range(_HEAD_START):
            self._driver.clear_cache(self._scratch)
        spans = [self._span_of(launch) for launch in launches]
        self._device.synchronize()
        return [start.elapsed_time(end) for start, end in spans]

    def _span_of(self, launch: Callable[[], None]) -> tuple[Any, Any]:
        """Return the events around a launch. It is not repeated once the device keeps catching up."""
        while True:
            start, end = (self._device.Event(enable_timing=True) for _ in range(2))
            for _ in range(self._clears if self._overtaken < _HOPELESS else 1):
                self._driver.clear_cache(self._scratch)
            start.record()
            launch()
            end.record()
            if not (hasattr(start, "query") and start.query()):
                self._overtaken = 0
                return start, end
            self._clears = min(2 * self._clears, _MOST_CLEARS)
            self._overtaken += 1
            if self._overtaken >= _HOPELESS or not self._may_repeat:
                return start, end


def affordable(runs: int, each_ms: float) -> int:
    """Return how many of `runs` launches fit into one candidate's turn, but at least one."""
    return runs if runs * each_ms <= _TURN_MS else max(1, int(_TURN_MS / each_ms))


def brief_benchmark(launch: Callable[[], None], quantiles: Sequence[float]) -> list[float]:
    """Time a launch in far fewer runs than Triton's benchmark, which takes 125 ms. Return the quantiles."""
    launch()
    clock = Clock()
    first, more = _BRIEF_RUNS
    times = clock.times([launch] * first)
    return quantiles_of(times + clock.times([launch] * affordable(more, min(times))), quantiles)


def quantiles_of(times: Sequence[float], quantiles: Sequence[float] = (0.5, 0.2, 0.8)) -> list[float]:
    ordered = sorted(times)
    return [ordered[round(quantile * (len(ordered) - 1))] for quantile in quantiles]
