"""Gathers what a kernel's key is made of, as plain data. That is kept with the entry, and in the history."""

from __future__ import annotations

import dataclasses
import enum
import os
import re
import types
from typing import Any, NamedTuple

from knobs.backends.adapters import triton
from knobs.backends.kernels import front_end, targets
from knobs.backends.kernels.compiling import Compile
from knobs.backends.kernels.functions import constexpr_globals, hashed_late, is_tritons, reachable
from knobs.backends.kernels.identity import digest, triton_build
from knobs.backends.kernels.key import HOOK, Use
from knobs.backends.kernels.reads import Reads, has_text_in_a_tuple, is_plain
from knobs.core import registry
from knobs.core.digests import file_digest
from knobs.core.printable import printable
from knobs.core.slots import ValueSource

VERSION = 1
_MAX_TEXT = 120

Table = dict[str, str]


class Ingredients(NamedTuple):
    """What one key is made of.

    Each table maps a name to text, and two keys differ only if some text does. `places` are not in the key.
    """

    kernel: str
    module: str
    functions: Table
    """The digest of each function's source; the kernel is the first."""
    lines: Table
    globals: Table
    signature: Table
    constants: Table
    hints: Table
    """What Triton assumes of an argument, such as `tt.divisibility=16`."""
    options: Table
    chosen: Table
    """The options that the caller chose. The others follow from the target and the knobs."""
    knobs: Table
    variables: Table
    """Variables that Triton puts in the key and that are no knob."""
    system: Table
    """`target`, `triton`, `tools`, and what the program has changed of the compiler, such as its `pipeline`."""
    digests: Table
    """Of the `source`, `options`, `order` of hashing and `front end`, for a change that the tables do not show."""
    places: Table
    """Where the kernel was defined, and where each knob was set."""

    def to_json(self) -> dict[str, Any]:
        return {"version": VERSION, **self._asdict()}

    @classmethod
    def from_json(cls, data: Any) -> Ingredients | None:
        """Return the ingredients in parsed JSON, or `None` if it is damaged or of another version."""
        if not isinstance(data, dict) or data.get("version") != VERSION:
            return None
        kernel, module, *tables = (data.get(field) for field in cls._fields)
        if isinstance(kernel, str) and isinstance(module, str) and all(map(is_table, tables)):
            return cls(kernel, module, *tables)  # type: ignore[arg-type]
        return None


def is_table(table: Any) -> bool:
    return isinstance(table, dict) and all(isinstance(text, str) for text in table.values())


def place_of(source: ValueSource) -> str:
    """Return where a knob's value comes from, in words that follow "set"."""
    if source.pattern is not None:
        return f"for {source.pattern} at {source.where}"
    if source.origin == "env":
        return f"by {source.where} in the environment"
    return "by default" if source.origin == "default" else f"at {source.where}"


def gather(name: str, call: Compile) -> Ingredients:
    """Return the ingredients of the compile that is about to be made."""
    compiler, src, target = triton.compiler(), call.src, call.target
    backend, implied = compiler.make_backend(target), call.snapshot.options()
    items = call.key.select(Use.WHY)
    # A knob that is in the key at its default only follows another.
    knobs = [(item, item.source) for item in items if item.source and item.source.origin != "default"]
    others = {"pipeline" if item.name == HOOK else item.name: item.text[:12] for item in items if not item.source}
    files = {name: f"content {others.pop(name)}" for name in list(others) if name.startswith("the file in ")}
    parsed = backend.parse_options({**implied, **(call.options or {})})
    actual, usual = _options(parsed), _options(backend.parse_options(implied))
    system = {
        "target": targets.name_of(target.backend, target.arch),
        "triton": triton_build(),
        "tools": _tools(backend),
        **others,
    }
    declared = {slot.knob.key for slot in (*registry.slots(), *(source.slot for _, source in knobs))}
    variables = {
        variable: text
        for variable, text in compiler.get_cache_invalidating_env_vars().items()
        if variable not in declared and not variable.startswith("KNOBS_")
    }
    found = Ingredients(name, "", *({} for _ in Ingredients._fields[2:]))._replace(
        options=actual | files,
        chosen={option: text for option, text in actual.items() if usual.get(option) != text},
        knobs={item.name: knob_text(item.text) for item, _ in knobs},
        variables=variables,
        system=system,
        digests={"options": parsed.hash()[:12]},
        places={item.name: place_of(source) for item, source in knobs},
    )
    if isinstance(src, str):
        found.functions[name] = found.digests["source"] = file_digest(src)[:12]
        found.places["kernel"] = src
        return found._replace(module=os.path.basename(src))
    assert call.source is not None
    if not call.source.is_direct:
        found.digests["front end"] = call.source.output().digest[:12]
    if front_end.is_text(src):
        found.functions[name] = found.digests["source"] = call.source.hash[:12]
        found.places["kernel"] = "a record"
        return found
    _add_functions(found, src)
    _add_values(found, call.source.reads)
    _add_arguments(found, src)
    return found._replace(module=module_of(src.fn))


def text_of(value: Any) -> str:
    """Return a value as text, cut to a length that people read."""
    if triton.is_jit(value):
        return str(value.__name__)
    text = printable(str(value), keep="")
    return text if len(text) <= _MAX_TEXT else f"{text[: _MAX_TEXT - 20]}... ({digest(text)})"


def value_text(value: Any) -> str:
    """Return a constant as text. An object shows only its type, since its text holds fields that no kernel reads."""
    if is_plain(value) and has_text_in_a_tuple(value):
        return _member_text(value)
    if is_plain(value) or triton.is_jit(value) or isinstance(value, enum.Enum) or _is_tritons_or_torchs(type(value)):
        return text_of(value)
    if type(value) in (tuple, list):
        return text_of(f"({', '.join(map(_member_text, value))})")
    if type(value) is triton.language().constexpr:
        return value_text(value.value)
    return str(value.__name__) if isinstance(value, type | types.FunctionType) else f"a {type(value).__name__}"


def _member_text(value: Any) -> str:
    """Return part of a tuple as text. A string shows only its digest, since it may be a secret."""
    return f"a text ({digest(repr(value))})" if has_text_in_a_tuple(value, True) else value_text(value)


def _is_tritons_or_torchs(kind: type) -> bool:
    """Return whether this is a type of Triton's or torch's whose text is safe to show, such as a layout or a dtype."""
    is_container = kind.__name__ in ("constexpr", "tuple") or hasattr(kind, "data_ptr")
    return kind.__module__.partition(".")[0] in ("triton", "torch") and not is_container


def knob_text(text: str) -> str:
    """Return a knob's part of the key as text. For a knob that names a file, that is a digest of the content."""
    return f"content {text[:12]}" if re.fullmatch(r"[0-9a-f]{64}", text) else text_of(text)


def _tools(backend: Any) -> str:
    """Return the name and a digest of the tools with which a backend makes binaries."""
    identity, target = backend.hash(), backend.target
    if target.backend == "cuda":
        identity = identity.removesuffix(f"-{target.arch}")
        version = re.search(r"\bV(\d[\d.]+)", identity)
        if version:
            return f"ptxas {version[1]} ({digest(identity)})"
    tool = {"cuda": "ptxas", "hip": "AMD's code generator", "cpu": "C compiler or processor"}
    return f"{tool.get(target.backend, target.backend)} ({digest(identity)})"


def _options(options: Any) -> Table:
    fields = vars(options) if dataclasses.is_dataclass(options) else {"all": options}
    table = {name: text_of(value) for name, value in fields.items() if name != "extern_libs"}
    for name, path in fields.get("extern_libs") or ():
        table[f"extern_libs[{name}]"] = f"content {file_digest(path)[:12]}" if os.path.isfile(path) else path
    return table


def module_of(function: Any) -> str:
    """Return the name of a `@triton.jit` function's module, or of its file if that is the script."""
    in_script = function.__module__ in ("__main__", "__mp_main__")
    return os.path.basename(function.fn.__code__.co_filename) if in_script else str(function.__module__)


def _add_functions(found: Ingredients, src: triton.Source) -> None:
    passed = [value for value in src.constants.values() if triton.is_jit(value)]
    found.digests["source"] = digest(src.fn.cache_key)
    found.places["kernel"] = f"{src.fn.fn.__code__.co_filename}:{src.fn.starting_line_number}"
    found.digests["order"] = digest(str(hashed_late([src.fn, *passed])))
    values: dict[str, set[str]] = {}
    for function in reachable([src.fn, *passed]):
        if function is not src.fn and is_tritons(function):
            continue
        name = function.__name__
        if name in found.functions:
            name = f"{module_of(function)}.{function.fn.__qualname__}"
        found.functions[name] = digest(f"{function.src}{getattr(function, 'noinline', None)}")
        found.lines[name] = str(function.starting_line_number)
        for (name, _), value in constexpr_globals(function).items():
            values.setdefault(name, set()).add(value_text(value))
    found.globals.update({name: " and ".join(sorted(texts)) for name, texts in values.items()})


def _add_values(found: Ingredients, reads: Reads) -> None:
    """Add the values that the kernel reads and Triton's key leaves out."""
    for name, text in reads.unkeyed.items():
        found.globals[name] = _masked(text)
    for name, value in reads.fields.items():
        found.globals[name] = _masked(repr(value))


def _masked(text: str) -> str:
    """Return the `repr` of a value, or its digest if it holds a string, which may be a secret."""
    return f"a text ({digest(text)})" if "'" in text or '"' in text else text_of(text)


def _add_arguments(found: Ingredients, src: triton.Source) -> None:
    parameters = {parameter.name: parameter for parameter in src.fn.params}
    names: list[str] = list(parameters)

    def label(path: tuple[int, ...]) -> str:
        return names[path[0]] + "".join(f"[{index}]" for index in path[1:])

    def add_type(name: str, kind: Any) -> None:
        if isinstance(kind, tuple):
            for index, member in enumerate(kind):
                add_type(f"{name}[{index}]", member)
        else:
            found.signature[name] = text_of(kind)

    for name, kind in src.signature.items():
        add_type(name, kind)
    for path, value in src.constants.items():
        if parameters[names[path[0]]].is_constexpr:
            found.constants[label(path)] = _member_text(value) if len(path) > 1 else value_text(value)
            found.signature.pop(label(path), None)
        else:  # Triton makes a constant of an argument that is 1 or None.
            found.signature[label(path)] = f"={_member_text(value) if len(path) > 1 else value_text(value)}"
    for path, hints in src.attrs.items():
        if hints and path not in src.constants:
            found.hints[label(path)] = " ".join(f"{hint}={value}" for hint, value in hints)
