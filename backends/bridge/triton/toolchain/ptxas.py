"""Makes the NVIDIA backend follow a change of ptxas or its options, and raise for a ptxas that does not fit."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from knobs.backends.adapters import triton
from knobs.backends.bridge.patching import Group
from knobs.backends.bridge.replacing import like_a_memo, without_memo
from knobs.namespaces import nvidia
from knobs.namespaces.tools import probe

_MODULE = "triton.backends.nvidia.compiler"

group = Group("ptxas", lost="a change of ptxas or its options may be ignored, and an old ptxas ends the process")


def _version_text(arch: int = 80) -> str:
    """Return what Triton puts in the key: the tool's own words."""
    return probe(triton.ptxas_for(arch).path)[1] if nvidia.mock_ptx_version is None else nvidia.mock_ptx_version


group.replace(f"{_MODULE}:get_ptxas_version")(lambda _: like_a_memo(_version_text))
group.replace(f"{_MODULE}:get_features", ["options", "arch"])(without_memo)
group.replace(f"{_MODULE}:CUDABackend.hash")(without_memo)


@group.wrap(f"{_MODULE}:ptx_get_version", ["cuda_version"])
def _explaining_an_unknown_version(original: Callable[[str], int], cuda_version: str) -> int:
    """Return the PTX version of a CUDA release. For an unknown one, raise an error that names the fix."""
    try:
        return original(cuda_version)
    except RuntimeError:
        from knobs.backends.build import ptxas

        raise ptxas.unknown_to_triton(cuda_version) from None


@group.wrap(f"{_MODULE}:CUDABackend.add_stages", ["stages", "options"])
def _checking_ptxas(
    original: Callable[..., object], backend: Any, stages: object, options: Any, *more: Any, **named: Any
) -> object:
    """Add the NVIDIA stages. First raise `BuildError` if ptxas or `ptx_version` does not fit the target."""
    from knobs.backends.build import ptxas

    target = backend.target.arch
    tool = triton.ptxas_for(target)
    for capability in {target, backend._parse_arch(options.arch)}:
        ptxas.check_ptxas(tool.path, tool.version, capability, ptxas.deciding_knob(target))
        if options.ptx_version is not None:
            ptxas.check_ptx_version(options.ptx_version, capability)
    return original(backend, stages, options, *more, **named)


@group.wrap(f"{_MODULE}:CUDABackend.parse_options", ["opts"], triton.has_ptxas_options)
def _with_ptxas_options(original: Callable[..., object], backend: object, opts: dict[str, Any]) -> object:
    """Parse a compile's options, with the present `nvidia.ptxas_options` unless the caller gave its own."""
    options = original(backend, opts)
    if opts.get("ptx_options") is None:  # Triton's default is the variable's text at import.
        object.__setattr__(options, "ptx_options", nvidia.ptxas_options)
    return options
