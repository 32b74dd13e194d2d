"""Finds the settings file for the command line."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator

from knobs.core.errors import warn
from knobs.sources import text

_ROOT = 0


def nearest(*, pass_over: bool = False) -> str | None:
    """Find the first `knobs.toml`, or `pyproject.toml` with a `[tool.knobs]` table, from the working folder upward.

    A file that cannot be trusted raises `FileError`, or with `pass_over` gives a warning.
    """
    try:
        folder = os.getcwd()
    except OSError:
        return None
    while True:
        for path in _candidates(folder):
            doubt = _doubt(path)
            if doubt is None:
                return path
            if not pass_over:
                raise text.FileError(text.Problem(path, 0, f"is not read, because {doubt} Or pass --no-file."))
            warn(f"{path} is not read, because {doubt}")
        if folder == os.path.dirname(folder):
            return None
        folder = os.path.dirname(folder)


def _candidates(folder: str) -> Iterator[str]:
    """Yield a folder's settings files: `knobs.toml`, and then a `pyproject.toml` that has our table."""
    own = os.path.join(folder, "knobs.toml")
    project = os.path.join(folder, "pyproject.toml")
    if os.path.lexists(own):
        yield own
    if os.path.isfile(project) and _has_our_table(project):
        yield project


def _has_our_table(path: str) -> bool:
    """Return whether a `pyproject.toml` has `[tool.knobs]`, even a faulty one."""
    from knobs.sources import toml

    problems: list[text.Problem] = []
    try:
        return bool(toml.read(path, text.read_text(path), problems, toml.PYPROJECT_TABLE) or problems)
    except text.FileError as error:
        # Unreadable, it may be any project's; a fault with a line was found inside our table.
        return bool(error.problems[0].line)


def _doubt(path: str) -> str | None:
    """Return why a file cannot be trusted and what to do, or `None`.

    A settings file can name a compiler, so its writer can run programs.
    """
    if not os.path.isfile(path):  # A link may be broken, and Docker mounts a missing file as a folder.
        return "it is no file, and leads to none. Replace or remove it."
    target = os.stat(path)
    if not {os.lstat(path).st_uid, target.st_uid} <= {os.geteuid(), _ROOT}:
        return "another user owns it, and a settings file can run code. To trust it, pass --file."
    if target.st_mode & stat.S_IWOTH:
        return "every user may write to it, and a settings file can run code. Run `chmod o-w` on it."
    return None
