"""`.env` files. A scanner finds each statement and its line; pydantic-settings then reads the values.

`$NAME` is expanded here and not there, to do as a shell does: never inside single quotes, and within a limit.
"""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Iterator

from knobs.core.environ import getenv
from knobs.sources import text as texts
from knobs.sources.text import FileError, Problem, Statement

VERSION_COMMENT = "# knobs settings, version"
MAX_VALUE = 100_000  # Linux refuses to start a process with a variable of more than 128 KiB

_SPACE = r"[^\S\n]"
_START = re.compile(
    rf"""{_SPACE}*(?:(?P<export>(?i:export|set)|declare{_SPACE}+-x){_SPACE}+)?"""
    rf"""["']?(?P<name>[\w.-]*)["']?{_SPACE}*(?P<equals>={_SPACE}*)?"""
)
_QUOTED = re.compile(rf"""("(?:\\[\s\S]|[^"\\])*"|'[^']*'){_SPACE}*(?:;{_SPACE}*)?(?:#.*)?$""", re.MULTILINE)
_REFERENCE = re.compile(r"\0D(?:\{(\w+)(?::-([^}]*))?\}|([A-Za-z_]\w*)|(\())", re.ASCII)
# A file holds no NUL, so these stand for a dollar sign that expands and one that does not.
_EXPANDING, _LITERAL = "\0D", "\0L"


def read(file: str, text: str, problems: list[Problem], is_ours: Callable[[str], bool]) -> list[Statement]:
    """The statements that set one of our variables. The other lines are some other program's, whatever they hold."""
    version = re.search(rf"(?m)^{VERSION_COMMENT} ([0-9]{{1,9}})\b", text)
    if version and int(version[1]) > texts.FORMAT_VERSION:
        raise texts.newer_format(file, text.count("\n", 0, version.start()) + 1, version[1])
    found = list(_scan(file, text, problems, is_ours))
    values = _values(found) if any(is_ours(str(s.path[0])) for s in found) else {}
    known: dict[str, str | _Unknown] = {}
    statements = []
    size = 0
    for path, _, line in found:
        name = str(path[0])
        known[name] = value = _expand(values.get(str(line)) or "", known)
        size += len(value) if isinstance(value, str) else 0
        if size > 4 * texts.MAX_BYTES:
            raise FileError(Problem(file, line, "its `$` references expand past the limit of 4 MiB. Use fewer."))
        if isinstance(value, _Unknown) and is_ours(name):
            problems.append(Problem(file, line, f"{name} {value}"))
        elif is_ours(name):
            statements.append(Statement(path, value, line))
    return statements


def names(file: str, text: str) -> list[tuple[str, int]]:
    """Every variable that the text sets, with its line."""
    return [(str(s.path[0]), s.line) for s in _scan(file, text, [], lambda name: False)]


def _scan(file: str, text: str, problems: list[Problem], is_ours: Callable[[str], bool]) -> Iterator[Statement]:
    """Each statement, with its value as pydantic-settings is to see it."""
    line, start, count = 1, 0, 0
    while start < len(text):
        end = text.find("\n", start) % (len(text) + 1)
        head = _START.match(text, start)
        assert head is not None  # every part of the pattern is optional
        name, rest = unicodedata.normalize("NFKC", head["name"]), texts.uncurl(text[head.end() : end])
        value = fault = None
        if not head["equals"]:
            if re.fullmatch(r"\[[\w.-]+\]", text[start:end].strip()):
                problems.append(Problem(file, line, "a [table] belongs in TOML. Give the file a name ending in .toml."))
            elif not (head["export"] and rest[:1] in ("", "#")):
                fault = f"lacks an equals sign. Write {name}=VALUE."
        elif not rest.startswith(('"', "'")):
            value = "" if rest.startswith("#") and head["equals"] != "=" else re.split(r"\s#", rest)[0].strip()
            value = '"' + _mask(re.sub(r'(\\(?!\$)|")', r"\\\1", value)) + '"'
        elif quoted := _QUOTED.match(rest) or _QUOTED.match(text, head.end()):
            end = quoted.end() if quoted.string is text else end
            value = quoted[1]
            value = _mask(value) if value[0] == '"' else value.replace("\\", "\\\\").replace("$", _LITERAL)
        else:
            fault = "has a quote that is not closed, or text after the closing one. Put one pair around the value."
        if value is not None and texts.is_undecoded(value):
            fault = texts.NOT_UTF8
        if fault and is_ours(name):
            problems.append(Problem(file, line, f"{name} {fault}"))
        elif name and value is not None and not fault:
            yield Statement((name,), value, line)
        count += bool(name or rest[:1] == "[")
        if count > texts.MAX_STATEMENTS:
            raise texts.too_many(file, line)
        line, start = line + 1 + text.count("\n", start, end), end + 1


def _mask(value: str) -> str:
    masks = {"$": _EXPANDING, "\\$": _LITERAL, "\\`": "`", "\\\n": ""}
    return re.sub(r"\\[\s\S]|\$", lambda match: masks.get(match[0], match[0]), value)


def _values(statements: list[Statement]) -> dict[str, str | None]:
    from pydantic_settings import BaseSettings, DotEnvSettingsSource

    with texts.as_path("".join(f"{s.line}={s.value}\n" for s in statements)) as path:
        return dict(DotEnvSettingsSource(BaseSettings, env_file=path, env_file_encoding="utf-8").env_vars)


class _Unknown(Exception):
    """Why a value cannot be worked out."""


def _expand(value: str, known: dict[str, str | _Unknown]) -> str | _Unknown:
    size = len(value)

    def replace(reference: re.Match[str]) -> str:
        nonlocal size
        if reference[4]:
            raise _Unknown("uses $(...), and no command is run. Write the result, or single quotes for plain text.")
        name = reference[1] or reference[3]
        found = known[name] if name in known else getenv(name)
        if not found and reference[2] is not None:
            found = _REFERENCE.sub(replace, reference[2])
        if found is None:
            # The name is left out: in a password with a dollar sign it would be a part of the secret.
            found = _Unknown("has a $NAME that is not set. Write ${NAME:-default}, or single quotes for plain text.")
        if isinstance(found, _Unknown):
            raise _Unknown(*found.args)
        size += len(found)
        if size > MAX_VALUE:
            raise _Unknown(f"expands past the limit of {MAX_VALUE} characters. Shorten it.")
        return found

    try:
        return _REFERENCE.sub(replace, value).replace(_EXPANDING, "$").replace(_LITERAL, "$")
    except _Unknown as reason:
        return reason


def quote(text: str) -> str:
    """The text as a value that a shell and `read` both take back unchanged."""
    if re.fullmatch(r"[\w@%+=:,./-]*", text, re.ASCII):
        return text
    if "'" not in text:
        return f"'{text}'"
    return '"' + re.sub(r'([\\"$`])', r"\\\1", text) + '"'
