"""The results of Inductor's own tuner: a kernel's best configuration, and the timings of a list of candidates."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from knobs.backends.cache.entry import Entry
from knobs.backends.cache.local import counters
from knobs.backends.cache.local.inventory import ANY_TARGET
from knobs.backends.inductor import entries
from knobs.backends.inductor.misses import Missed, ingredients, notes
from knobs.backends.timeline import spans
from knobs.backends.why.ingredients import Ingredients

_FILE = "result.json"


def _made_of(kernel: str, target: str) -> Ingredients:
    """Return the ingredients by which `knobs why` lists a tuning of this kernel."""
    return ingredients(f"tuning:{kernel}", "", system={"target": target})


_CONFIG_NOTES = notes(_made_of("config", ANY_TARGET))  # A worker stores these too, and must not ask for the device.


def _get(address: entries.Address) -> bytes | None:
    """Return a stored result's bytes from any tier, and count the hit; or else `None`."""
    entry, tier, _ = entries.get(address)
    if entry is None:
        return None
    entries.count("hit", tier, entry.seconds)
    return entry.files.get(_FILE)


def best_config(name: str, in_inductors_folder: Callable[[], bytes | None], may_copy: bool) -> bytes | None:
    """Return a kernel's best configuration from our cache, or else from Inductor's folder.

    `name` is that of Inductor's file, a hash of the kernel's source, which describes the device, and of torch.
    """
    address = entries.Address.of("config", name)
    data = _get(address)
    if data is not None:
        return data
    data = in_inductors_folder()
    if data and may_copy:
        with suppress(ValueError):
            json.loads(data)
            entries.put(Entry(*address, {_FILE: data}, _CONFIG_NOTES), made_here=False)
    return data


def save_best_config(name: str, data: bytes) -> None:
    """Store a kernel's best configuration, unless the stored one differs only in its time."""
    address = entries.Address.of("config", name)
    entry = entries.get(address).entry
    if entry is None or _choice(entry.files.get(_FILE, b"{}")) != _choice(data):
        entries.put(Entry(*address, {_FILE: data}, _CONFIG_NOTES))


def _choice(data: bytes) -> dict[str, Any]:
    """Return a stored best configuration without its time."""
    return {**json.loads(data), "time_taken_ms": None}


@contextmanager
def benchmarking(kernel: str, target: str, address: entries.Address | None = None) -> Iterator[None]:
    """Report and time the real benchmark in the block. Raises if `autotuning.on_miss` says so."""
    missed = Missed(address or entries.Address.of("timings", kernel), "not tuned", _made_of(kernel, target))
    missed.report_tuning()
    start = time.monotonic()
    with counters.timing("seconds tuning"), spans.span(spans.TUNE, kernel):
        yield
    missed.end(time.monotonic() - start)


class Timings:
    """The stored timings of `candidates`, which maps a stable name to each. `parts` say what they ran on."""

    def __init__(self, kernel: str, target: str, candidates: Mapping[str, Any], *parts: object) -> None:
        self._candidates, self._made_of = candidates, _made_of(kernel, target)
        self.address = entries.Address.of("timings", sorted(candidates), target, *parts)
        self._since = time.monotonic()

    def get(self) -> dict[Any, float] | None:
        """Return the stored time of each candidate, and count the hit; or `None` if no tier has them."""
        data = _get(self.address)
        if data is None:
            return None
        stored = json.loads(data)
        return {candidate: stored[name] for name, candidate in self._candidates.items()}

    def put(self, timings: Mapping[Any, float], *, made_here: bool = True) -> None:
        """Store the timings, unless one is missing or every candidate failed: the cause of that may pass."""
        stored = {name: float(timings[each]) for name, each in self._candidates.items() if each in timings}
        if len(stored) == len(self._candidates) and min(stored.values(), default=float("inf")) < float("inf"):
            files, seconds = {_FILE: json.dumps(stored).encode()}, time.monotonic() - self._since
            entries.put(Entry(*self.address, files, notes(self._made_of), seconds), made_here=made_here)
