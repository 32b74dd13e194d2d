"""What the builder raises, and the packages that its errors name."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence

from knobs.core.errors import KnobError


class BuildError(KnobError):
    """A module could not be built. `command` and `output` are the compiler's, and empty if it never ran."""

    def __init__(self, message: str, command: Sequence[str] = (), output: str = "") -> None:
        super().__init__(message)
        self.command = tuple(command)
        self.output = output


class NoCompiler(BuildError):
    """This machine has no compiler, and none was asked for."""


class LoadError(KnobError, ImportError):
    """A module was built, but cannot be loaded."""


_PYTHON = f"python{sys.version_info.major}.{sys.version_info.minor}"
_INSTALLERS = {
    "apt": "apt install",
    "dnf": "dnf install",
    "zypper": "zypper install",
    "apk": "apk add",
    "pacman": "pacman -S",
}
_PACKAGES = {
    "c": ("gcc libc6-dev", "gcc", "gcc", "gcc musl-dev", "gcc"),
    "c++": ("g++", "gcc-c++", "gcc-c++", "g++", "gcc"),
    "python": (f"{_PYTHON}-dev", f"{_PYTHON}-devel", f"{_PYTHON.replace('.', '')}-devel", "python3-dev", "python"),
}
_CONDA = {"c": "conda-forge::c-compiler", "c++": "conda-forge::cxx-compiler", "python": "--force-reinstall python"}


def install_hint(part: str) -> str:
    """Return the commands that install `part` here: "c", "c++" or "python" (its headers)."""
    commands = {
        tool: f"`{verb} {name}`" for (tool, verb), name in zip(_INSTALLERS.items(), _PACKAGES[part], strict=True)
    }
    present = [tool for tool in commands if os.path.exists(f"/usr/bin/{tool}") or os.path.exists(f"/sbin/{tool}")]
    hints = [commands[tool] for tool in present[:1] or ("apt", "dnf")]
    if os.path.isdir(os.path.join(sys.base_prefix, "conda-meta")):
        hints.insert(0, f"`conda install {_CONDA[part]}`")
    return " or ".join(hints)
