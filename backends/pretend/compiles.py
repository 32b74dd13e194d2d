"""Follows the compiles for a pretended card: judges each binary, builds its launcher, and waits for them all."""

from __future__ import annotations

import contextvars
import os
import sys
import threading
from collections.abc import Hashable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from knobs.backends.adapters import triton
from knobs.backends.kernels import cards, front_end, resources, targets
from knobs.backends.kernels.compiling import Compile, LeftToTheLaunch, Listener, NotCached
from knobs.backends.kernels.source_key import SourceKey
from knobs.backends.pretend import findings, pretence
from knobs.backends.pretend.findings import Finding, Outcome
from knobs.backends.warm.record import modules
from knobs.core.frozen_knobs import FrozenKnobs

if TYPE_CHECKING:
    from knobs.backends.workers.compiles import Compiles

_MODULES_AT_ONCE = 4


class Variant:
    """One variant that a call may need. Its outcome is filled in by whichever thread compiles it."""

    def __init__(self, outcome: Outcome = Outcome()) -> None:  # noqa: B008
        self.outcome = outcome

    @property
    def has_ended(self) -> bool:
        return any(self.outcome)


class Need:
    """The variants of which one autotuned call needs any one."""

    def __init__(self, kernel: str) -> None:
        self.kernel = kernel
        self.variants: dict[Hashable, Variant] = {}
        """By `name_of` their compile, or by their key in the cache."""
        self.batch: Compiles | None = None
        self.was_awaited = True

    def advance(self, timeout: float | None) -> None:
        """Hand the kernels that the workers have made to Triton. With no `timeout`, wait for them all."""
        while self.batch is not None and self.batch.next(timeout) is not None:
            pass

    def is_met(self) -> bool:
        is_compiling = self.batch is not None and bool(self.batch.pending)
        return not is_compiling and all(each.has_ended for each in list(self.variants.values()))

    def finding(self) -> Finding:
        return Finding(self.kernel, [each.outcome for each in list(self.variants.values())], self.was_awaited)


class Named(BaseException):
    """Ends a compile that was only to tell which variant it is. Its argument is `name_of` the compile."""


serving: ContextVar[Need | None] = ContextVar("knobs.need", default=None)
"""The need that the compiles of this thread, and of the jobs that it starts, are for."""
only_naming = ContextVar("knobs.only_naming", default=False)

_open: list[Need] = []
_advancing = threading.RLock()
_builds: dict[str, threading.Thread] = {}  # by all that a launcher depends on
_room_to_build = threading.Semaphore(_MODULES_AT_ONCE)


def _forget() -> None:
    """Leave the parent's compiles and findings to the parent, in a forked child."""
    global _advancing, _room_to_build
    _advancing, _room_to_build = threading.RLock(), threading.Semaphore(_MODULES_AT_ONCE)
    _open.clear()
    _builds.clear()
    findings.take_own()


os.register_at_fork(after_in_child=_forget)


def name_of(call: Compile) -> Hashable:
    """Return a value that is equal for two compiles of one function with the same arguments and options."""
    return front_end.arguments_of(call.src), repr(call.options)


def outcome_of(kernel: triton.CompiledKernel, card: cards.Card) -> Outcome:
    used = resources.of_kernel(kernel.asm, None)
    misfit = cards.misfit(card, kernel.metadata._asdict(), used.registers)
    return Outcome(kernel.hash, str(misfit or ""), used.spills or 0)


def outcome_of_error(error: Exception) -> Outcome:
    cause: BaseException = error
    while cause.__cause__ is not None:  # A compile error quotes the source, and has its point in its cause.
        cause = cause.__cause__
    lines = str(getattr(cause, "error_message", None) or cause).split("\n")
    text = f"{type(cause).__name__}: {' '.join(' '.join(lines[-3:]).split())[:200]}"
    return Outcome(misfit=f"is refused with {text}") if isinstance(error, triton.rejections()) else Outcome(error=text)


class Follower(Listener):
    """Hears of each compile while `card` is pretended. The bridge makes a subclass for each pretence."""

    card: cards.Card
    builds_modules: Any
    """A function that tells whether Triton's drivers build through our builder."""

    def __init__(self, call: Compile) -> None:
        super().__init__(call)
        if only_naming.get():
            raise Named(name_of(call))

    def ended(self, kernel: triton.CompiledKernel | None) -> None:
        target, need, error = self.call.target, serving.get(), sys.exc_info()[1]
        if not triton.is_target(target) or targets.name_of(target.backend, target.arch) != self.card.target:
            return
        if kernel is not None:
            outcome = outcome_of(kernel, self.card)
            self._prepare_for_launches(kernel)
            if need is None:
                findings.add(Finding(getattr(kernel.src, "name", kernel.name), [outcome]))
                return
        elif need is None or not isinstance(error, Exception):
            return
        elif isinstance(error, NotCached | LeftToTheLaunch | front_end.Unreadable):
            return  # Another attempt follows.
        else:
            outcome = outcome_of_error(error)
        name = name_of(self.call) if self.call.source is not None else outcome
        need.variants.setdefault(name, Variant()).outcome = outcome

    def _prepare_for_launches(self, kernel: triton.CompiledKernel) -> None:
        kernel._knobs_borrows = True  # No real driver may be asked to unload it.
        vars(kernel.src).setdefault("_knobs_outputs", {})[kernel.hash] = kernel.asm.get("source") or self.call.source
        if not type(self).builds_modules():
            return
        src = kernel.src
        descriptors = getattr(kernel.metadata, "tensordesc_meta", None)
        interface = repr((list(src.signature.values()), list(getattr(src, "constants", ())), descriptors))
        arguments = (_build_modules, kernel, FrozenKnobs())
        thread = threading.Thread(target=contextvars.copy_context().run, args=arguments, name="knobs", daemon=True)
        if _builds.setdefault(interface, thread) is thread:
            try:
                thread.start()
            except RuntimeError:  # The process may have no more threads.
                thread.run()


def front_end_output(src: triton.Source, key: str) -> str | None:
    """Return the IR from which the kernel with this key was compiled, if the front end made that.

    For an entry that has only its binary, the front end runs now.
    """
    found = vars(src).get("_knobs_outputs", {}).get(key)
    if isinstance(found, SourceKey):
        return None if found.is_outdated() else found.text()
    return found  # type: ignore[no-any-return]


def _build_modules(kernel: triton.CompiledKernel, knobs: FrozenKnobs) -> None:
    with _room_to_build, knobs:
        for note in modules.build_for(kernel, None):
            findings.add(Finding(kernel.name, [], note=note))


def follow(need: Need) -> None:
    """Report on a need once its compiles have ended."""
    _open.append(need)
    if not threading.main_thread().is_alive():  # Python is ending, and `finish` has been called.
        finish()


def advance() -> None:
    """Take in the compiles that have ended. It does not wait."""
    if not _open or not _advancing.acquire(blocking=False):
        return
    try:
        for need in list(_open):
            need.advance(0)
            if need.is_met():
                _open.remove(need)
                findings.add(need.finding())
    finally:
        _advancing.release()


def finish(*, waits: bool = True) -> None:
    """Wait for every compile and module, and add their findings. Without `waits`, give up what is still compiling."""
    with _advancing:
        needs = _open[:]
        del _open[: len(needs)]
        try:
            if waits:
                _wait_for(needs)
        finally:
            for need in needs:
                if need.batch is not None:
                    need.batch.cancel()
                findings.add(need.finding())
            _builds.clear()


def _wait_for(needs: list[Need]) -> None:
    for need in needs:
        need.advance(0)
    left = sum(not variant.has_ended for variant in {each for need in needs for each in need.variants.values()})
    if left > 1 and sys.stderr is not None and sys.stderr.isatty():
        pretence.say(f"waiting for {left} compiles")
    for need in needs:
        need.advance(None)
    for thread in list(_builds.values()):
        if thread.is_alive():
            thread.join()
