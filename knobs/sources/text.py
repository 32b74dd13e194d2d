"""What all formats share: bytes to text, the limits, and the types of a statement and a problem."""

from __future__ import annotations

import json
import re
from typing import Any, NamedTuple

from knobs.backends.disk import formats
from knobs.core.errors import KnobValueError
from knobs.core.printable import printable

FORMAT_VERSION = 1
MAX_BYTES = 1 << 20
MAX_DEPTH = 16
MAX_STATEMENTS = 5000
MAX_ITEMS = 50_000  # statements and items of lists together, also other tools' in a pyproject.toml
MAX_PROBLEMS = 100
NOT_UTF8 = "has bytes that are not UTF-8, and their encoding cannot be told. Save the file as UTF-8."
CURLY_QUOTES = "\u2018\u2019\u201c\u201d\u201e"

# What a shell would replace, in the source of a TOML or JSON value. Neither format does.
# The linker's own names stay text, and so does a `$` amid small letters, as in a password.
REFERENCE = re.compile(r"""\$[{(]|\$(?!(ORIGIN|LIB|PLATFORM)\b)[A-Z_][A-Z\d_]+\b|(?<![^"'])(`|\$[a-z])""")
NOT_EXPANDED = (
    "holds $NAME, ${NAME}, $(...) or backticks, which TOML and JSON do not expand. Set the knob by its variable or in "
    "a .env file, and write ~ for $HOME. For plain text, write $ as \\u0024 and ` as \\u0060, between double quotes."
)


class Statement(NamedTuple):
    """One `key = value` of a file, before anyone has asked which knob it means."""

    path: tuple[str | int, ...]
    value: Any
    line: int


class Spelt:
    """A number whose `str` is its spelling in the file, which a text knob must keep: version `8.10` is not `8.1`."""

    text: str

    def __str__(self) -> str:
        return self.text


class SpeltFloat(Spelt, float):
    def __init__(self, text: str) -> None:
        self.text = text


class SpeltInt(Spelt, int):
    def __new__(cls, text: str) -> SpeltInt:
        self = int.__new__(cls, text, 0)
        self.text = text
        return self


class Problem(NamedTuple):
    """Something wrong in a file. `line` is 0 for the file as a whole."""

    file: str
    line: int
    message: str

    def __str__(self) -> str:
        location = f"{self.file}:{self.line}" if self.line else self.file
        return printable(f"{location}: {self.message}", keep="")


class FileError(KnobValueError):
    """A settings file was refused, for all of these problems."""

    def __init__(self, *problems: Problem) -> None:
        self.problems = sorted(set(problems))
        super().__init__(*self.problems)

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return str(self.problems[0])
        return "\n  ".join([f"{len(self.problems)} problems, so nothing was loaded:", *map(str, self.problems)])


def give_up_if_hopeless(file: str, problems: list[Problem]) -> None:
    """Raise once a file has too many problems. Each suggestion of a name takes time, and nobody reads thousands."""
    if len(problems) >= MAX_PROBLEMS:
        raise FileError(Problem(file, 0, f"was read only up to the limit of {MAX_PROBLEMS} faults."), *problems)


def too_deep(file: str, line: int) -> FileError:
    """Return the error for a file that is nested past `MAX_DEPTH`."""
    return FileError(Problem(file, line, f"nested deeper than the limit of {MAX_DEPTH} levels. Flatten it."))


def too_many(file: str, line: int) -> FileError:
    """Return the error for a file of more than `MAX_STATEMENTS` statements."""
    return FileError(Problem(file, line, f"more than the limit of {MAX_STATEMENTS} statements. Split the file."))


def too_many_items(file: str, line: int) -> FileError:
    """Return the error for a file of more than `MAX_ITEMS` values."""
    return FileError(Problem(file, line, f"more than the limit of {MAX_ITEMS} values and items. Split the file."))


def refuse_newer(file: str, line: int, version: str) -> None:
    """Raise `FileError` if `version` is that of a later release's format."""
    if version.isdecimal() and formats.is_newer(int(version), FORMAT_VERSION):
        raise FileError(Problem(file, line, formats.refusal("the file", version, FORMAT_VERSION) + "."))


def read_text(file: str) -> str:
    """Return the text of a file in any Unicode encoding, with `\\n` line ends.

    Bytes of a legacy encoding come back as surrogates: they are harmless in a comment, and refused in a value.
    """
    try:
        with open(file, "rb") as stream:
            data = stream.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise FileError(Problem(file, 0, f"cannot be read ({cause}). Check the path.")) from None
    if len(data) > MAX_BYTES:
        raise FileError(Problem(file, 0, "larger than the limit of 1 MiB. Is it the settings file that you meant?"))
    try:
        text = data.decode(json.detect_encoding(data), "surrogateescape")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise FileError(Problem(file, 0, "not a text file, or a damaged one. Save it as UTF-8."))
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    return re.sub(r"(?m)^\ufeff+", "", text)  # files joined by `cat` have a mark at each seam


def is_undecoded(text: str) -> bool:
    """Whether the text holds bytes that were not UTF-8, and so could mean several things."""
    return re.search("[\ud800-\udfff]", text) is not None


def uncurl(value: str) -> str:
    """Straighten the quotes that a word processor put around a value."""
    value = re.sub(r"\A[\u201c\u201d\u201e]([^\u201c\u201d]*)[\u201c\u201d]", r'"\1"', value)
    return re.sub(r"\A[\u2018\u2019]([^\u2018\u2019]*)[\u2018\u2019]", r"'\1'", value)
