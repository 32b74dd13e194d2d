"""Where compiled kernels are kept."""

from __future__ import annotations

import os

from knobs.core.errors import Invalid
from knobs.core.kinds import env_bool, env_choice, env_class, env_opt_int, env_opt_str, env_secret
from knobs.core.lean import TYPE_CHECKING
from knobs.core.paths import env_opt_path, env_path, env_path_list
from knobs.core.quantities import env_duration, env_size, env_size_limit
from knobs.namespaces.base import triton_namespace

if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


def _in_triton_dir(name: str) -> Callable[[cache_knobs], str]:
    """Build a default that follows `home_dir`. It remembers its last answer: joining a path would be most of a read."""
    last = ("", "")

    def default(cache: cache_knobs) -> str:
        nonlocal last
        home, folder = last
        if cache.home_dir is not home:
            home = cache.home_dir
            folder = os.path.join(home, ".triton", name)
            last = (home, folder)
        return folder

    return default


class _env_bucket_url(env_opt_str):
    """The URL of a bucket: `s3://`, `gs://`, `az://` or `file://`, without a query or `..`."""

    def from_env(self, val: str) -> str:
        import re

        match = re.fullmatch(r"(?i)(s3|gs|az)(://[\w.-]+(?:/[^?#]*)?)|(file)(:///[^?#]*)", val)
        if match:
            scheme, rest = filter(None, match.groups())
            if rest.isprintable() and not {".", ".."} & set(rest.split("/")):
                return scheme.lower() + rest
        raise Invalid(
            "is not the URL of a bucket",
            "For Redis, set redis.url."
            if val.startswith("redis")
            else "Write s3://BUCKET/PREFIX, gs://..., az://... or file:///FOLDER, without '..'. "
            "Keys, region and endpoint go in the cloud's variables, such as AWS_ENDPOINT_URL.",
        )

    def check(self, val: Any) -> Any:
        text = super().check(val).strip()
        return self.from_env(text) if text else None


class _env_signing_key(env_secret):
    """A secret that refuses a blank: a key that is blank by accident must not turn the signatures off."""

    refuses_blank = True

    def check(self, val: Any) -> Any:
        text = super().check(val).strip()  # as in a variable, or a child would sign with another key
        if not text:
            raise Invalid("is blank", "Give a key, or assign None to go without.")
        return text


class cache_knobs(triton_namespace):
    """Where compiled kernels are kept, and how."""

    _per_kernel = ("dir", "dump_dir", "override_dir", "on_miss")

    home_dir = env_path(
        "TRITON_HOME",
        "~/",
        help="The folder that holds `.triton`, and with it the default cache, dump and override folders.",
    )
    dir = env_path("TRITON_CACHE_DIR", _in_triton_dir("cache"), help="The folder of compiled kernels and modules.")
    dump_dir = env_path(
        "TRITON_DUMP_DIR",
        _in_triton_dir("dump"),
        help="The folder to which `compilation.dump_ir` writes each stage of a kernel.",
    )
    override_dir = env_path(
        "TRITON_OVERRIDE_DIR",
        _in_triton_dir("override"),
        help="The folder from which `compilation.override` takes stages. It is laid out like the dump folder.",
    )
    manager_class: env_class[Any] = env_class(
        "TRITON_CACHE_MANAGER",
        "CacheManager",
        help="The cache manager, as MODULE:CLASS. `install()` leaves one alone that is chosen here.",
    )
    remote_manager_class: env_class[Any] = env_class(
        "TRITON_REMOTE_CACHE_BACKEND",
        "RemoteCacheBackend",
        help="The class that stores entries on another machine, as MODULE:CLASS.",
    )
    remote = _env_bucket_url(
        "KNOBS_CACHE_REMOTE",
        help="Shares the cache through object storage: `s3://BUCKET/PREFIX`, `gs://`, `az://` or `file://`. "
        "Credentials, region and endpoint come from the cloud's usual variables.",
    )
    transfer_timeout = env_duration(
        "KNOBS_CACHE_TRANSFER_TIMEOUT",
        "30s",
        min=0.001,
        max=86400,
        help="The longest that an upload to `remote` may take, and so the longest wait for uploads at exit. "
        "Also the limit for each request of `knobs cache push` and `pull`.",
    )
    layers = env_path_list(
        "KNOBS_CACHE_LAYERS", help="Read-only cache folders, searched in order after `dir`. Nothing is written to them."
    )
    max_size = env_size_limit(
        "KNOBS_CACHE_MAX_SIZE",
        help="Past this size, the least recently used entries of `dir` are evicted. Unset, there is no limit.",
    )
    max_entries = env_opt_int(
        "KNOBS_CACHE_MAX_ENTRIES",
        min=0,
        help="Past this number of entries in `dir`, the least recently used are evicted. Unset, there is no limit.",
    )
    lock_timeout = env_duration(
        "KNOBS_CACHE_LOCK_TIMEOUT",
        "5m",
        help="The longest wait for another process or machine that is compiling the same kernel. 0 never waits.",
    )
    per_process = env_bool(
        "KNOBS_CACHE_PER_PROCESS",
        for_workers=False,
        help="Give each process its own folder, `{dir}_{pid}`, for file systems on which sharing is unsafe.",
    )
    signing_key = _env_signing_key(
        "KNOBS_CACHE_SIGNING_KEY",
        help="Signs what goes to the remote tier and into bundles. What comes from them must then carry its signature.",
    )
    allow_unsigned = env_bool(
        "KNOBS_CACHE_ALLOW_UNSIGNED",
        help="Use Redis, a bucket or another remote backend while `signing_key` is unset. Whoever can write there can "
        "then run code in the job.",
    )
    max_bundle_size = env_size(
        "KNOBS_CACHE_MAX_BUNDLE_SIZE", "20GB", help="`knobs cache import` refuses a bundle that unpacks to more."
    )
    on_miss = env_choice(
        "KNOBS_CACHE_ON_MISS",
        "compile",
        ("compile", "warn", "error"),
        help="What to do about a kernel that is not in the cache. `warn` and `error` say why it is not.",
    )
    inductor = env_bool(
        "KNOBS_CACHE_INDUCTOR",
        True,
        help="After `install()`, keep the kernels, graphs and tuning results of `torch.compile` in this cache.",
    )
    record = env_opt_path(
        "KNOBS_CACHE_RECORD",
        local=False,
        for_workers=False,
        help="Add each kernel variant that the program uses to this file, for `knobs warm`.",
    )
    preload = env_opt_path(
        "KNOBS_CACHE_PRELOAD",
        runs_code=True,
        local=False,
        for_workers=False,
        help="A record whose kernels are fetched or compiled in the background, and loaded on the device of the first "
        "launch. This runs code that the record holds.",
    )

    def get_triton_dir(self, dirname: str) -> str:
        """Return the folder `dirname` in `.triton` under `home_dir`."""
        return os.path.join(self.home_dir, ".triton", dirname)
