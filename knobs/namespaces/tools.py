"""Asks one of NVIDIA's programs what it is, once for each state of its file."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import shutil
import signal
import subprocess
from dataclasses import dataclass

from knobs.core.digests import stamp
from knobs.core.errors import Invalid
from knobs.core.transfer import environment_without_secrets
from knobs.namespaces import release

TIME_LIMIT = 5.0  # seconds for `--version`
BUNDLED_TIME_LIMIT = 60.0  # Triton's own tools have no fallback, and may be slow to come from a network file system.
_FAMILY = ("ptxas", "cuobjdump", "nvdisasm", "nvcc", "nvlink", "fatbinary")

_answers: dict[str, tuple[tuple[int, ...], tuple[str, str] | Invalid]] = {}


@dataclass(frozen=True)
class NvidiaTool:
    """A program of the CUDA toolkit, and its release, such as "12.8"."""

    path: str
    version: str

    @staticmethod
    def from_path(path: str | os.PathLike[str]) -> NvidiaTool | None:
        """Return the tool at `path`, or `None` if no working tool is there."""
        try:
            return probe(os.fspath(path))[0]
        except Invalid:
            return None


NvidiaTool.from_path.cache_clear = _answers.clear  # type: ignore[attr-defined]  # Triton's has it, and programs call it


def _ask(path: str) -> tuple[str, str] | Invalid:
    """Run a tool with `--version`, and return its standard output and error.

    A lasting failure is returned, so that it is remembered. A failure that may pass is raised.
    """
    pipe = subprocess.PIPE
    is_bundled = path.startswith(release.bundled(""))
    limit = BUNDLED_TIME_LIMIT if is_bundled else TIME_LIMIT
    try:
        process = subprocess.Popen(
            [path, "--version"],
            stdin=subprocess.DEVNULL,
            stdout=pipe,
            stderr=pipe,
            env=environment_without_secrets(),
            start_new_session=True,
        )
    except OSError as error:  # Raised, so that it is not remembered: a lack of memory or processes may pass.
        raise Invalid(f"cannot be run: {error.strerror}", "Name an executable file.") from None
    with process:
        try:
            out, err = (text.decode(errors="replace") for text in process.communicate(timeout=limit))
        except BaseException as error:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            if not isinstance(error, subprocess.TimeoutExpired):
                raise
            silence = Invalid(f"did not answer --version within {limit:g} s", "Check that it runs in a shell.")
            if is_bundled:
                raise silence from None  # so that the next compile asks again
            return silence
    if process.returncode:
        return Invalid(f"failed on --version with status {process.returncode}", "Check that it runs in a shell.")
    return out, err


def _located(path: str) -> str:
    """Return a program's absolute path. A bare name is looked for on PATH."""
    return os.path.abspath(path if os.sep in path else shutil.which(path) or path)


def executable(path: str) -> str:
    """Return a program's absolute path, without starting it. Raises `Invalid` if there is none."""
    path = _located(path)
    if not (os.path.isfile(path) and os.access(path, os.X_OK)):
        cause = "cannot be run" if os.path.exists(path) else "does not exist"
        raise Invalid(cause, "Give the path of the CUDA toolkit's program.")
    return path


def probe(path: str, expected: str | None = None) -> tuple[NvidiaTool, str]:
    """Return the tool at `path` and its `--version` output. Raise `Invalid` unless it is a working `expected`."""
    if path not in _answers:
        path = _located(path)
    fix = f"Give the path of the CUDA toolkit's {expected or 'program'}."
    try:
        current = stamp(path)
    except (OSError, ValueError):
        raise Invalid("does not exist", fix) from None
    known = _answers.get(path)
    if known is None or known[0] != current:
        known = _answers[path] = (current, _ask(path))
    answer = known[1]
    if isinstance(answer, Invalid):
        raise Invalid(answer.cause, answer.fix)
    return _identify(path, answer, expected, fix)


@functools.lru_cache(64)
def _identify(path: str, answer: tuple[str, str], expected: str | None, fix: str) -> tuple[NvidiaTool, str]:
    """Read a tool's name and CUDA release from its `--version` output."""
    text = "".join(answer)
    found = re.search(r"release (\d+\.\d+)", text)
    if found is None:
        raise Invalid(f"is not {expected or 'a CUDA tool'}: its --version names no CUDA release", fix)
    speaker = text.lstrip().partition(":")[0]
    if expected and speaker in _FAMILY and speaker != expected:
        raise Invalid(f"is {speaker}, not {expected}", fix)
    return NvidiaTool(path, found[1]), answer[0]
