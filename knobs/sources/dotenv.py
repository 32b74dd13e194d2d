"""`.env` files. `$NAME` expands as in a shell: never inside single quotes. No library does that, or gives lines."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Iterator

from knobs.core.environ import getenv
from knobs.sources import text as texts
from knobs.sources.text import FileError, Problem, Statement

VERSION_COMMENT = "# knobs settings, version"
MAX_VALUE = 100_000  # Linux refuses to start a process with a variable of more than 128 KiB

_START = re.compile(
    r"""(?m)^ *(?:(?P<export>(?i:export|set)|declare +-x) +)?["']?(?P<name>[\w.-]+|(?=\[))["']? *(?P<equals>= *)?"""
    r"(?P<rest>.*)".replace(" ", r"[^\S\n]")
)
_PIECE = r""" "[^"\\]*(?:\\[\s\S][^"\\]*)*"|'[^']*'|\\'""".strip()  # `shlex.quote` writes it's as 'it'"'"'s'
_QUOTED = re.compile(rf"(?m)((?:{_PIECE})+)[^\S\n]*(?:;[^\S\n]*)?(?:#.*)?$")
_SPECIAL = re.compile(r"\\([\s\S])|\$(?:\{(\w+)(?::-([^}]*))?\}|([A-Za-z_]\w*)|(\())", re.ASCII)
_ESCAPES = dict(zip("abfnrtv\\'\"$`", "\a\b\f\n\r\t\v\\'\"$`", strict=True)) | {"\n": ""}


class _NoValue(Exception):
    """Why a value cannot be worked out."""


def read(file: str, text: str, problems: list[Problem], is_ours: Callable[[str], bool]) -> list[Statement]:
    """The statements that set one of our variables. The other lines are some other program's, whatever they hold."""
    if version := re.search(rf"(?m)^{VERSION_COMMENT} ([0-9]{{1,9}})\b", text):
        texts.refuse_newer(file, text.count("\n", 0, version.start()) + 1, version[1])
    found = list(scan(file, text, problems, is_ours))
    known: dict[str, str | _NoValue] = {}
    statements = []
    size = 0
    for name, pieces, line in found if any(is_ours(name) for name, _, _ in found) else ():
        try:
            known[name] = value = "".join(_expand(p[1:-1], known) if p[0] == '"' else p[1:-1] for p in pieces)
        except _NoValue as reason:
            known[name] = reason
            problems += [Problem(file, line, f"{name} {reason}")] if is_ours(name) else []
            continue
        if (size := size + len(value)) > 4 * texts.MAX_BYTES:
            raise FileError(Problem(file, line, "its `$` references expand past the limit of 4 MiB. Use fewer."))
        if is_ours(name):
            statements.append(Statement((name,), value, line))
    return statements


def scan(
    file: str, text: str, problems: list[Problem], is_ours: Callable[[str], bool]
) -> Iterator[tuple[str, list[str], int]]:
    """Each variable that the text sets, its value as pieces in quotes, and its line."""
    line, start, end, count = 1, 0, 0, 0
    while head := _START.search(text, end):
        line, start, end = line + text.count("\n", start, head.start()), head.start(), head.end()
        if (count := count + 1) > texts.MAX_STATEMENTS:
            raise texts.too_many(file, line)
        name, rest = unicodedata.normalize("NFKC", head["name"]), texts.uncurl(head["rest"])
        pieces, fault = [], ""
        if not head["equals"]:
            if re.fullmatch(r"\[[\w.-]+\]", head[0].strip()):
                problems.append(Problem(file, line, "a [table] belongs in TOML. Give the file a name ending in .toml."))
            elif not (head["export"] and rest[:1] in ("", "#")):
                fault = f"lacks an equals sign. Write {name}=VALUE."
        elif not rest.startswith(('"', "'")):
            value = "" if rest.startswith("#") and head["equals"] != "=" else re.split(r"\s#", rest)[0].strip()
            pieces = ['"' + re.sub(r"\\(?!\$)", r"\\\\", value) + '"']
        elif quoted := _QUOTED.match(rest) or _QUOTED.match(text, head.start("rest")):
            end = quoted.end() if quoted.string is text else end
            pieces = ['"\'"' if piece == "\\'" else piece for piece in re.findall(_PIECE, quoted[1])]
        else:
            fault = "has a quote that is not closed, or text after the closing one. Put one pair around the value."
        fault = texts.NOT_UTF8 if texts.is_undecoded("".join(pieces)) else fault
        if fault and is_ours(name):
            problems.append(Problem(file, line, f"{name} {fault}"))
        elif pieces and not fault:
            yield name, pieces, line


def _expand(value: str, known: dict[str, str | _NoValue]) -> str:
    """Work out the escapes and references of what stands between double quotes."""
    size = len(value)

    def replace(special: re.Match[str]) -> str:
        nonlocal size
        escaped, braced, default, plain, command = special.groups()
        if escaped:
            return _ESCAPES.get(escaped, special[0])
        if command:
            raise _NoValue("uses $(...), and no command is run. Write the result, or single quotes for plain text.")
        if "${" in (default or ""):
            raise _NoValue("has one ${...} inside another. Write ${A:-$B}, or give the inner one a line of its own.")
        found = known.get(braced or plain, getenv(braced or plain))
        if not found and default is not None:
            found = _expand(default, known)
        if found is None:  # The name is left out: in a password with a dollar sign it would be a part of the secret.
            raise _NoValue("has a $NAME that is not set. Write ${NAME:-default}, or single quotes for plain text.")
        if isinstance(found, _NoValue):
            raise _NoValue(*found.args)
        if (size := size + len(found)) > MAX_VALUE:
            raise _NoValue(f"expands past the limit of {MAX_VALUE} characters. Shorten it.")
        return found

    if value.rpartition("}")[2].count("${") > texts.MAX_DEPTH:  # each would search to the end for its brace
        raise _NoValue(f"has ${{...}} nested deeper than the limit of {texts.MAX_DEPTH} levels. Flatten it.")
    return _SPECIAL.sub(replace, value)


def quote(text: str) -> str:
    """The text as a value that a shell and `read` both take back unchanged."""
    if re.fullmatch(r"[\w@%+=:,./-]*", text, re.ASCII):
        return text
    if "'" not in text:
        return f"'{text}'"
    return '"' + re.sub(r'([\\"$`])', r"\\\1", text) + '"'
