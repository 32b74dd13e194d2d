"""Says how two keys differ, in the user's terms. What merely follows from another change is left out."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from knobs.backends.why.ingredients import Ingredients, Table

_ALIGNED, _SMALL = "tt.divisibility=16", "tt.pointer_range=32"
_SYSTEM = {
    "target": "target {} → {}",
    "triton": "Triton {} → {}",
    "tools": "tools changed: {} → {}",
    "pipeline": "runtime.add_stages_inspection_hook gave another key",
    "replaced stages": "the program has replaced other parts of Triton's compiler",
    "replaced front end": "the program has replaced other parts of Triton's language",
}
_TOOL_KNOBS = ("nvidia.ptxas", "nvidia.mock_ptx_version", "amd.", "cpu.", "compilation.store_binary_only")


class Change(NamedTuple):
    """One reason for a compile. `cache stats` counts a miss under the `kind` of its first."""

    kind: str
    text: str
    name: str | None = None
    before: str | None = None
    after: str | None = None


_REORDERED = Change("order", "kernels that share a helper were first used in another order, and Triton keys on that")
_UNSEEN_EDIT = Change("source", "a class or a library function that the kernel uses was edited")
OTHER_OUTPUT = Change("front end", "Triton's front end made other IR of the same source")


def differing(old: Table, new: Table) -> Iterator[tuple[str, str | None, str | None]]:
    """Yield each name whose text differs between two tables, with the old and the new text."""
    if old != new:
        for name in {**new, **old}:
            if old.get(name) != new.get(name):
                yield name, old.get(name), new.get(name)


def between(old: Ingredients, new: Ingredients) -> list[Change]:
    """Return the changes from `old` to `new`. Those that affect the most kernels come first."""
    retargeted = old.system.get("target") != new.system.get("target")
    knobs = list(_knobs(old, new, retargeted))
    surroundings = [*_system(old, new, knobs), *knobs]
    source = list(_source(old, new))
    rewritten = any(change.kind == "source" and change.name == new.kernel for change in source)
    rest = [*source, *_arguments(old, new, rewritten, bool(surroundings)), *_options(old, new, bool(surroundings))]
    if not source and old.digests.get("source") != new.digests.get("source") and not surroundings:
        reordered = old.digests.get("order") != new.digests.get("order") and old.functions == new.functions
        if reordered or not (rest or "front end" in new.digests):
            rest.append(_REORDERED if reordered else _UNSEEN_EDIT)
    if not surroundings and not rest and old.digests.get("front end") != new.digests.get("front end"):
        rest.append(OTHER_OUTPUT)
    if not surroundings and not rest and old.digests.get("options") != new.digests.get("options"):
        rest.append(Change("option", "the path of a library in extern_libs changed (did Triton move?)", "extern_libs"))
    return surroundings + rest


def _system(old: Ingredients, new: Ingredients, knobs: list[Change]) -> Iterator[Change]:
    """Yield the changes of the target, of Triton and of the tools."""
    changed = {name: (before, after) for name, before, after in differing(old.system, new.system)}
    if changed.keys() & {"target", "triton"} or any(str(knob.name).startswith(_TOOL_KNOBS) for knob in knobs):
        changed.pop("tools", None)
    for name, (before, after) in changed.items():
        text = _SYSTEM[name].format(before, after) if name in _SYSTEM else f"{name} {before} → {after}"
        yield Change(name, text, name, before, after)


def _knobs(old: Ingredients, new: Ingredients, retargeted: bool) -> Iterator[Change]:
    """Yield the changes of the knobs, and of the other variables in the key."""
    other_backend = retargeted and old.options.get("backend_name") != new.options.get("backend_name")
    for name, before, after in differing(old.knobs, new.knobs):
        if other_backend and name.startswith(("nvidia.", "amd.", "cpu.")):
            continue
        if after is None:
            text = f"{name} is back at its default (it was {before}, set {old.places.get(name)})"
        else:
            text = f"{name} changed, set {new.places.get(name)} ({before or 'default'} → {after})"
        yield Change("knob", text, name, before, after)
    for name, before, after in differing(old.variables, new.variables):
        yield Change("knob", f"variable {name} {before or 'unset'} → {after or 'unset'}", name, before, after)


def _source(old: Ingredients, new: Ingredients) -> Iterator[Change]:
    """Yield the changes of the kernel's code, of its helpers and of the globals that they read."""
    kernel = next(iter(new.functions), None)
    edits = [
        Change("source", "the kernel was edited", new.kernel, before, after)
        if name == kernel
        else Change("source", f"helper `{name}` was edited", name, before, after)
        for name, before, after in differing(old.functions, new.functions)
        if before and after
    ]
    yield from edits
    for name, before, after in differing(old.globals, new.globals):
        if before and after:
            yield Change("global", f"{'' if ' ' in name else 'global '}{name} {before} → {after}", name, before, after)
    if edits:  # Lines move, and helpers come and go, with an edit.
        return
    if old.functions.keys() != new.functions.keys() and old.constants == new.constants:
        before, after = (
            ", ".join(f"`{name}`" for name in one.functions if name not in other.functions) or "no helper"
            for one, other in ((old, new), (new, old))
        )
        if old.signature == new.signature:
            yield Change("source", f"the kernel calls {after} in place of {before}", None, before, after)
    for name, before, after in differing(old.lines, new.lines):
        if before and after:
            what = "the kernel" if name == kernel else f"helper `{name}`"
            yield Change(
                "moved", f"{what} moved from line {before} to {after}, and Triton keys on that", name, before, after
            )
            return


def _arguments(old: Ingredients, new: Ingredients, rewritten: bool, other_surroundings: bool) -> Iterator[Change]:
    """Yield the changes of the constants, of the arguments' types and of what Triton assumes of their values."""
    for name, before, after in differing(old.constants, new.constants):
        if not rewritten or None not in (before, after):
            yield Change("constant", f"{name} {before} → {after}", name, before, after)
    for name, before, after in differing(old.signature, new.signature):
        if before is None or after is None:
            if not rewritten:
                yield Change("signature", f"argument {name} is {'new' if after else 'gone'}", name, before, after)
        elif "=1" in (before, after):
            text = f"argument {name} is {'now' if after == '=1' else 'no longer'} 1, which Triton makes a constant"
            yield Change("specialisation", text, name, before, after)
        else:
            text = f"argument {name}: {before.removeprefix('=')} → {after.removeprefix('=')}"
            yield Change("signature", text, name, before, after)
    for name, before, after in differing(old.hints, new.hints):
        kinds = old.signature.get(name, "="), new.signature.get(name, "=")
        if any(kind.startswith("=") for kind in kinds):
            continue
        had, has = set((before or "").split()), set((after or "").split())
        for hint in sorted(had ^ has):
            if hint == _SMALL and other_surroundings:  # Only AMD has it, and only with amd.use_buffer_ops.
                continue
            aligned = "aligned to 16 bytes" if kinds[1].startswith("*") else "divisible by 16"
            quality = {_ALIGNED: aligned, _SMALL: "within 2 GiB"}.get(hint, f"marked {hint}")
            text = f"argument {name} is {'now' if hint in has else 'no longer'} {quality}"
            yield Change("specialisation", text, name, before, after)


def _options(old: Ingredients, new: Ingredients, other_surroundings: bool) -> Iterator[Change]:
    """Yield the changes of the options, except those that follow from another target or knob."""
    for name, before, after in differing(old.options, new.options):
        if not other_surroundings or old.chosen.get(name) != new.chosen.get(name):
            yield Change("option", f"{name} {before} → {after}", name, before, after)
