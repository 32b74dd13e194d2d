"""One compile in a worker, from the front end's output to a binary. The parent stores the files."""

from __future__ import annotations

import contextlib
import hashlib
import os
import pickle
import traceback
import warnings
from typing import Any

from knobs.backends.adapters import triton
from knobs.backends.kernels import compiling, front_end
from knobs.backends.workers import connection, sharing
from knobs.backends.workers.absent_device import AbsentDevice
from knobs.backends.workers.messages import Midway, Reply, Request
from knobs.core import blocks, environ, transfer
from knobs.core.errors import KnobWarning


class _Done(BaseException):
    """Ends the compile before Triton reads its files back, since they were never written."""

    def __init__(self, reply: Reply) -> None:
        self.reply = reply


class _Collector:
    """A cache manager that only collects a compile's files in memory."""

    def __init__(self, request: Request) -> None:
        self._key, self._limits = request.key, request.limits
        self._options_read_late: set[str] | None = None
        self._files: dict[str, bytes] = {}
        self.has_begun = False

    def manager(self, call: compiling.Compile, manager: Any) -> _Collector:
        """Keep the compile, and return this object in place of its cache manager."""
        self._call = call
        return self

    def get_group(self, filename: str) -> None:
        """Report a miss. End the compile if its key here is not the one that was asked for."""
        if self._call.hash != self._key:
            raise _Done(Reply(refusal="a worker finds another key for it"))
        self.has_begun = True

    def put(self, data: Any, filename: str, binary: bool = True) -> str:
        """Keep a file in memory. After the TTGIR, if there are limits, ask the caller whether to go on."""
        self._files[filename] = data if isinstance(data, bytes) else str(data).encode()
        if filename.endswith(".ttgir") and self._limits is not None:
            digest = hashlib.sha256(self._files[filename]).hexdigest()
            if not connection.ask_the_caller(Midway(digest, self._limits.measure(self._call, data))):
                raise _Done(Reply(refusal="it was stopped after its TTGIR", early_files=self._files))
            self._options_read_late = front_end.note_reads(self._call.src.options)
        return filename

    def get_file(self, filename: str) -> str:
        """End the compile with a refusal, since no file has been written."""
        raise _Done(Reply(refusal="the compile reads its own files back from the cache"))

    def put_group(self, filename: str, group: dict[str, str]) -> None:
        """Store nothing. End the compile with a refusal if a tool has changed meanwhile."""
        if self._call.outdated:
            raise _Done(Reply(refusal="a tool changed during the compile"))

    def finish(self, *, metadata: dict[str, Any], times: Any, **_: object) -> None:
        """End the compile with the collected files. This is its `compilation.listener`."""
        spans = (times.ir_initialization, times.lowering_stages, times.store_results)
        read = self._options_read_late
        may_be_shared = read is not None and read.isdisjoint([sharing.MAY_DIFFER, "__dict__", "hash"])
        raise _Done(Reply(self._files, pickle.dumps(metadata), spans, may_be_shared=may_be_shared))


def compile(request: Request) -> Reply:
    """Run the later stages for a request. This is the function that the pool calls in a worker."""
    collector = _Collector(request)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            _take_over(request)
            _compile(request, collector)
            reply = Reply(refusal="Triton called no listener")
        except _Done as done:
            reply = done.reply
        except Exception as error:
            reply = Reply(refusal=f"{type(error).__name__} in a worker: {error}")
            if collector.has_begun and not isinstance(error, front_end.Unreadable):
                reply = reply._replace(error=_pickled(error))
    tritons = [each for each in caught if not issubclass(each.category, KnobWarning | ResourceWarning)]
    return reply._replace(warnings=tuple((str(w.message), w.category, w.filename, w.lineno) for w in tritons))


def _take_over(request: Request) -> None:
    """Give this worker the requester's folder and environment."""
    os.chdir(request.folder)
    present = environ.snapshot()
    if present != request.variables:
        transfer.take_over(dict.fromkeys(present) | request.variables, lambda _: False)


def _compile(request: Request, collector: _Collector) -> None:
    """Call `triton.compile` for a request, with a driver for an absent GPU. The collector ends it by `_Done`."""
    if request.target.backend != "cpu":  # A stage may ask the driver for its target.
        triton.drivers().set_active(AbsentDevice(request.target))
    source = request.source if isinstance(request.source, str) else front_end.source_from(*request.source)
    setup = compiling.Setup(source, manager=collector.manager, own_knobs=request.own_knobs)
    with setup.applied(), blocks.scope({"compilation.listener": collector.finish}):
        triton.compiler().compile(source, target=request.target, options=request.options)


def _pickled(error: BaseException) -> bytes:
    """Pickle an error with its causes, which pickle alone would drop, though a compile error's point is there."""
    chain = []
    cause: BaseException | None = error
    while cause is not None:
        plain = RuntimeError("".join(traceback.format_exception_only(cause)).strip())
        chain.append(plain)
        with contextlib.suppress(Exception):
            chain[-1] = pickle.loads(pickle.dumps(cause))
        cause = cause.__cause__
    return pickle.dumps(chain)
