"""Judges the warmed variants against cards and `--max-spills`. A call passes if one of its candidates does."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from knobs.backends.kernels import cards
from knobs.backends.kernels.cards import Card
from knobs.backends.warm.record.definitions import Line, identity
from knobs.backends.warm.record.report import FAILED, Needs, Report
from knobs.backends.warm.record.running import Task

PASSED_OVER = "passed over"


class _Variant(NamedTuple):
    """A warmed variant: its kernel, its line in the record, its outcome and what it needs of a card."""

    kernel: str
    line: int
    status: str
    needs: Needs


class _Fault(NamedTuple):
    """What is wrong with a variant. The least is the nearest miss."""

    is_misfit: bool
    amount: int
    text: str


class Judge:
    """Collects what the variants need, and then adds those that do not fit to a report.

    `named` has, for each target, its cards by the names to show; `None` has no limits. `chooses` has, by definition,
    the arguments that an autotuner fills in.
    """

    def __init__(
        self, named: Mapping[str, Mapping[str, Card | None]], max_spills: int | None, chooses: Mapping[str, set[str]]
    ) -> None:
        self._cards, self._max_spills, self._chooses = named, max_spills, chooses
        self._calls: dict[tuple[str, str], list[_Variant]] = {}

    def add(self, task: Task, status: str, needs: Needs) -> None:
        """Keep a warmed variant, together with the other candidates of its call."""
        call = task.target, identity(self._call(task.definition, task.variant) or task.line)
        self._calls.setdefault(call, []).append(_Variant(task.variant["variant"], task.line, status, needs))

    def _call(self, definition: Line, variant: Line) -> object:
        """Return what a variant shares with the other candidates of its call, or `None` if it is no candidate."""
        if any(each["module"].startswith("torch._inductor") for each in definition["functions"][:1]):
            return variant["of"]  # Inductor writes a kernel for one call, and compiles it once for each candidate.
        if "autotune" not in variant:
            return None
        chosen = self._chooses.get(variant["of"])
        if chosen is None:  # A record of an earlier release does not tell the calls apart.
            return variant["of"]
        arguments = {name: value for name, value in variant.get("arguments", {}).items() if name not in chosen}
        return variant["of"], arguments, variant["knobs"]

    def finish(self, report: Report) -> None:
        """Fail each call whose variants all misfit or spill too much on one of the cards, and list the misfits."""
        found: dict[tuple[str, str, str, str], list[tuple[_Fault, int]]] = {}
        for (target, _), variants in self._calls.items():
            has_failed = False
            for name, card in self._cards[target].items():
                faults = [self._fault(card, each.needs) for each in variants]
                result = FAILED if all(faults) else PASSED_OVER
                has_failed |= result == FAILED
                for variant, fault in zip(variants, faults, strict=True):
                    if fault and (fault.is_misfit or result == FAILED):  # A tuner does not pass over a spill.
                        found.setdefault((result, variant.kernel, target, name), []).append((fault, variant.line))
            if has_failed:
                for status, count in Counter(each.status for each in variants).items():
                    report.counts[target][status] -= count
                    report.counts[target][FAILED] += count
        report.misfits = [_row(*group, faults) for group, faults in sorted(found.items())]

    def _fault(self, card: Card | None, needs: Needs) -> _Fault | None:
        """Return why a variant does not fit the card or spills too much, or `None`."""
        misfit = cards.misfit(card, needs.metadata, needs.registers) if card else None
        if misfit:
            return _Fault(True, misfit.required, str(misfit))
        if self._max_spills is not None and needs.spills is not None and needs.spills > self._max_spills:
            return _Fault(False, needs.spills, f"has {needs.spills:,} spills, and --max-spills is {self._max_spills:,}")
        return None


def _row(status: str, kernel: str, target: str, card: str, faults: list[tuple[_Fault, int]]) -> dict[str, Any]:
    """Return the report's row for a kernel's faults on one card, which words the nearest miss."""
    nearest, line = min(faults)
    return {
        "kernel": kernel,
        "target": target,
        "card": card,
        "status": status,
        "variants": len(faults),
        "problem": nearest.text,
        "line": line,
    }
