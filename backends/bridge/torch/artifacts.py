"""Serves the artifacts of `torch.compiler.precompile`, which hold a cache folder as stock Triton would have left it.

`capture()` points `cache.dir` at a new folder, and packs that. `load()` unpacks it into another. A process with or
without knobs may be at either end.
"""

from __future__ import annotations

import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from knobs.backends.bridge import status
from knobs.backends.bridge.patching import Patches
from knobs.backends.bridge.torch import fresh_folder
from knobs.backends.bridge.triton.toolchain import builder
from knobs.core import environ
from knobs.core.errors import KnobError, warn_once
from knobs.namespaces import cache


def apply(patches: Patches) -> None:
    _capturing(patches)
    _loading(patches)
    patches.when_imported("torch.compiler._triton_runtime_cache", _packing)


def _capturing(patches: Patches) -> None:
    """A hit in another tier, or an eviction, would leave a kernel out of the artifact."""

    def alone(stock: Callable[[ExitStack], str | None]) -> Callable[[ExitStack], str | None]:
        def _own_triton_cache(settings: ExitStack) -> str | None:
            folder = stock(settings)
            if folder is not None:
                fresh_folder.hide_other_tiers(
                    settings, "The folder of torch's precompile.capture()", max_size=None, max_entries=None
                )
                status.captures_artifact = True
                settings.callback(setattr, status, "captures_artifact", False)
            return folder

        return _own_triton_cache

    patches.wrap(sys.modules["torch.compiler._runtime_cache"], "_own_triton_cache", alone, params=("settings",))


def _packing(patches: Patches) -> None:
    """torch refuses a folder with any file that stock Triton would not write, so it is given a copy without ours."""
    module = sys.modules["torch.compiler._triton_runtime_cache"]
    binaries = module._BINARY_SUFFIXES

    def from_a_copy(stock: Callable[..., bytes]) -> Callable[..., bytes]:
        def export_runtime_cache(*args: Any, **kwargs: Any) -> bytes:
            from knobs.backends.inductor.stock_copy import copy_as_stock

            source = str(module.runtime_cache_root(require_explicit=True))
            builder.build_again_with_tritons_builder()
            with tempfile.TemporaryDirectory(prefix="knobs-artifact-") as copy, cache.scope(dir=copy):
                copy_as_stock(source, copy, binaries)
                return stock(*args, **kwargs)

        return export_runtime_cache

    patches.wrap(module, "export_runtime_cache", from_a_copy)


def _loading(patches: Patches) -> None:
    """torch would make its folder `cache.dir` for good. As a layer it is trusted, and the user's cache stays."""
    folders: dict[str, str] = {}

    def as_a_layer(stock: Callable[[Any], None]) -> Callable[[Any], None]:
        def import_into_triton(self: Any) -> None:
            status.has_loaded_artifact = True
            if not status.installed:
                return stock(self)
            if self.key not in folders:
                with cache.scope():
                    environ.setenv("TRITON_CACHE_DIR", None)  # so that torch makes a new folder
                    stock(self)
                    folders[self.key] = cache.dir
            if folders[self.key] not in cache.layers:
                _add_layer(folders[self.key])

        return import_into_triton

    patches.wrap(
        sys.modules["torch.compiler._runtime_cache"].TritonRuntimeCacheArtifact, "import_into_triton", as_a_layer
    )


def _add_layer(folder: str) -> None:
    try:
        cache.layers = [folder, *cache.layers]
    except KnobError as error:  # A settings file has locked them.
        warn_once("artifact layer", f"The Triton kernels of torch's precompile.load() are not used: {error}")
