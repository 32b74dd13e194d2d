"""The NVIDIA backend follows a change of ptxas or its options, and a ptxas that does not fit is an exception."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from typing import Any

from knobs.backends.bridge.patching import Patches, forgetful
from knobs.namespaces import nvidia
from knobs.namespaces.tools import probe


def apply(patches: Patches) -> None:
    patches.when_imported("triton.backends.nvidia.compiler", _apply)


def _apply(patches: Patches) -> None:
    compiler = sys.modules["triton.backends.nvidia.compiler"]
    by_target = bool(inspect.signature(compiler.get_ptxas).parameters)

    def tool_for(arch: int) -> Any:
        return compiler.get_ptxas(arch) if by_target else compiler.get_ptxas()

    def version_text(arch: int = 80) -> str:
        """What Triton puts in the key: the tool's own words."""
        return probe(tool_for(arch).path)[1] if nvidia.mock_ptx_version is None else nvidia.mock_ptx_version

    def explaining(stock: Callable[[str], int]) -> Callable[[str], int]:
        def ptx_get_version(cuda_version: str) -> int:
            try:
                return stock(cuda_version)
            except RuntimeError:
                from knobs.backends.build import ptxas

                raise ptxas.unknown_to_triton(cuda_version) from None

        return ptx_get_version

    def checked(stock: Callable[..., Any]) -> Callable[..., Any]:
        def add_stages(self: Any, stages: Any, options: Any, *args: Any, **kwargs: Any) -> Any:
            from knobs.backends.build import ptxas

            tool = tool_for(target := self.target.arch)
            for capability in {target, self._parse_arch(options.arch)}:
                ptxas.check_ptxas(tool.path, tool.version, capability, ptxas.deciding_knob(target))
                if options.ptx_version is not None:
                    ptxas.check_ptx_version(options.ptx_version, capability)
            return stock(self, stages, options, *args, **kwargs)

        return add_stages

    patches.wrap(compiler, "get_ptxas_version", lambda _: forgetful(version_text))
    patches.wrap(compiler, "ptx_get_version", explaining, params=("cuda_version",))
    patches.wrap(compiler, "get_features", lambda memo: forgetful(memo.__wrapped__), params=("options", "arch"))
    patches.wrap(compiler.CUDABackend, "hash", lambda memo: forgetful(memo.__wrapped__))
    patches.wrap(compiler.CUDABackend, "add_stages", checked, params=("stages", "options"))
    if hasattr(type(sys.modules["triton.knobs"].nvidia), "ptxas_options"):
        patches.wrap(compiler.CUDABackend, "parse_options", _with_ptxas_options, params=("opts",))


def _with_ptxas_options(stock: Callable[..., Any]) -> Callable[..., Any]:
    def parse_options(self: Any, opts: dict[str, Any]) -> Any:
        options = stock(self, opts)
        if opts.get("ptx_options") is None:  # Triton's default is the variable's text at import.
            object.__setattr__(options, "ptx_options", nvidia.ptxas_options)
        return options

    return parse_options
