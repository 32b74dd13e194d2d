"""The jobs of `benchmarks/autotune.py`. Each makes its inputs, and returns its call and a check of the result."""

import itertools
import os

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

TILES = [
    triton.Config({"ROWS": rows, "COLUMNS": columns, "DEPTH": depth}, num_warps=warps)
    for rows, columns, depth, warps in itertools.product((64, 128), (64, 128, 256), (32, 64), (4, 8))
]


@triton.jit
def multiply(left, right, out, size, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr):
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None] * size
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, size, DEPTH):
        inner = start + tl.arange(0, DEPTH)
        total += tl.dot(tl.load(left + row + inner[None, :]), tl.load(right + inner[:, None] * size + column))
    tl.store(out + row + column, total)


@triton.jit
def add(left, right, out, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(left + at) + tl.load(right + at))


def _tensors():
    size, device, dtype = (2048, "cuda", torch.float16) if torch.cuda.is_available() else (256, "cpu", torch.float32)
    return *torch.randn(2, size, size, dtype=dtype).to(device), torch.empty(size, size, device=device)


def _multiplying(left, right, out, size):
    kernel = triton.autotune(TILES, ["size"])(multiply)
    return lambda: kernel[lambda meta: (size // meta["ROWS"], size // meta["COLUMNS"])](left, right, out, size)


def matmul():
    left, right, out = _tensors()
    call = _multiplying(left, right, out, len(out))
    return call, lambda _: out.allclose(left.float() @ right.float(), atol=0.1, rtol=0.01)


def quick():
    left, right, out = _tensors()
    kernel = triton.autotune([triton.Config({"BLOCK": block}) for block in (256, 1024)], [])(add)
    launch = kernel[lambda meta: (out.numel() // meta["BLOCK"],)]
    return lambda: launch(left, right, out), lambda _: out.equal((left + right).float())


def gla():
    from fla.ops.gla import chunk_gla
    from fla.ops.gla.naive import naive_recurrent_gla

    inputs = torch.randn(4, 2, 1024, 4, 128)
    inputs[3] = torch.nn.functional.logsigmoid(inputs[3])
    inputs = inputs.bfloat16().cuda().unbind()

    def is_right(out):
        expected = naive_recurrent_gla(*inputs)[0].float()
        return (out.float() - expected).norm() < 0.02 * expected.norm()

    return lambda: chunk_gla(*inputs)[0], is_right


class AbsentGPU:
    """Compiles for sm80, and launches nothing."""

    class utils:
        get_device_properties = staticmethod(lambda device: {"max_shared_mem": 163 << 10})
        load_binary = staticmethod(lambda *_: (1, 1, 1, 0, 1024))
        unload_module = staticmethod(lambda *_: None)

    launcher_cls = staticmethod(lambda *_: lambda *_: None)
    get_current_device = get_current_stream = staticmethod(lambda *_: 0)
    get_current_target = staticmethod(lambda: GPUTarget("cuda", 80, 32))


def sm80():
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    triton.runtime.driver.set_active(AbsentGPU())
    half, single = triton.MockTensor(tl.float16), triton.MockTensor(tl.float32)
    return _multiplying(half, half, single, 2048), lambda _: True
