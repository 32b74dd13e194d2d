"""TOML. A scanner finds each statement and its line; pydantic-settings then reads the values.

A TOML parser knows no line numbers and stops at the first fault. So each value is handed over by itself, under its
line number as the key, and a fault in one leaves the others readable.
"""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator
from typing import Any

from knobs.sources import text as texts
from knobs.sources.text import Number, Problem, Statement

_Path = tuple[str | int, ...]

_SPACE = r"[^\S\n]*"
_PART = r"""[\w-]+|"[^"\n]*"|'[^'\n]*'"""
_KEY = rf"(?:{_PART})(?:{_SPACE}\.{_SPACE}(?:{_PART}))*"
_GAP = re.compile(r"(?:\s+|#.*)*")
_HEADER = re.compile(rf"\[(\[)?{_SPACE}({_KEY}){_SPACE}\](?(1)\]){_SPACE}(?:#.*)?$", re.MULTILINE)
_ASSIGNMENT = re.compile(rf"({_KEY}){_SPACE}={_SPACE}")
_TOKEN = re.compile(
    r'''"""(?:\\[\s\S]|[^\\])*?"{3,5}'''
    r"""|'''[\s\S]*?'{3,5}|"(?:\\.|[^"\\\n])*"|'[^'\n]*'|#.*|[\w.+-]+|[\s\S]"""
)
_NUMBER = re.compile(r"[+-]?(?:0|[1-9](?:_?[0-9]){0,30})(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?|0x[0-9a-fA-F]{1,32}|0o[0-7]+")


def read(file: str, text: str, problems: list[Problem], *, table: tuple[str, ...] = ()) -> list[Statement]:
    """The statements inside `table`, with paths that count from it. A header is a statement of an empty table."""
    found: list[Statement] = []
    for statement in _scan(file, text, problems, table):
        if len(found) == texts.MAX_STATEMENTS:
            raise texts.too_many(file, statement.line)
        found.append(statement)
    values = _values(file, found, problems) if found else {}
    return [Statement(s.path, _spelt(values[str(s.line)], s.value), s.line) for s in found if str(s.line) in values]


def _spelt(value: Any, text: str) -> Any:
    return Number(value, text) if type(value) in (int, float) and str(value) != text else value


def has_table(file: str, text: str, table: tuple[str, ...]) -> bool:
    """Whether the text has anything in that table. It loads no parser."""
    return table[-1] in text.lower() and any(_scan(file, text, [], table))


def _scan(file: str, text: str, problems: list[Problem], table: tuple[str, ...]) -> Iterator[Statement]:
    """Each statement inside `table`, with the TOML text of its value."""
    section: _Path | None = ()
    arrays: dict[_Path, int] = {}
    line, start, end = 1, 0, 0
    while (position := _GAP.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, start = line + text.count("\n", start, position), position
        end = _line_end(text, start)
        if header := _HEADER.match(text, start):
            path = section = _section(_split(header[2]), arrays, is_array=bool(header[1]))
            value, depth = "{}", 0
        elif assignment := _ASSIGNMENT.match(text, start):
            value, depth, end = _value(text, assignment.end())
            if section is None:
                continue
            path = section + _split(assignment[1])
        else:
            is_header = text[start] == "["
            if _is_inside(section, table) or (is_header and table and table[-1] in text[start:end]):
                problems.append(Problem(file, line, "expected `name = value`, `[table]` or a `# comment`."))
            if len(problems) > texts.MAX_STATEMENTS:
                raise texts.too_many(file, line)
            section = None if is_header else section  # the keys that follow belong to no table that we know
            continue
        if _is_inside(path, table):
            if len(path) - len(table) + depth > texts.MAX_DEPTH:
                raise texts.too_deep(file, line)
            yield Statement(path[len(table) :], value, line)


def _line_end(text: str, start: int) -> int:
    end = text.find("\n", start)
    return len(text) if end < 0 else end


def _is_inside(path: _Path | None, table: tuple[str, ...]) -> bool:
    return path is not None and tuple(str(part).lower() for part in path[: len(table)]) == table


def _split(key: str) -> _Path:
    return tuple(p[1:-1] if p[0] in "\"'" else unicodedata.normalize("NFKC", p) for p in re.findall(_PART, key))


def _section(parts: _Path, arrays: dict[_Path, int], *, is_array: bool) -> _Path:
    """The path that a header opens, with the index of the current item after each `[[array]]`."""
    path: _Path = ()
    for count, part in enumerate(parts[: 2 * texts.MAX_DEPTH], 1):
        path += (part,)
        if is_array and count == len(parts):
            arrays[path] = arrays.get(path, -1) + 1
        if path in arrays:
            path += (arrays[path],)
    return path


def _value(text: str, start: int) -> tuple[str, int, int]:
    """The value that starts here, as strict TOML; how deep it nests; and where it ends."""
    end = _line_end(text, start)
    rest = texts.uncurl(text[start:end])
    if not text.startswith(('"', "'", "[", "{"), start):
        return (rest if rest.startswith(('"', "'")) else _bare(rest)), 0, end
    tokens: list[str] = []
    depth = deepest = dots = 0
    for match in _TOKEN.finditer(text, start):
        token = match[0]
        if token == "\n" and depth <= 0:
            return "".join(tokens), deepest, match.start()
        depth += (token in ("[", "{")) - (token in ("]", "}"))
        dots = 0 if token in ",=[{" else dots + (token[0] not in "\"'#" and token.count("."))  # a dotted key nests too
        deepest = max(deepest, depth + max(dots - 1, 0))
        if token.isspace() and token != "\n":
            token = " "
        if not token.startswith("#"):
            tokens.append(token.lower() if token.lower() in ("true", "false") else token)
    if depth > 0 and deepest <= texts.MAX_DEPTH:
        return rest, deepest, end  # never closed: a fault of this line, and the next ones still count
    return "".join(tokens), deepest, len(text)


def _bare(rest: str) -> str:
    """A value without quotes. `True`, `10GB` and a blank are not TOML, yet each can mean only one thing."""
    word = rest.partition("#")[0].strip()
    if word.lower() in ("true", "false"):
        return word.lower()
    if _NUMBER.fullmatch(word):
        return word
    return quote(re.split(r"(?:^|\s)#", rest)[0].strip())


def quote(text: str) -> str:
    """The text as a TOML string."""
    escaped = text.replace("\\", "\\\\").replace('"', '\\"')
    return '"' + re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda match: f"\\u{ord(match[0]):04x}", escaped) + '"'


def _values(file: str, statements: list[Statement], problems: list[Problem]) -> dict[str, Any]:
    """The values by line number. A batch with a fault is halved until the fault stands alone."""
    from pydantic_settings import BaseSettings, TomlConfigSettingsSource

    try:
        with texts.as_path("".join(f"{s.line} = {s.value}\n" for s in statements)) as path:
            return TomlConfigSettingsSource(BaseSettings, toml_file=path).toml_data
    except ValueError as error:
        if half := len(statements) // 2:
            return _values(file, statements[:half], problems) | _values(file, statements[half:], problems)
        name = ".".join(map(str, statements[0].path))
        if isinstance(error, UnicodeError):
            message = f"{name} {texts.NOT_UTF8}"
        else:
            cause = re.sub(r" \(at .*\)$", "", str(error))
            message = f"the value of {name} is not valid TOML ({cause}). Check its quotes, brackets and backslashes."
        problems.append(Problem(file, statements[0].line, message))
        return {}
