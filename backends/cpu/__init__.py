"""Runs `@triton.jit` kernels on the CPU, compiled to native code.

A kernel goes through `parse`, `simplify` and `emit` to C, then through `toolchain` to a shared
object, which `launch` runs on a pool of threads. `compiler` and `driver` present these to Triton,
and `from_ir` runs IR that was made for a GPU.
"""

from __future__ import annotations

from typing import Any

from knobs.backends.cpu.errors import KernelAssertionError, OutOfBoundsError, UnsupportedError
from knobs.core import state
from knobs.namespaces import runtime

__all__ = [
    "KernelAssertionError",
    "OutOfBoundsError",
    "UnsupportedError",
    "activate",
    "deactivate",
    "launch_count",
    "target",
]


def activate() -> None:
    """Run kernels on the CPU from now on. The same as `knobs.runtime.backend = "cpu"`."""
    runtime.backend = "cpu"


def deactivate() -> None:
    """Leave the choice of device to Triton again. The same as `knobs.runtime.backend = "auto"`."""
    runtime.backend = "auto"


def target(arch: str | None = None) -> Any:
    """Return a target for `triton.compile`, which needs no `activate()`. `arch` stands in for `cpu.arch`."""
    from knobs.backends.cpu.compiler import make_target

    state.using()
    return make_target(arch)


def launch_count() -> int:
    """Return how many kernels this process has launched on the CPU."""
    from knobs.backends.cpu import toolchain

    if not toolchain.runtime.cache_info().currsize:  # Nothing has been launched, so do not build the runtime.
        return 0
    return int(toolchain.runtime().launches())
