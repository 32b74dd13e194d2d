"""Three ordinary Triton kernels. Nothing in them knows of knobs."""

import triton
import triton.language as tl


@triton.jit
def vector_add(left, right, out, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    tl.device_assert(count > 0, "there is nothing to add")
    tl.store(out + at, tl.load(left + at, inside) + tl.load(right + at, inside), inside)


@triton.jit
def softmax(scores, out, width, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    at = tl.program_id(0) * width + column
    row = tl.load(scores + at, column < width, float("-inf"))
    weight = tl.exp(row - tl.max(row, 0))
    tl.store(out + at, weight / tl.sum(weight, 0), column < width)


@triton.jit
def matmul(left, right, out, size, BLOCK: tl.constexpr):
    """The product of two square matrices."""
    span = tl.arange(0, BLOCK)
    row = (tl.program_id(0) * BLOCK + span)[:, None]
    column = (tl.program_id(1) * BLOCK + span)[None, :]
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, size, BLOCK):
        across, down = start + span[None, :], start + span[:, None]
        one = tl.load(left + row * size + across, (row < size) & (across < size), 0.0)
        other = tl.load(right + down * size + column, (down < size) & (column < size), 0.0)
        total += tl.dot(one, other, input_precision="ieee")
    tl.store(out + row * size + column, total, (row < size) & (column < size))
