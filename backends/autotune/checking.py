"""`autotuning.check`: candidates vote on what the kernel writes, and one that is outvoted cannot win."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

from knobs.backends.autotune import tensors
from knobs.backends.autotune.contest import Contest
from knobs.backends.autotune.results import PASSED
from knobs.backends.autotune.tensors import Copy

_NAMED = 4


class _Camp(NamedTuple):
    """The candidates that leave much the same in one tensor."""

    content: Any
    members: list[Any]


class Check:
    """`copies` is text if there are none, and says why. The caller restores them."""

    def __init__(self, contest: Contest, copies: list[Copy] | str) -> None:
        self._contest = contest
        self._copies, self._obstacle = ([], copies) if isinstance(copies, str) else (copies, "")
        self._camps: dict[Copy, list[_Camp]] = {}
        self._twins: dict[Any, list[Any]] = {}
        self._doubt = ""

    def best(self, ranking: Callable[[], Iterable[Any]]) -> Any:
        """The first of `ranking()` that writes what most do, and does so again. Outliers are known before that call."""
        contest = self._contest
        contest.wrong |= self._on_every_rank(self._vote)
        self._restore()
        unsteady: dict[Any, str] = {}
        winner = first = None
        for config in ranking():
            first = first or config
            if config not in unsteady:
                unsteady |= self._on_every_rank(lambda config=config: self._repeat(config))  # type: ignore[misc]
            if config not in unsteady:
                winner = config
                contest.wrong |= unsteady
                break
        else:
            self._doubt = self._doubt or ("no candidate writes the same twice" if unsteady else "")
        self._report()
        return winner or first

    def _on_every_rank(self, work: Callable[[], dict[Any, str]]) -> dict[Any, str]:
        """What any rank finds wrong is wrong on all."""
        configs = self._contest.configs

        def tell() -> object:
            found = {} if self._obstacle else work()
            return [[(configs.index(config), how) for config, how in found.items()], self._obstacle, self._doubt]

        told = self._contest.on_every_rank("Checking", tell)
        self._obstacle = next((obstacle for _, obstacle, _ in told if obstacle), "")
        self._doubt = next((doubt for _, _, doubt in told if doubt), "")
        return {configs[place]: how for found, _, _ in reversed(told) for place, how in found}

    def _restore(self) -> None:
        for copy in self._copies:
            copy.restore()

    def _run(self, config: Any) -> None:
        self._restore()
        self._contest.trial.launch(config)

    def _vote(self) -> dict[Any, str]:
        contest, trial = self._contest, self._contest.trial
        alike: dict[Hashable, list[Any]] = {}
        for config in filter(trial.loads, contest.compile(list(dict.fromkeys(contest.order)))):
            self._twins[config] = alike.setdefault(trial.identity(config), [])
            self._twins[config].append(config)
        for twins in alike.values():
            self._run(twins[0])
            try:
                for copy in self._copies:
                    self._camp_for(copy).members.extend(twins)
            except (RuntimeError, MemoryError) as error:
                self._obstacle, self._camps = tensors.why_not(error), {}
                return {}
        return self._outvoted()

    def _camp_for(self, copy: Copy) -> _Camp:
        camps = self._camps.setdefault(copy, [])
        for camp in sorted(camps, key=lambda each: -len(each.members)):
            if not copy.error(copy.memory, camp.content):
                return camp
        camps.append(_Camp(copy.content(), []))
        return camps[-1]

    def _outvoted(self) -> dict[Any, str]:
        """Each tensor has a vote of its own, so that scratch space without a majority does not hide the others."""
        voters, split = len(self._twins), []
        wrong: dict[Any, str] = {}
        for copy, camps in self._camps.items():
            most, *others = sorted(camps, key=lambda each: -len(each.members))
            if 2 * len(most.members) <= voters:
                split.append(copy.name)
                continue
            for camp in others:
                how = copy.error(camp.content, most.content) or f"{copy.name} differs"
                wrong |= dict.fromkeys(camp.members, f"{how}, against {len(most.members)} of {voters} candidates")
        if wrong and len(wrong) == voters:
            wrong, split = {}, ["its tensors together"]
        self._doubt = f"there is no majority on {', '.join(split)}" if split else ""
        return wrong

    def _repeat(self, config: Any) -> dict[Any, str]:
        for _ in range(2 if config in self._twins else 0):
            self._run(config)
            for copy, camps in self._camps.items():
                if how := copy.error(copy.memory, next(camp.content for camp in camps if config in camp.members)):
                    return dict.fromkeys(self._twins[config], f"{how}, against its own earlier run")
        return {}

    def _report(self) -> None:
        contest = self._contest
        contest.check = "" if self._obstacle else self._doubt or PASSED
        if wrong := [f"({contest.names[config]}): {how}" for config, how in contest.wrong.items()]:
            more = f"; and {len(wrong) - _NAMED} more" if len(wrong) > _NAMED else ""
            contest.warnings.append(
                f"autotuning.check found wrong results from {len(wrong)} of the candidates of {contest}, which cannot "
                f"win. {'; '.join(wrong[:_NAMED])}{more}."
            )
        if self._obstacle:
            contest.warnings.append(
                f"autotuning.check cannot check {contest}: {self._obstacle}. Its pick is unchecked."
            )
        elif self._doubt:
            contest.warnings.append(
                f"autotuning.check cannot tell which candidates of {contest} are right: {self._doubt}. Compare its "
                "output with a reference."
            )
