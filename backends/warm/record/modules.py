"""Builds the C modules that Triton's driver needs to load and launch a kernel, without that driver."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable
from typing import Any

from knobs.backends.adapters import triton
from knobs.backends.build import drivers
from knobs.backends.launch import building
from knobs.core.errors import KnobError
from knobs.namespaces import runtime

# For each backend: its module, the class that builds the driver's module, and the launcher.
_DRIVERS = {
    "cuda": ("triton.backends.nvidia.driver", "CudaUtils", "CudaLauncher"),
    "hip": ("triton.backends.amd.driver", "HIPUtils", "HIPLauncher"),
}


def build_for(kernel: triton.CompiledKernel, driver: Any) -> list[str]:
    """Build the kernel's driver and launcher modules. Return a warning if they cannot be built."""
    backend = kernel.metadata.target.backend
    if backend not in _DRIVERS:
        problem = _attempt(driver.launcher_cls, kernel.src, kernel.metadata)
    else:
        problem, module = _driver_module(backend), importlib.import_module(_DRIVERS[backend][0])
        if not problem and hasattr(module, "make_launcher"):  # Later releases have one launcher, in the driver's.
            problem = _attempt(getattr(module, _DRIVERS[backend][2]), kernel.src, kernel.metadata)
    return [f"The machine that launches needs a C compiler and Python.h: {problem}"] if problem else []


@functools.cache
def _driver_module(backend: str) -> str:
    """Build the driver's module and our short path, once. Return why the former cannot be built, or ""."""
    module, utils, _ = _DRIVERS[backend]
    if runtime.fast_launch:
        with contextlib.suppress(KnobError):  # Without it, launches are only slower.
            building.here()
    return _attempt(getattr(importlib.import_module(module), utils))


def _attempt(build: Callable[..., object], *arguments: object) -> str:
    """Call `build` until its module is in the cache. Return why that failed, or ""."""
    try:
        with drivers.building_ahead(), contextlib.suppress(drivers.BuiltAhead):
            build(*arguments)
    except Exception as error:
        return f"Triton's driver and launcher modules cannot be built here. {' '.join(str(error).split())[:400]}"
    return ""
