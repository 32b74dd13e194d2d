"""Makes a definition's functions again.

A function that can be imported is imported, so that its present source is warmed. Any other (of a script, a notebook,
a factory or Inductor) is made again from its recorded source and the values that it used. No script is ever run.
"""

from __future__ import annotations

import ast
import contextlib
import linecache
import sys
import types
from typing import Any

from knobs.backends.adapters import triton
from knobs.backends.kernels import functions as uses
from knobs.backends.kernels import reads
from knobs.backends.kernels.identity import digest, triton_build
from knobs.backends.warm.record.definitions import Describer, Line, digest_of
from knobs.backends.warm.record.values import Irreproducible, decode, resolve, unwrapped

_MAX_LINE_NUMBER = 10_000_000


class Functions:
    """The functions of a definition, made on first need: as they are now, or with `recorded` as they were."""

    def __init__(self, definition: Line, recorded: bool) -> None:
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
        """Return the definition's function at this index: imported if it may be, or else made from its source."""
        if index not in self._made:
            described = self._described[index]
            if self._recorded or not described["import"] or not self._import(index, described):
                self._rebuild(index, described)
        return self._made[index]

    def _import(self, index: int, described: Line) -> bool:
        """Import a function as it is now, and return whether that worked."""
        try:
            function = unwrapped(resolve(described["import"]))
            if function is None:
                raise Irreproducible(f"{described['import']} is no longer a @triton.jit function")
        except Irreproducible as error:
            self.notes.append(f"The recorded source was warmed, since {error}.")
            return False
        self._made[index], self.imported = function, True
        # If the recorded file is still as it was, this is no edit but another file with its name.
        files = (function.fn.__code__.co_filename, described["file"])
        if described["file_digest"] not in map(digest_of, files):
            self.edited = True
        else:
            self._compare_globals(function, described["globals"])
        return True

    def _compare_globals(self, function: Any, recorded: Line) -> None:
        """Add to `altered` each global that differs from the recorded one, and make the helpers among them."""
        for name, data in recorded.items():
            describer = Describer(None)
            now = describer.variables(function, {name: function.fn.__globals__.get(name)})[name]
            if isinstance(data, dict) and "function" in data:
                self(data["function"])
            elif now != data and not describer.functions:
                self.altered.append(name)

    def _rebuild(self, index: int, described: Line) -> None:
        """Make a function from its recorded source and values."""
        file, before = described["file"], described["file_digest"]
        if not self._recorded and digest_of(file) not in (None, before):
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


def unchanged(definition: Line) -> Functions | None:
    """Return the functions as recorded, importing none; or `None` unless their files and digests are the same."""
    if all(digest_of(each["file"]) == each["file_digest"] for each in definition["functions"]):
        with contextlib.suppress(Irreproducible):
            functions = Functions(definition, recorded=True)
            if _matches(functions, definition) and not functions.gaps:
                return functions
    return None


def _matches(functions: Functions, definition: Line) -> bool:
    """Hash the functions as the recorded program did, and return whether that gives its digests."""
    given = [functions(index) for index in range(len(definition["digests"]))]
    if triton.hash_depends_on_order():
        _rehash(given, definition["hashed_late"])
    for function in given:
        reads.of(function)  # It notes the helpers that each hash covers.
    return bool([digest(each.cache_key) for each in given] == definition["digests"])


def is_edited(definition: Line) -> bool:
    """Return whether a function that would be imported has a file which has changed since it was recorded."""
    importable = [each for each in definition["functions"] if each["import"]]
    return any(digest_of(each["file"]) not in (None, each["file_digest"]) for each in importable)


def forms_of(definition: Line) -> tuple[list[Functions], list[str]]:
    """Return the forms of a kernel to compile for a definition, and the notes for the report.

    One form is the kernel as it is now. If that differs although no file has changed, the recorded one comes first.
    """
    present = Functions(definition, recorded=False)
    if _matches(present, definition):
        if present.altered and not present.edited:
            raise Irreproducible(
                f"the global {present.altered[0]} is not what it was in the recorded program, and Triton's key does "
                "not tell the two apart. Warm where its module gives it the same value"
            )
        return [present], []
    if present.edited:
        return [present], ["The kernel has changed since it was recorded; its present source was warmed."]
    with contextlib.suppress(Irreproducible):
        recorded = Functions(definition, recorded=True)
        if present.imported and _matches(recorded, definition):
            return [recorded, present], [
                "Imported here, the kernel has other globals or helpers than in the recorded program. "
                "Both forms were warmed."
            ]
    if definition["triton"] != triton_build():
        return [present], []
    if present.gaps:
        raise Irreproducible(present.gaps[0])
    return [present], ["A module that the kernel uses is not as it was recorded; it was warmed as it is here."]


def _rehash(roots: list[Any], late: list[str]) -> None:
    """Give functions the hashes that the program's order of use gave them, whatever this process has hashed before."""
    pending = {id(function): function for function in uses.reachable(roots)}
    for function in pending.values():
        function.hash, function.used_global_vals = None, {}

    def settle(caller: Any) -> None:
        if pending.pop(id(caller), None) is None:
            return
        helpers = list(uses.helpers_of(caller))
        for helper in helpers:
            settle(helper)
        hidden = [(each, each.used_global_vals) for each in helpers if uses.call_name(caller, each) in late]
        for helper, _ in hidden:
            helper.used_global_vals = {}
        caller.cache_key  # noqa: B018
        for helper, values in hidden:
            helper.used_global_vals = values

    for root in roots:
        settle(root)
    reads.note_as_hashed_now(uses.reachable(roots))


def _function(described: Line, scope: dict[str, Any], cells: dict[str, types.CellType], others: Functions) -> Any:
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
    """Return the code of the function `name` that is defined directly inside `within`."""
    return next(each for each in within.co_consts if isinstance(each, types.CodeType) and each.co_name == name)
