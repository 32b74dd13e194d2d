"""Makes the NVIDIA backend follow a change of ptxas or its options, which it would remember for the whole process."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from knobs.backends.bridge.patching import Patches
from knobs.namespaces import nvidia, release
from knobs.namespaces.tools import probe


def apply(patches: Patches) -> None:
    patches.when_imported("triton.backends.nvidia.compiler", _apply)


def _apply(patches: Patches) -> None:
    compiler = sys.modules["triton.backends.nvidia.compiler"]
    by_target = release.has("3.6+")

    def version_text(arch: int = 80) -> str:
        """What Triton puts in the key: the tool's own words."""
        tool = compiler.get_ptxas(arch) if by_target else compiler.get_ptxas()
        return probe(tool.path)[1] if nvidia.mock_ptx_version is None else nvidia.mock_ptx_version

    patches.wrap(compiler, "get_ptxas_version", lambda _: _uncached(version_text))
    patches.wrap(compiler, "get_features", lambda stock: _uncached(stock.__wrapped__), params=("options", "arch"))
    patches.wrap(compiler.CUDABackend, "hash", lambda stock: _uncached(stock.__wrapped__))
    if by_target:
        patches.wrap(compiler.CUDABackend, "parse_options", _with_ptxas_options, params=("opts",))


def _uncached(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    call.cache_clear = lambda: None  # type: ignore[attr-defined]  # programs call it to get what we now always do
    return call


def _with_ptxas_options(stock: Callable[..., Any]) -> Callable[..., Any]:
    def parse_options(self: Any, opts: dict[str, Any]) -> Any:
        options = stock(self, opts)
        if opts.get("ptx_options") is None:  # Triton's default is the variable's text at import.
            object.__setattr__(options, "ptx_options", nvidia.ptxas_options)
        return options

    return parse_options
