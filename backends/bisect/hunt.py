"""The steps of a bisection: both ends, the knobs, the kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from knobs.backends.bisect import sides
from knobs.backends.bisect.runs import FAILS, PASSES, UNKNOWN, Command, Outcome
from knobs.backends.bisect.search import smallest
from knobs.backends.bisect.sides import Place, Settings, Value
from knobs.core.errors import KnobError

T = TypeVar("T")

# Inductor's graph caches answer without asking Triton, which would hide their kernels.
_SHOW_KERNELS = {"TORCHINDUCTOR_FX_GRAPH_CACHE": "0", "TORCHINDUCTOR_AUTOGRAD_CACHE": "0"}
_NAMED = 3


class Finding(NamedTuple):
    places: list[Place]
    kernels: list[str]
    assignments: list[str]
    """With them, the good side fails."""
    outcome: Outcome


class Hunt:
    """`environment` gives the command's variables for some settings, and `report` hears of each trial."""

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
        return len(self._known)

    def run(self) -> Finding:
        good, bad = self._good, self._bad
        if not (places := sides.differences(good, bad)):
            raise KnobError("--good and --bad give every knob the same value. See `knobs show --changed` for each.")
        self._check_end("--good", [], PASSES)
        self._check_end("--bad", places, FAILS)
        needed = self._smallest(places, lambda taken: sides.mixed(good, bad, taken), "knobs")
        failing = sides.mixed(good, bad, needed)
        texts = {place: sides.text_for(failing, place.slot, place.pattern) for place in needed}
        finding = Finding(needed, [], [sides.assignment(*each) for each in texts.items()], self._try(failing, ""))
        if locked := [place for place in needed if good.get(Place(place.slot), Value()).locked_at]:
            self.notes.append(f"--good locks {_listed(locked)}. Remove that lock to use the line above.")
        try:
            return self._narrowed(finding, failing)
        except KnobError as error:
            self.notes.append(f"No kernel is named: {error}")
            return finding

    def _check_end(self, name: str, taken: list[Place], expected: str) -> None:
        outcome = self._try(sides.mixed(self._good, self._bad, taken), name, _SHOW_KERNELS)
        if outcome.verdict != expected:
            fix = "Swap the sides, or for a rare failure add --repeat." if taken else "Name settings that pass."
            printed = f" It printed:\n{outcome.output}" if outcome.output else ""
            raise KnobError(f"With {name} the command {outcome.verdict} ({outcome.how}). {fix}{printed}")

    def _try(self, settings: Settings, label: str, defaults: dict[str, str] | None = None) -> Outcome:
        rows = [(str(place), value.text, bool(value.locked_at)) for place, value in settings.items()]
        key = frozenset(rows), tuple(place for place in settings if place.pattern)
        if key not in self._known:
            self._known[key] = self._command.judge((defaults or {}) | self._environment(settings))
            self._report(self.trials, label, self._known[key])
        return self._known[key]

    def _smallest(self, items: Sequence[T], settings: Callable[[Sequence[T]], Settings], what: str) -> list[T]:
        def verdict(some: Sequence[T]) -> str:
            ordered = [item for item in items if item in some]
            label = _listed(ordered) if len(some) <= _NAMED else f"{len(some)} of {len(items)} {what}"
            return self._try(settings(ordered), label).verdict

        found = smallest(items, lambda some: verdict(some) == FAILS)
        if unsure := [item for item in found if found[1:] and verdict([x for x in found if x != item]) == UNKNOWN]:
            self.notes.append(f"{_listed(unsure)} may be innocent: without, the command could not tell.")
        if (rest := [item for item in items if item not in found]) and verdict(rest) == FAILS:
            self.notes.append(f"The command also fails with the other {what} alone, so this is not the only cause.")
        return found

    def _narrowed(self, finding: Finding, failing: Settings) -> Finding:
        """Gives the bad values to some kernels only. Raises `KnobError` with the reason if that does not work."""
        good = self._good
        slots = [
            slot
            for slot in dict.fromkeys(place.slot for place in finding.places)
            if sides.can_be_for_one_kernel(slot) and not good.get(Place(slot), Value()).locked_at
        ]
        if not slots:
            if any(sides.can_be_for_one_kernel(place.slot) for place in finding.places):
                raise KnobError("a locked knob cannot be set for one kernel.")
            raise KnobError(f"{_listed(finding.places)} can only be set for the whole process.")
        general = [place for place in finding.places if place.slot not in slots]
        base = sides.mixed(good, self._bad, general)
        changes = {
            Place(slot, kernel): Value(text)
            for kernel in self._command.kernels()
            for slot in slots
            if (text := sides.text_for(failing, slot, kernel)) != sides.text_for(good, slot, kernel)
        }
        if not (kernels := list(dict.fromkeys(str(place.pattern) for place in changes))):
            raise KnobError("the command compiled none that these knobs are for.")

        def with_places(places: Sequence[Place]) -> Settings:
            return {key: value for key, value in base.items() if key not in places} | {p: changes[p] for p in places}

        def with_kernels(some: Sequence[str]) -> Settings:
            return with_places([place for place in changes if place.pattern in some])

        if (every := self._try(with_kernels(kernels), f"every kernel ({len(kernels)})")).verdict != FAILS:
            raise KnobError(f"with these knobs set for each kernel, not the process, the command {every.verdict}.")
        kernels = self._smallest(kernels, with_kernels, "kernels")
        places = [place for place in changes if place.pattern in kernels]
        if len(kernels) > 1 and len(slots) > 1:  # Each may need only some of the knobs.
            places = self._smallest(places, with_places, "settings")
        texts = {place: sides.text_for(base, place.slot, place.pattern) for place in general}
        texts |= {place: changes[place].text for place in places}
        assignments = [sides.assignment(*each) for each in texts.items()]
        return Finding(finding.places, kernels, assignments, self._try(with_places(places), ""))


def _listed(items: Sequence[object]) -> str:
    return ", ".join(map(str, items))
