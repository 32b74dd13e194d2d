"""Triton uses our cache manager, unless the user chose one, and remembers its own key across processes."""

from __future__ import annotations

import functools
import io
import os
from collections.abc import Callable
from pathlib import PosixPath
from typing import Any

from knobs.backends.bridge.patching import Patches
from knobs.backends.cache import FileCacheManager, key_of
from knobs.backends.cache.triton_key import remembered_triton_key
from knobs.backends.kernels.compiling import current
from knobs.backends.kernels.identity import home_of_triton_key

_FACTORIES = {"get_cache_manager": {}, "get_dump_manager": {"dump": True}, "get_override_manager": {"override": True}}


def apply(patches: Patches) -> None:
    import triton
    from triton.compiler import compiler
    from triton.runtime import cache

    # The factories are replaced and not the class: other code derives from that, and manager_class is the user's.
    def ours_by_default(original: Callable[[str], Any], kind: dict[str, bool]) -> Callable[[str], Any]:
        def get_manager(key: str) -> Any:
            return original(key) if triton.knobs.cache.manager_class else FileCacheManager(key_of(key), **kind)

        return get_manager

    def remembering(original: Any) -> Callable[[], str]:
        folder = os.path.dirname(os.path.abspath(triton.__file__))
        compute, cache_info = original.__wrapped__, original.cache_info

        @functools.lru_cache
        def triton_key() -> str:
            # A key that this process already has may be older than the files, and must not be stored as theirs.
            return original() if cache_info().currsize else remembered_triton_key(folder, triton.__version__, compute)

        return triton_key

    for name, kind in _FACTORIES.items():
        patches.wrap(cache, name, functools.partial(ours_by_default, kind=kind), params=("key",))
    patches.set(compiler, "Path", _CheckedPath)
    patches.wrap(home_of_triton_key(), "triton_key", remembering, params=())


class _CheckedPath(PosixPath):
    """Triton reads an entry's files again after our manager has checked them. It gets the very bytes that passed."""

    def _checked(self) -> bytes | None:
        return None if (call := current.get()) is None else call.checked.get(str(self))

    def read_bytes(self) -> bytes:
        data = self._checked()
        return super().read_bytes() if data is None else data

    def read_text(self, *args: Any, **kwargs: Any) -> str:
        data = self._checked()
        if data is None or args or kwargs:
            return super().read_text(*args, **kwargs)
        return io.TextIOWrapper(io.BytesIO(data), encoding="utf-8").read() if b"\r" in data else data.decode()
