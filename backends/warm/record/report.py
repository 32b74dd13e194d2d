"""What warming did. Problems and notes are grouped, so a report stays short however long the record is."""

from __future__ import annotations

from typing import Any, NamedTuple

from knobs.backends.adapters import triton
from knobs.backends.kernels import resources

COMPILED, PRESENT, REJECTED, FAILED = STATUSES = "compiled", "present", "rejected", "failed"
BUSY = "busy"
"""The outcome of a first try at a variant that another process is compiling. No report shows it."""
MAX_GROUPS = 500
_MAX_NAMES = 5


class Interface(NamedTuple):
    """All that a launcher reads of a kernel's source."""

    arg_names: list[str] | None
    signature: list[tuple[Any, Any]]
    constants: list[Any]

    @classmethod
    def of(cls, src: triton.Source) -> Interface:
        """Return the interface of one of Triton's sources."""
        names = list(src.fn.arg_names) if hasattr(src, "fn") else None
        signature = [(name, _plain(kind)) for name, kind in src.signature.items()]
        return cls(names, signature, list(getattr(src, "constants", ())))


def _plain(kind: Any) -> Any:
    """Return a type of a signature with its named tuples turned into plain ones."""
    return tuple(map(_plain, kind)) if isinstance(kind, tuple) else kind


class Compiled(NamedTuple):
    """What a worker says of a kernel that is in the cache now."""

    hash: str
    files: dict[str, str]
    interface: Interface


class Needs(NamedTuple):
    """What a compiled kernel needs of a card."""

    metadata: dict[str, Any]
    """The part of Triton's metadata that `cards.misfit` reads."""
    registers: int | None
    spills: int | None

    @classmethod
    def of(cls, kernel: Any) -> Needs:
        """Return what a compiled kernel needs, from its binary and its metadata."""
        used = resources.of_kernel(
            {stage: kernel.asm[stage] for stage in ("cubin", "hsaco") if stage in kernel.asm}, None
        )
        metadata = {name: getattr(kernel.metadata, name, 0) for name in ("shared", "tmem_size", "num_warps")}
        return cls(metadata, used.registers, used.spills)


class Outcome(NamedTuple):
    """How one variant went. `rejected` is a candidate that does not compile, which the autotuner would pass over."""

    status: str
    problem: str
    notes: list[str]
    keys: tuple[str, ...] = ()
    kernels: tuple[Compiled, ...] = ()
    needs: Needs | None = None


class Report:
    """The counts by target, the problems and the notes of one `knobs warm`."""

    def __init__(self, targets: list[str]) -> None:
        self.counts = {target: dict.fromkeys(STATUSES, 0) for target in targets}
        self.damaged_lines: list[int] = []
        self.misfits: list[dict[str, Any]] = []
        """By kernel and card, the variants that do not fit or that spill too much; those that failed first."""
        self._problems: dict[tuple[str, ...], dict[str, Any]] = {}
        self._notes: dict[str, list[str]] = {}

    def add(self, target: str, kernel: str, line: int, outcome: Outcome) -> None:
        """Count a variant's outcome. Variants of a kernel that fail alike are listed once, with their first line."""
        self.counts[target][outcome.status] += 1
        group = {"kernel": kernel, "target": target, "status": outcome.status, "problem": outcome.problem}
        key = tuple(group.values())
        if outcome.problem and (key in self._problems or len(self._problems) < MAX_GROUPS):
            entry = self._problems.setdefault(key, {**group, "line": line, "variants": 0})
            entry.update(line=min(entry["line"], line), variants=entry["variants"] + 1)
        for note in outcome.notes:
            if note in self._notes or len(self._notes) < MAX_GROUPS:
                kernels = self._notes.setdefault(note, [])
                if kernel not in kernels and len(kernels) <= _MAX_NAMES:
                    kernels.append(kernel if len(kernels) < _MAX_NAMES else "...")

    @property
    def complete(self) -> bool:
        """Whether no variant has failed, and no line was damaged."""
        return not self.damaged_lines and not any(counts[FAILED] for counts in self.counts.values())

    def to_json(self) -> dict[str, Any]:
        return {
            "version": 1,
            "complete": self.complete,
            "targets": self.counts,
            "problems": sorted(self._problems.values(), key=lambda entry: (entry["line"], entry["target"])),
            "misfits": self.misfits,
            "damaged_lines": self.damaged_lines,
            "notes": [{"note": note, "kernels": kernels} for note, kernels in self._notes.items()],
        }
