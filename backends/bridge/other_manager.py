"""Says so when our cache is asked for while Triton uses another cache manager."""

from __future__ import annotations

from knobs.backends.bridge import status
from knobs.backends.bridge.patching import Patches
from knobs.backends.kernels.compiling import Listener
from knobs.backends.kernels.snapshot import changed_knobs
from knobs.core import registry
from knobs.core.errors import warn_once
from knobs.namespaces import cache

_NEED_OURS = (
    "cache.layers",
    "cache.remote",
    "cache.max_size",
    "cache.max_entries",
    "cache.lock_timeout",
    "cache.per_process",
)


def apply(patches: Patches) -> None:
    patches.listen(_Check)


class _Check(Listener):
    def looked_up(self, name: str, found: bool, compiles: bool) -> None:
        if self.call.clean_ups:
            return
        if cache.manager_class is not None:
            fix = "Unset cache.manager_class."
        elif status.installed:
            fix = "Another library has replaced Triton's get_cache_manager; leave one of the two out."
            warn_once("other manager", f"Triton is not using our cache, though knobs is installed. {fix}")
        else:
            fix = "Call knobs.install(), or use `knobs run`."
        ours = any(base.__module__.startswith("knobs.") for base in getattr(cache.remote_manager_class, "__mro__", ()))
        needing = _NEED_OURS if ours else (*_NEED_OURS, "redis.url")
        for knob, *_ in changed_knobs(registry.find(name).top() for name in needing):
            warn_once(knob, f"{knob} has no effect on kernels: Triton is not using our cache. {fix}")
