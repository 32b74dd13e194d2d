"""Runs Triton's front end, which turns a kernel's Python into IR, and carries its output as text."""

from __future__ import annotations

import ast
import contextlib
import functools
import hashlib
import itertools
import re
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from knobs.backends.adapters import triton
from knobs.backends.kernels import functions, reads
from knobs.core.secret_store import memory_file

_HELPER = re.compile(r'^\s*tt\.func private (@"(?:[^"\\]|\\.)*"|@[\w.$]+)(.*)$', re.MULTILINE)
_SYMBOL_OR_TEXT = re.compile(r'@?"(?:[^"\\]|\\.)*"|@[\w.$]+')
_FILE_LOCATION = re.compile(r'"(?:[^"\\]|\\.)*"(?::(\d+):\d+)?')
_LOCATION = re.compile(r" loc\(#loc\d*\)$")


class Unreadable(Exception):
    """Triton cannot parse the text of IR that it printed."""


class Output:
    """What the front end made of a kernel."""

    def __init__(self, text: str, options_read: dict[str, Any] | None = None) -> None:
        self.text = text
        self.options_read = options_read or {}
        """The value of each option that the run read. Any options which agree on these give the same output."""

    @functools.cached_property
    def digest(self) -> str:
        """The SHA-256 of the text, as `digest_of` gives it."""
        return digest_of(self.text)

    @functools.cached_property
    def anonymous(self) -> str:
        """The text without the constants that Triton spells out in its helpers' names, unread fields and all.

        A helper that is not inlined keeps its name if that spells out nothing; else its symbol is not stock's.
        """
        return _with_helpers_renamed(
            self.text, keep=lambda symbol, rest: '"' not in symbol and "noinline = true" in rest
        )

    def serves(self, options: Any) -> bool:
        """Return whether the front end would give this same output under `options`."""
        return all(repr(getattr(options, name, None)) == repr(value) for name, value in self.options_read.items())


def digest_of(text: str) -> str:
    """Return a SHA-256 of the front end's output, which is equal wherever the kernel's files lie."""
    return hashlib.sha256(comparable(text).encode(errors="backslashreplace")).hexdigest()


def comparable(text: str) -> str:
    """Return the IR with each helper named by its position, and each place in the source by its line alone."""
    renamed = _with_helpers_renamed(text, keep=lambda symbol, rest: False)
    return _FILE_LOCATION.sub(lambda match: f"line {match[1]}" if match[1] else match[0], renamed)


def first_difference(before: str, after: str) -> tuple[int, str, str]:
    """Return the number of the first line of `after` that differs from `before`, and that line of each, cut short."""
    old, new = ([_LOCATION.sub("", line).strip() for line in comparable(text).splitlines()] for text in (before, after))
    pairs = enumerate(itertools.zip_longest(old, new, fillvalue=""), 1)
    return next(((number, was[:120], now[:120]) for number, (was, now) in pairs if was != now), (1, "", ""))


def _with_helpers_renamed(text: str, keep: Callable[[str, str], bool]) -> str:
    """Return the IR with each helper named `@helper.N`, unless `keep(symbol, rest of its line)` is true."""
    helpers = enumerate(_HELPER.findall(text))
    names = {symbol: f"@helper.{position}" for position, (symbol, rest) in helpers if not keep(symbol, rest)}
    return _SYMBOL_OR_TEXT.sub(lambda match: names.get(match[0], match[0]), text) if names else text


def run(src: triton.Source, target: triton.Target, options: Any) -> Output:
    """Run the front end on an `ASTSource`, in this thread. `options` are the backend's, already parsed."""
    compiler, ir = triton.compiler(), triton.native().ir
    backend, context = compiler.make_backend(target), ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    watched = functions.clone(options)
    names = note_reads(watched)
    arguments = (watched, backend.get_codegen_implementation(watched), backend.get_module_map(), context)
    try:
        text = str(src.make_ir(target, *arguments) if triton.front_end_takes_target() else src.make_ir(*arguments))
    except Exception as error:
        compiler.filter_traceback(error)
        raise
    finally:
        if hasattr(context, "disable_multithreading"):  # Its threads would hang a child that is forked later.
            context.disable_multithreading()
    fields = vars(options)
    reads_them_all = bool(names - fields.keys() - {"__class__"})  # A method, or `__dict__`, may lead to any option.
    return Output(text, dict(fields) if reads_them_all else {name: fields[name] for name in names & fields.keys()})


@contextlib.contextmanager
def noting_visits() -> Iterator[set[Any]]:
    """Collect each name, attribute and constant that the front end comes upon. It skips the branches not taken."""
    visited: set[Any] = set()

    def note(frame: types.FrameType, event: str, _: object) -> None:
        if event != "call" or frame.f_code.co_name != "visit":
            return
        node = frame.f_locals.get("node")
        if isinstance(node, ast.Constant):
            visited.add(node.value)
        elif isinstance(node, ast.AST):
            visited.add(getattr(node, "id", getattr(node, "attr", "")))

    sys.setprofile(note)
    try:
        yield visited
    finally:
        sys.setprofile(None)


def note_reads(options: Any) -> set[str]:
    """Return a set that gets the name of each attribute that is read of these options from now on."""
    names: set[str] = set()

    def __getattribute__(self: Any, name: str) -> Any:
        names.add(name)
        return object.__getattribute__(self, name)

    kind = type(options)
    watched = type(kind.__name__, (kind,), {"__getattribute__": __getattribute__, "__slots__": ()})
    object.__setattr__(options, "__class__", watched)
    return names


def parse(text: str, context: Any) -> Any:
    """Return the module for a text, as `make_ir` would return it. Raises `Unreadable`."""
    parse_file = triton.native().ir.parse_mlir_module
    with open(memory_file("knobs-ir"), "w", encoding="utf-8") as file:  # Triton parses only files.
        file.write(text)
        file.flush()
        try:
            module = parse_file(f"/proc/self/fd/{file.fileno()}", context)
        except RuntimeError as error:
            raise Unreadable(str(error)) from None
    module.context = context
    return module


def arguments_of(src: triton.Source) -> tuple[object, ...]:
    """Return a value that is equal for two sources only if they are the same function, called alike.

    It holds object ids, so it is valid only while the sources live.
    """
    constants = [(path, repr(value) if reads.is_plain(value) else id(value)) for path, value in src.constants.items()]
    return id(src.fn), type(src), repr((src.signature, src.attrs, constants))


def interface_of(src: triton.Source) -> dict[str, Any]:
    """Return all that the later stages and a launcher read of an `ASTSource`, as JSON data."""
    return {
        "name": src.name,
        "ext": src.ext,
        "language": src.language.name,
        "arg_names": list(src.fn.arg_names),
        "signature": dict(src.signature),
        "constants": [list(path) for path in src.constants],
    }


def source_from(text: str, interface: dict[str, Any], source_hash: str) -> Any:
    """Return an `ASTSource` with no Python behind it, whose front end gives `text`."""
    src: Any = object.__new__(_text_source_class())
    src.text, src.source_hash = text, source_hash
    src.name, src.ext = interface["name"], interface["ext"]
    src.language = triton.backends().compiler.Language[interface["language"]]
    src.fn = types.SimpleNamespace(arg_names=interface["arg_names"])
    src.signature = {name: _as_tuples(kind) for name, kind in interface["signature"].items()}
    src.constants, src.attrs = dict.fromkeys(map(tuple, interface["constants"])), {}
    return src


def is_text(src: triton.Source) -> bool:
    """Return whether `source_from` made this source."""
    return isinstance(src, _text_source_class())


def _as_tuples(kind: Any) -> Any:
    """Return a type from JSON with its lists turned back into tuples."""
    return tuple(map(_as_tuples, kind)) if isinstance(kind, list | tuple) else kind


@functools.cache
def _text_source_class() -> type:
    """Return the subclass of `ASTSource` whose front end only parses its `text`."""

    def make_ir(src: Any, *arguments: Any) -> Any:
        src.options, _, _, context = arguments[-4:]
        return parse(src.text, context)

    methods = {"hash": lambda src: src.source_hash, "make_ir": make_ir}
    return type("TextSource", (triton.compiler().ASTSource,), methods)
