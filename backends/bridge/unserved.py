"""Says so when a knob of our cache is set while Triton uses another cache manager."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from knobs.backends import bridge
from knobs.backends.bridge.patching import Patches
from knobs.core import keys
from knobs.core.errors import warn_once
from knobs.namespaces import cache, redis

_NEED_OUR_MANAGER = [
    *map(cache._slot, ("layers", "max_size", "max_entries", "lock_timeout", "per_process")),
    redis._slot("url"),
]


def apply(patches: Patches) -> None:
    patches.wrap(sys.modules["triton.compiler.compiler"], "compile", _checked, params=("src",))


def _checked(stock: Callable[..., Any]) -> Callable[..., Any]:
    def compile(*args: Any, **kwargs: Any) -> Any:
        chosen = cache.manager_class
        if not (bridge.installed() if chosen is None else _is_ours(chosen)):
            fix = "Call knobs.install(), or use `knobs run`." if chosen is None else "Unset cache.manager_class."
            for slot in keys.departures(_NEED_OUR_MANAGER):
                if slot.holder is not redis or not _is_ours(cache.remote_manager_class):
                    warn_once(slot.name, f"{slot.name} has no effect on kernels: Triton is not using our cache. {fix}")
        return stock(*args, **kwargs)

    return compile


def _is_ours(cls: type | None) -> bool:
    return any(base.__module__.startswith("knobs.") for base in getattr(cls, "__mro__", ()))
