"""What can be done for a tuner that picks in a way of its own, and only calls Triton's `_bench`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from knobs.backends.autotune.backups import Backups, WouldSpoil
from knobs.core.errors import KnobError, warn_once
from knobs.namespaces import autotuning

if TYPE_CHECKING:
    from knobs.backends.autotune.calls import Trial


@contextlib.contextmanager
def around_a_benchmark(tuner: Any, kernel: str, trial: Trial, config: Any) -> Iterator[None]:
    """Obey `autotuning.on_miss`, or say that it cannot be; and put back what the candidate writes."""
    who, mode = f"The {type(tuner).__name__} of {kernel}", autotuning.on_miss
    if mode == "error":
        raise KnobError(
            f"{who} is about to time its candidates, and autotuning.on_miss is 'error'. It keeps its results in a way "
            "of its own, so fill that store first, or set autotuning.on_miss = 'tune' for this kernel."
        )
    asked = {"on_miss": mode != "tune", "together": autotuning.together != "off", "check": bool(autotuning.check)}
    for knob in filter(asked.get, asked):
        message = f"{who} is timing its candidates. It picks in a way of its own, so autotuning.{knob} cannot steer it."
        warn_once(message, message)
    with Backups(trial) as backups:
        try:
            backups.cover(config)
        except WouldSpoil as error:
            raise KnobError(
                f"{who} would change the kernel's data by timing it: {error}. Name that in `restore_value`, or tune "
                "on scratch data with autotuning.restore off."
            ) from None
        yield
    for message in backups.warnings:
        warn_once((who, message), f"The tuning of {kernel} {message}.")
