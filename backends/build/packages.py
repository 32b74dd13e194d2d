"""The command that installs a missing part of the toolchain on this system."""

from __future__ import annotations

import os
import sys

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
    """How to install `part`: "c", "c++" or "python" (its headers)."""
    commands = {
        tool: f"`{verb} {name}`" for (tool, verb), name in zip(_INSTALLERS.items(), _PACKAGES[part], strict=True)
    }
    present = [tool for tool in commands if os.path.exists(f"/usr/bin/{tool}") or os.path.exists(f"/sbin/{tool}")]
    hints = [commands[tool] for tool in present[:1] or ("apt", "dnf")]
    if os.path.isdir(os.path.join(sys.base_prefix, "conda-meta")):
        hints.insert(0, f"`conda install {_CONDA[part]}`")
    return " or ".join(hints)
