"""Runs on the CPU a kernel whose IR Triton's front end made for a GPU."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

from knobs.backends.adapters import triton
from knobs.backends.cpu import compiler, launch, toolchain
from knobs.backends.cpu.errors import UnsupportedError
from knobs.backends.kernels import front_end


def runnable(
    src: triton.Source, text: str, *, debug: bool = False, enable_fp_fusion: bool = True
) -> Callable[..., None]:
    """Build the CPU code for `text`, the front end's output for `src`, and return `run(x, y, z, *args)`.

    `run` takes the grid and then all of the kernel's arguments, constants included, as a launcher does. Its tensors
    must be on the CPU. The `cpu` knobs apply, and the machine code comes from the cache if it was built before.
    Triton's hooks and listeners hear of neither the build nor the launches.

    Raise `UnsupportedError`, with the operation and its source line, for a kernel that the backend cannot run.
    """
    compiler.refuse_gluon(src.language)
    backend = compiler.CPUBackend(compiler.make_target())
    options = backend.parse_options({"debug": debug, "enable_fp_fusion": enable_fp_fusion})
    metadata: dict[str, Any] = {}
    source = _to_c(src.name, text, metadata, options)
    function = launch.load(metadata["name"], toolchain.compile_kernel(source, options))
    launcher = launch.make_launcher(src, types.SimpleNamespace(**metadata))

    def run(x: int, y: int, z: int, *args: Any) -> None:
        launcher(x, y, z, 0, function, None, None, None, None, *args)

    return run


def _to_c(name: str, text: str, metadata: dict[str, Any], options: compiler.CPUOptions) -> str:
    """Return the C for the front end's output, and fill in `metadata`."""
    ir = triton.native().ir
    context = ir.context()
    ir.load_dialects(context)
    if hasattr(context, "disable_multithreading"):  # Its threads would hang a child that is forked later.
        context.disable_multithreading()
    try:
        module = compiler.make_ttir(front_end.parse(text, context))
    except (front_end.Unreadable, RuntimeError) as error:
        raise UnsupportedError(
            f"The CPU backend cannot run {name}: Triton cannot lower its IR without a GPU's own operations ({error})."
        ) from None
    return compiler.make_c(module, metadata, options)
