"""Runs `@triton.jit` kernels on the CPU, compiled to native code.

A kernel goes through `parse`, `simplify` and `emit` to C, then through `toolchain` to a shared
object, which `launch` runs on a pool of threads. `compiler` and `driver` present these to Triton.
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
    """A target for `triton.compile`, which needs no `activate()`. `arch` stands in for `cpu.arch`."""
    from knobs.backends.cpu.compiler import make_target

    state.using()
    return make_target(arch)


def launch_count() -> int:
    """How many kernels this process has launched on the CPU."""
    from knobs.backends.cpu import toolchain

    return int(toolchain.runtime().launches()) if toolchain.runtime.cache_info().currsize else 0
