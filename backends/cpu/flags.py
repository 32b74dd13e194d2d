"""Chooses the C compiler's flags for a kernel."""

from __future__ import annotations

import platform

# The generated code relies on the first two. The others only give up `errno` and the floating-point status flags.
_SEMANTICS = ("-fwrapv", "-fno-strict-aliasing", "-fno-math-errno", "-fno-trapping-math")
_FAST_MATH = ("-DKNOBS_FAST_MATH", "-freciprocal-math", "-fno-signed-zeros")


def arch_flags(arch: str) -> tuple[str, ...]:
    """Return the flags that select the processor which `cpu.arch` names."""
    on_x86 = platform.machine() == "x86_64"
    flags = []
    if arch != "generic":
        flags.append(f"-march={arch}" if on_x86 or arch.startswith("armv") else f"-mcpu={arch}")
    if on_x86:
        flags.append("-mprefer-vector-width=512")
    return tuple(flags)


def kernel_flags(arch: str, opt_level: int, fp_fusion: bool, fast_math: bool) -> tuple[str, ...]:
    """Return all flags for a kernel with these options."""
    return (
        *(f"-O{opt_level}", "-ftree-vectorize", "-std=gnu11", "-nostartfiles"),
        "-Werror=implicit-function-declaration",
        "-fno-builtin",  # Else a short copy becomes a memcpy in narrow moves, on which the next vector load stalls.
        f"-ffp-contract={'fast' if fp_fusion or fast_math else 'off'}",
        *_SEMANTICS,
        *arch_flags(arch),
        *(_FAST_MATH if fast_math else ()),
    )
