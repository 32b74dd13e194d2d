"""TOML. `tomllib` gets one value at a time: it knows no line numbers, and stops at the first fault or unquoted text."""

from __future__ import annotations

import contextlib
import json
import re
import sys
from collections.abc import Iterator
from typing import Any

from knobs.sources import text as texts
from knobs.sources.text import Problem, Statement

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

PYPROJECT_TABLE = ("tool", "knobs")

_Path = tuple[str | int, ...]

_TEXT = (  # a string, closed or not, or a comment
    r""""{3}(?:[^"\\]+|\\[\s\S]|"(?!""))*"{0,5}|"(?:[^"\\\n]+|\\.)*"?|""" r"'{3}[\s\S]*?(?:'{3,5}|\Z)|'[^'\n]*'?|#.*"
)
_PART = r"""[\w-]+|"[^"\\\n]*(?:\\.[^"\\\n]*)*"|'[^'\n]*'"""
# Past 32 parts a key is refused anyway, and matching each of them would take memory.
_KEY = rf"(?:{_PART})(?:(?: *\. *(?:{_PART})){{32}}[^]=\n]*|(?: *\. *(?:{_PART})){{0,32}})"
_STATEMENT = re.compile(  # a header, the start of an assignment, or any other line that is no comment
    rf"(?m)^ *(?=[^\s#])(?:(?P<open>\[(\[)? *)?(?P<key>{_KEY}) *"
    r"(?(open)\](?(2)\]) *(?:#.*)?$|= *))?(?P<rest>.*)".replace(" *", r"[^\S\n]*")
)
# Text without quotes: words, none of which could belong to a second statement or to another format's syntax.
_WORD = rf"""[^\s"'`;\\{texts.CURLY_QUOTES}]+"""
_UNQUOTED_TEXT = re.compile(rf"(?!=|(?:None|null|NULL|nil)$){_WORD}(?:\s+(?!//|=|\w+=){_WORD})*(?<!,)|")


class _Unclear(Exception):
    """Why a value could mean several things, as the rest of a sentence that starts with its key."""


def read(file: str, text: str, problems: list[Problem], table: tuple[str, ...] = ()) -> list[Statement]:
    """Return the statements inside `table`, with paths that count from it. A header sets an empty table."""
    found: list[Statement] = []
    if table and table[-1] not in text.lower():
        return found
    for path, source, line in _scan(file, text + "\n", problems, table):
        name = ".".join(map(str, path[len(table) :] or path))
        try:
            value = _value(source)
            if texts.is_undecoded(json.dumps(value, ensure_ascii=False, default=str)):
                problems.append(Problem(file, line, f"{name} {texts.NOT_UTF8}"))
            elif len(path) >= len(table):
                found.append(Statement(path[len(table) :], value, line))
            elif isinstance(value, dict):  # tool = {knobs = ...}
                found += [Statement((), item, line) for key, item in value.items() if key.lower() == table[-1]]
        except _Unclear as reason:
            problems.append(Problem(file, line, f"{name} {reason}"))
        except ValueError as error:
            cause = re.sub(r" \(at .*\)$", "", str(error))
            message = f"the value of {name} is not valid TOML ({cause}). Check its quotes, brackets and backslashes."
            problems.append(Problem(file, line, message))
        if len(found) > texts.MAX_STATEMENTS:
            raise texts.too_many(file, line)
    return found


def paths(file: str, text: str) -> Iterator[tuple[_Path, int]]:
    """Yield the path and line of each statement, whatever its table and its value."""
    return ((path, line) for path, _, line in _scan(file, text + "\n", [], ()))


def _scan(file: str, text: str, problems: list[Problem], table: tuple[str, ...]) -> Iterator[Statement]:
    """Yield each statement on the way to `table` or inside it, with the text of its value."""
    section: _Path | None = ()
    arrays: dict[_Path, int] = {}
    line = 1
    start = end = items = 0
    while True:
        match = _STATEMENT.search(text, end)
        if match is None:
            return
        line += text.count("\n", start, match.start())
        start, end = match.span()
        if len(problems) > texts.MAX_STATEMENTS:
            raise texts.too_many(file, line)
        end, depth, inner = _extent(text, match.start("rest"), end) if match["key"] else (end, 0, 0)
        items += 1 + inner
        if items > texts.MAX_ITEMS:
            raise texts.too_many_items(file, line)
        if match["open"]:
            path = section = _section(_split(match["key"]), arrays, is_array=bool(match[2]))
            source = "{}"
        elif match["key"]:
            if section is None:
                continue
            path = section + _split(match["key"])
            source = text[match.start("rest") : end]
        else:
            is_header = match["rest"].startswith("[")
            is_in_table = section is not None and _folded(section, table) == table
            if is_in_table or (is_header and table and ".".join(table) in match[0]):
                problems.append(Problem(file, line, "expected `name = value`, `[table]` or a `# comment`."))
            section = None if is_header else section  # the keys that follow belong to no table that we know
            continue
        if _folded(path, table) == table[: len(path)]:
            if len(path) - len(table) + depth > texts.MAX_DEPTH:
                raise texts.too_deep(file, line)
            yield Statement(path, source, line)


def _folded(path: _Path, table: tuple[str, ...]) -> tuple[str, ...]:
    """Return the start of `path`, as long as `table`, in lower case."""
    return tuple(str(part).lower() for part in path[: len(table)])


def _split(key: str) -> _Path:
    """Return the parts of a dotted key, without their quotes."""
    parts = re.findall(_PART, key)[: 2 * texts.MAX_DEPTH]
    return tuple(_unquoted(part) if part[0] in "\"'" else part for part in parts)


def _unquoted(part: str) -> str:
    with contextlib.suppress(ValueError):
        return str(_parsed(part))
    return part[1:-1]


def _section(parts: _Path, arrays: dict[_Path, int], *, is_array: bool) -> _Path:
    """Return the path that a header opens, with the index of the current item after each `[[array]]`."""
    path: _Path = ()
    for count, part in enumerate(parts, 1):
        path += (part,)
        if is_array and count == len(parts):
            arrays[path] = arrays.get(path, -1) + 1
        if path in arrays:
            path += (arrays[path],)
    return path


def _extent(text: str, start: int, line_end: int) -> tuple[int, int, int]:
    """Return where the value that starts here ends, how deep it nests, and about how many items it has."""
    if text[start] not in "\"'[{":
        return line_end, 0, 0
    depth = deepest = dots = items = 0
    for token in re.compile(rf"{_TEXT}|[][{{}}\n.,=]").finditer(text, start):
        if token[0] == "\n" and depth <= 0:
            return token.start(), deepest, items
        if token[0] in "[{":
            depth += 1
        elif token[0] in "]}":
            depth -= 1
        if token[0] in ",=[{":
            dots = 0
        elif token[0] == ".":  # a dotted key nests too
            dots += 1
        if token[0] in "[{,":
            items += 1
        deepest = max(deepest, depth + max(dots - 1, 0))
        if deepest > 2 * texts.MAX_DEPTH or items > texts.MAX_ITEMS:
            break
    return line_end, deepest, items  # never closed: a fault of this line, and the next ones still count


def _parsed(source: str) -> Any:
    """Return the data of one value, as `tomllib` reads it. Raises `ValueError`."""
    return tomllib.loads(f"value = {source}", parse_float=texts.SpeltFloat)["value"]


def _value(source: str) -> Any:
    """Return the data of a value's text. Beyond TOML, the text may be `True`, `10GB`, in curly quotes or blank."""
    source = texts.uncurl(source)
    if source.startswith(('"', "'", "[", "{")):
        if any(texts.REFERENCE.search(token) for token in re.findall(_TEXT, source) if token[0] != "#"):
            raise _Unclear(texts.NOT_EXPANDED)
        with contextlib.suppress(ValueError):
            return _parsed(source)
        return _parsed(re.sub(rf"({_TEXT})|(?i:(?<![\w.-])(?:true|false)(?![\w.-]))|[^\S\n]", _mended, source))
    word = source.partition("#")[0].strip()
    if word.lower() in ("true", "false"):
        return word.lower() == "true"
    with contextlib.suppress(ValueError):
        number = _parsed(word) if word.lstrip("+-")[:1].isdigit() else None
        if isinstance(number, int | float):
            return number if str(number) == word else texts.SpeltInt(word)
    text = re.split(r"(?:^|\s)#", source)[0].strip()
    if texts.REFERENCE.search(text):
        raise _Unclear(texts.NOT_EXPANDED)
    if not _UNQUOTED_TEXT.fullmatch(text):
        raise _Unclear('is not plain text. Put its value in quotes, "" to unset it, and start a comment with #.')
    return text


def _mended(token: re.Match[str]) -> str:
    """Return a token as TOML takes it: no comment, a boolean in lower case, and a plain space for any other."""
    return "" if token[0][0] == "#" else token[1] or token[0].lower().strip() or " "
