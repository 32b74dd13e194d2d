"""Triton uses our cache manager, unless the user chose one, and remembers its own key across processes."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from knobs.backends.cache import FileCacheManager, key_of, serving
from knobs.backends.cache.triton_key import remembered_triton_key

if TYPE_CHECKING:
    from knobs.backends.bridge.patching import Patches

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
    patches.wrap(compiler, "compile", _spanned, params=("src", "target", "options"))
    patches.set(compiler, "Path", serving.CheckedPath)
    patches.wrap(cache if hasattr(cache, "triton_key") else compiler, "triton_key", remembering, params=())


def _spanned(original: Callable[..., Any]) -> Callable[..., Any]:
    def compile(*args: Any, **kwargs: Any) -> Any:
        with serving.Compile():
            return original(*args, **kwargs)

    return compile
