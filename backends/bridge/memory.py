"""Keeps each `@triton.jit` function's compiled kernels apart by the knobs that they were compiled with.

Triton holds them in `device_caches`, which would hide every later change. Here that attribute gives the set for the
present conditions, so a kernel compiled before a scope is there again after it.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections import defaultdict
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from knobs.backends.bridge.conditions import C_COMPILER, Conditions
from knobs.backends.bridge.patching import Patches, Unverified
from knobs.core import state
from knobs.core.errors import KnobError
from knobs.core.slots import Slot
from knobs.namespaces import cache

_local_writes = state.local_writes.get
_also_in_identity = (cache._slot("dump_dir"), cache._slot("override_dir"), cache._slot("home_dir"), *C_COMPILER)

# The identity of the process-wide conditions, or None while it is not known. Finding it is too slow for a launch.
_identity: str | None = None
_era = object()  # replaced whenever that may have changed
_before_attach: str | None = None
# The identity under which the launch that is about to compile took its options from the knobs.
_options_under: ContextVar[str | None] = ContextVar("knobs.options_under", default=None)


def apply(patches: Patches) -> None:
    global _before_attach
    function = sys.modules["triton.runtime.jit"].JITFunction
    if not hasattr(function, "create_binder"):
        raise Unverified("JITFunction keeps no device_caches")
    with contextlib.suppress(KnobError):
        _before_attach = Conditions().identity
    patches.set(function, "device_caches", property(_read, _write), new=True)
    if hasattr(function, "_pack_args"):
        patches.wrap(function, "_pack_args", _dated)
    patches.observe(_forget, lambda slot: slot.in_key or slot.knob.recompiles or slot in _also_in_identity)


def _dated(stock: Callable[..., Any]) -> Callable[..., Any]:
    def pack_args(*args: Any, **kwargs: Any) -> Any:
        _options_under.set(present_identity())
        return stock(*args, **kwargs)

    return pack_args


def _forget(_: Slot | None = None) -> None:
    global _identity, _era
    _era = object()
    _identity = None


def present_identity() -> str:
    """The identity of this thread's conditions, as last found. Quick enough for a launch."""
    global _identity
    era, local = _era, _local_writes()
    if local is not None:
        if local.memo is None or local.memo[0] is not era:
            local.memo = (era, Conditions().identity)
        return local.memo[1]  # type: ignore[no-any-return]
    _identity = identity = _identity or Conditions().identity
    if era is not _era:  # another thread wrote meanwhile
        _identity = None
    return identity


def compiled(kernel: Any, conditions: Conditions) -> None:
    """Mark a kernel with its conditions. A compile is also where a direct change to the environment comes to light."""
    mixed = _options_under.get() not in (None, conditions.identity)  # another thread wrote in between
    _options_under.set(None)
    kernel._knobs_identity = None if mixed else conditions.identity
    local = _local_writes()
    if conditions.identity != (_identity if local is None else local.memo and local.memo[1]):
        _forget()


class _Kernels(dict[Any, Any]):
    """The kernels of one function, device and identity. One that was compiled under other conditions is not kept."""

    identity: str | None = None

    def __setitem__(self, key: Any, kernel: Any) -> None:
        try:  # `getattr` would wait for an asynchronous compile, and `vars` would slow the kernel's every launch.
            identity = object.__getattribute__(kernel, "_knobs_identity")
        except AttributeError:
            identity = self.identity
        if self.identity in (None, identity):
            super().__setitem__(key, kernel)
        else:
            self.pop(key, None)
            vars(self).setdefault("strays", []).append(kernel)  # freeing one would unload it, perhaps while it runs


def _entry(stock: tuple[Any, ...], identity: str) -> tuple[Any, ...]:
    kernels = _Kernels(stock[0])
    kernels.identity = identity
    return (kernels, *stock[1:])


def _bind(function: Any, identity: str) -> tuple[Any, ...]:
    return _entry(function.create_binder(), identity)


class _Devices(defaultdict[Any, Any]):
    """One identity's `device_caches`. A program clears that after it has edited the source, so all must go."""

    def clear(self) -> None:
        bind: Any = self.default_factory
        for devices in (self, *bind.args[0]._knobs_memory.values()):
            dict.clear(devices)


def _devices(function: Any, identity: str, stock: dict[Any, Any]) -> dict[Any, Any]:
    entries = {device: _entry(entry, identity) for device, entry in stock.items()}
    return _Devices(functools.partial(_bind, function, identity), entries)


def _read(function: Any) -> Any:
    try:
        return function._knobs_memory[_identity if _local_writes() is None else present_identity()]
    except (AttributeError, KeyError):
        pass
    attributes, identity = vars(function), present_identity()
    if "_knobs_memory" not in attributes:  # It was made before we attached.
        earlier = attributes.get("device_caches")
        kept = {_before_attach: _devices(function, _before_attach, earlier)} if earlier and _before_attach else {}
        attributes.setdefault("_knobs_memory", kept)
    return attributes["_knobs_memory"].setdefault(identity, _devices(function, identity, {}))


def _write(function: Any, stock: dict[Any, Any]) -> None:
    attributes = vars(function)
    attributes["device_caches"] = stock  # for a process without us that unpickles the function
    attributes["_knobs_memory"] = {(now := present_identity()): _devices(function, now, stock)} if stock else {}
