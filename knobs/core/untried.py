"""The tools and classes that a settings file names, if nobody has asked to run that file's code.

Checking such a value would start the tool or import the class. It is taken by its name alone, and does not take effect.
"""

from __future__ import annotations

from knobs.core.errors import warn_once

_files: dict[str, str] = {}  # by a tool's path or a class's name, the file that names it
_loading: list[str] = []


class loading:
    """A block in which each tool and class that is checked counts as named by `file`, until `forget`."""

    def __init__(self, file: str) -> None:
        self._file = file

    def __enter__(self) -> None:
        _loading.append(self._file)

    def __exit__(self, *_: object) -> None:
        _loading.pop()


def forget() -> None:
    """Let every tool and class be tried again."""
    _files.clear()


def includes(name: str) -> bool:
    """Whether this tool or class must not be tried. Within `loading`, asking is what marks it so."""
    if _loading:
        _files.setdefault(name, _loading[-1])
    return name in _files


def message(subject: str, file: str) -> str:
    """Return the sentence which says that `subject` is not tried, and how to allow it."""
    return f"{subject} is not tried, since this command runs no code of a file that it found. Add --file {file}."


def warn(name: str) -> None:
    """Say that a tool or class is needed, and that the default is used in its place."""
    warn_once(("untried", name), message(name, _files[name]))
