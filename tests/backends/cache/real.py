"""A real kernel that is quick to compile."""

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

SM90 = GPUTarget("cuda", 90, 32)
GFX942 = GPUTarget("hip", "gfx942", 64)


@triton.jit
def fill(out, VALUE: tl.constexpr):
    tl.static_assert(VALUE >= 0)
    tl.store(out + tl.arange(0, 64), VALUE)


def compile_fill(value=0, target=SM90):
    return triton.compile(ASTSource(fill, {"out": "*i32", "VALUE": "constexpr"}, {"VALUE": value}), target=target)
