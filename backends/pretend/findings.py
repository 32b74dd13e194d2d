"""What a pretended job has learnt about its kernels, and the report at its end.

Each process of a job adds its findings to one temporary file, a line of JSON each. Whoever made the file reports.
"""

from __future__ import annotations

import contextlib
import json
import tempfile
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from knobs.backends.disk import logs
from knobs.core.environ import getenv

VARIABLE = "KNOBS_JOB_FINDINGS"
MAX_ROWS = 20


class Outcome(NamedTuple):
    """How the compile of one variant ended. With every field empty, it has not ended."""

    key: str = ""
    """Its key in the cache, if it compiled."""
    misfit: str = ""
    """Why the card would not load it, or why Triton's autotuner would pass over it."""
    spills: int = 0
    error: str = ""
    """Any other error, which would end a real tuning."""

    @property
    def fits(self) -> bool:
        return bool(self.key) and not self.misfit


class Finding(NamedTuple):
    """The variants of which one call needs any one: its candidates, or its only variant."""

    kernel: str
    outcomes: list[Outcome]
    was_awaited: bool = True
    """Whether the launch waited for its kernel, and so raised if there was none."""
    note: str = ""
    """What else the report must say."""


_own: list[Finding] = []  # those of a process that is part of no job


def job_file() -> str | None:
    return getenv(VARIABLE) or None


@contextlib.contextmanager
def new_job_file() -> Iterator[str]:
    """Yield the path of an empty file, for `VARIABLE`."""
    with tempfile.TemporaryDirectory(prefix="knobs-pretend-", ignore_cleanup_errors=True) as folder:
        with open(f"{folder}/findings.jsonl", "x") as file:
            path = file.name
        yield path


def add(finding: Finding) -> None:
    path = job_file()
    if path is None:
        _own.append(finding)
        return
    with contextlib.suppress(OSError):  # This process has outlived its job.
        logs.append(path, f"{json.dumps(finding)}\n".encode())


def take_own() -> list[Finding]:
    """Return the findings that went to no job's file, and forget them."""
    taken = _own[:]
    del _own[: len(taken)]
    return taken


def read(path: str) -> list[Finding]:
    found = []
    with contextlib.suppress(OSError), open(path, "rb") as file:
        for line in file:
            with contextlib.suppress(ValueError, TypeError):  # A process was killed while it wrote.
                kernel, outcomes, *more = json.loads(line)
                found.append(Finding(kernel, [Outcome(*each) for each in outcomes], *more))
    return found


class Report:
    """The end of a pretended job. `max_spills` is the most that a call's best variant may spill."""

    def __init__(self, findings: Iterable[Finding], max_spills: int | None = None) -> None:
        self._findings = list(findings)
        self._by_kernel: dict[str, set[Outcome]] = {}
        for finding in self._findings:
            if finding.outcomes:
                self._by_kernel.setdefault(finding.kernel, set()).update(finding.outcomes)
        failures = (failure for finding in self._findings for failure in _failures(finding, max_spills))
        self.failures = list(dict.fromkeys(failures))
        """What would fail on the card although the program has not heard of it, and what spills too much."""

    def lines(self, card: str) -> Iterator[str]:
        """Yield the report. `card` is the name of the device."""
        compiled = {each.key: kernel for kernel, outcomes in self._by_kernel.items() for each in outcomes if each.key}
        variants, kernels = _counted(len(compiled), "variant"), _counted(len(set(compiled.values())), "kernel")
        yield f"the cache has {variants} of {kernels} for the {card}"
        yield from self._table()
        for kernel, outcomes in self._by_kernel.items():
            if Outcome() in outcomes:
                yield f"warning: not every candidate of {kernel} could be compiled ahead; the card will do the rest"
        yield from dict.fromkeys(f"warning: {finding.note}" for finding in self._findings if finding.note)
        yield from (f"error: {failure}" for failure in self.failures)

    def _table(self) -> Iterator[str]:
        rows = [("kernel", "do not fit", "for example")]
        for kernel, outcomes in sorted(self._by_kernel.items()):
            misfits = [each.misfit for each in outcomes if each.misfit]
            if misfits:
                rows.append((kernel, f"{len(misfits)} of {len(outcomes)}", min(misfits)))
        if len(rows) == 1:
            return
        width = max(len(row[0]) for row in rows[: MAX_ROWS + 1])
        yield from (f"{kernel:<{width}}  {count:>10}  {why}" for kernel, count, why in rows[: MAX_ROWS + 1])
        if len(rows) > MAX_ROWS + 1:
            yield f"and {len(rows) - MAX_ROWS - 1} more"


def _failures(finding: Finding, max_spills: int | None) -> Iterator[str]:
    kernel, outcomes = finding.kernel, finding.outcomes
    spills = [each.spills for each in outcomes if each.fits]
    errors = [each.error for each in outcomes if each.error]
    if errors:
        yield f"a candidate of {kernel} does not compile: {errors[0]}"
    elif outcomes and not finding.was_awaited and all(each.misfit for each in outcomes):
        yield f"no candidate of {kernel} fits: the first {outcomes[0].misfit}"
    if spills and max_spills is not None and min(spills) > max_spills:
        yield f"{kernel} spills at least {min(spills)} registers in one of its calls, and --max-spills is {max_spills}"


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
