"""Starts another Python that can import all that this one can."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import IO

_PROGRAM = """
import sys
sys.path[:] = sys.stdin.buffer.read().decode("utf-8", "surrogateescape").split("\\0")
sys.stdin.close()
{}
"""


def start(
    code: str, variables: Mapping[str, str], output: IO[bytes], descriptors: Sequence[int] = ()
) -> subprocess.Popen[bytes]:
    """Run `code` with this environment, in a session of its own, since Ctrl-C is for the program. Raises `OSError`.

    The child's `sys.argv[1:]` are the numbers of the `descriptors` that it inherits.
    """
    if not sys.executable or getattr(sys, "frozen", False):
        raise OSError("this program has no Python of its own to start")
    with scratch_file() as path:  # A command line has a limit, which a build system's `sys.path` may pass.
        path.write("\0".join(search_path()).encode("utf-8", "surrogateescape"))
        path.seek(0)
        return subprocess.Popen(
            [sys.executable, "-u", "-c", _PROGRAM.format(code), *map(str, descriptors)],
            env=variables,
            stdin=path,
            stdout=output,
            stderr=output,
            pass_fds=descriptors,
            start_new_session=True,
        )


def scratch_file() -> IO[bytes]:
    """An empty file in memory, for a child to read or write."""
    return open(os.memfd_create("knobs"), "r+b", buffering=0)


def search_path() -> list[str]:
    """`sys.path`, but the program's own folders go last, so that a file there cannot hide one of Python's modules."""
    own = _absolute(["", os.path.dirname(str(sys.argv[0])) if getattr(sys, "argv", None) else ""])
    return sorted(_absolute([*sys.path, ""]), key=own.__contains__)


def _absolute(entries: list[str]) -> list[str]:
    """Less those that Python's import passes over too: no text, no possible path, or under a folder that is gone."""
    found = []
    for entry in entries:
        with contextlib.suppress(OSError, UnicodeError):
            if isinstance(entry, str) and b"\0" not in os.fsencode(entry):
                found.append(os.path.abspath(entry))
    return found
