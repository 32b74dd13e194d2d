"""`.env` files: a short list of forms that can mean only one thing. Any other is refused if it may bear on a knob.

python-dotenv cannot do this job. It expands `$NAME` inside single quotes, joins no quoted pieces, and takes
`export A=1 B=2` for one value.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from knobs.core.environ import getenv
from knobs.sources import text as texts
from knobs.sources.text import FileError, Problem, Statement

VERSION_COMMENT = "# knobs settings, version"
MAX_VALUE = 100_000  # Linux refuses to start a process with a variable of more than 128 KiB

_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_SPACE = r"[^\S\n]"
_EXPORT = rf"(?:export|declare{_SPACE}+-x){_SPACE}+"
_IN_DOUBLE_QUOTES = r'[^"\\]*(?:\\[\s\S][^"\\]*)*'
_QUOTED = rf"""'[^']*'|"{_IN_DOUBLE_QUOTES}\""""
_UNQUOTED = r"""[^\s"'\\;&|<>()]|\\[^\w\n]"""  # one character that a shell takes for text

# The forms of a line.
_LINE = re.compile(r"(?m)^[^\S\n]*([^\s#].*)")  # neither blank nor a comment
_REST_OF_LINE = re.compile(".*")
_ASSIGNMENT = re.compile(rf"(?P<export>{_EXPORT})?(?P<name>[A-Za-z0-9_][A-Za-z0-9_.-]*)(?P<equals>{_SPACE}*={_SPACE}*)")
_CHANGES_NO_VALUE = re.compile(
    rf"{_EXPORT}(?:{_NAME}|[A-Z_][A-Z0-9_\s]*)|set\s+[-+][a-z]+(?:\s+(?:allexport|pipefail))?"
)
_ABOUT_A_VARIABLE = re.compile(r"(?:(?:export|unset)\s+)?[A-Z_][A-Z0-9_]*(?:$|[\s:+])")

# The forms of a value, beside JSON.
_WORD_EXTENT = re.compile(rf"""(?:{_QUOTED}|\\.|[^\s"'\\;#]+)*""")
_QUOTED_WORD = re.compile(rf"(?:{_QUOTED}|{_UNQUOTED})+")
_AFTER_QUOTED_WORD = re.compile(r"(?:\s*;)?(?:\s+#.*|\s*)")
_UNQUOTED_WORD = re.compile(rf"(?:{_UNQUOTED})*")
_UNQUOTED_WORDS = re.compile(rf"(?:{_UNQUOTED}|\s(?!{_NAME}=))*")
_MISLEADING_START = re.compile(rf"=\s+{_NAME}=|\s+==|==\s|\s*=\s*[{texts.CURLY_QUOTES}]")  # as in `A= B=1` or `A == 1`

# What is not plain text in a value.
_REFERENCE = (
    rf"\$(?P<name>{_NAME})|"
    rf"""\$\{{(?P<braced>{_NAME})(?:(?P<operator>:?-)(?P<default>[^{{}}"'\\\n]*))?\}}|"""
    r"(?P<other>\$[({]?|`)"
)
_OUTSIDE_QUOTES = re.compile(
    rf"""'(?P<single>[^']*)'|"(?P<double>{_IN_DOUBLE_QUOTES})"|\\(?P<escaped>.)|"""
    rf"(?P<home>(?<![^:])~[\w-]*(?![^/:]))|{_REFERENCE}"
)
_INSIDE_DOUBLE_QUOTES = re.compile(rf"""\\(?P<escaped>[\\"$`\n])|(?P<disputed>\\[abfnrtv'])|{_REFERENCE}""")

_PLAIN_TEXT = "single quotes for plain text."


class Assignment(NamedTuple):
    """One variable of a file. `source` is its value as a shell's word, unless `fault` says why that is unknown."""

    name: str
    line: int
    source: str = ""
    fault: str = ""


class _NoValue(Exception):
    """Why a value cannot be worked out, as the rest of a sentence that starts with the variable's name."""


class _Inherited(_NoValue):
    """The fault of a variable that a value refers to."""

    @classmethod
    def of(cls, reason: _NoValue, line: int) -> _NoValue:
        """Return the fault for whatever refers to the variable that failed on this line."""
        return reason if isinstance(reason, cls) else cls(f"depends on line {line}, whose variable {reason}")


def read(file: str, text: str, problems: list[Problem], is_knob: Callable[[str], bool]) -> list[Statement]:
    """Return the statements that set a knob. A fault in another variable counts only if a knob refers to it."""
    version = re.search(rf"(?m)^{VERSION_COMMENT} ([0-9]{{1,9}})\b", text)
    if version:
        texts.refuse_newer(file, text.count("\n", 0, version.start()) + 1, version[1])
    found = list(scan(file, text, problems))
    if not any(is_knob(each.name) for each in found):
        return []
    known: dict[str, str | _NoValue] = {}
    statements = []
    size = 0
    for name, line, source, fault in found:
        try:
            if fault:
                raise _NoValue(fault)
            known[name] = value = _expand(source, _OUTSIDE_QUOTES, known)
        except _NoValue as reason:
            known[name] = _Inherited.of(reason, line)
            if is_knob(name):
                problems.append(Problem(file, line, f"{name} {reason}"))
                texts.give_up_if_hopeless(file, problems)
            continue
        size += len(value)
        if size > 4 * texts.MAX_BYTES:
            raise FileError(Problem(file, line, "its `$` references expand past the limit of 4 MiB. Use fewer."))
        if is_knob(name):
            statements.append(Statement((name,), value, line))
    return statements


def scan(file: str, text: str, problems: list[Problem]) -> Iterator[Assignment]:
    """Yield each variable that the text sets or may set. A line that is about no variable is added to `problems`."""
    line = 1
    start = end = count = 0
    while True:
        match = _LINE.search(text, end)
        if match is None:
            return
        line += text.count("\n", start, match.start())
        start, end = match.span()
        head = _ASSIGNMENT.match(text, match.start(1))
        if head:
            found, end = _assignments(text, head, line, end)
        else:
            found = _other_line(file, _without_comment(match[1]), line, problems)
        count += len(found) or 1
        if count > texts.MAX_STATEMENTS:
            raise texts.too_many(file, line)
        yield from found


def _assignments(text: str, head: re.Match[str], line: int, line_end: int) -> tuple[list[Assignment], int]:
    """Return what the statement that starts with `head` sets, and where it ends: a quoted value may span lines."""
    name = head["name"]
    rest = texts.uncurl(text[head.end() : line_end])
    if text.startswith(('"', "'"), head.end()):
        line_end = _end_of(_REST_OF_LINE, text, _end_of(_WORD_EXTENT, text, head.end()))
        rest = text[head.end() : line_end]
    try:
        source = _quoted_value(rest) if rest.startswith(('"', "'")) else _unquoted_value(head, rest)
    except _NoValue as reason:
        withdrawn = " ".join(re.findall(r"\bunset\s([\w\s-]*)", rest)).split()
        others = sorted({*re.findall(rf"(?<![\w-])({_NAME})[+:]?=", rest), *withdrawn} - {name})
        buried = "stands inside another variable's statement. Give each variable a line of its own."
        found = [Assignment(name, line, fault=str(reason)), *(Assignment(each, line, fault=buried) for each in others)]
        return found, line_end
    return [Assignment(name, line, source, texts.NOT_UTF8 if texts.is_undecoded(source) else "")], line_end


def _other_line(file: str, content: str, line: int, problems: list[Problem]) -> list[Assignment]:
    """Return the variables that a line which is no assignment leaves in doubt."""
    if _CHANGES_NO_VALUE.fullmatch(content):
        return []
    if _ABOUT_A_VARIABLE.match(content):
        fault = "lacks an equals sign right after its name, or has a word before it. Write NAME=VALUE."
        if content.startswith("unset"):
            fault = "is withdrawn by `unset`, which a settings file cannot do. Delete the line."
        names = dict.fromkeys(re.findall(rf"(?<![\w${{/-]){_NAME}", content))
        return [Assignment(name, line, fault=fault) for name in names]
    if re.fullmatch(r"\[[\w.-]+\]", content):
        message = "a [table] belongs in TOML. Give the file a name ending in .toml."
    else:
        message = (
            "expected NAME=VALUE or a `# comment`. Only such lines, JSON and TOML (in a file named *.toml) are read, "
            "and no command is run: let a shell `source` a script."
        )
    problems.append(Problem(file, line, message))
    texts.give_up_if_hopeless(file, problems)
    return []


def _without_comment(text: str) -> str:
    return re.split(r"\s#", text, maxsplit=1)[0].rstrip()


def _end_of(pattern: re.Pattern[str], text: str, start: int) -> int:
    """Return where the pattern's match at `start` ends, or `start` if it does not match."""
    match = pattern.match(text, start)
    return match.end() if match else start


def _quoted_value(rest: str) -> str:
    """Return the word at the start of `rest`, whose pieces join as in a shell."""
    end = _end_of(_WORD_EXTENT, rest, 0)
    if not (_QUOTED_WORD.fullmatch(rest, 0, end) and _AFTER_QUOTED_WORD.fullmatch(rest, end)):
        raise _NoValue("has a quote that is not closed, or text after the closing one. Put one pair around the value.")
    return rest[:end]


def _unquoted_value(head: re.Match[str], rest: str) -> str:
    """Return the value as a shell's word. It may hold spaces only where a shell would assign nothing at all."""
    value = _without_comment(head["equals"] + rest)[len(head["equals"]) :]
    if len(value) > MAX_VALUE:
        raise _NoValue(f"is longer than the limit of {MAX_VALUE} characters. Shorten it.")
    if _is_json(value):
        return quote(value)
    if "`" in value or "$(" in value:
        raise _refusal("$(")
    shape = re.sub(r"\$\{[^{}]*\}", "x", value)
    has_braces = head["export"] and re.search(r"\{[^{}]*(,|\.\.)[^{}]*\}", shape)
    is_misleading = has_braces or re.match(r"~[+-](/|$)", value) or _MISLEADING_START.match(head["equals"] + value)
    form = _UNQUOTED_WORD if head["export"] else _UNQUOTED_WORDS
    if is_misleading or not form.fullmatch(shape):
        raise _NoValue(
            "has a value that a shell would split or change, at a space, quote, backslash or one of ;&|<>(). "
            "Put the value in quotes, and each variable on a line of its own."
        )
    return value


def _is_json(value: str) -> bool:
    """Whether `value` is a JSON list or object with nothing to expand. Its quotes are then a part of the value."""
    try:
        return "$" not in value and isinstance(json.loads(value), list | dict)
    except (ValueError, RecursionError):
        return False


def _expand(source: str, special: re.Pattern[str], known: dict[str, str | _NoValue]) -> str:
    """Work out the quotes, escapes and references that the pattern `special` finds."""
    size = len(source)

    def replace(token: re.Match[str]) -> str:
        nonlocal size
        text = _meaning(token, known)
        size += len(text) - len(token[0])
        if size > MAX_VALUE:
            raise _NoValue(f"expands past the limit of {MAX_VALUE} characters. Shorten it.")
        return text

    return special.sub(replace, source)


def _meaning(token: re.Match[str], known: dict[str, str | _NoValue]) -> str:
    """Return the text that one quoted piece, escape or reference stands for."""
    match token.lastgroup:
        case "single":
            return token["single"]
        case "double":
            return _expand(token["double"], _INSIDE_DOUBLE_QUOTES, known)
        case "escaped":
            return token["escaped"].strip("\n")
        case "home":
            if token[0] == "~" and "HOME" in known:
                return _expand("$HOME", token.re, known)
            return os.path.expanduser(token[0])
        case "disputed" | "other":
            raise _refusal(token[0])
    name = token["name"] or token["braced"]
    value = known.get(name, getenv(name))
    if isinstance(value, _NoValue):
        raise _Inherited(*value.args)
    if token["operator"] and (value is None or (not value and token["operator"] == ":-")):
        return _expand(token["default"], token.re, known)
    if value is None:  # The name is left out: in a password with a dollar sign it would be a part of the secret.
        raise _NoValue(f"has a $NAME that is not set. Write ${{NAME:-default}}, or {_PLAIN_TEXT}")
    return value


def _refusal(token: str) -> _NoValue:
    """Build the error for a piece of shell syntax that is not read."""
    if token in ("$(", "`"):
        return _NoValue(f"uses $(...) or backticks, and no command is run. Write the result, or {_PLAIN_TEXT}")
    if token.startswith("$"):
        return _NoValue(
            "has a `$` that is none of $NAME, ${NAME}, ${NAME:-default} and ${NAME-default}. A default holds no quote, "
            f"and no ${{...}} stands inside another. Write one of these, or {_PLAIN_TEXT}"
        )
    return _NoValue(f"has an escape such as \\n, which a shell does not read. Write the character, or {_PLAIN_TEXT}")


def quote(text: str) -> str:
    """Return the text as a value that a shell and `read` both take back unchanged."""
    if re.fullmatch(r"[\w@%+=:,./-]*", text, re.ASCII):
        return text
    if "'" not in text:
        return f"'{text}'"
    return '"' + re.sub(r'([\\"$`])', r"\\\1", text) + '"'
