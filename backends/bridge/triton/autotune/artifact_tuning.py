"""Carries tuning results into and out of torch's precompile artifacts, by way of Triton's own `check_disk_cache`."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from knobs.backends.adapters import triton
from knobs.backends.bridge import status


class _NothingToWrite(Exception):
    pass


def choose_with_artifacts(
    stock: Callable[..., bool],
    tuner: triton.Autotuner,
    key: tuple[Any, ...],
    configs: list[triton.Config],
    choose: Callable[[], bool],
) -> bool:
    """Take an artifact's pick, or else `choose`, and let a capture have that. Return whether it took no benchmark."""
    reused, timings = True, None

    def at_a_miss() -> None:
        nonlocal reused, timings
        reused = choose()
        winner = dict(tuner.cache).get(key)  # A guess is no item.
        if winner is None or not status.captures_artifact:
            raise _NothingToWrite
        # Triton takes the fastest that it reads, which may be one that we found to be wrong.
        timings = tuner.configs_timings
        tuner.configs_timings = {winner: timings.get(winner, [0.0] * 3)}

    try:
        with suppress(_NothingToWrite):
            stock(tuner, key, configs, at_a_miss)
    finally:
        if timings is not None:
            tuner.configs_timings = timings
    return reused
