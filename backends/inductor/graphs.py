"""The compiled graphs of Inductor and of AOTAutograd.

One key of theirs can have several variants, for different ranges of sizes, and only torch can say which fits. Each is
an entry of its own, numbered from 0, so a new one never has to be merged into what another tier has.
"""

from __future__ import annotations

import json
import operator
import time
from collections.abc import Iterator
from contextvars import ContextVar

from knobs.backends.cache.entry import Entry
from knobs.backends.cache.local import counters
from knobs.backends.cache.local.removals import ABSENT
from knobs.backends.inductor import entries
from knobs.backends.inductor.misses import Missed, notes
from knobs.backends.kernels import processor
from knobs.backends.kernels.identity import digest
from knobs.backends.why.ingredients import Ingredients

GRAPH, AUTOGRAD = "graph", "autograd"
MAX_VARIANTS = 32

_PICKLE, _NEEDS = "graph.pickle", "needs.json"
_HAS_CPP = b"async_compile.cpp"
_LOADS_FROM_INDUCTORS_FOLDER = b"CppWrapperCodeCache"

# AOTAutograd saves only after the backward. Its own work has ended when the next look-up begins.
_tracing: ContextVar[Lookup | None] = ContextVar("knobs.tracing", default=None)


def _needs(content: bytes) -> bytes:
    """Return, as JSON, the processor that a graph needs if it has C++.

    Inductor writes C++ for the vector width of this processor, and leaves that out of its key.
    """
    needs = {"processor": digest(processor.field("flags", "Features"))} if _HAS_CPP in content else {}
    return json.dumps(needs).encode()


def _clocks() -> tuple[float, float]:
    """Return the time, and how much of it is counted already, such as for the kernels of a graph."""
    stats = counters.stats()
    return time.monotonic(), stats.seconds_compiling + stats.seconds_tuning + stats.seconds_waiting


class Lookup:
    """One search for a graph, and the storing of what torch compiles after it."""

    def __init__(self, kind: str, key: str) -> None:
        self._kind, self._key = kind, key
        self._number = 0
        self._label, self._seconds = ABSENT, 0.0
        self._unfit: str | None = None
        self._since = _clocks()
        self._until: tuple[float, float] | None = None
        tracing = _tracing.get()
        if tracing is not None:
            tracing._until = self._since
        _tracing.set(self if kind == AUTOGRAD else None)
        self._missed: Missed | None = None

    @property
    def _address(self) -> entries.Address:
        """The address of the variant that is being tried, or that is to be stored next."""
        return entries.Address.of(self._kind, self._key, self._number)

    def variants(self) -> Iterator[bytes]:
        """Yield the stored graphs' checked pickles.

        If torch takes one and compiles anyway, the new graph replaces it.
        """
        for self._number in range(MAX_VARIANTS):
            entry, self._label, _ = entries.get(self._address)
            if entry is None:
                return
            content, self._seconds = entry.files.get(_PICKLE, b""), entry.seconds
            if entry.files.get(_NEEDS) == _needs(content):
                yield content
                self._unfit = "sizes"
            else:
                self._unfit = self._unfit or "processor"
        self._label = ABSENT

    def hit(self) -> None:
        """Count a hit for the variant that was yielded last."""
        entries.count("hit", self._label, self._seconds)

    def adopt(self, content: bytes, made_of: Ingredients | None) -> None:
        """Store a graph that Inductor's own cache had, and count a hit."""
        entries.count("hit", "local")
        self._put(content, made_of, 0.0, made_here=False)

    def missed(self, made_of: Ingredients) -> None:
        """Report a miss, which raises if `cache.on_miss` says so.

        For AOTAutograd the report waits for `made`, since it may never save this graph.
        """
        reason = self._unfit if self._unfit and self._label == ABSENT else self._label
        self._missed = Missed(self._address, reason, made_of)
        if self._kind == GRAPH:
            self._missed.report_compile()

    def made(self, content: bytes) -> None:
        """Store the graph that torch has compiled, and count its time."""
        seconds, counted = map(operator.sub, self._until or _clocks(), self._since)
        counters.add("seconds compiling", max(seconds - counted, 0))
        missed, self._missed = self._missed, None
        if missed and self._kind == AUTOGRAD:
            missed.report_compile()
        self._put(content, missed.made_of if missed else None, seconds)
        if missed:
            missed.end(seconds)

    def _put(self, content: bytes, made_of: Ingredients | None, seconds: float, made_here: bool = True) -> None:
        """Store a graph as the present variant, unless it loads code from Inductor's own folder."""
        if _LOADS_FROM_INDUCTORS_FOLDER not in content:
            files = {_PICKLE: content, _NEEDS: _needs(content)}
            entries.put(Entry(*self._address, files, notes(made_of), seconds), made_here=made_here)
            self._number = min(self._number + 1, MAX_VARIANTS - 1)
