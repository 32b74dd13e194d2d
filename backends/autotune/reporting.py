"""Tells `knobs why` and the timeline of each tuning."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from knobs.backends.adapters import triton
from knobs.backends.autotune.results import configuration, naming, session
from knobs.backends.autotune.results.model import Unwritable, described, digest
from knobs.backends.kernels import targets
from knobs.backends.timeline import spans
from knobs.core.errors import warn_once

if TYPE_CHECKING:
    from knobs.backends.autotune.calls import Call
    from knobs.backends.autotune.search.contest import Contest

_DTYPE = re.compile(r"(torch\.)?(bool|(u?int|b?float|fp|bf|complex)\d{1,3}(_?e\dm?\d?[a-z_\d]{0,7})?)")


@contextmanager
def tuning(contest: Contest, *, had_result: bool) -> Iterator[None]:
    """Report the block as the tuning of `contest`. If it `had_result`, that result could not be used."""
    name, began = contest.call.function.__name__, time.monotonic()
    succeeded = False
    try:
        with spans.span(spans.TUNE, name):
            yield
        succeeded = contest.address is None or contest.address in session.known
    finally:
        try:
            _add_to_the_history(contest, time.monotonic() - began, succeeded, had_result)
        except Exception as error:  # An explanation is not worth a job.
            warn_once("why-tuning", f"`knobs why` cannot explain the tuning of {name} ({type(error).__name__}).")


def _add_to_the_history(contest: Contest, seconds: float, succeeded: bool, had_result: bool) -> None:
    from knobs.backends.why import history, ingredients, tunings

    call, address = contest.call, contest.address
    present = address.configuration if address else configuration.current()
    target = triton.current_target()
    tuning = tunings.Tuning(
        kernel=f"tuning:{call.function.__name__}",
        module=ingredients.module_of(call.function),
        time=time.time(),
        seconds=round(seconds, 4),
        outcome=history.TUNED if succeeded else history.FAILED,
        key=dict(zip(_names_in_the_key(call), map(_text_of, call.key), strict=False)),
        system={
            "target": targets.name_of(target.backend, target.arch),
            "device": present.device,
            "Triton": present.triton,
            "autotuning.tag": ingredients.text_of(present.tag),
        },
        knobs={name: ingredients.knob_text(text) for name, text in described.get(present.knobs, {}).items()},
        source=address.kernel.source[:12] if address else "",
        candidates=len(call.configs),
        candidates_digest=digest(address.kernel.candidates)[:12] if address else "",
        is_kept=call.persistent,
        was_unfit=had_result,
    )
    tunings.add(tuning)


def _names_in_the_key(call: Call) -> list[str]:
    """Return a name for each item of the key. Triton puts the arguments of `key=` first, and then every dtype."""
    from knobs.backends.why.tunings import DTYPE_OF

    passed = call.trial.arguments if call.trial is not None else {}
    arguments = {name: value for name, value in passed.items() if name in call.tuner.arg_names}
    names = [name for name in call.tuner.keys if name in arguments]
    names += [DTYPE_OF + name for name, value in arguments.items() if hasattr(value, "dtype")]
    if len(names) == len(call.key):
        return names
    return [f"item {index} of the key" for index in range(len(call.key))]  # A subclass has made the key.


def _text_of(value: object) -> str:
    """Return an item of a key as text. Whatever might hold a secret shows only its type and a digest."""
    if value is None or type(value) in (bool, int, float) or _is_a_dtype(value):
        return str(value)[:40]
    kind = "text" if isinstance(value, str) else type(value).__name__
    with suppress(Unwritable):
        return f"a {kind} ({digest([naming.name_key([value])])[:12]})"
    return f"a {kind}"


def _is_a_dtype(value: object) -> bool:
    """Return whether this is a dtype, or the text of one, as Triton puts it in a key."""
    if isinstance(value, str):
        return _DTYPE.fullmatch(value) is not None
    return type(value).__name__ == "dtype" and _DTYPE.fullmatch(str(value)) is not None
