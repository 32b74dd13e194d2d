"""Small kernels for pretended cards, and calls of them that need no torch."""

import triton
import triton.language as tl
from triton.runtime.jit import MockTensor


def fill(out, count, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK != 8)
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.full((BLOCK,), BLOCK, out.dtype.element_ty), at < count)


def tuned(*candidates, **options):
    """A new autotuned `fill`. Each candidate is its block and its warps."""
    configs = [triton.Config({"BLOCK": block}, num_warps=warps) for block, warps in candidates]
    return triton.autotune(configs, key=[], **options)(triton.jit(fill))


TOO_WIDE, REFUSED = (16, 64), (8, 1)


def launch(kernel, out=None, count=16):
    return kernel[(1,)](MockTensor(tl.float32) if out is None else out, count)


@triton.jit
def product(left, right, out, SIZE: tl.constexpr, DEPTH: tl.constexpr):
    row, inner = tl.arange(0, SIZE), tl.arange(0, DEPTH)
    first = tl.load(left + row[:, None] * DEPTH + inner[None, :])
    second = tl.load(right + inner[:, None] * SIZE + row[None, :])
    tl.store(out + row[:, None] * SIZE + row[None, :], tl.dot(first, second))


@triton.jit
def crowded(out, BLOCK: tl.constexpr):
    values = tl.load(out + tl.arange(0, BLOCK))
    tl.store(out + tl.arange(0, BLOCK), values - tl.sum(values, 0))


@triton.jit
def only_for_a_gpu(out):
    tl.store(out, tl.inline_asm_elementwise("mov.u32 $0, %total_smem_size;", "=r", [], tl.int32, False, 1))
