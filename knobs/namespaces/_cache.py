"""Where compiled kernels are kept."""

from __future__ import annotations

import os

from knobs.core.kinds import env_class
from knobs.core.lean import TYPE_CHECKING
from knobs.core.paths import env_path
from knobs.namespaces.base import triton_namespace

if TYPE_CHECKING:
    from typing import Any


_folders: dict[tuple[str, str], str] = {}


class cache_knobs(triton_namespace):
    """Where compiled kernels are kept, and how."""

    home_dir = env_path(
        "TRITON_HOME",
        "~/",
        releases="3.4+",
        help="The folder that holds `.triton`, and with it the default cache, dump and override folders.",
    )
    dir = env_path(
        "TRITON_CACHE_DIR",
        lambda cache: cache.get_triton_dir("cache"),
        releases="3.4+",
        help="The folder of compiled kernels and modules.",
    )
    dump_dir = env_path(
        "TRITON_DUMP_DIR",
        lambda cache: cache.get_triton_dir("dump"),
        releases="3.4+",
        help="The folder to which `compilation.dump_ir` writes each stage of a kernel.",
    )
    override_dir = env_path(
        "TRITON_OVERRIDE_DIR",
        lambda cache: cache.get_triton_dir("override"),
        releases="3.4+",
        help="The folder from which `compilation.override` takes stages. It is laid out like the dump folder.",
    )
    manager_class: env_class[Any] = env_class(
        "TRITON_CACHE_MANAGER",
        "CacheManager",
        releases="3.4+",
        help="The cache manager, as MODULE:CLASS. `install()` leaves one alone that is chosen here.",
    )
    remote_manager_class: env_class[Any] = env_class(
        "TRITON_REMOTE_CACHE_BACKEND",
        "RemoteCacheBackend",
        releases="3.4+",
        help="The class that stores entries on another machine, as MODULE:CLASS.",
    )

    def get_triton_dir(self, dirname: str) -> str:
        """The folder `dirname` in `.triton` under `home_dir`."""
        key = (self.home_dir, dirname)
        try:
            return _folders[key]  # joining the parts would take most of a read's time
        except KeyError:
            if len(_folders) > 64:
                _folders.clear()
            return _folders.setdefault(key, os.path.join(key[0], ".triton", dirname))
