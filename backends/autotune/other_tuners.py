"""What can be done for a tuner that picks in a way of its own, and only calls Triton's `_bench`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from knobs.backends.adapters import triton
from knobs.backends.autotune.search.backups import Backups, WouldSpoil
from knobs.backends.timeline import spans
from knobs.core.errors import KnobError, warn_once
from knobs.namespaces import autotuning

if TYPE_CHECKING:
    from knobs.backends.autotune.calls import Trial


def obey_the_knobs(tuner: triton.Autotuner, kernel: str) -> None:
    """Raise if `autotuning.on_miss` forbids timing, and warn of each knob that cannot steer this tuner."""
    who = f"The {type(tuner).__name__} of {kernel}"
    mode = autotuning.on_miss
    if mode == "error":
        raise KnobError(
            f"{who} is about to time its candidates, and autotuning.on_miss is 'error'. It keeps its results in a way "
            "of its own, so fill that store first, or set autotuning.on_miss = 'tune' for this kernel."
        )
    asked = {"on_miss": mode != "tune", "together": autotuning.together != "off", "check": bool(autotuning.check)}
    for knob in filter(asked.get, asked):
        message = f"{who} is timing its candidates. It picks in a way of its own, so autotuning.{knob} cannot steer it."
        warn_once(message, message)


@contextlib.contextmanager
def around_a_benchmark(kernel: str, trial: Trial, config: triton.Config) -> Iterator[None]:
    """Put back what the candidate writes while it is timed."""
    with spans.span(spans.TUNE, kernel), Backups(trial) as backups:
        try:
            backups.back_up(config)
        except WouldSpoil as error:
            backups.warnings.append(f"changes its data: {error}. Name that in `restore_value`, or tune on scratch data")
        yield
    for message in backups.warnings:
        warn_once((kernel, message), f"The tuning of {kernel} {message}.")
