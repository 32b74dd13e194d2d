"""Keeps each `@triton.jit` function's compiled kernels apart by the knobs that they were compiled with.

Triton holds them in `device_caches`, which would hide every later change. Here that attribute gives the set for the
present knobs, so a kernel compiled before a scope is there again after it.

An identity is a snapshot as text, which is quick to look up and can be pickled with its function.
"""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any

from knobs.backends.adapters import triton
from knobs.backends.bridge import status
from knobs.backends.bridge.patching import Group, Misfit
from knobs.backends.bridge.replacing import Changes, getter_of
from knobs.backends.kernels.compiling import Listener
from knobs.backends.kernels.front_end import interface_of
from knobs.backends.kernels.in_memory import (
    GuardedKernels,
    Kernels,
    Keys,
    NotingBinder,
    let_go,
    outdated,
    own_attribute,
)
from knobs.backends.kernels.key import HOOK, Key, Use
from knobs.backends.kernels.snapshot import Snapshot, affects_compiles
from knobs.core import state
from knobs.core.errors import KnobError, warn
from knobs.core.slots import Slot
from knobs.namespaces import cache

_FOLDERS = ("cache.dir", "cache.dump_dir", "cache.override_dir", "cache.home_dir")
_OFTEN = 50
MAX_IDENTITIES = 32
"""The number of settings of the knobs under which one function's kernels stay in memory."""
_TARGET = -3  # the target's index in an entry of `device_caches`

_local_writes = state.local_writes.get
# The identity of the process-wide knobs, or None while it is not known. Finding it is too slow for a launch.
_identity: str | None = None
_last: str | None = None  # the one before, if nothing has changed since but the knobs in `_written`
_written: dict[Slot, None] = {}
_steps: dict[tuple[object, ...], str] = {}  # from such an identity and their values, to the identity
_era = object()  # replaced whenever that may have changed
ERA = (globals(), "_era")  # where the short launch path looks for it
_switches = 0  # counts the writes to knobs that act only during a compile: each time one is on, it acts again
_before_attach: str | None = None
_functions: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
# A launch takes its options from the knobs just before it compiles. This is the identity at that moment.
_options_under: ContextVar[str | None] = ContextVar("knobs.options_under", default=None)


group = Group("memory", lost="kernels in memory do not follow a changed knob")

group.assign("triton.runtime.jit:JITFunction.device_caches", lambda _: property(_read, _write), is_new=True)


@group.setup
def _follow_the_knobs(changes: Changes) -> None:
    """Note the knobs under which earlier kernels were compiled, and observe every later change."""
    global _before_attach
    if not hasattr(triton.jit().JITFunction, "create_binder"):
        raise Misfit("JITFunction keeps no device_caches")
    with contextlib.suppress(KnobError):
        _before_attach = identity_of(Snapshot())
    changes.observe(_value_changed, lambda slot: _counts(slot) and _stands_alone(slot))
    changes.observe(_knob_changed, lambda slot: _counts(slot) and not _stands_alone(slot))
    changes.listen(_Marker)


def forget_kernels() -> None:
    """Make every `@triton.jit` function go to the cache on disk for its next launch, and be tuned again."""
    global _before_attach
    _before_attach = None
    for function in list(_functions.values()):
        function.device_caches = defaultdict(function.create_binder)
    session = sys.modules.get("knobs.backends.autotune.results.session")
    if session:
        session.forget_picks()


def identity_of(snapshot: Snapshot) -> str:
    """Return a text that is equal for two snapshots exactly if a kernel in memory may serve both.

    Each item of the key has a line, which names its backend.

    The last line is the cache folder, which has tables of its own but shares their kernels.
    """
    again = f" {cache.dump_dir!r} {_switches}" if snapshot.forcing else ""
    key = Key(snapshot)
    forcing = key.part("knobs that force a compile")
    lines = [f"{item.backend} {item[:2]}{again if item in forcing else ''}" for item in key.select(Use.MEMORY)]
    if status.pretended_card:  # Its kernels are loaded on no real device.
        lines.append(f"None pretending {status.pretended_card!r}")
    return sys.intern("\n".join([*lines, f"in {cache.dir!r}"]))


def _for_backend(identity: str, backend: str | None) -> str:
    """Return the lines of an identity that matter to one backend."""
    return "\n".join([line for line in identity.split("\n") if line.startswith(("None ", f"{backend} "))])


def present_identity() -> str:
    """Return the identity of this thread's knobs, as last found. This is quick enough for a launch."""
    global _identity, _last
    era, local = _era, _local_writes()
    if local is not None:
        if local.memo is None or local.memo[0] is not era:
            local.memo = (era, identity_of(Snapshot()))
        return local.memo[1]  # type: ignore[no-any-return]
    identity = _identity
    if identity is None:
        # A scope around each launch goes back and forth between the same few values, and needs no new snapshot.
        step = (_last, *map(Slot.stamp, tuple(_written)))
        identity = _steps.get(step) or identity_of(Snapshot())
        if len(_steps) > 256 or step[0] is None:
            _steps.clear()
        else:
            _steps[step] = identity
        _identity = _last = identity
        _written.clear()
        if era is not _era:  # another thread wrote meanwhile
            _knob_changed()
            _steps.clear()
    return identity


def _counts(slot: Slot) -> bool:
    """Return whether a knob has a share in an identity."""
    return affects_compiles(slot) or slot.name in (*_FOLDERS, HOOK)


def _stands_alone(slot: Slot) -> bool:
    """Return whether a knob's share in an identity depends on nothing but its value."""
    plain = slot.knob.stable and slot.knob.kind in ("boolean", "integer", "choice", "text")
    return plain and not slot.knob.recompiles and slot.name not in ("compilation.override", "nvidia.ptxas_options")


def _value_changed(slot: Slot | None) -> None:
    """Drop the present identity after a write to a knob that `_stands_alone`. The next may be a remembered one."""
    global _identity, _era
    if slot is not None:
        _written[slot] = None
        _era, _identity = object(), None


def forget_identity() -> None:
    """Have the next launch work out the identity again."""
    _knob_changed()


def _knob_changed(slot: Slot | None = None) -> None:
    """Drop the present identity, and have the next one worked out from a new snapshot."""
    global _identity, _last, _era, _switches
    if slot is not None and slot.knob.recompiles:
        _switches += 1
    _era, _identity, _last = object(), None, None


@group.wrap("triton.runtime.jit:JITFunction._pack_args", when=triton.packs_arguments_apart)
def _noting_the_identity(original: Callable[..., object], *args: Any, **kwargs: Any) -> object:
    """Let a launch work out its compile's options, and note the knobs under which it did."""
    _options_under.set(present_identity())
    return original(*args, **kwargs)


class _Marker(Listener):
    """Marks a kernel with its identity and with what it read. A compile is also where an edited file comes to light."""

    def result(self, kernel: triton.CompiledKernel) -> Any:
        """Return the loaded kernel that the launch passed over, if it has this very binary; or else the new one."""
        earlier = (outdated.get() or {}).get(kernel.hash)
        if earlier is None or earlier.kernel != kernel.kernel or earlier.src.fn is not getattr(kernel.src, "fn", None):
            return kernel
        if interface_of(earlier.src) != interface_of(kernel.src):
            return kernel
        earlier._knobs_in_vain = own_attribute(earlier, "_knobs_in_vain", 0) + 1
        if earlier._knobs_in_vain == _OFTEN:
            warn(
                f"{kernel.name} has gone through Triton's front end {_OFTEN} times and come out the same, which slows "
                "its launches. It reads from an object in which other values keep changing: keep those apart."
            )
        return earlier

    def ended(self, kernel: triton.CompiledKernel | None) -> None:
        """Mark a new kernel with what it read and with its identity, which is `None` if the knobs changed meanwhile."""
        outdated.set(None)
        if kernel is None:
            return
        source = self.call.source
        if source is not None:
            kernel._knobs_reads = source.reads
            if source.reads.arguments:
                _note_arguments(self.call.src.fn, source.reads.arguments)
        backend = self.call.snapshot.backend
        identity = _for_backend(identity_of(self.call.snapshot), backend)
        local, options_under = _local_writes(), _options_under.get()
        mixed = options_under is not None and _for_backend(options_under, backend) != identity
        kernel._knobs_identity = None if mixed or self.call.salt else identity
        _options_under.set(None)
        known = _identity if local is None else local.memo and local.memo[1]
        if known is None or _for_backend(known, backend) != identity:
            _knob_changed()


def _note_arguments(function: triton.JITFunction, paths: Iterable[Any]) -> None:
    """Make each later launch of the function show the objects that it passes as the arguments at `paths`."""
    for devices in list(vars(function).get("_knobs_memory", {}).values()):
        for device, (*others, binder) in list(devices.items()):
            if not isinstance(binder, NotingBinder):
                binder = NotingBinder(binder)
                devices[device] = (*others, binder)
            binder.paths = binder.paths.union(paths)


class _Filling(GuardedKernels):
    """The kernels of `first`, under another cache folder. Each is copied to that folder when it is first launched."""

    first: Kernels

    def get(self, key: Any, default: Any = None) -> Any:
        """Return the kernel that `first` has for this key. The first time, also store its entry in `cache.dir`."""
        kernel = self.first.get(key)
        if kernel is None:
            return default if key in self.first else dict.get(self, key, default)
        stages = own_attribute(kernel, "asm") if dict.get(self, key) is not kernel else None
        if stages and cache.manager_class is None:
            from knobs.backends.cache.filling import fill

            fill(kernel, stages if key in self.first.states else self.first.stages.get(key, stages))
        self.put(key, kernel)
        return kernel

    def __setitem__(self, key: Any, kernel: triton.CompiledKernel) -> None:
        super().__setitem__(key, kernel)
        if own_attribute(kernel, "asm"):
            self.first[key] = kernel

    def guards_of(self, key: Any, kernel: triton.CompiledKernel) -> list[Any]:
        return self.first.guards_of(key, kernel)


class _Devices(defaultdict[Any, Any]):
    """One identity's `device_caches`. Identities that differ only for other backends share a device's entry."""

    function: triton.JITFunction
    identity: str

    def __missing__(self, device: Any) -> Any:
        """Make a device's entry, or share that of an identity which is the same for this device's backend."""
        entries = filter(None, [other.get(device) for other in list(self.function._knobs_memory.values())])
        alike = [entry for entry in entries if getattr(entry[0], "identity", None) == self._narrowed(entry)]
        if not alike:
            return self.take(device, self.function.create_binder())
        for entry in alike:
            if entry[0].folder == self.identity.rpartition("\n")[2]:
                return self.setdefault(device, entry)
        filling = _Filling()
        filling.first = getattr(alike[0][0], "first", alike[0][0])
        return self.take(device, alike[0], filling)

    def take(self, device: Any, stock: tuple[Any, ...], kernels: Kernels | None = None) -> Any:
        """Store and return an entry of Triton's, (kernels, [keys,] target, backend, binder), with our tables in it."""
        kernels = Kernels(stock[0]) if kernels is None else kernels
        kernels.identity, kernels.folder = self._narrowed(stock), self.identity.rpartition("\n")[2]
        return self.setdefault(device, (kernels, *(Keys() for _ in stock[1:_TARGET]), *stock[_TARGET:]))

    def _narrowed(self, entry: tuple[Any, ...]) -> str:
        """Return the lines of this identity that matter to the entry's backend."""
        return _for_backend(self.identity, entry[_TARGET].backend)

    def clear(self) -> None:
        """Drop the kernels of every identity, since a program calls this after it has edited the source."""
        for devices in (self, *self.function._knobs_memory.values()):
            dict.clear(devices)

    def __reduce__(self) -> tuple[Any, ...]:
        return _devices, (self.function, self.identity, {}), None, None, iter(self.items())


def _devices(function: triton.JITFunction, identity: str, stock: dict[Any, Any]) -> _Devices:
    """Build a function's `device_caches` for one identity, from the entries in Triton's own."""
    devices = _Devices()
    devices.function, devices.identity = _functions.setdefault(id(function), function), identity
    for device, entry in stock.items():
        devices.take(device, entry)
    return devices


def keeps(function: object) -> bool:
    """Return whether the function's `device_caches` is the property of this module."""
    return getter_of(function, "device_caches") is _read


def _read(function: triton.JITFunction) -> Any:
    """Return a function's `device_caches` for the present knobs."""
    try:
        return function._knobs_memory[_identity if _local_writes() is None else present_identity()]  # type: ignore[index]
    except (AttributeError, KeyError):
        pass
    attributes, identity = vars(function), present_identity()
    if "_knobs_memory" not in attributes:  # It was made before we attached.
        earlier, then = attributes.get("device_caches"), _before_attach
        kept = {then: _devices(function, then, earlier)} if earlier and then is not None else {}
        attributes.setdefault("_knobs_memory", kept)
    known = attributes["_knobs_memory"]
    if identity not in known and len(known) >= MAX_IDENTITIES:
        _forget_one(known)
    return known.get(identity) or known.setdefault(identity, _devices(function, identity, {}))


def _forget_one(known: dict[str, _Devices]) -> None:
    """Drop the oldest set of kernels but the first, which is likely the usual one. The disk still has them."""
    gone = known.pop(list(known)[1], _Devices())
    tables = [entry[0] for devices in list(known.values()) for entry in list(devices.values())]
    used = {id(getattr(table, "first", table)) for table in tables}
    for table in (getattr(entry[0], "first", entry[0]) for entry in gone.values()):
        if id(table) not in used:
            for kernel in (*table.values(), *table.by_hash.values(), *table.strays):
                let_go(kernel)


def _write(function: triton.JITFunction, stock: dict[Any, Any]) -> None:
    """Replace a function's `device_caches`, and drop its kernels for all other knobs."""
    attributes = vars(function)
    attributes["device_caches"] = stock  # for a process without us that unpickles the function
    memory = {}
    if stock:
        identity = present_identity()
        memory[identity] = _devices(function, identity, stock)
    attributes["_knobs_memory"] = memory
    attributes.pop("_knobs_plan", None)  # The short launch path remembers the earlier one.
