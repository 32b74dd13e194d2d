"""With Triton's own `RemoteCacheManager`, a backend that fails or stalls is a miss, and does not stop the job."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from knobs.backends.bridge.patching import Patches, Unverified
from knobs.backends.cache.redis_backend import ForgivingBackend, RedisBackend

_FIELDS = {"_backend", "_override", "_dump", "_file_cache_manager"}


def apply(patches: Patches) -> None:
    import triton
    from triton.runtime import cache

    def forgiving(original: Callable[..., None]) -> Callable[..., None]:
        if {name for name in original.__code__.co_names if name.startswith("_")} != _FIELDS:
            raise Unverified("RemoteCacheManager has other fields")

        # Triton's would construct the backend, which may be what connects.
        def init(self: Any, key: str, override: bool = False, dump: bool = False) -> None:
            backend = triton.knobs.cache.remote_manager_class
            if not backend or issubclass(backend, RedisBackend):
                return original(self, key, override, dump)
            self._backend, self._override, self._dump = ForgivingBackend(key, backend), override, dump
            self._file_cache_manager = cache.FileCacheManager(key, override=override, dump=dump)

        return init

    patches.wrap(cache.RemoteCacheManager, "__init__", forgiving, params=("key", "override", "dump"))
