"""Serves the artifacts of `torch.compiler.precompile`, which hold a cache folder as stock Triton would have left it.

`capture()` points `cache.dir` at a new folder, and packs that. `load()` unpacks it into another. A process with or
without knobs may be at either end.
"""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from knobs.backends.adapters import torch
from knobs.backends.bridge import status
from knobs.backends.bridge.patching import Group
from knobs.backends.bridge.torch import fresh_folder
from knobs.backends.bridge.triton.toolchain import builder
from knobs.core import environ
from knobs.core.errors import KnobError, warn_once
from knobs.namespaces import cache

_LOST = "torch.compiler.precompile may refuse our files, or leave Triton's kernels out"

group = Group("artifacts", lost=_LOST, when=torch.has_precompile_artifacts)
packing = Group("packing artifacts", lost=_LOST, when=torch.has_precompile_artifacts)

_folders: dict[str, str] = {}  # by an artifact's key, where it was unpacked


@group.wrap("torch.compiler._runtime_cache:_own_triton_cache", ["settings"])
def _capturing_alone(original: Callable[[ExitStack], str | None], settings: ExitStack) -> str | None:
    """Make the capture's folder the whole cache. A hit in another tier, or an eviction, would leave a kernel out."""
    folder = original(settings)
    if folder is not None:
        asker = "The folder of torch's precompile.capture()"
        fresh_folder.hide_other_tiers(settings, asker, max_size=None, max_entries=None)
        status.captures_artifact = True
        settings.callback(setattr, status, "captures_artifact", False)
    return folder


@packing.wrap("torch.compiler._triton_runtime_cache:export_runtime_cache")
def _packing_a_copy(original: Callable[..., bytes], *args: Any, **kwargs: Any) -> bytes:
    """Pack a copy of the folder that has only the files which stock Triton would write. torch refuses any other."""
    from knobs.backends.inductor.stock_copy import copy_as_stock

    source = str(torch.artifact_packer().runtime_cache_root(require_explicit=True))
    builder.build_again_with_tritons_builder()
    with tempfile.TemporaryDirectory(prefix="knobs-artifact-") as copy, cache.scope(dir=copy):
        copy_as_stock(source, copy, torch.artifact_packer()._BINARY_SUFFIXES)
        return original(*args, **kwargs)


@group.wrap("torch.compiler._runtime_cache:TritonRuntimeCacheArtifact.import_into_triton")
def _loading_as_a_layer(original: Callable[[Any], None], artifact: Any) -> None:
    """Unpack an artifact and add its folder to `cache.layers`.

    torch would make that folder `cache.dir` for good. As a layer it is trusted, and the user's cache stays.
    """
    status.has_loaded_artifact = True
    if not status.installed:
        return original(artifact)
    if artifact.key not in _folders:
        with cache.scope():
            environ.setenv("TRITON_CACHE_DIR", None)  # so that torch makes a new folder
            original(artifact)
            _folders[artifact.key] = cache.dir
    if _folders[artifact.key] not in cache.layers:
        try:
            cache.layers = [_folders[artifact.key], *cache.layers]
        except KnobError as error:  # A settings file has locked them.
            warn_once("artifact layer", f"The Triton kernels of torch's precompile.load() are not used: {error}")
