"""The kernels of engine.py."""

import triton
import triton.language as tl


@triton.jit
def early():
    tl.static_assert(True)


@triton.autotune([triton.Config({"SIZE": size}) for size in (1, 2)], key=[], cache_results=True)
@triton.jit
def late(SIZE: tl.constexpr):
    tl.static_assert(SIZE > 0)
