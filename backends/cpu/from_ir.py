"""Runs on the CPU a kernel whose IR Triton's front end made for a GPU."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

from knobs.backends.adapters import triton
from knobs.backends.cpu import compiler, launch, parse, toolchain
from knobs.backends.cpu.errors import UnsupportedError
from knobs.backends.kernels import front_end

_MOST_AT_ONCE = 512  # More programs than a card has processors: a grid that waits for itself is seldom larger.
_MINIMUM_OR_MAXIMUM = (2, 3)  # The numbers by which `tt.descriptor_reduce` names them.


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
    described = types.SimpleNamespace(**metadata)
    on_the_cores = launch.make_launcher(src, described)
    all_at_once = launch.make_launcher(src, described, _MOST_AT_ONCE)

    def run(x: int, y: int, z: int, *args: Any) -> None:
        # On a card, the programs of a small grid run at the same time, so each may wait for any other.
        launcher = all_at_once if described.may_wait and x * y * z <= _MOST_AT_ONCE else on_the_cores
        launcher(x, y, z, 0, function, None, None, None, None, *args)

    return run


def _to_c(name: str, text: str, metadata: dict[str, Any], options: compiler.CPUOptions) -> str:
    """Return the C for the front end's output, and add what a launcher needs to `metadata`."""
    ir = triton.native().ir
    context = ir.context()
    ir.load_dialects(context)
    if hasattr(context, "disable_multithreading"):  # Its threads would hang a child that is forked later.
        context.disable_multithreading()
    try:
        module = front_end.parse(text, context)
        if "tt.descriptor_reduce" in text:
            _check_descriptor_atomics(module)
        compiler.make_ttir(module)
    except UnsupportedError:
        raise
    except (front_end.Unreadable, RuntimeError) as error:
        raise UnsupportedError(
            f"The CPU backend cannot run {name}: Triton cannot lower its IR without a GPU's own operations ({error})."
        ) from None
    return compiler.make_c(module, metadata, options)


def _check_descriptor_atomics(module: Any) -> None:
    """Raise `UnsupportedError` for the atomics that only a card has. Triton's pass would print the module and fail."""
    for op in parse.read(module).walk():
        compares = op.name == "tt.descriptor_reduce" and op.integer("kind") in _MINIMUM_OR_MAXIMUM
        if compares and op.operands[1].type.is_narrow_float:
            raise op.unsupported("an atomic minimum or maximum of 16-bit floats")
