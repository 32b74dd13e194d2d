"""A compile cache for Triton that checks what it serves, outlasts faults, and compiles each kernel once."""

from knobs.backends.cache.local.counters import stats
from knobs.backends.cache.manager import FileCacheManager
from knobs.backends.cache.redis_backend import RedisBackend

__all__ = ["FileCacheManager", "RedisBackend", "stats"]
