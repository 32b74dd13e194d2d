"""The steps of a bisection: both ends, the knobs, the kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from knobs.backends.bisect import sides
from knobs.backends.bisect.runs import FAILS, PASSES, UNKNOWN, Command, Outcome
from knobs.backends.bisect.search import smallest
from knobs.backends.bisect.sides import Setting, Settings, Value
from knobs.core.errors import KnobError

T = TypeVar("T")

# Inductor's graph caches answer without asking Triton, which would hide their kernels.
_SHOW_KERNELS = {"TORCHINDUCTOR_FX_GRAPH_CACHE": "0", "TORCHINDUCTOR_AUTOGRAD_CACHE": "0"}
_NAMED = 3


class Finding(NamedTuple):
    """What a bisection found: the knobs and the kernels that make the command fail."""

    knobs: list[Setting]
    kernels: list[str]
    assignments: list[str]
    """The `--set` options with which the good side fails."""
    outcome: Outcome


class Hunt:
    """One bisection. `environment` gives the command's variables for some settings; `report` hears of each trial."""

    def __init__(
        self,
        good: Settings,
        bad: Settings,
        command: Command,
        environment: Callable[[Settings], dict[str, str]],
        report: Callable[[int, str, Outcome], None],
    ) -> None:
        self._good, self._bad, self._command = good, bad, command
        self._environment, self._report = environment, report
        self._known: dict[object, Outcome] = {}
        self.notes: list[str] = []

    @property
    def trials(self) -> int:
        """The number of different settings with which the command has been run."""
        return len(self._known)

    def run(self) -> Finding:
        """Find the fewest knobs, and then kernels, whose bad values make the command fail."""
        good, bad = self._good, self._bad
        suspects = sides.differences(good, bad)
        if not suspects:
            raise KnobError("--good and --bad give every knob the same value. See `knobs show --changed` for each.")
        self._check_end("--good", [], PASSES)
        self._check_end("--bad", suspects, FAILS)
        needed = self._smallest(suspects, lambda taken: sides.mixed(good, bad, taken), "knobs")
        failing = sides.mixed(good, bad, needed)
        texts = {setting: sides.text_for(failing, setting.slot, setting.pattern) for setting in needed}
        finding = Finding(needed, [], [sides.assignment(*each) for each in texts.items()], self._try(failing, ""))
        locked = [setting for setting in needed if good.get(Setting(setting.slot), Value()).locked_at]
        if locked:
            self.notes.append(f"--good locks {_listed(locked)}. Remove that lock to use the line above.")
        try:
            return self._narrowed(finding, failing)
        except KnobError as error:
            self.notes.append(f"No kernel is named: {error}")
            return finding

    def _check_end(self, name: str, taken: list[Setting], expected: str) -> None:
        """Raise `KnobError` unless the command ends as `expected` with one whole side."""
        outcome = self._try(sides.mixed(self._good, self._bad, taken), name, _SHOW_KERNELS)
        if outcome.verdict != expected:
            fix = "Swap the sides, or for a rare failure add --repeat." if taken else "Name settings that pass."
            printed = f" It printed:\n{outcome.output}" if outcome.output else ""
            raise KnobError(f"With {name} the command {outcome.verdict} ({outcome.how}). {fix}{printed}")

    def _try(self, settings: Settings, label: str, defaults: dict[str, str] | None = None) -> Outcome:
        """Return how the command ends with these settings. Each set of them is run only once."""
        rows = [(str(setting), value.text, bool(value.locked_at)) for setting, value in settings.items()]
        key = frozenset(rows), tuple(setting for setting in settings if setting.pattern)
        if key not in self._known:
            self._known[key] = self._command.judge((defaults or {}) | self._environment(settings))
            self._report(self.trials, label, self._known[key])
        return self._known[key]

    def _smallest(self, items: Sequence[T], settings: Callable[[Sequence[T]], Settings], what: str) -> list[T]:
        """Return the fewest `items` whose settings make the command fail, and note any doubt about them."""

        def verdict(some: Sequence[T]) -> str:
            ordered = [item for item in items if item in some]
            label = _listed(ordered) if len(some) <= _NAMED else f"{len(some)} of {len(items)} {what}"
            return self._try(settings(ordered), label).verdict

        found = smallest(items, lambda some: verdict(some) == FAILS)
        unsure = [item for item in found if found[1:] and verdict([x for x in found if x != item]) == UNKNOWN]
        if unsure:
            self.notes.append(f"{_listed(unsure)} may be innocent: without, the command could not tell.")
        rest = [item for item in items if item not in found]
        if rest and verdict(rest) == FAILS:
            self.notes.append(f"The command also fails with the other {what} alone, so this is not the only cause.")
        return found

    def _narrowed(self, finding: Finding, failing: Settings) -> Finding:
        """Return the finding with the bad values given to some kernels only. Raises `KnobError` if that cannot be."""
        good = self._good
        slots = [
            slot
            for slot in dict.fromkeys(setting.slot for setting in finding.knobs)
            if sides.can_be_for_one_kernel(slot) and not good.get(Setting(slot), Value()).locked_at
        ]
        if not slots:
            if any(sides.can_be_for_one_kernel(setting.slot) for setting in finding.knobs):
                raise KnobError("a locked knob cannot be set for one kernel.")
            raise KnobError(f"{_listed(finding.knobs)} can only be set for the whole process.")
        general = [setting for setting in finding.knobs if setting.slot not in slots]
        base = sides.mixed(good, self._bad, general)
        changes = {}
        for kernel in self._command.kernels():
            for slot in slots:
                text = sides.text_for(failing, slot, kernel)
                if text != sides.text_for(good, slot, kernel):
                    changes[Setting(slot, kernel)] = Value(text)
        kernels = list(dict.fromkeys(str(setting.pattern) for setting in changes))
        if not kernels:
            raise KnobError("the command compiled none that these knobs are for.")

        def with_changes(suspects: Sequence[Setting]) -> Settings:
            return {key: value for key, value in base.items() if key not in suspects} | {
                p: changes[p] for p in suspects
            }

        def with_kernels(some: Sequence[str]) -> Settings:
            return with_changes([setting for setting in changes if setting.pattern in some])

        every = self._try(with_kernels(kernels), f"every kernel ({len(kernels)})")
        if every.verdict != FAILS:
            raise KnobError(f"with these knobs set for each kernel, not the process, the command {every.verdict}.")
        kernels = self._smallest(kernels, with_kernels, "kernels")
        suspects = [setting for setting in changes if setting.pattern in kernels]
        if len(kernels) > 1 and len(slots) > 1:  # Each may need only some of the knobs.
            suspects = self._smallest(suspects, with_changes, "settings")
        texts = {setting: sides.text_for(base, setting.slot, setting.pattern) for setting in general}
        texts |= {setting: changes[setting].text for setting in suspects}
        assignments = [sides.assignment(*each) for each in texts.items()]
        return Finding(finding.knobs, kernels, assignments, self._try(with_changes(suspects), ""))


def _listed(items: Sequence[object]) -> str:
    return ", ".join(map(str, items))
