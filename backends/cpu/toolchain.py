"""Compiles C to machine code, through the builder and so through the cache."""

from __future__ import annotations

import functools
import hashlib
import platform
from pathlib import Path
from types import ModuleType
from typing import Any

from knobs.backends import build
from knobs.backends.build.store import toolchain_state
from knobs.backends.cpu.flags import arch_flags, kernel_flags
from knobs.backends.cpu.revision import generator_digest

_HERE = Path(__file__).resolve().parent
_INCLUDE = _HERE / "include"
_RUNTIME = _HERE / "runtime"


def compile_kernel(source: str, options: Any) -> bytes:
    """Return the bytes of the shared object for a kernel's C."""
    flags = kernel_flags(options.arch, options.opt_level, options.enable_fp_fusion, options.fast_math)
    try:
        path = build.build_library("kernel", source, include_dirs=[_INCLUDE], libraries=["m"], flags=flags)
    except build.BuildError as error:
        if options.arch == "native" or options.arch not in error.output:
            raise
        advice = f"The C compiler refused cpu.arch={options.arch!r}. Use native, generic, or a processor that it knows."
        raise build.BuildError(f"{advice}\n{error}", error.command, error.output) from None
    return Path(path).read_bytes()


@functools.cache
def runtime() -> ModuleType:
    """Return the C module that loads and launches kernels. A process has one, and so one pool of threads."""
    source = (_RUNTIME / "module.c").read_text(encoding="utf-8")
    return build.load_module(
        "knobs_cpu", source, include_dirs=[_RUNTIME, _INCLUDE], flags=["-O1", "-pthread"], libraries=["dl"]
    )


def identity(arch: str) -> str:
    """Return a digest of the code generator, the C compiler, its flags, their files and the processor."""
    return state(arch)[0]


def state(arch: str) -> tuple[str, object]:
    """Return `identity(arch)` and its files' stamps, which show a change even if it was undone."""
    digest, stamps = toolchain_state("c", arch_flags(arch))
    return hashlib.sha256(f"{generator_digest()}-{platform.machine()}-{digest}".encode()).hexdigest(), stamps
