"""When a server may be used. What comes from it is code, so it needs a signature or the user's leave."""

from __future__ import annotations

from knobs.namespaces import cache

SERVERS = ("redis.url", "cache.remote_manager_class", "cache.remote")
"""The knobs that name a server."""

REFUSAL = (
    "is not used, since whoever can write to it could run code here. Set cache.signing_key (KNOBS_CACHE_SIGNING_KEY) "
    "to the same long random text on every machine, or accept unsigned code with cache.allow_unsigned "
    "(KNOBS_CACHE_ALLOW_UNSIGNED=1)."
)
"""The rest of a sentence that starts with the server."""


def is_refused(knob: str) -> bool:
    """Whether the server that this knob names must go unused. A folder is trusted as `cache.dir` is."""
    is_a_folder = knob == "cache.remote" and (cache.remote or "").startswith("file:")
    return not (is_a_folder or cache.signing_key or cache.allow_unsigned)
