"""Results as JSON: the one format of the store, of saved and exported files, of Redis and of `sync`."""

from __future__ import annotations

import gc
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import accumulate
from typing import Any

from knobs.backends.autotune.results.model import (
    Address,
    Configuration,
    Kernel,
    Origin,
    Result,
    Results,
    Timings,
    describe,
    described,
)
from knobs.backends.cache.entry import Damaged
from knobs.backends.disk import formats
from knobs.core.errors import KnobError, warn_once

FORMAT = "triton-knobs autotune results"
PRESETS_FORMAT = "triton-knobs presets"
VERSION = 1
MAX_VALUES = 8_000_000
"""Numbers, lists and objects in one document. This, and not its size, bounds the time and memory of parsing."""
_RESULT_LINE = re.compile(r"\{.*(key|winner|timings)")
_MAX_MISTAKES = 1000  # With more, the file is damaged, and was not edited.
_NOTES = ("skipped", "wrong", "check", "preset")


class Unreadable(KnobError, Damaged):
    """Text that is not a whole document."""


def dumps(results: Results) -> str:
    """Return the document for `results`. It is sorted and has a line for each result, so that two files diff well."""
    tree: dict[Configuration, dict[tuple[Kernel, str], list[tuple[str, Origin]]]] = {}
    for (configuration, kernel, key), result in sorted(results.items()):
        notes = {name: getattr(result, name) for name in _NOTES if getattr(result, name)}
        winner = kernel.candidates[result.winner]
        line = json.dumps({"key": key, "winner": winner, "timings": list(result.timings), **notes})
        tree.setdefault(configuration, {}).setdefault((kernel, result.code), []).append((line, result.origin))
    blocks = [_configuration_block(configuration, kernels) for configuration, kernels in tree.items()]
    return block("{}", [*members(format=FORMAT, version=VERSION), array("configurations", blocks)]) + "\n"


def _configuration_block(
    configuration: Configuration, kernels: dict[tuple[Kernel, str], list[tuple[str, Origin]]]
) -> str:
    blocks = [
        block(
            "{}",
            [
                *members(name=kernel.name, source=kernel.source, keyed_by=kernel.keyed_by),
                *(members(code=code) if code else ()),
                *_latest([origin for _, origin in lines]),
                array("candidates", [json.dumps(text) for text in kernel.candidates]),
                array("results", [line for line, _ in lines]),
            ],
        )
        for (kernel, code), lines in kernels.items()
    ]
    known = described.get(configuration.knobs)
    settings = members(settings=known) if known else []
    return block("{}", [*members(**configuration._asdict()), *settings, array("kernels", blocks)])


def _latest(origins: list[Origin]) -> list[str]:
    """Return the members that say where and when a kernel was last tuned, if that is known."""
    latest = max(origins, key=lambda origin: origin.time)
    return members(module=latest.module, tuned=latest.time) if latest.time else []


def members(**values: object) -> list[str]:
    """Return each value as a member of a JSON object, on one line."""
    return [f'"{name}": {json.dumps(value)}' for name, value in values.items()]


def array(name: str, items: list[str]) -> str:
    """Return a member that holds a list, with a line for each item."""
    return f'"{name}": {block("[]", items)}'


def block(brackets: str, items: list[str]) -> str:
    """Return the items between the two brackets, indented and one to a line."""
    if not items:
        return brackets
    body = ("\n" + ",\n".join(items)).replace("\n", "\n  ")
    return f"{brackets[0]}{body}\n{brackets[1]}"


def is_too_large(data: bytes) -> bool:
    return len(data) > MAX_VALUES and any(total > MAX_VALUES for total in accumulate(map(data.count, b",[{")))


@contextmanager
def without_garbage_collection() -> Iterator[None]:
    """Pause the collector. Parsed JSON has no cycles, and enough of it would set off a collection of the whole heap."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


def loads(data: bytes | str, file: str | None = None) -> Results:
    """Return all the results in a document. Raises `Unreadable` or `NewerFormat`, with a cause that continues "FILE: ".

    People edit files, so a mistake in one result of a `file` costs a warning, and only that result.
    """
    mistakes: list[str] = []
    with without_garbage_collection():
        results = _read(data, mistakes)
    if mistakes and file is None:
        raise Unreadable(mistakes[0])
    if mistakes:
        more = f" So are {len(mistakes) - 1} more." if mistakes[1:] else ""
        warn_once((file, *mistakes[:2]), f"A result in {file} is passed over: {mistakes[0]}.{more} The others count.")
    return results


def _add_mistake(mistakes: list[str], mistake: str) -> None:
    mistakes.append(mistake[:1000])
    if len(mistakes) > _MAX_MISTAKES:
        raise Unreadable(mistakes[0])


def _parse(data: bytes | str, mistakes: list[str]) -> Any:
    """Parse the JSON. Each result has a line of its own, so a line that is no JSON can be left out."""
    try:
        return json.loads(data, object_hook=_packed)
    except json.JSONDecodeError as error:
        if error.doc.count("\n") > MAX_VALUES // 8:
            raise
        lines = [line.strip() for line in error.doc.split("\n")]
    for number, line in enumerate(lines):
        if _RESULT_LINE.match(line):
            line = line.removesuffix(",")
            try:
                json.loads(line)
            except ValueError:
                _add_mistake(mistakes, f"line {number + 1} is not JSON")
                line = "null"
            follows = next(filter(None, lines[number + 1 : number + 20]), "]")
            lines[number] = line if follows.startswith("]") else f"{line},"
    return json.loads("\n".join(lines), object_hook=_packed)


def _read(data: bytes | str, mistakes: list[str]) -> Results:
    if is_too_large(data.encode() if isinstance(data, str) else data):
        raise Unreadable(f"it holds more than the limit of {MAX_VALUES} values")
    try:
        top = _parse(data, mistakes)
    except RecursionError:
        raise Unreadable("it is nested too deeply to hold autotune results") from None
    except ValueError as error:
        raise Unreadable(f"it is cut short or is not JSON ({error})" if data.strip() else "it is empty") from None
    if isinstance(top, dict) and top.get("format") == PRESETS_FORMAT:
        raise Unreadable("it holds presets, which are used by naming the file in autotuning.presets")
    if not isinstance(top, dict) or top.get("format") != FORMAT:
        raise Unreadable(f'it does not hold autotune results (its "format" is not "{FORMAT}")')
    version = field(top, "version", int)
    formats.refuse_newer("it", version, VERSION)
    if version < 1:
        raise Unreadable(f"its version is {version}, which never existed")
    results: Results = {}
    for group in field(top, "configurations", list):
        configuration = Configuration(*(field(group, name, str) for name in Configuration._fields))
        settings = group.get("settings")
        if type(settings) is dict and all(type(text) is str for text in settings.values()):
            describe(settings)
        for entry in field(group, "kernels", list):
            _read_kernel(configuration, entry, results, mistakes)
    return results


def _read_kernel(configuration: Configuration, entry: object, results: Results, mistakes: list[str]) -> None:
    name, source = field(entry, "name", str), field(entry, "source", str)
    kernel = Kernel(name, source, texts(entry, "keyed_by"), texts(entry, "candidates"))
    code = field(entry, "code", str, "")
    origin = _origin(entry)
    indexes = {text: index for index, text in enumerate(kernel.candidates)}
    if list(kernel.candidates) != sorted(indexes):
        raise Unreadable(f"the candidates of {name} are not sorted, or one is there twice")
    for line in field(entry, "results", list):
        try:
            if line is not None:
                address = Address(configuration, kernel, field(line, "key", str))
                results[address] = _result(address, line, indexes, code, origin)
        except Unreadable as error:
            _add_mistake(mistakes, str(error))


def _origin(entry: Any) -> Origin:
    module, time = entry.get("module"), entry.get("tuned")
    return Origin(module, time) if type(module) is str and type(time) is float else Origin()


def _result(address: Address, line: Any, indexes: dict[str, int], code: str, origin: Origin) -> Result:
    winner = indexes.get(field(line, "winner", str))
    timings = line.get("timings")
    if not isinstance(timings, Timings):
        raise Unreadable(f"the timings of {address} are not a list of nulls and lists of finite numbers")
    if len(timings) != len(indexes):
        raise Unreadable(f"{address} has {len(timings)} timings for {len(indexes)} candidates")
    if winner is None or not timings.ran(winner):
        raise Unreadable(f"the winner of {address} is not one of its candidates that ran")
    notes = _notes(line) if len(line) > 3 else ()
    return Result(winner, timings, code, *notes, origin=origin)  # type: ignore[misc]


def _notes(line: object) -> tuple[Any, ...]:
    skipped, wrong = field(line, "skipped", dict, {}), field(line, "wrong", dict, {})
    if not all(type(text) is str for text in (*skipped.values(), *wrong.values())):
        raise Unreadable('a field "skipped" or "wrong" holds something other than text')
    return skipped, wrong, field(line, "check", str, ""), field(line, "preset", str, "")


def _packed(parsed: dict[str, Any]) -> dict[str, Any]:
    """Pack each result's timings as soon as they are parsed. What is wrong with any is reported later, by name."""
    if type(parsed.get("timings")) is list:
        with suppress(TypeError, ValueError, OverflowError):
            parsed["timings"] = Timings(parsed["timings"])
    return parsed


def field(holder: object, name: str, kind: type, default: object = None) -> Any:
    """Return a member of a JSON object. Raises `Unreadable` unless it has the type `kind`."""
    value = holder.get(name, default) if isinstance(holder, dict) else None
    if type(value) is not kind:
        expected = {str: "text", int: "a whole number", list: "a list", dict: "an object"}[kind]
        raise Unreadable(f'a field "{name}" is missing or is not {expected}')
    return value


def texts(holder: object, name: str) -> tuple[str, ...]:
    """Return a member that is a list of texts. Raises `Unreadable` if it is not."""
    values = tuple(field(holder, name, list))
    if not all(type(value) is str for value in values):
        raise Unreadable(f'a field "{name}" holds something other than text')
    return values
