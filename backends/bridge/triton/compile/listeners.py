"""Listeners that hear of each compile: for tests, `knobs why`, `knobs bisect`, the timeline, and one warning."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from knobs.backends.adapters import triton
from knobs.backends.bridge import status
from knobs.backends.bridge.patching import Group
from knobs.backends.bridge.replacing import Changes
from knobs.backends.kernels.compiling import Compile, Listener, Miss
from knobs.backends.kernels.snapshot import changed_knobs
from knobs.backends.timeline import spans
from knobs.core import registry
from knobs.core.environ import getenv
from knobs.core.errors import warn_once
from knobs.namespaces import cache

if TYPE_CHECKING:
    from knobs.backends.why.missing import Explained

KERNEL_NAMES_VARIABLE = "KNOBS_BISECT_KERNELS"
"""The variable that names a file to which each kernel's name is added."""

compile_observers: list[Callable[[str], None]] = []
"""The functions that are called with a kernel's name when its compile gets past every cache."""

_NEED_OUR_CACHE = (
    *("cache.layers", "cache.remote", "cache.max_size", "cache.max_entries", "cache.lock_timeout"),
    "cache.per_process",
)

group = Group("listeners", lost="cache.on_miss has no effect, and `knobs why` learns nothing")


@group.setup
def _listen(changes: Changes) -> None:
    changes.listen(_OtherManagerWarning)
    changes.listen(_Counter)
    if getenv(KERNEL_NAMES_VARIABLE):
        changes.listen(_KernelNames)
    changes.listen(_Why)
    if spans.is_on():
        changes.listen(_Timeline)


class _OtherManagerWarning(Listener):
    """Warns when our cache is asked for while Triton uses another cache manager."""

    def looked_up(self, name: str, found: bool, compiles: bool) -> None:
        if self.call.uses_our_cache:
            return
        if cache.manager_class is not None:
            fix = "Unset cache.manager_class."
        elif status.installed:
            fix = "Another library has replaced Triton's get_cache_manager; leave one of the two out."
            warn_once("other manager", f"Triton is not using our cache, though knobs is installed. {fix}")
        else:
            fix = "Call knobs.install(), or use `knobs run`."
        bases = getattr(cache.remote_manager_class, "__mro__", ())
        has_our_redis = any(base.__module__.startswith("knobs.") for base in bases)
        needing = _NEED_OUR_CACHE if has_our_redis else (*_NEED_OUR_CACHE, "redis.url")
        for knob, *_ in changed_knobs(registry.find(name).top() for name in needing):
            warn_once(knob, f"{knob} has no effect on kernels: Triton is not using our cache. {fix}")


class _Counter(Listener):
    """Tells `compile_observers` of each kernel that is really compiled."""

    def looked_up(self, name: str, found: bool, compiles: bool) -> None:
        if compiles:
            for observer in tuple(compile_observers):
                observer(getattr(self.call.src, "name", name.removesuffix(".json")))


class _KernelNames(Listener):
    """Tells `knobs bisect` the kernel's name, before its compile or launch can end the process."""

    def __init__(self, call: Compile) -> None:
        super().__init__(call)
        with (
            suppress(OSError, AttributeError),
            open(getenv(KERNEL_NAMES_VARIABLE) or "", "a", encoding="utf-8") as file,
        ):
            file.write(f"{call.src.name}\n")


class _Timeline(Listener):
    """Adds each compile to the job's timeline, as a load if the cache had the kernel."""

    def __init__(self, call: Compile) -> None:
        super().__init__(call)
        self._start, self._kind = time.monotonic_ns(), spans.COMPILE

    def looked_up(self, name: str, found: bool, compiles: bool) -> None:
        self._kind = spans.COMPILE if compiles else spans.LOAD

    def ended(self, kernel: triton.CompiledKernel | None) -> None:
        spans.add(self._kind, getattr(kernel or self.call.src, "name", ""), self._start)


class _Why(Listener):
    """Tells `knobs.backends.why` of each kernel that the cache does not answer. A hit loads none of that."""

    _explained: Explained | None = None
    _was_told = False  # by our cache, of this look-up

    def _begin(self) -> Explained:
        """Make and keep the object that explains this compile, and return it."""
        from knobs.backends.why.missing import Explained

        self._explained = Explained(self.call)
        return self._explained

    def missed(self, miss: Miss) -> None:
        if not self._was_told:
            self._was_told = True
            self._begin().missed(miss)

    def looked_up(self, name: str, found: bool, compiles: bool) -> None:
        was_told, self._was_told = self._was_told, False
        if found and compiles and self.call.uses_our_cache:
            self._begin().forced(name)
        elif found:
            self._explained = None
        elif not was_told and cache.on_miss != "compile":
            self._begin().missed_elsewhere(name)

    def ended(self, kernel: triton.CompiledKernel | None) -> None:
        if self._explained is not None:
            self._explained.end(kernel is not None)
