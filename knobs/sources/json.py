"""JSON, as `knobs show --format json` writes it. It has the layout of the TOML file.

`json` gives the values. It knows no line numbers, so a pass over the tokens finds those and checks the limits.
"""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

from knobs.sources import text as texts
from knobs.sources.text import FileError, Problem, Statement

_TOKEN = re.compile(r'("(?:[^"\\\n]+|\\.)*"?)(\s*:)?|[\[\]{},]')

_Path = tuple[str, ...]


def read(file: str, text: str, problems: list[Problem]) -> list[Statement]:
    """Return one statement for each member of each top-level object."""
    lines = dict(_key_lines(file, text, problems))
    try:
        document = json.loads(text, parse_float=texts.SpeltFloat)
    except ValueError as error:
        cause = getattr(error, "msg", "a number is too long")
        line = getattr(error, "lineno", 0)
        fix = "Correct that line. JSON has no comments, and no comma after the last item."
        raise FileError(Problem(file, line, f"not valid JSON ({cause}). {fix}")) from None
    if not isinstance(document, dict):
        raise FileError(Problem(file, 0, 'holds no JSON object. Write it like {"cache": {"dir": "kernels"}}.'))
    statements = []
    for name, table in document.items():
        members: dict[_Path, Any] = {(name,): table}
        if isinstance(table, dict):
            members = {(name, key): value for key, value in table.items()}
        statements += [Statement(path, value, lines.get(path, 0)) for path, value in members.items()]
    return statements


def _key_lines(file: str, text: str, problems: list[Problem]) -> Iterator[tuple[_Path, int]]:
    """Yield each key's path and line. A repeated key and a string with a reference are added to `problems`."""
    path: list[str] = []
    seen: list[dict[str, int]] = []  # for each open object, the line of each key
    line = 1
    start = count = 0
    for number, token in enumerate(_TOKEN.finditer(text)):
        line += text.count("\n", start, token.start())
        start = token.start()
        texts.give_up_if_hopeless(file, problems)
        if number > 2 * texts.MAX_ITEMS:  # an item and its comma
            raise texts.too_many_items(file, line)
        if token[0] in "[{":
            path.append("")
            seen.append({})
            if len(path) > texts.MAX_DEPTH:
                raise texts.too_deep(file, line)
        elif token[0] in "]}":
            del path[-1:], seen[-1:]
        elif texts.is_undecoded(token[0]):
            raise FileError(Problem(file, line, f"a string {texts.NOT_UTF8}"))
        elif token[2] and path:
            path[-1] = key = _unquoted(token[1])
            if key in seen[-1]:
                message = f"{_name(path)} is given again, after line {seen[-1][key]}. Join the two, or remove one."
                problems.append(Problem(file, line, message))
            seen[-1][key] = line
            count += 1
            if count > texts.MAX_STATEMENTS:
                raise texts.too_many(file, line)
            yield tuple(path), line
        elif texts.REFERENCE.search(token[0]):
            problems.append(Problem(file, line, f"{_name(path)} {texts.NOT_EXPANDED}"))


def _name(path: list[str]) -> str:
    """Return a key's path as dotted text, cut short for a message."""
    return ".".join(filter(None, path))[:200]


def _unquoted(key: str) -> str:
    with contextlib.suppress(ValueError):
        return str(json.loads(key))
    return key
