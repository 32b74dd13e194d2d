"""Gets the C half of the short path: from the cache, or from a process that builds it and may outlive the job."""

from __future__ import annotations

import atexit
import sys
import time
from pathlib import Path
from types import ModuleType

from knobs.backends.build import loader, store
from knobs.backends.build.errors import BuildError
from knobs.backends.build.request import Request, make_request
from knobs.namespaces import build, cache

_NATIVE = Path(__file__).resolve().parent / "native"


def _request() -> Request:
    """Return the request that builds the C module."""
    source = (_NATIVE / "module.c").read_text(encoding="utf-8")
    return make_request("knobs_launch", [_NATIVE], (), (), ["-O2"], "c", source=source).with_run_path()


def cached() -> ModuleType | None:
    """Return the C module if a folder of the cache has it. This waits for nothing."""
    built = store.find(_request())
    return None if built is None else loader.load(built)


def here() -> ModuleType:
    """Return the C module, built in this thread if need be."""
    return loader.load(store.get_or_build(_request()))


def can_be_elsewhere() -> bool:
    """Return whether another process can build the module. It would lack the program's builder or cache manager."""
    return build.impl is None and cache.manager_class is None


class Elsewhere:
    """A build in another process. In this one it would wait for a busy launch loop to let go of the interpreter."""

    def __init__(self) -> None:
        from knobs.backends import python_child
        from knobs.backends.workers import sending

        self._result, self._said = python_child.scratch_file(), python_child.scratch_file()
        code, result = f"from {__name__} import main; main()", [self._result.fileno()]
        self._process = python_child.start(
            code, result, variables=sending.variables(), output=self._said, descriptors=result
        )
        self._next_look = 0.0
        atexit.register(self.leave)

    def has_ended(self) -> bool:
        """Return whether the build has ended. This is quick enough for a launch."""
        now = time.monotonic()
        if now < self._next_look:
            return False
        self._next_look = now + 0.02
        return self._process.poll() is not None

    def module(self) -> ModuleType:
        """Return the module, once the build has ended. Raises `BuildError` if that failed."""
        self._result.seek(0)
        self._said.seek(0)
        data, said = self._result.read(), self._said.read().decode(errors="replace")
        self.leave()
        if not data:
            raise BuildError(said.strip() or "The process that builds it was ended.")
        return cached() or loader.load(store.uncached("knobs_launch", data))

    def leave(self) -> None:
        """Stop waiting for the build, and let its process finish alone."""
        self._process.returncode = self._process.returncode or 0
        self._result.close()
        self._said.close()


def main() -> None:
    """Build the module, as the other process. The cache may be read-only, so also write it to the parent's file."""
    try:
        data = store.get_or_build(_request()).data
    except BuildError as error:
        sys.exit(str(error))
    with open(int(sys.argv[1]), "wb") as result:
        result.write(data)
