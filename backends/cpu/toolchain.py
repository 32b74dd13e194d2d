"""Stage 6: from C to machine code, through the builder and so through the cache."""

from __future__ import annotations

import functools
import hashlib
import platform
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from knobs.backends import build

if TYPE_CHECKING:
    from knobs.backends.cpu.compiler import CPUOptions

_HERE = Path(__file__).resolve().parent
_INCLUDE = _HERE / "include"
_RUNTIME = _HERE / "runtime"

# The generated code relies on the first two. The others only give up `errno` and the floating-point status flags.
_SEMANTICS = ("-fwrapv", "-fno-strict-aliasing", "-fno-math-errno", "-fno-trapping-math")
_FAST_MATH = ("-DKNOBS_FAST_MATH", "-freciprocal-math", "-fno-signed-zeros")


def arch_flags(arch: str) -> tuple[str, ...]:
    on_x86 = platform.machine() == "x86_64"
    choice = () if arch == "generic" else (f"-march={arch}" if on_x86 or arch.startswith("armv") else f"-mcpu={arch}",)
    return (*choice, "-mprefer-vector-width=512") if on_x86 else choice


def compile_kernel(source: str, options: CPUOptions) -> bytes:
    """The shared object for a kernel's C."""
    flags = (
        *(f"-O{options.opt_level}", "-ftree-vectorize", "-std=gnu11", "-nostartfiles"),
        "-Werror=implicit-function-declaration",
        "-fno-builtin",  # Else a short copy becomes a memcpy in narrow moves, on which the next vector load stalls.
        f"-ffp-contract={'fast' if options.enable_fp_fusion or options.fast_math else 'off'}",
        *_SEMANTICS,
        *arch_flags(options.arch),
        *(_FAST_MATH if options.fast_math else ()),
    )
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
    """The module that loads and launches kernels. A process has one, and so one pool of threads."""
    source = (_RUNTIME / "module.c").read_text(encoding="utf-8")
    return build.load_module(
        "knobs_cpu", source, include_dirs=[_RUNTIME, _INCLUDE], flags=["-O1", "-pthread"], libraries=["dl"]
    )


@functools.cache
def _own_source() -> str:
    files = sorted(path for pattern in ("*.py", "emit/*.py", "include/*.h") for path in _HERE.glob(pattern))
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in files)).hexdigest()


def identity(arch: str) -> str:
    """A digest of this backend's source, the C compiler, its flags and the processor."""
    parts = (_own_source(), platform.machine(), build.compiler_identity("c", arch_flags(arch)))
    return hashlib.sha256("-".join(parts).encode()).hexdigest()
