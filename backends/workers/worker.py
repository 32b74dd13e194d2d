"""One compile in a worker. It stores nothing: the files go back to the parent, which knows their key."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import pickle
import sys
import traceback
import warnings
from typing import Any, NamedTuple

from knobs.backends.kernels import compiling
from knobs.backends.workers.absent_device import AbsentDevice
from knobs.backends.workers.rebuilding import Functions, as_recorded
from knobs.backends.workers.values import Irreproducible, decode, resolve
from knobs.core import blocks, environ, transfer
from knobs.core.errors import KnobWarning


class Request(NamedTuple):
    variables: dict[str, str]
    folder: str
    definition: str
    """As JSON, like `call`."""
    call: str
    source_hash: str
    key: str
    """It compiles only if its own key is this."""


class Reply(NamedTuple):
    key: str = ""
    files: dict[str, bytes] | None = None
    metadata: bytes = b""
    """Pickled, as `compilation.listener` gets it."""
    times: tuple[Any, ...] = ()
    warnings: tuple[tuple[str, type[Warning], str, int], ...] = ()
    error: bytes = b""
    """Triton's, pickled."""
    refusal: str = ""
    """Why the kernel did not come out here as it is in the parent."""


class _Done(BaseException):
    def __init__(self, reply: Reply) -> None:
        self.reply = reply


class _Collector:
    """Stands for the cache."""

    def __init__(self, request: Request) -> None:
        self._request, self._files = request, dict[str, bytes]()
        self.key = ""

    def manager(self, call: compiling.Compile, manager: Any) -> _Collector:
        self._call, self.key = call, call.hash
        return self

    def get_group(self, filename: str) -> None:
        if self.key != self._request.key:
            raise _Done(Reply(self.key, refusal="a worker finds another key for it"))

    def put(self, data: Any, filename: str, binary: bool = True) -> str:
        self._files[filename] = data if isinstance(data, bytes) else str(data).encode()
        return filename

    def get_file(self, filename: str) -> str:
        raise Irreproducible("the compile reads its own files back from the cache")

    def put_group(self, filename: str, group: dict[str, str]) -> None:
        if self._call.outdated:
            raise Irreproducible("a tool changed during the compile")

    def finish(self, *, metadata: dict[str, Any], times: Any, **_: object) -> None:
        spans = (times.ir_initialization, times.lowering_stages, times.store_results)
        raise _Done(Reply(self.key, files=self._files, metadata=pickle.dumps(metadata), times=spans))


def compile(request: Request) -> Reply:
    collector = _Collector(request)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            _take_over(request)
            _compile(request, collector)
            reply = Reply(refusal="Triton called no listener")
        except _Done as done:
            reply = done.reply
        except Irreproducible as error:
            reply = Reply(refusal=str(error))
        except Exception as error:
            reply = Reply(refusal=f"{type(error).__name__} in a worker: {error}")
            if collector.key:
                reply = reply._replace(key=collector.key, error=_pickled(error))
    tritons = [each for each in caught if not issubclass(each.category, KnobWarning | ResourceWarning)]
    return reply._replace(warnings=tuple((str(w.message), w.category, w.filename, w.lineno) for w in tritons))


def _take_over(request: Request) -> None:
    os.chdir(request.folder)
    if (present := environ.snapshot()) != request.variables:
        transfer.take_over(dict.fromkeys(present) | request.variables, lambda _: False)


def _compile(request: Request, collector: _Collector) -> None:
    import triton

    call = json.loads(request.call)
    functions = _functions(request.definition)
    given = {name: decode(data, functions) for name, data in call["values"].items()}
    target = sys.modules["triton.backends.compiler"].GPUTarget(*call["target"])
    if target.backend != "cpu":  # A kernel may ask the driver for its target.
        triton.runtime.driver.set_active(AbsentDevice(target))
    kernel = functions(0)
    kernel._repr = lambda _: call["name"]
    source = resolve(call["class"])(kernel, given["signature"], given["constants"], given["attrs"])
    if source.hash() != request.source_hash:
        raise Irreproducible([*functions.gaps, "its source, or a value that it reads, differs in a worker"][0])
    with compiling.interposing(source, collector.manager), blocks.scope({"compilation.listener": collector.finish}):
        triton.compile(source, target=target, options=given["options"])


@functools.lru_cache(1)
def _functions(definition: str) -> Functions:
    return as_recorded(json.loads(definition))


def _pickled(error: BaseException) -> bytes:
    """With its cause, which pickle leaves out, and where a compile error has its point."""
    chain = []
    cause: BaseException | None = error
    while cause is not None:
        plain = RuntimeError("".join(traceback.format_exception_only(cause)).strip())
        chain.append(plain)
        with contextlib.suppress(Exception):
            chain[-1] = pickle.loads(pickle.dumps(cause))
        cause = cause.__cause__
    return pickle.dumps(chain)
