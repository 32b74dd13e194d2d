"""The results that this process holds, and the picks in its kernels' memory that follow from them."""

from __future__ import annotations

import weakref
from collections.abc import MutableMapping
from typing import Any, NamedTuple

from knobs.backends.adapters import triton
from knobs.backends.autotune import picks
from knobs.backends.autotune.results.model import Address, Configuration, Kernel, Result, Results


class Pick(NamedTuple):
    """The item of a kernel's `cache` that a result fills."""

    address: Address
    memory: MutableMapping[Any, Any]
    key: tuple[Any, ...]
    configs: list[triton.Config]
    """In the order of the address's candidates."""


known: Results = {}
"""All that was tuned, reused, loaded or received: what `save` and `sync` pass on."""

given: Results = {}
"""What `load` and `sync` brought. It answers a kernel whether or not `autotuning.cache` is on."""

agreed: dict[tuple[Kernel, str], Configuration] = {}
"""By kernel and key, the configuration for which the last `sync` gave all ranks one result."""

persistent: set[Address] = set()
"""The addresses for which the store was asked."""

unwritable: dict[str, str] = {}
"""By kernel, why a result of it cannot leave this process."""

_picks: weakref.WeakKeyDictionary[triton.Autotuner, dict[object, Pick]] = weakref.WeakKeyDictionary()


def picked(tuner: triton.Autotuner, pick: Pick, result: Result | None) -> None:
    """Note a kernel's pick. `result` is `None` for a guess, or if every candidate failed."""
    _picks.setdefault(tuner, {})[id(pick.memory), pick.key] = pick
    if result is not None:
        known[pick.address] = result


def impose(results: Results) -> None:
    """Make `results` the answer from now on, also for kernels that have already picked."""
    given.update(results)
    known.update(results)
    for reference in _picks.keyrefs():
        tuner = reference()
        if tuner is not None:
            for address, memory, key, configs in list(_picks[tuner].values()):
                if address in results and key in memory:
                    picks.keep(memory, key, configs[results[address].winner], checked=bool(results[address].check))


def unwritable_message() -> str:
    """Return why some results cannot leave this process, or an empty text if all can."""
    return " ".join(unwritable.copy().values())


def forget_picks() -> None:
    """Take from the kernels what tuning has picked for them, and drop the results that this process holds."""
    for made in list(_picks.values()):
        for _, memory, key, _ in list(made.values()):
            memory.pop(key, None)
            getattr(memory, "guesses", {}).pop(key, None)
    forget()


def forget() -> None:
    """Start again as a new process would. Kernels keep their picks."""
    for holder in (known, given, agreed, persistent, unwritable, _picks):
        holder.clear()
