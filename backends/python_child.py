"""The one way to start another Python. The child can import all that this process can."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import IO

from knobs.core.secret_store import memory_file

# A command line has a limit, which a build system's `sys.path` may pass. So that comes in a file.
_PROGRAM = """
import sys
with open(int(sys.argv.pop(1)), "rb") as file:
    sys.path[:] = file.read().decode("utf-8", "surrogateescape").split("\\0")
{}
"""
_DETACH = '[ -x "$0" ] || exit 1; "$0" "$@" &'
_DETACH_SECONDS = 5.0


def start(
    code: str,
    arguments: Sequence[object] = (),
    *,
    variables: Mapping[str, str],
    output: IO[bytes] | None = None,
    descriptors: Sequence[int] = (),
    is_bare: bool = False,
    is_detached: bool = False,
) -> subprocess.Popen[bytes]:
    """Start a Python that runs `code`, with `arguments` as its `sys.argv[1:]`. Raises `OSError`.

    It has a session of its own, since Ctrl-C is for the program. One that `is_bare` skips `site`, and so starts sooner.
    One that `is_detached` is nobody's child to wait for: the returned process is a shell that has already ended.
    """
    if not sys.executable or getattr(sys, "frozen", False):
        raise OSError("this program has no Python of its own to start")
    with scratch_file() as path:
        path.write("\0".join(search_path()).encode("utf-8", "surrogateescape"))
        path.seek(0)
        flags = ["-u", "-I", "-S"] if is_bare else ["-u"]
        command = [sys.executable, *flags, "-c", _PROGRAM.format(code), *map(str, (path.fileno(), *arguments))]
        process = subprocess.Popen(
            ["/bin/sh", "-c", _DETACH, *command] if is_detached else command,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=output or subprocess.DEVNULL,
            stderr=output or subprocess.DEVNULL,
            pass_fds=[path.fileno(), *descriptors],
            start_new_session=True,
        )
    if is_detached and _wait(process, _DETACH_SECONDS) != 0:
        raise OSError(f"{sys.executable} cannot be started")
    return process


def run(
    code: str, arguments: Sequence[object] = (), *, variables: Mapping[str, str], timeout: float, is_bare: bool = False
) -> tuple[int | None, str]:
    """Run `code` as `start` does, and return its exit status, which is `None` after `timeout`, and its output."""
    with scratch_file() as output:
        status = _wait(start(code, arguments, variables=variables, output=output, is_bare=is_bare), timeout)
        output.seek(0)
        return status, output.read().decode(errors="replace")


def _wait(process: subprocess.Popen[bytes], timeout: float) -> int | None:
    """Return the process's exit status. After `timeout`, kill it and return None."""
    try:
        return process.wait(timeout)
    except subprocess.TimeoutExpired:
        return None
    finally:
        process.kill()
        process.wait()


def scratch_file() -> IO[bytes]:
    """Return an empty file in memory, for a child to read or write."""
    return open(memory_file("knobs"), "r+b", buffering=0)


def search_path() -> list[str]:
    """Return `sys.path` for a child. The program's own folders go last, so that no file there hides one of Python's."""
    own = _absolute(["", os.path.dirname(str(sys.argv[0])) if getattr(sys, "argv", None) else ""])
    ours = os.path.dirname(sys.modules["knobs"].__path__[0])  # which an editable install leaves out
    return sorted(_absolute([*sys.path, ours, ""]), key=own.__contains__)


def _absolute(entries: list[str]) -> list[str]:
    """Return the entries as absolute paths, without those that Python's import passes over too."""
    found = []
    for entry in entries:
        with contextlib.suppress(OSError, UnicodeError):
            if isinstance(entry, str) and b"\0" not in os.fsencode(entry):
                found.append(os.path.abspath(entry))
    return found
