"""Kernels of the kinds that people run. The tests check them, and benchmarks/cpu.py times some of them."""

import triton
import triton.language as tl


@triton.jit
def copy(source, target, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + at, tl.load(source + at, mask=at < count), mask=at < count)


@triton.jit
def add(left, right, out, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    tl.store(out + at, tl.load(left + at, mask=inside) + tl.load(right + at, mask=inside), mask=inside)


@triton.jit
def softmax(scores, out, width, row_stride, column_stride, BLOCK: tl.constexpr):
    row, column = tl.program_id(0), tl.arange(0, BLOCK)
    inside = column < width
    x = tl.load(scores + row * row_stride + column * column_stride, mask=inside, other=-float("inf")).to(tl.float32)
    weights = tl.exp(x - tl.max(x, 0))
    tl.store(out + row * width + column, weights / tl.sum(weights, 0), mask=inside)


@triton.jit
def matmul(a, b, out, m, n, k, a_m, a_k, b_k, b_n, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    rows = tl.program_id(0) * M + tl.arange(0, M)
    columns = tl.program_id(1) * N + tl.arange(0, N)
    depth = tl.arange(0, K)
    a += (rows % m)[:, None] * a_m + depth[None, :] * a_k
    b += depth[:, None] * b_k + (columns % n)[None, :] * b_n
    wide: tl.constexpr = out.dtype.element_ty if out.dtype.element_ty.primitive_bitwidth >= 32 else tl.float32
    total = tl.zeros((M, N), wide)
    for done in range(0, k, K):
        left = tl.load(a, mask=depth[None, :] < k - done, other=0)
        right = tl.load(b, mask=depth[:, None] < k - done, other=0)
        total = tl.dot(left, right, total, input_precision="ieee", out_dtype=wide)
        a += K * a_k
        b += K * b_k
    tl.store(out + rows[:, None] * n + columns[None, :], total, mask=(rows < m)[:, None] & (columns < n)[None, :])


@triton.jit
def dropout(x, out, count, rate, seed, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    kept = tl.rand(seed, at) >= rate
    tl.store(out + at, tl.where(kept, tl.load(x + at, mask=at < count) / (1 - rate), 0), mask=at < count)


@triton.jit
def norm(x, weight, bias, out, means, scales, width, stride, eps, CENTRED: tl.constexpr, BLOCK: tl.constexpr):
    """ValueSource norm if CENTRED, else RMS norm."""
    row, column = tl.program_id(0), tl.arange(0, BLOCK)
    inside = column < width
    values = tl.load(x + row * stride + column, mask=inside, other=0).to(tl.float32)
    if CENTRED:
        mean = tl.sum(values, 0) / width
        tl.store(means + row, mean)
        values = tl.where(inside, values - mean, 0)
    scale = tl.rsqrt(tl.sum(values * values, 0) / width + eps)
    tl.store(scales + row, scale)
    result = values * scale * tl.load(weight + column, mask=inside) + tl.load(bias + column, mask=inside)
    tl.store(out + row * width + column, result, mask=inside)


@triton.jit
def norm_backward(
    x, weight, grad, means, scales, d_x, d_weight, d_bias, width, stride, CENTRED: tl.constexpr, BLOCK: tl.constexpr
):
    row, column = tl.program_id(0), tl.arange(0, BLOCK)
    inside = column < width
    values = tl.load(x + row * stride + column, mask=inside, other=0).to(tl.float32)
    upstream = tl.load(grad + row * width + column, mask=inside, other=0).to(tl.float32)
    scale = tl.load(scales + row)
    if CENTRED:
        values -= tl.load(means + row)
    normed = tl.where(inside, values * scale, 0)
    weighted = upstream * tl.load(weight + column, mask=inside, other=0)
    result = weighted - normed * (tl.sum(weighted * normed, 0) / width)
    if CENTRED:
        result -= tl.sum(weighted, 0) / width
    tl.store(d_x + row * width + column, result * scale, mask=inside)
    tl.atomic_add(d_weight + column, upstream * normed, mask=inside)
    tl.atomic_add(d_bias + column, upstream, mask=inside)


@triton.jit
def attention(q, k, v, out, length, scale, CAUSAL: tl.constexpr, D: tl.constexpr, M: tl.constexpr, N: tl.constexpr):
    """Softmax attention that never holds a whole row of scores. The tensors are (heads, length, D)."""
    head = tl.program_id(1) * length * D
    rows, feature = tl.program_id(0) * M + tl.arange(0, M), tl.arange(0, D)
    own = head + rows[:, None] * D + feature[None, :]
    queries = tl.load(q + own, mask=rows[:, None] < length, other=0)
    peak = tl.full((M,), -float("inf"), tl.float32)
    total = tl.zeros((M,), tl.float32)
    mixed = tl.zeros((M, D), tl.float32)
    for start in range(0, tl.minimum(length, (tl.program_id(0) + 1) * M) if CAUSAL else length, N):
        columns = start + tl.arange(0, N)
        theirs = head + columns[:, None] * D + feature[None, :]
        keys = tl.load(k + theirs, mask=columns[:, None] < length, other=0)
        visible = columns[None, :] < length
        if CAUSAL:
            visible &= columns[None, :] <= rows[:, None]
        scores = tl.where(visible, tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        values = tl.load(v + theirs, mask=columns[:, None] < length, other=0)
        mixed = tl.dot(weights.to(values.dtype), values, mixed * fade[:, None], input_precision="ieee")
        total = total * fade + tl.sum(weights, 1)
        peak = new_peak
    tl.store(out + own, mixed / total[:, None], mask=rows[:, None] < length)


@triton.jit
def cross_entropy(logits, labels, losses, classes, stride, IGNORED: tl.constexpr, BLOCK: tl.constexpr):
    """The loss of each row. The logits are replaced by their gradient."""
    row = tl.program_id(0).to(tl.int64)
    logits += row * stride
    label = tl.load(labels + row)
    if label == IGNORED:
        for start in range(0, classes, BLOCK):
            column = start + tl.arange(0, BLOCK)
            tl.store(logits + column, 0, mask=column < classes)
        tl.store(losses + row, 0)
        return
    peak, total = -float("inf"), 0.0
    for start in range(0, classes, BLOCK):
        column = start + tl.arange(0, BLOCK)
        x = tl.load(logits + column, mask=column < classes, other=-float("inf"))
        new_peak = tl.maximum(peak, tl.max(x, 0))
        total = total * tl.exp(peak - new_peak) + tl.sum(tl.exp(x - new_peak), 0)
        peak = new_peak
    tl.store(losses + row, peak + tl.log(total) - tl.load(logits + label))
    tl.debug_barrier()
    for start in range(0, classes, BLOCK):
        column = start + tl.arange(0, BLOCK)
        x = tl.load(logits + column, mask=column < classes)
        tl.store(logits + column, tl.exp(x - peak) / total - (column == label), mask=column < classes)


@triton.jit
def rope(x, heads, half, base, HEADS: tl.constexpr, HALF: tl.constexpr):
    """Rotates each pair of neighbouring features in place. x is (positions, heads, 2 * half)."""
    position, head, feature = tl.program_id(0), tl.arange(0, HEADS)[:, None], tl.arange(0, 2 * HALF)[None, :]
    x += (position * heads + head) * 2 * half + feature
    inside = (head < heads) & (feature < 2 * half)
    even, odd = tl.split(tl.reshape(tl.load(x, mask=inside), (HEADS, HALF, 2)))
    angle = position * tl.exp(-tl.log(base) * tl.arange(0, HALF)[None, :] / half)
    cos, sin = tl.cos(angle), tl.sin(angle)
    tl.store(x, tl.interleave(even * cos - odd * sin, even * sin + odd * cos), mask=inside)


@triton.jit
def cumulative_sum(x, out, width, row_stride, column_stride, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    before = tl.zeros((), out.dtype.element_ty)
    for start in range(0, width, BLOCK):
        column = start + tl.arange(0, BLOCK)
        values = tl.load(x + row * row_stride + column * column_stride, mask=column < width, other=0)
        tl.store(out + row * width + column, before + tl.cumsum(values, 0), mask=column < width)
        before += tl.sum(values, 0)


@triton.jit
def scatter(source, places, out, count, ADD: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    target, values = out + tl.load(places + at, mask=inside), tl.load(source + at, mask=inside)
    if ADD:
        tl.atomic_add(target, values, mask=inside)
    else:
        tl.store(target, values, mask=inside)


@triton.jit
def copy_rows(source, target, row_stride, column_stride, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    """`source` is contiguous, and `target` has these strides."""
    row, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    tl.store(target + row * row_stride + column * column_stride, tl.load(source + row * WIDTH + column))
