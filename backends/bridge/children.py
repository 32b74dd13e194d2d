"""Carries `install()` into child processes, through a `.pth` file and a `sitecustomize` on their path."""

from __future__ import annotations

import os
import sys

from knobs.backends import start_dir
from knobs.core import environ

VARIABLE = "KNOBS_INSTALL"
FOLDER = os.path.join(os.path.dirname(__file__), "startup")


def _other_paths() -> list[str]:
    """Return the entries of PYTHONPATH without our own startup folder."""
    paths = environ.getenv("PYTHONPATH")
    return [path for path in paths.split(os.pathsep) if path != FOLDER] if paths else []


def variables() -> dict[str, str]:
    """Return the variables with which a Python process installs knobs when it imports Triton."""
    return {VARIABLE: "1", "PYTHONPATH": os.pathsep.join([FOLDER, *_other_paths()])}


def include() -> None:
    """Make child processes install knobs, by changing this process's environment and `sys.path`."""
    for name, text in variables().items():
        environ.setenv(name, text)
    start_dir.keep()
    if FOLDER not in sys.path:
        sys.path.insert(1, FOLDER)  # Inductor makes its workers' PYTHONPATH from `sys.path`.


def exclude() -> None:
    """Stop child processes from installing knobs.

    This ignores `propagate_env`, which may have been true at `install()`, or in the process that started this one.
    """
    environ.put(VARIABLE.encode(), None)
    start_dir.forget()
    if FOLDER in (environ.getenv("PYTHONPATH") or "").split(os.pathsep):
        environ.put(b"PYTHONPATH", os.fsencode(os.pathsep.join(_other_paths())) or None)
    if FOLDER in sys.path:
        sys.path.remove(FOLDER)
