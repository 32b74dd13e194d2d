"""Timings that a race need not take again: from a result for other candidates, or from a run that was killed."""

from __future__ import annotations

import functools
import json
import math
import os
from contextlib import suppress
from typing import Any

from knobs.backends.adapters import triton
from knobs.backends.autotune.results import configuration, naming, session, store
from knobs.backends.autotune.results.model import Address, Result, Results, Unwritable, timing_of
from knobs.backends.autotune.search.contest import Contest
from knobs.backends.disk import files, logs

_JOURNAL_VERSION = 1
_JOURNAL_LIMIT = 4 << 20
_CLOSE = 1.5  # A journal holds only first, brief timings, so candidates this near to its best are raced.


class Journal:
    """A file with a line for each candidate that has been timed. It is kept until the result is in the store."""

    def __init__(self, contest: Contest) -> None:
        self._contest = contest
        self._path = _journal_of(contest.address) if contest.address and contest.call.persistent else None

    def add(self, config: triton.Config, timing: Any) -> None:
        if self._path:
            line = json.dumps([self._contest.names[config], timing_of(timing)])
            with suppress(OSError):  # The store warns of a folder that cannot be written.
                logs.append(self._path, f"\n{line}".encode())

    def read(self) -> dict[triton.Config, list[float]]:
        """Return the timings that an earlier run left."""
        if not self._path:
            return {}
        configs = {name: config for config, name in self._contest.names.items()}
        found = {}
        for line in files.read_or_empty(self._path, _JOURNAL_LIMIT).splitlines():
            with suppress(ValueError, TypeError, KeyError, RecursionError, OverflowError, Unwritable):
                name, timing = json.loads(line)
                found[configs[name]] = [math.inf] * 3 if timing is None else list(timing_of(timing) or ())
        return {config: timing for config, timing in found.items() if len(timing) == 3}


def _journal_of(address: Address) -> str:
    folder = os.path.dirname(store.file_of(address.configuration))
    return os.path.join(folder, f".{address.digest()[:32]}.timed-{_JOURNAL_VERSION}")


def discard_journal(address: Address) -> None:
    files.delete(_journal_of(address))


def recall(contest: Contest, journal: Journal) -> list[triton.Config]:
    """Give `contest` the timings that are known. Return the timed candidates that are still in the race."""
    rivals = []
    found = None if contest.unfit_result else _for_other_candidates(contest)
    if found:
        candidates, result = found
        contest.adopt(candidates, result)
        rivals = [config for config, name in contest.names.items() if name == candidates[result.winner]]
    journalled = journal.read()
    contest.timings |= journalled
    best = min((timing[0] for config, timing in journalled.items() if config not in contest.wrong), default=math.inf)
    return rivals + [config for config, timing in journalled.items() if timing[0] < best * _CLOSE]


def _for_other_candidates(contest: Contest) -> tuple[tuple[str, ...], Result] | None:
    """Return the candidates and result of the tuning that shares the most candidates with this contest.

    Its winner must be a candidate here too, and must not have turned out wrong.
    """
    address = contest.address
    if address is None:
        return None
    names = {name for config, name in contest.names.items() if config not in contest.wrong}
    found = []
    for at, result in of_this_kernel(contest, session.given, address.key).items():
        if at.kernel.candidates[result.winner] in names:
            found.append((at.kernel.candidates, result))
    return max(found, key=lambda each: len(names.intersection(each[0])), default=None)


def of_this_kernel(contest: Contest, held: Results, key: str | None = None) -> Results:
    """Return this kernel's results in `held` and in the store, whatever their candidates: all, or one key's.

    The kernel may have moved within its file since.
    """
    assert contest.address is not None
    present, kernel, _ = contest.address
    code = naming.name_code(contest.call.function)
    first_released = configuration.as_first_released(present)
    former_source = functools.cache(lambda: naming.FORMER.source(contest.call.function))

    def belongs(at: Address, result: Result) -> bool:
        if (at.kernel.name, at.kernel.keyed_by) != (kernel.name, kernel.keyed_by):
            return False
        if at.kernel.has_former_source and not result.code:  # as knobs 0.1 stored it
            return at.configuration in (present, first_released) and at.kernel.source == former_source()
        return at.configuration == present and (at.kernel.source == kernel.source or result.code == code)

    found: Results = {}
    if contest.call.persistent:
        for each in dict.fromkeys([first_released, present]):
            found |= store.stored(each, key)
    found |= {at: result for at, result in held.copy().items() if key in (None, at.key)}
    return {at: result for at, result in found.items() if belongs(at, result)}
