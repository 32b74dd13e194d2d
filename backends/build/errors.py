"""What the builder raises."""

from __future__ import annotations

from collections.abc import Sequence

from knobs.core.errors import KnobError


class BuildError(KnobError):
    """A module could not be built. `command` and `output` are the compiler's, and empty if it never ran."""

    def __init__(self, message: str, command: Sequence[str] = (), output: str = "") -> None:
        super().__init__(message)
        self.command = tuple(command)
        self.output = output


class LoadError(KnobError, ImportError):
    """A module was built, but cannot be loaded."""
