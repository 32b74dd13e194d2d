"""The Redis server that shares a cache between machines."""

from __future__ import annotations

from knobs.core.errors import Invalid
from knobs.core.kinds import env_bool, env_int, env_secret, env_str
from knobs.core.lean import TYPE_CHECKING
from knobs.core.quantities import env_age_limit, env_duration
from knobs.namespaces.base import triton_namespace

if TYPE_CHECKING:
    from typing import Any


class _env_redis_url(env_secret):
    """The URL of a Redis server: `redis://`, `rediss://` or `unix://`. It is secret, since it may hold a password."""

    def from_env(self, val: str) -> str:
        from urllib.parse import urlsplit

        try:
            parts = urlsplit(val)
            database = parts.path.strip("/") or "0"
            over_tcp = parts.scheme in ("redis", "rediss") and parts.hostname and parts.port != 0 and database.isdigit()
            # A / ? or # in a password ends the address early, and messages would show the rest as a path or option.
            is_cut = parts.fragment or (":" in parts.netloc and "@" in parts.path + parts.query.partition("=")[0])
            if "://" in val and not is_cut and (over_tcp or (parts.scheme == "unix" and parts.path)):
                return val
        except ValueError:
            pass  # its text could quote the password
        raise Invalid(
            "is not a Redis URL",
            "Write redis://:PASSWORD@HOST:PORT/DB, rediss://... for TLS, or unix:///PATH?db=DB, "
            "with any of / ? # @ in the password percent-encoded.",
        )

    def check(self, val: Any) -> Any:
        text = super().check(val).strip()
        return self.from_env(text) if text else None


class redis_knobs(triton_namespace):
    """The Redis server that shares a cache between machines."""

    host = env_str("TRITON_REDIS_HOST", "localhost", help="The server's host name, if `url` is unset.")
    port = env_int("TRITON_REDIS_PORT", 6379, min=0, max=65535, help="The server's port, if `url` is unset.")
    key_format = env_str(
        "TRITON_REDIS_KEY_FORMAT",
        "triton:{key}:{filename}",
        help="How an entry's `{key}` and a `{filename}` make the name of a Redis key.",
    )
    url = _env_redis_url(
        "KNOBS_REDIS_URL",
        help="Switches the Redis tier on: `redis://`, `rediss://` or `unix://`, with any password and database. "
        "For a cluster, name any node.",
    )
    ttl = env_age_limit(
        "KNOBS_REDIS_TTL", min=0.001, help="How long an entry stays in Redis after it is stored. Unset, it stays."
    )
    timeout = env_duration(
        "KNOBS_REDIS_TIMEOUT",
        "3s",
        min=0.001,
        max=86400,
        help="The longest that a job waits for one request to Redis or `cache.remote`, connecting included.",
    )
    lease = env_duration(
        "KNOBS_REDIS_LEASE",
        "15s",
        min=0.1,
        max=86400,
        help="How long other machines keep waiting for one that died while it compiled a kernel.",
    )
    read_only = env_bool("KNOBS_REDIS_READ_ONLY", help="Fetch from Redis and `cache.remote`, but never write to them.")
