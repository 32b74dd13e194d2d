"""The Redis server that shares a cache between machines."""

from __future__ import annotations

from knobs.core.kinds import env_int, env_str
from knobs.namespaces.base import triton_namespace


class redis_knobs(triton_namespace):
    """The Redis server that shares a cache between machines."""

    host = env_str("TRITON_REDIS_HOST", "localhost", releases="3.4+", help="The server's host name.")
    port = env_int("TRITON_REDIS_PORT", 6379, min=0, max=65535, releases="3.4+", help="The server's port.")
    key_format = env_str(
        "TRITON_REDIS_KEY_FORMAT",
        "triton:{key}:{filename}",
        releases="3.4+",
        help="How an entry's `{key}` and a `{filename}` make the name of a Redis key.",
    )
