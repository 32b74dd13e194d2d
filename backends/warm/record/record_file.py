"""The record file: JSON lines, to which any number of processes add at once.

After the header, a line is a `definition` (a kernel's functions, under an id) or a `variant` (a call of one).
"""

from __future__ import annotations

import codecs
import json
import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any

from knobs.backends.disk import formats, locks
from knobs.core.errors import KnobError
from knobs.namespaces import cache

FORMAT, VERSION = "knobs-record", 2
"""Version 2 adds the front end's digest or output to a variant. A file may have lines of both."""
MAX_LINE = 8 << 20
MAX_LINES = 1_000_000
MAX_SIZE = 1 << 30
_DAMAGED_LINES = 1000
_LONGEST_WAIT = 1.0

Line = dict[str, Any]

_FIELDS: dict[str, dict[str, type]] = {
    "definition": {"definition": str, "triton": str, "roots": list, "functions": list},
    "variant": {"variant": str, "of": str, "target": str, "knobs": dict, "options": dict},
}


def _header() -> bytes:
    return json.dumps({"format": FORMAT, "version": VERSION}).encode()


def _too_much(path: str, what: str) -> KnobError:
    """Return the error for a file that is past one of the limits."""
    return KnobError(f"{path} has {what}, so it is no record. Record again.")


def _lines(file: IO[bytes], path: str) -> Iterator[bytes]:
    """Yield a file's lines without byte order marks and spaces around them. Raises `KnobError` past a limit."""
    if os.fstat(file.fileno()).st_size > MAX_SIZE:
        raise _too_much(path, f"more than {MAX_SIZE >> 30} GiB")
    for _ in range(MAX_LINES + 1):
        line = file.readline(MAX_LINE + 1)
        if not line:
            return
        if len(line) > MAX_LINE:
            raise _too_much(path, f"a line of more than {MAX_LINE >> 20} MiB")
        yield line.removeprefix(codecs.BOM_UTF8).strip()
    raise _too_much(path, f"more than {MAX_LINES} lines")


def _parse(line: bytes) -> Line | None:
    """Return the JSON object in a line, or `None` if it holds none."""
    with suppress(ValueError, RecursionError):
        data = json.loads(line.decode())
        if isinstance(data, dict):
            return data
    return None


def _check_header(data: Line | None, path: str) -> None:
    """Raise `KnobError` unless this is the header of a record that this release can read."""
    version = data.get("version") if data and data.get("format") == FORMAT else None
    if formats.is_newer(version, VERSION):
        raise KnobError(f"{formats.refusal(path, version, VERSION)}, or record to another file.")
    if version not in (1, VERSION):
        raise KnobError(
            f"{path} is not a record of kernels: it does not begin with {_header().decode()} in UTF-8. "
            "Name a file that `knobs run --record` wrote, or a new one to record to."
        )


def _open(path: str, flags: int, mode: str) -> IO[bytes]:
    """Open a record. Raises `KnobError` if that fails, or if it is no regular file."""
    try:
        fd = os.open(path, flags | os.O_NONBLOCK, 0o666)
    except OSError as error:
        raise KnobError(f"Cannot open the record {path}: {error.strerror}. Check the path.") from None
    if not stat.S_ISREG(os.fstat(fd).st_mode):
        os.close(fd)
        raise KnobError(f"The record {path} is not a regular file. Name one that is.")
    return open(fd, mode)


def read(path: str) -> Iterator[tuple[int, Line | None]]:
    """Yield each definition and variant with its line number; `None` for a line that is neither."""
    started, damage = False, 0
    with _open(path, os.O_RDONLY, "rb") as file:
        for number, line in enumerate(_lines(file, path), 1):
            if not line:
                continue
            data = _parse(line)
            if not started or (data and "format" in data):  # Records may be joined with `cat`.
                _check_header(data, path)
                started = True
                continue
            fields = next((fields for kind, fields in _FIELDS.items() if data and kind in data), None)
            whole = data and fields and all(isinstance(data.get(name), kind) for name, kind in fields.items())
            damage += 0 if whole else max(len(line), MAX_LINE // _DAMAGED_LINES)
            if damage > MAX_LINE:
                raise _too_much(path, f"more than {_DAMAGED_LINES} damaged lines, or {MAX_LINE >> 20} MiB of them")
            yield number, data if whole else None
    if not started:
        _check_header(None, path)


class Writer:
    """Adds the lines that the file does not have yet. Each is written at once, so a killed job loses none."""

    def __init__(self, path: str) -> None:
        self.path = os.path.abspath(path)
        self._known: set[int] = set()
        self._inode = self._read_to = 0
        self._patience = min(_LONGEST_WAIT, cache.lock_timeout)

    def add(self, *lines: Line) -> None:
        """Append those of the lines that the file lacks, under its lock.

        A new file gets its header first. Raises `KnobError` if a line is too long, or the file is no record.
        """
        encoded = [json.dumps(line).encode() for line in lines]
        if any(len(line) >= MAX_LINE for line in encoded):
            raise KnobError(f"its description takes more than {MAX_LINE >> 20} MiB")
        # Without the lock, a line may be written twice, which does no harm.
        flags = os.O_RDWR | os.O_CREAT | os.O_APPEND
        with _open(self.path, flags, "ab+") as file, locks.holding(file.fileno(), self._patience) as in_time:
            self._patience = min(_LONGEST_WAIT, cache.lock_timeout) if in_time else 0  # the holder may be stopped
            self._catch_up(file)
            new = [line for line in (_header(), *encoded) if hash(line) not in self._known]
            if new and self._read_to and os.pread(file.fileno(), 1, self._read_to - 1) != b"\n":
                new.insert(0, b"")
            file.write(b"".join(line + b"\n" for line in new))
            file.flush()

    def _catch_up(self, file: IO[bytes]) -> None:
        """Read the lines that others have added since the last write."""
        status = os.fstat(file.fileno())
        if status.st_ino != self._inode or status.st_size < self._read_to:
            self._known.clear()
            self._inode, self._read_to = status.st_ino, 0
        file.seek(self._read_to)
        for line in filter(None, _lines(file, self.path)):
            if not self._known:
                _check_header(_parse(line), self.path)
            self._known.add(hash(line))
        self._read_to = file.tell()


def start(path: str, variables: dict[str, str]) -> dict[str, str]:
    """Check or begin a record, and return the environment of a program that is to add to it.

    Inductor's graph caches answer without asking Triton, which would hide their kernels, so they are turned off.
    """
    writer = Writer(os.path.expanduser(path))
    writer.add()
    uncached = {"TORCHINDUCTOR_FX_GRAPH_CACHE": "0", "TORCHINDUCTOR_AUTOGRAD_CACHE": "0"}
    return uncached | variables | {"KNOBS_CACHE_RECORD": writer.path}
