"""Which Triton is installed, found without importing it."""

from __future__ import annotations

import os
import sys

KNOWN = ((3, 4), (3, 5), (3, 6), (3, 7), (3, 8), (3, 9))

_found: tuple[str, str, tuple[int, int]] | None = None
_answers: dict[tuple[str, tuple[int, int]], bool] = {}


def _find() -> tuple[str, str, tuple[int, int]] | None:
    """Return Triton's folder, its version as text, and its major and minor version; `None` without Triton."""
    global _found
    origin = getattr(sys.modules.get("triton"), "__file__", None)
    if _found is not None and (origin is None or origin.startswith(_found[0])):
        return _found
    try:
        if origin is None:
            from importlib.util import find_spec

            origin = getattr(find_spec("triton"), "origin", None)
        with open(origin or "", encoding="utf-8") as file:
            line = next(line for line in file if line.startswith("__version__"))
        text = line.partition("=")[2].strip().strip("'\"")
        major, minor = text.split(".")[:2]
        _found = (os.path.dirname(file.name), text, (int(major), int(minor)))
    except (OSError, ImportError, ValueError, StopIteration):
        return None
    return _found


def folder() -> str | None:
    """Return the folder of the `triton` package."""
    found = _find()
    return found[0] if found else None


def full_version() -> str | None:
    """Return Triton's version, such as "3.7.1"."""
    found = _find()
    return found[1] if found else None


def version() -> tuple[int, int] | None:
    """Return Triton's major and minor version, such as (3, 7); `None` without Triton."""
    found = _find()
    return found[2] if found else None


def bundled(*parts: str) -> str:
    """Return the path of a file that comes with Triton."""
    return "/".join((folder() or "triton", *parts))


def includes(releases: str, release: tuple[int, int]) -> bool:
    """Whether `release` is among `releases`, written "3.5", "3.4-3.5" or "3.6+"."""
    bounds = [tuple(map(int, bound.split("."))) for bound in releases.rstrip("+").split("-")]
    return bounds[0] <= release and (releases.endswith("+") or release <= bounds[-1])


def has(releases: str | None) -> bool:
    """Whether the installed Triton is among `releases`. Without Triton, the newest known release stands in."""
    if releases is None or releases == "3.4+":
        return True
    question = (releases, version() or KNOWN[-1])
    if question not in _answers:
        _answers[question] = includes(*question)
    return _answers[question]


def in_words(releases: str) -> str:
    """Return "3.6+" as "3.6 and later", and "3.4-3.5" as "3.4 to 3.5"."""
    return releases.replace("+", " and later").replace("-", " to ")
