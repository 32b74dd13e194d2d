"""Finds the settings file for the command line."""

from __future__ import annotations

import os
import stat

from knobs.core.errors import warn


def nearest() -> str | None:
    """The first `knobs.toml`, or `pyproject.toml` with a `[tool.knobs]` table, from the working folder upward."""
    try:
        folder = os.getcwd()
    except OSError:
        return None
    while True:
        for name in ("knobs.toml", "pyproject.toml"):
            path = os.path.join(folder, name)
            if os.path.isfile(path) and (name == "knobs.toml" or _has_our_table(path)) and _is_trusted(path):
                return path
        if folder == (folder := os.path.dirname(folder)):
            return None


def _has_our_table(path: str) -> bool:
    from knobs.sources import text, toml

    problems: list[text.Problem] = []
    try:
        return bool(toml.read(path, text.read_text(path), problems, toml.PYPROJECT_TABLE) or problems)
    except text.FileError as error:
        # Unreadable, it may be any project's; a fault with a line was found inside our table.
        return bool(error.problems[0].line)


def _is_trusted(path: str) -> bool:
    """A file can name a compiler, so whoever can write it can run programs as the user."""
    target = os.stat(path)
    if {os.lstat(path).st_uid, target.st_uid} != {os.geteuid()}:
        reason = "another user owns it"
    elif target.st_mode & stat.S_IWOTH:
        reason = "every user may write to it"
    else:
        return True
    warn(f"{path} is not read, because {reason} and a settings file can name a compiler. To trust it, pass --file.")
    return False
