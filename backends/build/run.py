"""Runs the compiler, or the user's `build.impl`, once."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import signal
import subprocess
import tempfile
from collections.abc import Sequence

from knobs.backends.build import dependencies, impl, python
from knobs.backends.build.compilers import LANGUAGES, Compiler
from knobs.backends.build.errors import BuildError, install_hint
from knobs.backends.build.request import Request, library_flag
from knobs.backends.disk import files
from knobs.core.transfer import environment_without_secrets
from knobs.namespaces import build

_MAX_OUTPUT = 20_000


def compile_apart(request: Request, compiler: Compiler | None) -> tuple[bytes, list[str] | None, int]:
    """Build in a temporary folder. Return the shared object's bytes, the headers read, and when the build began."""
    try:
        scratch = tempfile.TemporaryDirectory(prefix="knobs-build-", ignore_cleanup_errors=True)
    except OSError as error:
        raise _no_scratch(error) from None
    with scratch as folder:
        copy = os.path.join(folder, request.name + LANGUAGES[request.language].suffixes[0])
        try:
            with open(copy, "wb") as file:
                file.write(request.source)
        except OSError as error:
            raise _no_scratch(error) from None
        started_ns = os.stat(copy).st_ctime_ns  # by the clock that stamps files, which lags the real one
        target, headers = compile_file(request, compiler, request.path or copy, folder)
        with open(target, "rb") as file:
            return file.read(), headers, started_ns


def _no_scratch(error: OSError) -> BuildError:
    """Return the error for a build that has no temporary folder."""
    return BuildError(f"There is no temporary folder to build in: {error}. Set TMPDIR to a writable folder with room.")


def compile_file(request: Request, compiler: Compiler | None, src: str, folder: str) -> tuple[str, list[str] | None]:
    """Build `src` into `folder`. Return the shared object, and the headers read if the compiler listed them."""
    if compiler is None:
        return impl.call(request, src, folder), None
    target = os.path.join(folder, request.name + python.SUFFIX)
    rule = os.path.join(folder, f".{request.name}.{os.urandom(4).hex()}.d")
    headers = python.find_headers()
    command = [
        *compiler.command,
        *("-O3", "-shared", "-fPIC", "-Wno-psabi", "-pipe", *LANGUAGES[request.language].flags),
        # Optimisation options among the compiler's own arguments must come after our -O3 to count.
        *(word for word in compiler.command[1:] if word.startswith(("-O", "-std="))),
        *(f"-I{path}" for path in (*request.search_dirs, folder, headers) if path),
        *(f"-L{path}" for path in request.library_dirs),
        *(src, "-o", target),
        *(flag for flag in (*request.flags, *compiler.flags) if flag != "-MMD"),  # it would shorten our list of headers
        *map(library_flag, request.libraries),
    ]
    with contextlib.suppress(FileNotFoundError):
        os.unlink(target)  # it may be loaded, and must not be written in place
    try:
        status, output = execute([*command, "-MD", "-MT", "module", "-MF", rule], compiler, build.timeout)
        if status != 0 or not os.path.isfile(target):
            raise _failure(request, command, status, output)
        return target, _headers(rule, src)
    finally:
        files.delete(rule)


def execute(command: Sequence[str], compiler: Compiler, timeout: float | None) -> tuple[int, str]:
    """Run `command` without a shell. Return its exit status and all that it printed.

    It gets no secret knob. Raises `BuildError` if it cannot be started, or is killed after `timeout`.
    """
    try:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**environment_without_secrets(), **dict(compiler.variables)},
            start_new_session=True,
        )
    except OSError as error:
        message = f"The compiler {command[0]} cannot be started: {error.strerror}. Set build.cc (CC) to one that runs."
        raise BuildError(message, command) from None
    with process:
        try:
            output = process.communicate(timeout=timeout or None)[0]
        except BaseException as error:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # the driver's children too: cc1, as, ld
            if isinstance(error, subprocess.TimeoutExpired):
                raise BuildError(
                    f"The compiler was stopped after {timeout:g} s, the limit in build.timeout. "
                    f"Raise KNOBS_BUILD_TIMEOUT, or set it to 0 for no limit.\n$ {shlex.join(command)}",
                    command,
                ) from None
            raise
    return process.returncode, output.decode(errors="replace")


def _headers(rule: str, src: str) -> list[str] | None:
    """Return the headers that the compiler listed in the file `rule`, or None if that list cannot be used."""
    paths = dependencies.read_rule(os.fsdecode(files.read_or_empty(rule)))
    # The list is of no use if it describes another source, or holds a name that make's syntax cannot carry.
    if src not in paths or not all(os.access(path, os.F_OK) for path in paths):
        return None
    return [path for path in paths if path != src]


def _failure(request: Request, command: list[str], status: int, output: str) -> BuildError:
    """Return the error for a compiler that failed, with any advice, its command and its output."""
    if status < 0:
        cause = f"the compiler was killed by signal {-status}"
    else:
        cause = f"the compiler exited with status {status}" if status else "the compiler wrote no file"
    shown = output.strip()
    if len(shown) > _MAX_OUTPUT:
        shown = f"{shown[: _MAX_OUTPUT // 2]}\n[...]\n{shown[-_MAX_OUTPUT // 2 :]}"
    lines = [f"Building {request.name} failed: {cause}.", _advice(request, output), f"$ {shlex.join(command)}", shown]
    return BuildError("\n".join(filter(None, lines)), command, output)


def _advice(request: Request, output: str) -> str:
    """Return the fix if the compiler's output shows that a package is missing, or else ""."""
    if re.search(r"error.*\bPython\.h\b(?!:\d)", output) and python.find_headers() is None:
        return str(python.missing_headers())
    if re.search(r"(cannot|unable to) find (library )?-l(cuda|:libcuda\.so\S*)(:|\s|$)", output):
        from knobs.backends.build.libcuda import INSTALL_DRIVER

        return f"The linker did not find libcuda. {INSTALL_DRIVER}"
    if re.search(
        r"\b(std(io|lib)|assert|limits)\.h'?(: No such| file not found)|cannot find crti\.o|'cc1(plus)?'", output
    ):
        return f"The compiler is incomplete. Install the rest with {install_hint(request.language)}."
    return ""
