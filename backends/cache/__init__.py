"""A compile cache for Triton that checks what it serves, outlasts faults, and compiles each kernel once."""

from knobs.backends.cache.entry import key_of as key_of
from knobs.backends.cache.local.counters import stats
from knobs.backends.cache.local.places import read_note as read_note
from knobs.backends.cache.local.places import state_dir as state_dir
from knobs.backends.cache.manager import FileCacheManager
from knobs.backends.cache.manager import manager_for as manager_for
from knobs.backends.cache.redis_backend import RedisBackend

__all__ = ["FileCacheManager", "RedisBackend", "stats"]
