"""Turns a record into compiles. The file is read once for each target, and its variants are never all in memory."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping

from knobs.backends.cache.entry import key_of
from knobs.backends.kernels import cards, targets
from knobs.backends.warm.record import fitting, record_file, running
from knobs.backends.warm.record.definitions import identity
from knobs.backends.warm.record.replay import Purpose
from knobs.backends.warm.record.report import MAX_GROUPS, Report
from knobs.core import environ, rules
from knobs.core.errors import KnobError
from knobs.namespaces import cache, release


class Plan:
    """The compiles of a record for the targets or cards in `names`; without any, for the recorded targets."""

    def __init__(self, path: str, names: Iterable[str] = (), winners_only: bool = False) -> None:
        self.path, self._winners_only = os.path.abspath(os.path.expanduser(path)), winners_only
        self._names = list(names)
        self._named = list(dict.fromkeys(map(cards.target_of, self._names)))
        self._chooses: dict[str, set[str]] = {}
        self._definitions: dict[str, record_file.Line] = {}
        self._damaged: list[int] = []
        self._with_output: set[tuple[str, str]] = set()  # the target and call of each line that serves only that target
        recorded: dict[str, None] = {}
        for number, line in record_file.read(self.path):
            if line and "definition" in line:
                self._definitions[line["definition"]] = line
            elif line and line["of"] in self._definitions:
                recorded[line["target"]] = None
                if "output" in line:
                    self._with_output.add((line["target"], _call_of(line)))
                with contextlib.suppress(KeyError, TypeError):
                    chosen = set(line["tuner"]["chooses"])
                    self._chooses.setdefault(line["of"], set()).update(chosen)
            elif len(self._damaged) < MAX_GROUPS:
                self._damaged.append(number)
        if not recorded:
            why = f"line {self._damaged[0]} is damaged" if self._damaged else "the program compiled none"
            raise KnobError(f"{path} holds no kernel: {why}. Record again.")
        self.targets = self._named or list(map(targets.canonical, recorded))

    @property
    def total(self) -> int:
        """The number of compiles. Each use reads the record again."""
        return sum(1 for _ in self._tasks())

    def _tasks(self) -> Iterator[running.Task]:
        """Yield the compiles for all of the plan's targets, one target after another."""
        for target in self.targets:
            yield from self.tasks(target, everything=bool(self._named))

    def tasks(self, target: str, everything: bool) -> Iterator[running.Task]:
        """Yield the variants that were recorded on `target`, or with `everything` on any.

        Losing candidates come last.
        """
        seen = set()
        for candidates in (False,) if self._winners_only else (False, True):
            for number, line in record_file.read(self.path):
                if (
                    not line
                    or line.get("of") not in self._definitions
                    or (line.get("autotune") == "candidate") != candidates
                ):
                    continue
                is_for_target = line["target"] == target
                if not (is_for_target or everything):
                    continue
                call = _call_of(line)
                if call not in seen and (is_for_target or (target, call) not in self._with_output):
                    seen.add(call)
                    yield running.Task(target, number, self._definitions[line["of"]], line)

    def _cards(self, target: str) -> Mapping[str, cards.Card | None]:
        """Return, by name, the cards that were named for a target; or else one of ours that has it, if any does."""
        named = {name: cards.load(name) for name in self._names if cards.is_card(name)}
        chosen = {name: card for name, card in named.items() if card.target == target}
        if chosen:
            return chosen
        usual = cards.for_target(target)  # Those of one target have the same limits.
        return {target: usual[0] if usual else None}

    def run(
        self,
        jobs: int,
        timeout: float,
        modules: bool,
        advance: Callable[[], object] = lambda: None,
        max_spills: int | None = None,
    ) -> Report:
        """Compile every variant, with `modules` also the C modules that launch it, and return the report."""
        if max_spills is not None and self.targets == ["cpu"]:
            raise KnobError("--max-spills has nothing to judge: kernels for the CPU have no such figure. Add --target.")
        _check_machine()
        judge = fitting.Judge({target: self._cards(target) for target in self.targets}, max_spills, self._chooses)
        report = Report(self.targets)
        report.damaged_lines = self._damaged
        purpose: Purpose = "kernels and modules" if modules else "kernels"
        for task, outcome in running.run(self._tasks(), jobs, timeout, environ.snapshot(), purpose):
            if self._winners_only and "autotune" in task.variant and task.variant["target"] != task.target:
                outcome.notes.append(
                    f"It won on {task.variant['target']}; on {task.target} another may. Omit --winners."
                )
            rules.view_of(task.variant["variant"])  # so that this process can tell which patterns matched nothing
            report.add(task.target, task.variant["variant"], task.line, outcome)
            if outcome.needs is not None:
                judge.add(task, outcome.status, outcome.needs)
            advance()
        judge.finish(report)
        return report

    def keys(
        self, jobs: int, timeout: float, advance: Callable[[], object]
    ) -> tuple[dict[str, set[str]], dict[str, str]]:
        """Return, by kernel, the keys as recorded and as `run` would fill them; and why the latter are not known."""
        found: dict[str, set[str]] = {}
        unknown: dict[str, str] = {}
        for _, line in record_file.read(self.path):
            if line and "variant" in line:
                keys = found.setdefault(line["variant"], set())
                with contextlib.suppress(KeyError, TypeError, ValueError):
                    keys.add(key_of(line["hash"]))
        for task, outcome in running.run(self._tasks(), jobs, timeout, environ.snapshot(), "keys"):
            found[task.variant["variant"]].update(outcome.keys)
            if not outcome.keys and task.variant["target"] == task.target:
                unknown.setdefault(task.variant["variant"], outcome.problem)
            advance()
        return found, unknown


def _call_of(variant: record_file.Line) -> str:
    """Return a digest of what a variant compiles. If the record leaves values out, only `output` may differ."""
    return identity([variant.get(each) for each in ("of", "arguments", "source", "options", "knobs", "output")])


def _check_machine() -> None:
    """Raise `KnobError` unless Triton is installed and `cache.dir` can be written."""
    if release.folder() is None:
        raise KnobError("Triton is not installed. Install the very wheel that the warmed machines will run.")
    try:
        os.makedirs(cache.dir, exist_ok=True)
        if not os.access(cache.dir, os.W_OK):
            raise PermissionError(0, "It is read-only")
    except OSError as error:
        raise KnobError(f"Cannot warm {cache.dir} (cache.dir): {error.strerror}. Point cache.dir elsewhere.") from None
