"""What `knobs check` and `knobs doctor` look for in the settings."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from knobs.core import environ, registry, rules
from knobs.core.errors import KnobError, KnobValueError, did_you_mean
from knobs.core.slots import Slot
from knobs.namespaces import unsigned
from knobs.namespaces.base import why_unsupported
from knobs.sources import report


class Finding(NamedTuple):
    """One thing that is wrong or doubtful in the settings. A finding that is no `fault` is a note.

    `kind` is invalid, misspelt, unsupported, conflict, unsigned, deprecated, hidden or untried.
    """

    kind: str
    name: str
    message: str
    fault: bool = True


def findings() -> list[Finding]:
    """Return everything that is wrong or doubtful in the present settings, of every installed namespace."""
    registry.discover()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # what reading a knob warns of is among the findings
        found = [finding for slot in registry.slots() for finding in _of_knob(slot)]
        for rule in rules.sources(registry.slots()):
            error = report.shown(rule).error
            message = why_unsupported(rule.slot)
            if error:
                found.append(Finding("invalid", rule.slot.name, error))
            elif message:
                found.append(Finding("unsupported", rule.slot.name, message.removesuffix(" The value is kept.")))
        found += misspelt((name, "the environment") for name in sorted(environ.snapshot()))
        for one, other, consequence in _contradictions():
            found.append(Finding("conflict", one, f"{one} and {other} contradict each other: {consequence}"))
        found += _unsigned()
        for name, holder in registry.by_name().items():
            conflicts = getattr(type(holder), "conflicts", None)
            try:
                texts = conflicts(holder) if callable(conflicts) else ()
                found += [Finding("conflict", name, text) for text in texts]
            except KnobError as error:
                if not any(str(error) == finding.message for finding in found):
                    found.append(Finding("invalid", name, str(error)))
    return found


def _unsigned() -> Iterator[Finding]:
    """Yield a finding for each server that goes unused for lack of a signing key."""
    for name in unsigned.SERVERS:
        with contextlib.suppress(KnobError):  # it is reported as invalid
            if registry.find(name).top().setting() and unsigned.is_refused(name):
                yield Finding("unsigned", name, f"The remote cache in {name} {unsigned.REFUSAL}")


def _of_knob(slot: Slot) -> Iterator[Finding]:
    """Yield the findings about one knob's own sources."""
    knob = slot.knob
    sources = report.sources(slot)
    for each in sources:
        if each.error and (each.origin != "default" or each is sources[0]):
            yield Finding("invalid", slot.name, each.error)
        if knob.renamed and each.where in knob.old_keys:
            yield Finding("deprecated", slot.name, f"{each.where} has been renamed: set {knob.key} instead.", False)
    message = why_unsupported(slot)
    if message and sources[0].origin != "default":
        yield Finding("unsupported", slot.name, f"{message.removesuffix(' The value is kept.')} Unset it.")
    message = hidden(slot)
    if message:
        yield Finding("hidden", slot.name, message, False)


def _value(name: str) -> Any:
    """Return a knob's value, or `None` if it is invalid."""
    try:
        return registry.find(name).read()
    except KnobValueError:
        return None  # it is reported as invalid


def _is_set(name: str) -> bool:
    """Return whether something gives the knob a valid value other than `None`."""
    return registry.find(name).top().origin != "default" and _value(name) is not None


def _contradictions() -> Iterator[tuple[str, str, str]]:
    """Yield each two built-in knobs that contradict each other now, and what follows from it.

    Other namespaces define a `conflicts` method.
    """
    one, other = "runtime.interpret", "runtime.backend"
    if _value(one) and _value(other) == "cpu":
        yield one, other, "the interpreter runs the kernels, so the CPU backend never does. Choose one."
    one, other = "runtime.interpret", "compilation.dump_ir"
    if _value(one) and _value(other):
        yield one, other, "the interpreter compiles nothing, so nothing is dumped. Turn one off."
    one, other = "compilation.disable_line_info", "compilation.use_ir_loc"
    if _value(one) and _value(other):
        yield one, other, "without line information there are no lines to point at the IR. Unset one."
    one, other = "compilation.disable_line_info", "compilation.dump_ir_extract_di_local_variables"
    if _value(one) and _value(other):
        yield one, other, "local variables are described only along with line information. Turn one off."
    one, other = "compilation.override", "cache.override_dir"
    if _value(one) and not os.path.isdir(_value(other) or "."):
        fix = "Name the folder that has the edited stages."
        yield one, other, f"that folder does not exist, so nothing is overridden. {fix}"
    one, other = "language.force_disable_fp_fusion", "language.default_fp_fusion"
    if _value(one) and _value(other) and _is_set(other):
        yield one, other, "fusion is both forbidden and asked for. Unset one."
    one, other = "amd.swap_mir_enable_misched", "amd.swap_mir"
    if _value(one) and not _value(other):
        yield one, other, "the first applies only to MIR that the second swaps in. Set both or neither."
    one, other = "cache.dir", "cache.layers"
    if _value(one) and os.path.realpath(_value(one)) in map(os.path.realpath, _value(other) or ()):
        fix = "Take it out of the layers."
        yield one, other, f"a layer is read-only, yet this one is the folder that is written to. {fix}"
    for part in ("host", "port"):
        if _value("redis.url") and _is_set(f"redis.{part}"):
            yield "redis.url", f"redis.{part}", f"the URL decides, so the {part} has no effect. Unset one."
    one, other = "compilation.always_compile", "cache.on_miss"
    if _value(one) and _value(other) == "error":
        yield one, other, "one demands a compile of every kernel, and the other forbids any. Unset one."


def hidden(slot: Slot) -> str | None:
    """Return a message if a variable overrules a file's value with another, or else `None`."""
    if not any(source.origin == "file" for source in slot.sources()):
        return None
    top, *below = report.sources(slot)
    for each in below:
        if (top.origin, each.origin) == ("env", "file") and top.value != each.value:
            return f"{slot.name} from {each.where} has no effect while {top.where} is set. Unset that to use it."
    return None


def misspelt(names: Iterable[tuple[str, str]]) -> Iterator[Finding]:
    """Yield a finding for each variable that nearly names a knob. `names` pairs each with where it is set.

    Other products share Triton's prefix, so a name must be a slip of the finger away from one of ours, or have the
    prefix of a knob that only we have.
    """
    known = {key: slot for slot in registry.slots() for key in _variables(slot)}
    squeezed = {_letters(key): key for key in known if len(key) >= 8}
    by_name = {slot.name.replace(".", "_").upper(): slot.knob.key for slot in known.values()}
    own_prefixes = tuple(f"KNOBS_{namespace.upper()}_" for namespace in registry.by_name())
    adopted = [slot.knob.reads for slot in known.values() if hasattr(slot.knob, "reads")]  # from settings classes
    for name, where in names:
        if name in known or len(name) > 100 or any(reads(name) for reads in adopted):
            continue
        prefix, _, rest = name.upper().partition("_")
        word = _letters(name)
        letters = set(word)
        slips, nearest = min(
            ((_edit_distance(word, other), key) for other, key in squeezed.items() if len(letters ^ set(other)) <= 4),
            default=(3, ""),
        )
        message = f"{name} is set in {where}, but belongs to no knob."
        if slips <= 1:
            yield Finding("misspelt", name, f"{message} Did you mean {nearest!r}?")
        elif prefix in ("KNOBS", "TRITON") and rest in by_name:
            yield Finding("misspelt", name, f"{message} Did you mean {by_name[rest]!r}?", prefix == "KNOBS")
        elif name.upper().startswith(own_prefixes):
            yield Finding("misspelt", name, f"{message} {did_you_mean(name, known, '`knobs show` lists them.')}")
        elif slips == 2 and len(word) >= 16:
            yield Finding("misspelt", name, f"{message} Did you mean {nearest!r}?", False)


def _variables(slot: Slot) -> list[str]:
    """Return every variable that can set a knob, former ones included."""
    return [key for key in (slot.knob.key, slot.knob.file_key, *slot.knob.old_keys) if key]


def misspelt_in(file: str) -> list[Finding]:
    """Return the misspelt variables of a `.env` file, which `load` passes over."""
    from knobs.sources import dotenv, files, profiles, text

    content = text.read_text(file) if os.path.isfile(file) else ""
    if files.format_of(file, content) != "env":
        return []
    found = dotenv.scan(file, content, [])
    names = [(each.name, each.line) for each in found if "." not in each.name]
    return list(misspelt((profiles.fold(name).upper(), f"{file}:{line}") for name, line in names))


def _letters(name: str) -> str:
    """Return a name in upper case, without its underscores and dashes."""
    return name.upper().replace("_", "").replace("-", "")


def _edit_distance(one: str, other: str, most: int = 2) -> int:
    """Count the letters that are added, dropped, changed or swapped; `most + 1` for any number past `most`."""
    if abs(len(one) - len(other)) > most:
        return most + 1
    same = next((i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))
    one, other = one[same:], other[same:]
    if not one or not other or not most:
        return min(max(len(one), len(other)), most + 1)
    rests = [(one[1:], other), (one, other[1:]), (one[1:], other[1:])]
    if one[:2] == other[1::-1]:
        rests.append((one[2:], other[2:]))
    return 1 + min(_edit_distance(*rest, most - 1) for rest in rests)
