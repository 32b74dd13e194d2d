"""JSON, as `knobs show --format json` writes it. It has the layout of the TOML file."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator

from knobs.sources import text as texts
from knobs.sources.text import FileError, Problem, Statement

_TOKEN = re.compile(r'("(?:[^"\\\n]+|\\.)*"?)(\s*:)?|[\[\]{},]')


def read(file: str, text: str) -> list[Statement]:
    """One statement for each member of each top-level object."""
    text = re.sub(r"(?m)^[^\S\n]*(?:#|//|/\*).*", "", text)  # no line of JSON starts like a comment
    lines = dict(_key_lines(file, text))
    try:
        document = json.loads(text)
    except ValueError as error:
        cause, line = getattr(error, "msg", "a number is too long"), getattr(error, "lineno", 0)
        raise FileError(Problem(file, line, f"not valid JSON ({cause}). Correct that line.")) from None
    statements = []
    for name, table in document.items():
        members = {(name, k): v for k, v in table.items()} if isinstance(table, dict) else {(name,): table}
        statements += [Statement(path, value, lines.get(path, 0)) for path, value in members.items()]
    return statements


def _key_lines(file: str, text: str) -> Iterator[tuple[tuple[str, ...], int]]:
    path: list[str] = []
    line, start, count = 1, 0, 0
    for number, token in enumerate(_TOKEN.finditer(text)):
        line, start = line + text.count("\n", start, token.start()), token.start()
        if number > 2 * texts.MAX_ITEMS:  # an item and its comma
            raise texts.too_many_items(file, line)
        if token[0] in "[{":
            path.append("")
            if len(path) > texts.MAX_DEPTH:
                raise texts.too_deep(file, line)
        elif token[0] in "]}":
            del path[-1:]
        elif texts.is_undecoded(token[0]):
            raise FileError(Problem(file, line, f"a string {texts.NOT_UTF8}"))
        elif token[2] and path:
            path[-1] = token[1][1:-1]
            if (count := count + 1) > texts.MAX_STATEMENTS:
                raise texts.too_many(file, line)
            yield tuple(path), line
