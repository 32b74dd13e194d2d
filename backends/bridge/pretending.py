"""Begins and ends a pretence as `runtime.pretend` changes. Nothing imports this module until that knob is set."""

from __future__ import annotations

import os
import sys
import threading

from knobs.backends.bridge import status
from knobs.backends.bridge.torch import pretended as for_torch
from knobs.backends.bridge.triton import pretended as for_triton
from knobs.backends.kernels import cards
from knobs.backends.pretend import findings, pretence
from knobs.core.errors import KnobValueError
from knobs.namespaces import runtime

_lock = threading.RLock()
os.register_at_fork(after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]


def update(*, has_triton: bool) -> None:
    """Make the pretence what the knob says. `has_triton` tells whether the bridge is attached to Triton."""
    name = runtime.pretend or None
    with _lock:
        if name != status.pretended_card:
            _end()
            _begin(name)
        for_triton.group.set_active(has_triton and pretence.current is not None)


def _begin(name: str | None) -> None:
    """Begin to pretend the named card, if any. Raises `KnobValueError` for an unknown card or the CPU backend."""
    if name is None:
        return
    try:
        card = cards.load(name)
    except KnobValueError as error:
        raise KnobValueError(f"runtime.pretend (KNOBS_RUNTIME_PRETEND): {error}") from None
    if runtime.backend == "cpu":
        raise KnobValueError(f"runtime.pretend is {name!r}, and runtime.backend is 'cpu'. Unset one of the two.")
    pretence.current, status.pretended_card = pretence.Pretence(card), name
    for group in for_torch.GROUPS:
        group.set_active(True)


def _end() -> None:
    """Wait for the pretence's compiles, report on them, and take its patches back."""
    try:
        finish()
    finally:
        pretence.current = status.pretended_card = None
        for group in (for_triton.group, *reversed(for_torch.GROUPS)):
            group.set_active(False)


def finish(*, waits: bool = True) -> None:
    """Wait for the compiles that have begun. Report on them, unless the command that started this job will."""
    if pretence.current is None or not for_triton.group.is_applied:
        return
    from knobs.backends.pretend import compiles

    compiles.finish(waits=waits)
    own = findings.take_own()
    for line in findings.Report(own).lines(pretence.current.card.name) if own else ():
        pretence.say(line)


def _finish_at_exit() -> None:
    """Report on the pretence at exit. After an uncaught exception, do not wait for its compiles."""
    finish(waits=not hasattr(sys, "last_value"))  # Python sets that for an error that ends the program.


# `atexit` would be too late to start the threads of compiles, and a child of `multiprocessing` skips it.
if threading.main_thread().is_alive():
    threading._register_atexit(_finish_at_exit)  # type: ignore[attr-defined]
