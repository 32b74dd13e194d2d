"""Knobs that name a file which goes into a compile. Its content enters the key, wherever the file lies."""

from __future__ import annotations

import os

from knobs.core import untried
from knobs.core.errors import Invalid, KnobError, warn_once
from knobs.core.lean import TYPE_CHECKING
from knobs.core.paths import as_path, env_opt_path, env_path_list, path_base
from knobs.core.slots import slot_of
from knobs.namespaces import release

if TYPE_CHECKING:
    from typing import Any

    from typing_extensions import Unpack

    from knobs.core.declaration import Options
    from knobs.namespaces.tools import NvidiaTool


def content(path: str) -> str:
    """Return a digest of the file or folder at `path`. `hashlib` is imported only when this is needed."""
    from knobs.core.digests import content_digest

    return content_digest(path)


def _is_same_file(one: str, other: str) -> bool:
    return one == other or os.path.realpath(one) == os.path.realpath(other)


class env_input(env_opt_path):
    """A file whose content enters the key. `bundled` is the file of Triton's that is used while the knob is unset."""

    def __init__(self, key: str, bundled: str | None = None, **options: Unpack[Options]) -> None:
        super().__init__(key, **options)
        self.bundled = bundled

    def key_text(self, val: Any, holder: Any) -> str | None:
        if val is None or (self.bundled and _is_same_file(val, release.bundled(self.bundled))):
            return None
        return content(val)


class env_inputs(env_path_list):
    """A list of files whose contents enter the key."""

    def key_text(self, val: Any, holder: Any) -> str | None:
        return ",".join(map(content, val)) or None

    def to_env(self, val: Any) -> tuple[str]:
        return (":".join(val),)  # the one form that Triton's C++ reads


class env_nvidia_tool(path_base["str | os.PathLike[str] | NvidiaTool", "NvidiaTool"]):
    """One of NVIDIA's programs: set as a path, read as an `NvidiaTool`. The default is the one that Triton bundles.

    `follows` names another tool knob of the namespace: once that is set, it is this one's default too.
    """

    kind = "tool"
    stable = False  # the file may be replaced

    def __init__(self, binary: str, *, follows: str | None = None, **options: Unpack[Options]) -> None:
        options["runs_code"] = True
        super().__init__(f"TRITON_{binary.upper().replace('-', '_')}_PATH", self._inherited, **options)
        self.binary = binary
        self.follows = follows
        self.key_varies = follows is not None

    @property
    def default_path(self) -> str:
        """The path of the tool that Triton bundles."""
        return release.bundled(f"backends/nvidia/bin/{self.binary}")

    def _inherited(self, holder: Any) -> str:
        """Return the default path: the tool that `follows` names if that is set, or else the bundled tool."""
        if self.follows is not None and holder is not None:
            leader = getattr(type(holder), self.follows)
            source = slot_of(holder, leader).top()
            chosen = None if source.origin == "default" else leader.chosen(source.setting())
            if chosen is not None or not release.has(self.releases):
                return str(chosen or leader.default_path)
        return self.default_path

    def _probe(self, path: str) -> NvidiaTool:
        """Run the program at `path` with `--version`, and return it. Raises `Invalid` unless it is this tool."""
        from knobs.namespaces.tools import probe

        return probe(path, self.binary.partition("-")[0])[0]

    def _checked_path(self, path: str) -> str:
        """Return the tool's absolute path, after running it unless it must not be tried. Raises `Invalid`."""
        from knobs.namespaces.tools import executable

        return executable(path) if untried.includes(path) else self._probe(path).path

    def chosen(self, path: str) -> str | None:
        """Return the checked path of a tool; `None` for the bundled tool, and with a warning for a broken one."""
        if _is_same_file(path, self.default_path):
            return None
        try:
            return self._checked_path(path)
        except Invalid as error:
            warn_once(
                (self.key, path),
                f"{self.key}={path!r} {error.cause}, so Triton's own {self.binary} is used instead. {error.fix}",
            )
            return None

    def check(self, val: Any) -> str:
        path = as_path(val.path if hasattr(val, "version") else val)
        return path if path == self.default_path else self._checked_path(path)

    def transform(self, val: Any) -> NvidiaTool:
        """Return the tool, or with a warning the bundled one if it is broken. Raises `KnobError` if neither works."""
        path = self.chosen(val) or self.default_path
        if path != self.default_path and untried.includes(path):
            untried.warn(path)
            path = self.default_path
        try:
            return self._probe(path)
        except Invalid as error:
            why = f"{path} {error.cause}" if release.folder() else "Triton is not installed"
            raise KnobError(f"Cannot find {self.binary}: {why}. Set {self.key} to its path.") from None

    def key_text(self, val: Any, holder: Any) -> str | None:
        chosen = self.chosen(val)
        return content(chosen) if chosen else None
