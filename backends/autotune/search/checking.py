"""The check of a tuning: candidates vote on what the kernel writes, and one that is outvoted cannot win."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from knobs.backends import log
from knobs.backends.adapters import triton
from knobs.backends.autotune.results.model import PASSED
from knobs.backends.autotune.search.backups import Backups, WouldSpoil
from knobs.backends.autotune.search.contest import Contest
from knobs.backends.autotune.search.copies import NoRoom, TensorCopy, Tolerance, is_out_of_memory, tolerance_of
from knobs.namespaces import autotuning

_NAMED = 4

Findings = dict["triton.Config", str]
"""By candidate, what is wrong with its output."""


class _Cluster(NamedTuple):
    """The candidates that leave much the same content in one tensor."""

    content: Any
    members: list[triton.Config]


class Check:
    """One check. It leaves the tensors as the last candidate wrote them, for the caller to put back."""

    def __init__(self, contest: Contest, backups: Backups) -> None:
        self._contest, self._backups = contest, backups
        self._obstacle = backups.off
        """Why nothing can be compared."""
        self._doubt = ""
        """Why the comparison does not tell which candidates are right."""
        self._clusters: dict[TensorCopy, list[_Cluster]] = {}
        self._duplicates: dict[triton.Config, list[triton.Config]] = {}
        """For each voter, the voters with the same binary and launch."""

    def vote(self, voters: Callable[[], Sequence[triton.Config]]) -> None:
        """Run each voter from the same inputs, and note in the contest the candidates that are outvoted."""
        self._contest.wrong |= self._on_every_rank(lambda: self._vote(voters()))
        self._backups.restore()

    def first_steady(self, ranking: Iterable[Any]) -> Any:
        """Return the first candidate that writes the same when it runs again, or else the very first.

        It also reports what the check has found.
        """
        unsteady: Findings = {}
        winner = first = None
        for config in ranking:
            first = first or config
            if config not in unsteady:
                unsteady |= self._on_every_rank(lambda config=config: self._repeat(config))  # type: ignore[misc]
            if config not in unsteady:
                winner = config
                self._contest.wrong |= unsteady
                break
        else:
            self._doubt = self._doubt or ("no candidate writes the same twice" if unsteady else "")
        self._report()
        return winner or first

    def _on_every_rank(self, work: Callable[[], Findings]) -> Findings:
        """Run `work` on every rank, and merge the findings: what any rank finds wrong is wrong on all."""
        configs = self._contest.configs

        def report() -> object:
            found = {} if self._obstacle else self._unless_out_of_memory(work)
            return [[(configs.index(config), how) for config, how in found.items()], self._obstacle, self._doubt]

        reports = self._contest.on_every_rank("Checking", report)
        self._obstacle = next((obstacle for _, obstacle, _ in reports if obstacle), "")
        self._doubt = next((doubt for _, _, doubt in reports if doubt), "")
        return {configs[index]: how for found, _, _ in reversed(reports) for index, how in found}

    def _unless_out_of_memory(self, work: Callable[[], Findings]) -> Findings:
        """Return what `work` finds, or note the obstacle if the tensors cannot be copied."""
        try:
            return work()
        except WouldSpoil as error:
            self._obstacle = str(error)
        except (RuntimeError, MemoryError, NoRoom) as error:
            if not is_out_of_memory(error):
                raise
            self._obstacle = "there is no memory for copies of its tensors"
        self._clusters = {}
        return {}

    @contextlib.contextmanager
    def _run(self, config: triton.Config) -> Iterator[None]:
        """Launch a candidate on the tensors as they were at first. The block sees what it wrote."""
        self._backups.restore()
        with self._contest.trial.launched(config):
            yield

    @functools.cached_property
    def _tolerance(self) -> Tolerance:
        return self._backups.tolerance()

    def _difference(self, copy: TensorCopy, got: Any, expected: Any) -> str:
        return "" if copy.is_same(got, expected) else copy.difference(got, expected, self._tolerance)

    def _vote(self, voters: Sequence[triton.Config]) -> Findings:
        alike: dict[Hashable, list[triton.Config]] = {}
        for config in voters:
            self._backups.back_up(config)
        if self._backups.incomparable or not self._backups.tensors:
            self._obstacle = self._backups.incomparable or "it writes to no tensor"
            return {}
        for config in voters:
            self._duplicates[config] = alike.setdefault(self._contest.trial.identity(config), [])
            self._duplicates[config].append(config)
        for duplicates in alike.values():
            with self._run(duplicates[0]):
                for copy in self._backups.tensors:
                    self._cluster_for(copy).members.extend(duplicates)
        self._obstacle = self._backups.incomparable
        return {} if self._obstacle else self._outvoted()

    def _cluster_for(self, copy: TensorCopy) -> _Cluster:
        """Return the cluster whose content matches what the tensor holds now, or start a new cluster."""
        clusters = self._clusters.setdefault(copy, [])
        for cluster in sorted(clusters, key=lambda each: -len(each.members)):
            if not self._difference(copy, copy.elements, cluster.content):
                return cluster
        clusters.append(_Cluster(copy.content(), []))
        return clusters[-1]

    def _outvoted(self) -> Findings:
        """Return the candidates that a majority contradicts.

        Each tensor has a vote of its own, so that scratch space without a majority does not hide the others.
        """
        voters = len(self._duplicates)
        split: dict[str, None] = {}
        wrong: Findings = {}
        for copy, clusters in self._clusters.items():
            majority, *others = sorted(clusters, key=lambda each: -len(each.members))
            has_majority = 2 * len(majority.members) > voters
            for cluster in others:
                how = self._difference(copy, cluster.content, majority.content) or f"{copy.name} differs"
                for config in cluster.members:
                    if has_majority and not self._may_rightly_differ(config, copy, cluster, majority):
                        wrong[config] = f"{how}, against {len(majority.members)} of {voters} candidates"
                    else:
                        split[copy.name] = None
        if wrong and len(wrong) == voters:
            wrong = {}
            split = {"its tensors together": None}
        self._doubt = f"there is no majority on {', '.join(split)}" if split else ""
        return wrong

    def _may_rightly_differ(self, config: triton.Config, copy: TensorCopy, own: _Cluster, majority: _Cluster) -> bool:
        """Return whether the tensor may be scratch space that depends on the candidate, like a sum for each block."""
        if self._tolerance.relative and not tolerance_of(own.content) and not autotuning.check:
            return True  # Integers from floats, such as an argmax, may tie.
        if any(config.kwargs == other.kwargs for other in majority.members):
            return False
        if not copy.difference(own.content, majority.content, self._tolerance, where_both_wrote=True):
            return self._writes_enough(config, copy, own, majority)
        if copy.divides_the_same_total(own.content, majority.content, self._tolerance):
            return True
        traits = [self._traits(each) for each in majority.members]
        untested = {
            name
            for name, value in self._traits(config).items()
            if {each.get(name) for each in traits} != {value} and len({each.get(name) for each in traits}) == 1
        }
        if not untested:  # The majority itself shows that the tensor depends on nothing in which `config` differs.
            return False
        agrees_elsewhere = any(
            config in max(clusters, key=lambda each: len(each.members)).members for clusters in self._clusters.values()
        )
        return agrees_elsewhere or "the grid" in untested

    def _writes_enough(self, config: triton.Config, copy: TensorCopy, own: _Cluster, majority: _Cluster) -> bool:
        """Return whether a candidate writes as much as the majority, in all or for each program.

        If it does not, it has left out a tail.
        """
        written, usual = copy.changed(own.content), copy.changed(majority.content)
        programs = [math.prod(self._contest.trial.grid(each)) for each in (config, *majority.members)]
        return written >= usual or (len(set(programs[1:])) == 1 and written * programs[1] == usual * programs[0])

    def _traits(self, config: triton.Config) -> dict[str, str]:
        """Return what may rightly make a candidate's scratch space differ: its constants and its grid."""
        constants = {name: repr(value) for name, value in config.kwargs.items()}
        return constants | {"the grid": repr(self._contest.trial.grid(config))}

    def _repeat(self, config: triton.Config) -> Findings:
        """Run a voter twice more. Return it and its duplicates if it writes something other than at its vote."""
        if config not in self._duplicates or not self._clusters:
            return {}
        for _ in range(2):
            with self._run(config):
                if self._backups.incomparable:
                    continue
                for copy, clusters in self._clusters.items():
                    earlier = next(cluster.content for cluster in clusters if config in cluster.members)
                    how = self._difference(copy, copy.elements, earlier)
                    if how:
                        return dict.fromkeys(self._duplicates[config], f"{how}, against its own earlier run")
        return {}

    def _report(self) -> None:
        """Warn of a finding. Where the check could not judge, warn only if the user asked for it."""
        contest = self._contest
        was_asked = bool(autotuning.check)
        self._clusters = {}
        if self._obstacle or (self._doubt and not was_asked):
            contest.check = ""
        else:
            contest.check = self._doubt or PASSED
        wrong = [f"({contest.names[config]}): {how}" for config, how in contest.wrong.items()]
        if wrong:
            more = f"; and {len(wrong) - _NAMED} more" if len(wrong) > _NAMED else ""
            contest.warnings.append(
                f"autotuning.check found wrong results from {len(wrong)} of the candidates of {contest}, which cannot "
                f"win. {'; '.join(wrong[:_NAMED])}{more}."
            )
        if self._obstacle:
            message = f"autotuning.check cannot check {contest}: {self._obstacle}. Its pick is unchecked."
        elif self._doubt:
            message = (
                f"autotuning.check cannot tell which candidates of {contest} are right: {self._doubt}. Compare its "
                "output with a reference."
            )
        else:
            return
        if was_asked:
            contest.warnings.append(message)
        else:
            log.info("%s", message)
