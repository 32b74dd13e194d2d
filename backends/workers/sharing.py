"""Lets the candidates of one tuning that have the same TTGIR share the stages that follow it.

The first to get there compiles on. Each other waits for it, and then gets an entry of its own: its own files up to the
TTGIR, the first one's files after that, and metadata with its own key and options.
"""

from __future__ import annotations

import json
import pickle
import threading
from collections.abc import Callable
from typing import Any

from knobs.backends.workers.messages import Reply, Request

MAY_DIFFER = "num_stages"
"""The one option in which they may differ, provided that the later stages were seen not to read it."""

_POLL_SECONDS = 0.02


class SharedCompile:
    """The later stages that one candidate runs for all that have its TTGIR."""

    def __init__(self, owner: object) -> None:
        self.owner = owner
        self._reply: Reply | None = None
        self._ended = threading.Event()

    def end(self, reply: Reply | None) -> None:
        """Give the owner's outcome to those that wait."""
        self._reply = reply
        self._ended.set()

    def complete(self, request: Request, begun: Reply, check: Callable[[], None]) -> Reply | None:
        """Wait for the owner, and return `begun` with the rest filled in; `None` if the owner's work does not serve."""
        while not self._ended.wait(_POLL_SECONDS):
            check()
        reply = self._reply
        if reply is None or reply.files is None or not reply.may_be_shared or MAY_DIFFER not in (request.options or {}):
            return None
        own: dict[str, Any] = {"hash": request.key, MAY_DIFFER: (request.options or {})[MAY_DIFFER]}
        files = reply.files | begun.early_files
        for name in files:
            if name.endswith(".json"):
                files[name] = json.dumps(json.loads(files[name]) | own).encode()
        first, stages, last = reply.times
        ran = {name.rpartition(".")[2] for name in begun.early_files}
        times = (first, [(stage, time if stage in ran else 0) for stage, time in stages], last)
        metadata = pickle.dumps(pickle.loads(reply.metadata) | own)
        return begun._replace(files=files, metadata=metadata, times=times)


class SharedCompiles:
    """The shared compiles of one tuning."""

    def __init__(self) -> None:
        self._by_input: dict[str, SharedCompile] = {}

    def join(self, candidate: object, request: Request, ttgir_digest: str) -> SharedCompile:
        """Return the compile of all that this request has in common with others. The first to ask is its owner."""
        options = {name: value for name, value in (request.options or {}).items() if name != MAY_DIFFER}
        if options.get("ir_override"):  # The metadata so far comes from IR that the digest may not stand for.
            return SharedCompile(candidate)
        inputs = repr((ttgir_digest, options, request.target, request.own_knobs, request.folder, request.variables))
        return self._by_input.setdefault(inputs, SharedCompile(candidate))
