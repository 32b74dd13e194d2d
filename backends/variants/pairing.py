"""Pairs the variants of two caches by kernel and call, whatever their knobs, Triton and source."""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from knobs.backends.variants import ir_diff
from knobs.backends.variants.variant import Variant
from knobs.backends.why import changes
from knobs.backends.why.changes import Change
from knobs.backends.why.ingredients import Ingredients

RESOURCES = ("spills", "registers", "shared")


class Pair(NamedTuple):
    """An old and a new variant that serve the same call."""

    before: Variant
    after: Variant

    def ingredients(self) -> tuple[Ingredients, Ingredients]:
        """Return the ingredients of both variants, as far as they are known of both."""
        noted = self.before.noted and self.after.noted
        return (self.before.made_of, self.after.made_of) if noted else (self.before.plain, self.after.plain)

    def changes(self) -> list[Change]:
        """Return what differs between the ingredients of the two variants' keys."""
        return changes.between(*self.ingredients())

    def amounts(self, resource: str) -> tuple[int | None, int | None]:
        """Return how much of a resource the old and the new variant use. `None` stands for not known."""
        return getattr(self.before.resources, resource), getattr(self.after.resources, resource)

    def rise(self, resource: str) -> int:
        """Return how much more of a resource the new variant uses; 0 if either amount is not known."""
        before, after = self.amounts(resource)
        return 0 if before is None or after is None else after - before

    def rises(self, among: Collection[str] = RESOURCES) -> list[str]:
        """Return the resources, of those `among`, of which the new variant uses more."""
        return [resource for resource in RESOURCES if resource in among and self.rise(resource) > 0]

    def harm(self, watched: Collection[str]) -> tuple[float, ...]:
        """Return a key that sorts the worst change highest.

        More spills are worst; then the largest rise of anything else, as a share. No change is lowest.
        """
        shares = [self.rise(name) / max(self.amounts(name)[0] or 0, 1) for name in RESOURCES[1:]]
        spills, changed = self.rise("spills"), any(map(self.rise, RESOURCES))
        return bool(self.rises(watched)), max(spills, 0), max(0, *shares), changed, spills, sum(shares)


class Paired(NamedTuple):
    """The variants of two caches: those that have a counterpart, and those that only one side has."""

    pairs: list[Pair]
    only_before: list[Variant]
    only_after: list[Variant]


def pair_up(before: Sequence[Variant], after: Sequence[Variant]) -> Paired:
    """Pair each variant of `after` with the nearest of `before` that serves the same call."""
    noted = {(each.kernel, each.target): True for each in (*before, *after)}
    noted |= {(each.kernel, each.target): False for each in (*before, *after) if not each.noted}
    outline = functools.cache(lambda index: _outline(everything[index]))
    everything, calls = [*before, *after], dict[object, list[int]]()

    def call(index: int) -> object:
        each = everything[index]
        return each.kernel, each.target, _call(each.made_of) if noted[each.kernel, each.target] else outline(index).call

    def distance(old: int, new: int) -> tuple[object, ...]:
        a, b = everything[old], everything[new]
        unlike = 0 if noted[a.kernel, a.target] else outline(old).distance(outline(new))
        return a.key != b.key, unlike, *_distance(*Pair(a, b).ingredients()), -a.written

    for index in range(len(before)):
        calls.setdefault(call(index), []).append(index)
    pairs, added, used = [], [], set()
    for new, variant in enumerate(after, len(before)):
        fitting = [old for old in calls.get(call(new), ()) if _same_options(Pair(before[old], variant))]
        if fitting:
            nearest = min(fitting, key=functools.partial(distance, new=new))
            used.add(nearest)
            pairs.append(Pair(before[nearest], variant))
        else:
            added.append(variant)
    return Paired(pairs, [each for index, each in enumerate(before) if index not in used], added)


def with_worst(added: Variant, before: Sequence[Variant]) -> dict[str, Pair]:
    """Pair a variant that has no old counterpart with, for each resource, its kernel's old one that uses the most."""
    pairs = [Pair(old, added) for old in before if (old.kernel, old.target) == (added.kernel, added.target)]
    worst = {}
    for resource in RESOURCES:
        rises = [(pair.rise(resource), index) for index, pair in enumerate(pairs) if None not in pair.amounts(resource)]
        if rises:
            worst[resource] = pairs[min(rises)[1]]
    return worst


def _call(made_of: Ingredients) -> object:
    """Return what identifies the call that a variant serves: its types, constants and alignment.

    `tt.pointer_range` is left out, since a knob decides on it. A boolean's type counts as any release spells it.
    """
    types = {name: {"u1": "i1"}.get(kind, kind) for name, kind in made_of.signature.items()}
    aligned = frozenset(name for name, hints in made_of.hints.items() if "tt.divisibility" in hints)
    return frozenset(types.items()), frozenset(made_of.constants.items()), aligned


def _same_options(pair: Pair) -> bool:
    """Return whether the options that either caller chose are equal. The others follow the knobs and the release."""
    old, new = pair.ingredients()
    chosen = (old.chosen.keys() | new.chosen.keys()) & old.options.keys() & new.options.keys()
    return all(old.options[name] == new.options[name] for name in chosen)


def _distance(old: Ingredients, new: Ingredients) -> Iterable[int]:
    """Yield how many ingredients differ in each table, the weightiest first."""
    yield old.module != new.module
    for table in ("hints", "globals", "functions", "knobs", "variables", "system", "options"):
        yield len(getattr(old, table).items() ^ getattr(new, table).items())


class _Outline(NamedTuple):
    """What the first IR shows of a call, for an entry that does not name its constants."""

    call: object
    words: Counter[str]

    def distance(self, other: _Outline) -> int:
        """Return the number of operations and constants that only one of the two has."""
        return ((self.words - other.words) + (other.words - self.words)).total()


def _outline(variant: Variant) -> _Outline:
    """Read a variant's first IR, and return its outline."""
    files = variant.files()
    text = "\n".join(ir_diff.without_locations(files.get("ttir") or files.get("ttgir", b""), "ttir"))
    header = "".join(re.findall(r"tt\.func public .*", text))
    arguments = tuple(re.findall(r"(?<=[\w$.-]: )[^\s,)]+|tt\.divisibility", header))
    ranges = frozenset(re.findall(r"tt\.make_range \{.*?\}", text))
    return _Outline((arguments, ranges), Counter(re.findall(r"constant \S+|\b[a-z]+\.[a-z_]+\b", text)))
