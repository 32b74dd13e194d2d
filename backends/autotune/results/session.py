"""The results that this process holds, and the picks in its kernels' memory that follow from them."""

from __future__ import annotations

import weakref
from collections.abc import MutableMapping
from typing import Any, NamedTuple

from knobs.backends.adapters import triton
from knobs.backends.autotune import picks
from knobs.backends.autotune.results import former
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

from_presets: Results = {}
"""The picks that presets gave. `sync` passes them on, and nothing saves them."""

given_presets: Results = {}
"""Those that `sync` brought. They beat this rank's own results, so that the ranks agree."""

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
        _hold(pick.address, result)


def _hold(address: Address, result: Result) -> None:
    """Put a result into `known` or into `from_presets`, and take it out of the other."""
    holder, other = (from_presets, known) if result.preset else (known, from_presets)
    holder[address] = result
    other.pop(address, None)


def impose(results: Results) -> None:
    """Make `results` the answer from now on, also for kernels that have already picked."""
    for address, result in results.items():
        holder, other = (given_presets, given) if result.preset else (given, given_presets)
        holder[address] = result
        other.pop(address, None)
        _hold(address, result)
    has_former = any(address.kernel.has_former_source for address in results)
    for reference in _picks.keyrefs():
        tuner = reference()
        if tuner is not None:
            for address, memory, key, configs in list(_picks[tuner].values()):
                found = results.get(address)
                function = triton.function_of(tuner)
                if found is None and has_former and function is not None:
                    found = former.find(address, former.addresses(address, function, key, configs), results.get)
                if found is not None and key in memory:
                    _hold(address, found)
                    picks.keep(memory, key, configs[found.winner], checked=bool(found.check))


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
    for holder in (known, given, from_presets, given_presets, agreed, persistent, unwritable, _picks):
        holder.clear()
