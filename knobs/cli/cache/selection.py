"""Selects entries for `export` and `prune`: by the Triton that made them, and by a record."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from knobs.backends.cache.local.store import Store
from knobs.backends.kernels.targets import canonical
from knobs.backends.variants import builds
from knobs.cli import output
from knobs.cli.cache.common import Row
from knobs.core.errors import KnobValueError

_TIMEOUT = 300


class Selection:
    """The entries that the options for Tritons and records select. `left_out` has the keys of the others.

    Only kernels tell what made them. Built modules and `torch.compile`'s graphs are always selected.
    """

    def __init__(self, rows: Sequence[Row], tritons: Sequence[str], records: Sequence[str]) -> None:
        kernels = [row for row in rows if row.kind == "kernel"]
        self._tritons: list[str] = []
        self._recorded: set[str] | None = None
        self.left_out: set[str] = set()
        if tritons:
            found = {row.key: builds.of_kernel(Store(row.dir), row.key, row.name) for row in kernels}
            made_by = {key: build for key, build in found.items() if build}
            self._tritons = builds.checked_names(tritons, set(made_by.values()))
            self.left_out |= {key for key, build in made_by.items() if not build.is_among(self._tritons)}
        if records:
            keys, self._recorded = _of_records(records, {row.target for row in kernels})
            self.left_out |= {row.key for row in kernels} - keys

    def has_result(self, kernel: str, triton: str) -> bool:
        """Whether a tuning result is selected."""
        recorded = self._recorded is None or kernel in self._recorded
        return recorded and (not self._tritons or builds.Build.parse(triton).is_among(self._tritons))


def _of_records(paths: Sequence[str], labels: set[str]) -> tuple[set[str], set[str]]:
    """Return the keys of the records' kernels, and the kernels' names.

    The keys are the recorded ones, and those that this Triton makes for each target in the cache.
    """
    from knobs.backends.warm.record.plan import Plan
    from knobs.backends.workers import width

    targets = []
    keys: set[str] = set()
    names: set[str] = set()
    for label in sorted(labels):
        with contextlib.suppress(KnobValueError):  # another vendor's backend
            targets.append(canonical(label))
    for path in paths:
        plan = Plan(path, targets)
        with output.progress("Reading the record", plan.total) as advance:
            found, unknown = plan.keys(width.jobs(), _TIMEOUT, advance)
        keys.update(*found.values())
        names |= found.keys()
        for kernel, problem in unknown.items():
            output.warning(f"of {kernel} in {path}, only the keys of the recorded run are known: {problem}")
    return keys, names
