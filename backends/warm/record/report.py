"""What warming did, in a size that does not grow with the record."""

from __future__ import annotations

from typing import Any, NamedTuple

from knobs.backends.warm.preloading.preloaded import Compiled

COMPILED, PRESENT, REJECTED, FAILED = STATUSES = "compiled", "present", "rejected", "failed"
MAX_GROUPS = 500
_MAX_NAMES = 5


class Outcome(NamedTuple):
    """`rejected` is an autotuning candidate that does not compile, and that the autotuner would pass over."""

    status: str
    problem: str
    notes: list[str]
    keys: tuple[str, ...] = ()
    kernels: tuple[Compiled, ...] = ()


class Report:
    def __init__(self, targets: list[str]) -> None:
        self.counts = {target: dict.fromkeys(STATUSES, 0) for target in targets}
        self.damaged_lines: list[int] = []
        self._problems: dict[tuple[str, ...], dict[str, Any]] = {}
        self._notes: dict[str, list[str]] = {}

    def add(self, target: str, kernel: str, line: int, outcome: Outcome) -> None:
        """Variants of a kernel that fail alike are listed once, with the first of their lines."""
        self.counts[target][outcome.status] += 1
        group = {"kernel": kernel, "target": target, "status": outcome.status, "problem": outcome.problem}
        if outcome.problem and ((key := tuple(group.values())) in self._problems or len(self._problems) < MAX_GROUPS):
            entry = self._problems.setdefault(key, {**group, "line": line, "variants": 0})
            entry.update(line=min(entry["line"], line), variants=entry["variants"] + 1)
        for note in outcome.notes:
            if note in self._notes or len(self._notes) < MAX_GROUPS:
                kernels = self._notes.setdefault(note, [])
                if kernel not in kernels and len(kernels) <= _MAX_NAMES:
                    kernels.append(kernel if len(kernels) < _MAX_NAMES else "...")

    @property
    def complete(self) -> bool:
        return not self.damaged_lines and not any(counts[FAILED] for counts in self.counts.values())

    def to_json(self) -> dict[str, Any]:
        return {
            "version": 1,
            "complete": self.complete,
            "targets": self.counts,
            "problems": sorted(self._problems.values(), key=lambda entry: (entry["line"], entry["target"])),
            "damaged_lines": self.damaged_lines,
            "notes": [{"note": note, "kernels": kernels} for note, kernels in self._notes.items()],
        }
