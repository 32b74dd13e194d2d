"""A kernel and the functions that it uses as JSON, and back.

A function that can be imported is imported, so that its present source is warmed. Any other (of a script, a notebook,
a factory or Inductor) is made again from its recorded source and the values that it used. No script is ever run.
"""

from __future__ import annotations

import ast
import contextlib
import json
import linecache
import os
import sys
import types
from typing import Any

from knobs.backends.warm import record
from knobs.backends.warm.values import Encoder, Irreproducible, decode, reference, resolve, unwrapped
from knobs.backends.why.ingredients import closure_of, digest, dotted_names, triton_build
from knobs.core.digests import file_digest

_MAX_LINE_NUMBER = 10_000_000


def _digest_of(path: str) -> str | None:
    return file_digest(path)[:12] if os.path.isfile(path) else None


class Describer:
    """Collects a kernel, its helpers, and the functions among the values that `encoder` is given."""

    def __init__(self, kernel: Any) -> None:
        self.encoder = Encoder(self._index)
        self._functions = [] if kernel is None else [kernel]  # A file of IR has no function.

    def _index(self, function: Any) -> int:
        for index, known in enumerate(self._functions):
            if known is function:
                return index
        self._functions.append(function)
        return len(self._functions) - 1

    def definition(self) -> record.Line:
        functions = [self._describe(function) for function in self._functions]  # The list grows meanwhile.
        source = digest(self._functions[0].cache_key) if functions else None
        roots = sorted(set(filter(None, map(_root, self.encoder.modules))))
        body = {"triton": triton_build(), "digest": source, "roots": roots, "functions": functions}
        return {"definition": record.identity(body), **body}

    def _describe(self, function: Any) -> record.Line:
        plain, constant = function.fn, self.encoder.constant
        code, closure = plain.__code__, closure_of(plain)
        names = {name for name, *_ in dotted_names(function.src)} - {*code.co_varnames, *closure}
        parameters = getattr(function, "params", ())
        settings = {
            "do_not_specialize": [each.name for each in parameters if each.do_not_specialize],
            "do_not_specialize_on_alignment": [each.name for each in parameters if each.do_not_specialize_on_alignment],
            "debug": getattr(function, "debug", None),
            "noinline": getattr(function, "noinline", None),
        }
        raw = [line.lstrip() for line in getattr(function, "raw_src", ())]
        return {
            "name": plain.__qualname__,
            "module": plain.__module__,
            "import": self.encoder.reference(function),
            "file": code.co_filename,
            "file_digest": _digest_of(code.co_filename),
            "line": function.starting_line_number,
            "decorator_lines": next((at for at, line in enumerate(raw) if line.startswith("def ")), 0),
            "class": next(filter(None, map(reference, type(function).__mro__))),
            "settings": {name: value for name, value in settings.items() if value not in (None, [])},
            "annotations": {each.name: each.annotation for each in parameters if each.annotation},
            "defaults": constant(plain.__defaults__),
            "keyword_defaults": constant(plain.__kwdefaults__),
            "globals": {name: constant(plain.__globals__[name]) for name in sorted(names & plain.__globals__.keys())},
            "closure": {name: constant(value) for name, value in closure.items()},
            "source": function.src,
        }


def _root(module: str) -> str | None:
    """The folder that was on `sys.path` for a module, unless it is one of installed packages."""
    package = sys.modules.get(module.partition(".")[0])
    if package is None or package.__name__ in ("triton", "torch", *sys.stdlib_module_names):
        return None
    root = os.path.dirname(next(iter(getattr(package, "__path__", ())), None) or package.__file__ or "")
    return None if root.endswith(("site-packages", "dist-packages")) else os.path.abspath(root)


class Functions:
    """The functions of a definition, made on first need: as they are now, or with `recorded` as they were."""

    def __init__(self, definition: record.Line, recorded: bool) -> None:
        self._described = definition["functions"]
        self._recorded = recorded
        sys.path += [root for root in definition["roots"] if root not in sys.path]
        self._made: dict[int, Any] = {}
        self._scopes: dict[tuple[str, str], dict[str, Any]] = {}
        self.imported = False
        self.edited = False
        """Whether a function was imported from a file that has changed since."""
        self.altered: list[str] = []
        """The globals that an unchanged module gives another value here."""
        self.notes: list[str] = []
        self.gaps: list[str] = []
        """The globals that could not be made. They matter only if the kernel does not come out as recorded."""

    def __call__(self, index: int) -> Any:
        if index not in self._made:
            described = self._described[index]
            if self._recorded or not described["import"] or not self._import(index, described):
                self._rebuild(index, described)
        return self._made[index]

    def _import(self, index: int, described: record.Line) -> bool:
        try:
            if (function := unwrapped(resolve(described["import"]))) is None:
                raise Irreproducible(f"{described['import']} is no longer a @triton.jit function")
        except Irreproducible as error:
            self.notes.append(f"The recorded source was warmed, since {error}.")
            return False
        self._made[index], self.imported = function, True
        # If the recorded file is still as it was, another one with its name has been imported in its place.
        self.edited |= described["file_digest"] not in map(
            _digest_of, (function.fn.__code__.co_filename, described["file"])
        )
        for name, data in described["globals"].items():
            if isinstance(data, dict) and "function" in data:
                self(data["function"])
            elif Encoder(lambda _: -1).constant(
                function.fn.__globals__.get(name)
            ) != data and '"function"' not in json.dumps(data):
                self.altered.append(name)
        return True

    def _rebuild(self, index: int, described: record.Line) -> None:
        file, before = described["file"], described["file_digest"]
        if not self._recorded and _digest_of(file) not in (None, before):
            self.notes.append(f"{file} has changed since it was recorded, and was warmed as it was then. Record again.")
        scope = self._scopes.setdefault((described["module"], file), {"__name__": described["module"]})
        cells = {name: types.CellType() for name in described["closure"]}
        function = self._made[index] = _function(described, scope, cells, self)
        for name, data in described["globals"].items():
            try:
                scope[name] = decode(data, self)
            except Irreproducible as error:
                self.gaps.append(f"{function.__name__} uses the global {name}, and {error}")
        for name, data in described["closure"].items():
            cells[name].cell_contents = decode(data, self)


def forms_of(definition: record.Line) -> tuple[list[Functions], list[str]]:
    """What to compile for a definition, and what to say of that.

    It is the kernel as it is now; and before that as it was, if it differs although none of its files has changed.
    """

    def matches(functions: Functions) -> bool:
        return bool(digest(functions(0).cache_key) == definition["digest"])

    present = Functions(definition, recorded=False)
    if not definition["functions"] or matches(present):
        if present.altered and not present.edited:
            raise Irreproducible(
                f"the global {present.altered[0]} is not what it was in the recorded program, and Triton's key does "
                "not tell the two apart. Warm where its module gives it the same value"
            )
        return [present], []
    if present.edited:
        return [present], ["The kernel has changed since it was recorded; its present source was warmed."]
    with contextlib.suppress(Irreproducible):
        if present.imported and matches(recorded := Functions(definition, recorded=True)):
            return [recorded, present], [
                "Imported here, the kernel has other globals or helpers than in the recorded program. "
                "Both forms were warmed."
            ]
    if definition["triton"] != triton_build():
        return [present], []
    if present.gaps:
        raise Irreproducible(present.gaps[0])
    return [present], ["A module that the kernel uses is not as it was recorded; it was warmed as it is here."]


def _function(
    described: record.Line, scope: dict[str, Any], cells: dict[str, types.CellType], others: Functions
) -> Any:
    """Make a JIT function without running any of its file. Triton keys on its line number, so that is kept."""
    file, source, line, decorators = (described[field] for field in ("file", "source", "line", "decorator_lines"))
    if not 0 < line <= line + decorators < _MAX_LINE_NUMBER:
        raise Irreproducible(f"line {line} of {file} is out of range")
    text = "\n" * (line - 1) + "@jit\n" * decorators + source
    tree = ast.parse("def outer(): pass")
    outer: Any = tree.body[0]
    outer.args.args = [ast.arg(name) for name in cells]
    outer.body = ast.parse(text, file).body
    name = outer.body[0].name
    if name not in cells:  # else a kernel that names itself would take that for a variable of `outer`
        outer.body.insert(0, ast.Global([name]))
    module = compile(ast.fix_missing_locations(tree), file, "exec", dont_inherit=True)
    code = _code(_code(module, "outer"), name)
    plain = types.FunctionType(code, scope, name, None, tuple(cells[name] for name in code.co_freevars))
    plain.__qualname__, plain.__annotations__ = described["name"], dict(described["annotations"])
    plain.__defaults__, plain.__kwdefaults__ = (
        decode(described[each], others) for each in ("defaults", "keyword_defaults")
    )
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
    try:
        function = resolve(described["class"])(plain, **described["settings"])
    finally:
        linecache.cache.pop(file, None)
    if function.src != source:
        function._unsafe_update_src(source)
    return function


def _code(within: types.CodeType, name: str) -> types.CodeType:
    return next(each for each in within.co_consts if isinstance(each, types.CodeType) and each.co_name == name)
