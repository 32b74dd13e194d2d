"""Answers a kernel that has no pick in memory for a call's key."""

from __future__ import annotations

import functools
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from knobs.backends import log
from knobs.backends.adapters import triton
from knobs.backends.autotune import misses, picks, reporting
from knobs.backends.autotune.results import configuration, former, naming, session, store
from knobs.backends.autotune.results.model import OTHER_CODE, Address, Origin, Result, Unwritable
from knobs.backends.autotune.search.contest import Contest
from knobs.backends.cache.local import counters
from knobs.backends.timeline import spans
from knobs.core.errors import KnobError, warn, warn_once
from knobs.namespaces import autotuning, cache

if TYPE_CHECKING:
    from knobs.backends.autotune.calls import Call
    from knobs.backends.autotune.distributed.channels import Channel


_locks: weakref.WeakKeyDictionary[triton.Autotuner, threading.RLock] = weakref.WeakKeyDictionary()
os.register_at_fork(after_in_child=_locks.clear)


@contextmanager
def tuning_lock(tuner: triton.Autotuner, name: str) -> Iterator[None]:
    """Let one thread at a time tune a kernel, since Triton keeps the copies for `restore_value` on the tuner."""
    lock = _locks.setdefault(tuner, threading.RLock())
    if not lock.acquire(timeout=autotuning.timeout):
        raise KnobError(
            f"Another thread has been tuning {name} for {autotuning.timeout:g} s. If it needs longer, raise "
            "autotuning.timeout."
        )
    try:
        yield
    finally:
        lock.release()


@spans.around(spans.PICK, lambda call: call.function.__name__)
def choose(call: Call) -> bool:
    """Give the kernel a pick or a guess for this call. Return whether that took no benchmark."""
    channel = None
    if autotuning.together != "off":
        from knobs.backends.autotune.search import together

        channel = together.channel()
    choice = _Choice(call, channel)
    reused = choice.make()
    # Only now: as errors, they would leave the choice half made.
    for message in dict.fromkeys(choice.contest.warnings):
        warn(message)
    return reused


def compile_for_preset(call: Call, fits: Callable[[triton.Config], bool]) -> triton.Config | None:
    """Compile by `fits` just what `choose` would need to answer this call from a preset, and return that winner.

    Return `None` if no preset would answer it, or if every candidate would be needed. Nothing is launched or picked.
    A call that `choose` would have to tune warns or raises, as `autotuning.on_miss` says.
    """
    from knobs.backends.autotune.search import with_presets

    choice = _Choice(call, None)
    result = choice.find_result_or_preset()
    if result is not None and (not result.preset or autotuning.check):
        return None
    if result is None or not fits(choice.contest.configs[result.winner]):
        if autotuning.on_miss in ("warn", "error"):
            misses.report(choice.contest, choice.reason_for_miss(result), "The card would benchmark its candidates")
        return None
    winner = choice.contest.configs[result.winner]
    if _needs_check(result) and cache.on_miss != "error":
        with_presets.witnesses(choice.contest, winner, lambda configs: list(filter(fits, configs)))
    return winner


def _needs_check(preset: Result) -> bool:
    return bool(autotuning.check) or (preset.preset == OTHER_CODE and autotuning.check is None)


class _Choice:
    """The steps by which one call gets its pick: reuse a result or a preset, or else guess, or else tune."""

    def __init__(self, call: Call, channel: Channel | None) -> None:
        self._call = call
        self._naming_error: Unwritable | None = None
        try:
            kernel, configs = naming.name_kernel(call.function, call.tuner.keys, call.configs)
            address = Address(configuration.current(), kernel, naming.name_key(call.key))
        except Unwritable as error:
            if channel is not None:
                from knobs.backends.autotune.search import together

                together.refuse(channel, _cannot_save_message(call, error))
            self.contest = Contest(call, None, call.configs, None)
            self._naming_error = error
        else:
            self.contest = Contest(call, address, configs, channel)
        self._guess = getattr(call.tuner.cache, "guesses", {}).get(call.key)
        self._withdrawn = call.key in getattr(call.tuner.cache, "withdrawn", ())
        # Triton zeroes `reset_to_zero` at a key's first call, and at no other.
        memory = call.tuner.cache
        self._is_first = self._guess is None and not (isinstance(memory, picks.Picks) and memory.has_run(call.key))

    def make(self) -> bool:
        """Make the choice. Return whether that took no benchmark."""
        contest = self.contest
        if autotuning.together != "off":
            from knobs.backends.autotune.search import together

            result, mode = together.agree_on_hit(contest, self.find_result_or_preset)
            is_preset = result is not None and bool(result.preset) and contest.channel is not None
            if is_preset and any(contest.on_every_rank("Looking for a result of", lambda: self._find() is not None)):
                result, mode = together.agree_on_hit(contest, self._find)
        else:
            result, mode = self.find_result_or_preset(), autotuning.on_miss
        if result is not None and (self._use_preset(result) if result.preset else self._reuse(result)):
            return True
        if result is not None and autotuning.together != "off":  # The ranks have not compared their `on_miss`.
            mode = together.agree_on_hit(contest, lambda: None)[1]
        if mode in ("warn", "error"):
            misses.report(contest, self.reason_for_miss(result))
        left_out = self._guess.close() if self._guess else None
        if left_out is not None and mode == "background":
            contest.skipped |= left_out
        elif mode in picks.GUESSES and self._can_guess(mode):
            self._make_a_guess(mode)
            return True
        with counters.timing("seconds tuning"), reporting.tuning(contest, had_result=result is not None):
            self._tune()
        return False

    def reason_for_miss(self, rejected: Result | None) -> str:
        """Return why no result or preset answers this call. `rejected` is one that was found, and would not do."""
        from knobs.backends.autotune.presets import matching

        address, call = self.contest.address, self._call
        if address is None:
            return str(self._naming_error)
        if rejected is not None:
            pick = "the winner of its preset" if rejected.preset else "the stored pick"
            return f"{pick} is wrong or unfit for this call"
        reasons = [
            misses.explain(address, self._former_addresses, call.persistent),
            matching.explain_miss(address, call.function.__module__),
        ]
        return ", and ".join(filter(None, reasons))

    @functools.cached_property
    def _former_addresses(self) -> list[Address]:
        assert self.contest.address is not None
        return former.addresses(self.contest.address, self._call.function, self._call.key, self.contest.configs)

    def find_result_or_preset(self) -> Result | None:
        """Return this call's result, or else the winner of its preset as one."""
        address = self.contest.address
        result = self._find()
        if result is not None or address is None:
            return result
        from knobs.backends.autotune.presets import matching

        return matching.result_for(address, self._call.function.__module__)

    def _find(self) -> Result | None:
        """Return this call's result from the session or the store, also under an earlier release's address."""
        address = self.contest.address
        if address is None:
            return None
        if self.contest.channel is None:
            misses.note_lost_agreement(address)
        if self._call.persistent:
            session.persistent.add(address)
        if self._withdrawn and address in session.known:
            return session.known[address]
        result = session.given.get(address) or session.given_presets.get(address)
        if result is None and session.given:
            result = former.find(address, self._former_addresses, session.given.get)
        if result is None and self._call.persistent:
            result = store.find(address) or self._take_over_former_result(address)
        return result

    def _take_over_former_result(self, address: Address) -> Result | None:
        """Return what an earlier release stored for this call, and store it under the address that outlasts an edit."""
        result = former.find(address, self._former_addresses, store.find)
        if result is not None:
            result = self._as_of_now(result._replace(code=naming.name_code(self._call.function)))
            store.keep_quietly({address: result})
        return result

    def _as_of_now(self, result: Result) -> Result:
        return result._replace(origin=Origin(str(self._call.function.__module__), round(time.time(), 3)))

    def _use_preset(self, result: Result) -> bool:
        """Take a preset's winner as the pick. Return `False` if the kernel must be tuned after all."""
        contest, call = self.contest, self._call
        winner = contest.configs[result.winner]
        if call.trial is not None:
            if not all(contest.on_every_rank("Loading", lambda: _fits(contest, winner))):
                log.info("passing over the preset of %s: its winner does not compile or fit for this call", contest)
                return False
            if _needs_check(result):
                from knobs.backends.autotune.search import with_presets

                if not with_presets.passes_check(contest, winner):
                    return False
        log.info("%s takes the winner of its preset", contest)
        self._settle(winner, result, resets=self._is_first)
        call.tuner.configs_timings = {}
        return True

    def _reuse(self, result: Result) -> bool:
        """Take a result's winner as the pick. Return `False` if the kernel must be tuned after all."""
        contest, call, address = self.contest, self._call, self.contest.address
        assert address is not None
        stored = result
        winner = contest.configs[result.winner]
        if call.trial is not None and not all(contest.on_every_rank("Loading", lambda: _fits(contest, winner))):
            log.info("tuning %s again: its stored pick does not compile or fit for this call", contest)
            contest.unfit_result = True
            return False
        contest.adopt(address.kernel.candidates, result)
        if autotuning.check and not result.check and call.trial is not None:
            from knobs.backends.autotune.search import searching

            right = searching.first_right(contest, lambda: contest.by_speed(first=[winner]))
            if right is None:
                contest.clear_timings()  # Every candidate that was timed is wrong.
                return False
            if contest.check:
                winner = right
                result = self._as_of_now(contest.result(right))
        self._settle(winner, result, resets=self._is_first)
        if call.persistent and (result != stored or (contest.channel is not None and store.find(address) != result)):
            self._save(result, is_new=result != stored)
        return True

    def _can_guess(self, mode: str) -> bool:
        """Return whether the tuner lets us try single candidates, as a guess needs. Warn if it does not."""
        call = self._call
        if call.trial is not None:
            return True
        message = (
            f"autotuning.on_miss is {mode!r}, but {call.function.__name__} is tuned: its {type(call.tuner).__name__} "
            "times candidates in a way of its own. Give the kernel one candidate, or a stored result."
        )
        warn_once(message, message)
        return False

    def _make_a_guess(self, mode: str) -> None:
        from knobs.backends.autotune.search import guessing, searching, with_presets
        from knobs.backends.autotune.search.arrivals import MOST_PRESSURE, Arrivals
        from knobs.backends.workers.batch import serving_a_launch

        contest, call = self.contest, self._call
        with serving_a_launch():
            config = searching.first_right(contest, lambda: with_presets.guesses(contest, mode)) or call.configs[0]
            guess = guessing.Guess(config, guessing.asking_knobs(), searching.should_check())
            if mode == "background":
                others = list(dict.fromkeys(call.configs))
                most_pressure = MOST_PRESSURE if contest.trial.may_race else None
                guess.others = Arrivals(contest.trial.compiles(others, most_pressure, is_awaited=False))
        memory = call.memory_for_guesses()
        memory.guesses[call.key] = guess
        if contest.address is not None:
            session.picked(call.tuner, session.Pick(contest.address, memory, call.key, contest.configs), None)
        call.tuner.configs_timings = {}
        if self._is_first:
            call.reset(config)

    def _tune(self) -> None:
        """Time the candidates, take the fastest as the pick, and save the result."""
        from knobs.backends.autotune.search import resume, searching
        from knobs.backends.autotune.search.backups import WouldSpoil

        contest, call = self.contest, self._call
        began = time.monotonic()
        if call.trial is None and contest.channel is None:
            contest.timings = dict(call.tuner.configs_timings)
            winner = call.tuner.cache[call.key]
        elif call.trial is None:
            from knobs.backends.autotune.search import together

            assert contest.channel is not None
            together.refuse(contest.channel, f"The {type(call.tuner).__name__} of {contest} tunes in a way of its own.")
        else:
            try:
                winner = searching.fastest(contest)
            except WouldSpoil as error:
                return self._pick_untimed(str(error))
        call.tuner.bench_time = time.monotonic() - began
        result = None
        try:
            if self._naming_error is not None:
                raise self._naming_error
            result = None if winner is None else self._as_of_now(contest.result(winner))
        except Unwritable as error:
            session.unwritable[call.function.__name__] = message = _cannot_save_message(call, error)
            if call.persistent:
                warn_once(message, message)
        # If none ran, the launch says why.
        self._settle(winner or call.configs[0], result, resets=self._is_first or not contest.restored)
        if call.persistent and contest.address is not None:
            if result is not None:
                self._save(result, is_new=True)
            resume.discard_journal(contest.address)

    def _pick_untimed(self, reason: str) -> None:
        """Pick the first candidate that fits. That is no result, so it is not stored."""
        from knobs.backends.autotune.search import guessing

        contest, call = self.contest, self._call
        winner = next(guessing.in_order(contest, "first"), call.configs[0])
        contest.timings = {}
        call.tuner.bench_time = 0.0
        contest.warnings.append(
            f"{contest} is not tuned, since timing it would change its data: {reason}. It runs its first candidate "
            "that fits. Tune it on smaller tensors, or on scratch data with autotuning.restore off."
        )
        self._settle(winner, None, resets=self._is_first)

    def _settle(self, winner: triton.Config, result: Result | None, *, resets: bool) -> None:
        """Give the kernel its pick and timings. With `resets`, first reset the arguments as Triton does."""
        contest, call = self.contest, self._call
        if resets:
            call.reset(winner)
        memory = call.tuner.cache  # only now: a compile is where a direct change to the environment comes to light
        call.tuner.configs_timings = contest.all_timings()
        picks.keep(memory, call.key, winner, checked=contest.tried_check or bool(result and result.check))
        if contest.address is not None:
            session.picked(call.tuner, session.Pick(contest.address, memory, call.key, contest.configs), result)

    def _save(self, result: Result, *, is_new: bool) -> None:
        """Write a result to the store, and publish it to the servers if it `is_new`."""
        address, channel = self.contest.address, self.contest.channel
        assert address is not None
        store.keep({address: result})
        if is_new and (channel is None or channel.rank == 0):
            store.publish({address: result})


def _fits(contest: Contest, config: triton.Config) -> bool:
    """Return `searching.fits`, without importing that module at a usual warm start."""
    loads = contest.trial.loads(config)
    if loads is not None:
        return loads
    from knobs.backends.autotune.search import searching

    return searching.fits(contest, config)


def _cannot_save_message(call: Call, error: Unwritable) -> str:
    return f"The autotune result of {call.function.__name__} cannot be written down: {error}."
