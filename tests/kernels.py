"""Kernels that the tests share, and ways to compile them without a GPU."""

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import MockTensor

TARGETS = {
    "sm80": GPUTarget("cuda", 80, 32),
    "sm90": GPUTarget("cuda", 90, 32),
    "sm100": GPUTarget("cuda", 100, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


@triton.jit
def add(left, right, out, count, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = index < count
    tl.device_assert(count >= 0, "a count is never negative")
    tl.store(out + index, tl.load(left + index, inside) + tl.load(right + index, inside), inside)


@triton.jit
def softmax(rows, out, width, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    at = tl.program_id(0) * width + column
    row = tl.load(rows + at, column < width, float("-inf"))
    weight = tl.exp(row - tl.max(row, 0))
    tl.store(out + at, weight / tl.sum(weight, 0), column < width)


@triton.jit
def matmul(left, right, out, size, BLOCK: tl.constexpr):
    """The product of two square matrices whose size is a multiple of BLOCK."""
    span = tl.arange(0, BLOCK)
    row = (tl.program_id(0) * BLOCK + span)[:, None] * size
    column = (tl.program_id(1) * BLOCK + span)[None, :]
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, size, BLOCK):
        inner = start + span
        total += tl.dot(tl.load(left + row + inner[None, :]), tl.load(right + inner[:, None] * size + column))
    tl.store(out + row + column, total * 0.5 + total * 0.5)


def source(kernel=add, block=32, pointer="*fp32"):
    *pointers, count, _ = kernel.arg_names
    signature = {**dict.fromkeys(pointers, pointer), count: "i32", "BLOCK": "constexpr"}
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(len(pointers) + 1)}
    return ASTSource(kernel, signature, {"BLOCK": block}, aligned)


def compile_for(target="sm80", kernel=add, block=32, **options):
    return triton.compile(source(kernel, block), target=TARGETS[target], options=options)


class AbsentGPU:
    """A driver that only names a target, so that `kernel.warmup` takes the JIT's own path to a real compile."""

    def __init__(self, target):
        self.target = TARGETS[target]

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device=None):
        return 0


def warm_up(kernel=add, block=32, **options):
    """What a launch would run, from the function's memory or else compiled. Needs an active driver."""
    return kernel.warmup(*[MockTensor(tl.float32)] * (len(kernel.arg_names) - 2), 64, BLOCK=block, grid=(1,), **options)
