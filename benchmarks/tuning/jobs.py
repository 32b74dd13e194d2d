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


def model():
    """A forward and backward pass of a small model of flash-linear-attention's: 26 kernels, 348 variants."""
    from fla.models import KDAConfig, KDAForCausalLM

    torch.manual_seed(0)
    config = KDAConfig(vocab_size=4096, hidden_size=512, num_heads=4, head_dim=128, num_hidden_layers=2)
    network, tokens = KDAForCausalLM(config).to("cuda", torch.bfloat16), torch.randint(4096, (2, 1024)).cuda()

    def step():
        loss = network(tokens, labels=tokens).loss
        loss.backward()
        return loss

    return step, lambda loss: 7 < loss.item() < 10 and all(each.grad.isfinite().all() for each in network.parameters())


@triton.jit
def multiply_rows(left, right, out, rows, size, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr):
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    column, inner = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :], tl.arange(0, DEPTH)
    left, right = left + row % rows * size + inner[None, :], right + inner[:, None] * size + column
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for _ in range(0, size, DEPTH):
        total = tl.dot(tl.load(left), tl.load(right), total)
        left, right = left + DEPTH, right + DEPTH * size
    tl.store(out + row * size + column, total.to(tl.float16), row < rows)


def matmuls():
    """From 16 to 8,192 rows, over tiles from the smallest to some that fit no GPU."""
    tiles = itertools.product((16, 64, 128, 256), (64, 128, 256), (64, 128), (4, 8))
    configs = [triton.Config({"ROWS": m, "COLUMNS": n, "DEPTH": k}, num_warps=warps) for m, n, k, warps in tiles]
    kernel, size = triton.autotune(configs, ["rows"])(multiply_rows), 4096
    left, right, out = (torch.randn(rows, size, device="cuda", dtype=torch.float16) for rows in (8192, size, 8192))

    def grid(meta):
        return triton.cdiv(meta["rows"], meta["ROWS"]), size // meta["COLUMNS"]

    def call():
        for rows in (16, 128, 1024, 8192):
            kernel[grid](left, right, out, rows, size)

    return call, lambda _: out.allclose(left @ right, atol=0.5, rtol=0.01)


@triton.jit
def attend(queries, keys, values, out, length, HEAD: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    head = tl.program_id(1) * length * HEAD + tl.arange(0, HEAD)[None, :]
    rows = head + (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None] * HEAD
    query, total = tl.load(queries + rows), tl.zeros((ROWS, HEAD), tl.float32)
    peak, weight = tl.full((ROWS,), float("-inf"), tl.float32), tl.zeros((ROWS,), tl.float32)
    for start in range(0, length, COLUMNS):
        columns = head + (start + tl.arange(0, COLUMNS))[:, None] * HEAD
        scores = tl.dot(query, tl.trans(tl.load(keys + columns))) * (1.442695 / HEAD**0.5)
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        shares, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        total = tl.dot(shares.to(tl.float16), tl.load(values + columns), total * decay[:, None])
        peak, weight = new_peak, weight * decay + tl.sum(shares, 1)
    tl.store(out + rows, (total / weight[:, None]).to(tl.float16))


def attention():
    shapes = itertools.product((64, 128, 256), (32, 64, 128), (4, 8), (2, 3))
    configs = [triton.Config({"ROWS": m, "COLUMNS": n}, num_warps=w, num_stages=stages) for m, n, w, stages in shapes]
    *inputs, out = torch.randn(4, 1, 32, 4096, 128, device="cuda", dtype=torch.float16)
    launch = triton.autotune(configs, ["length"])(attend)[lambda meta: (4096 // meta["ROWS"], 32)]
    reference = torch.nn.functional.scaled_dot_product_attention
    return lambda: launch(*inputs, out, 4096, 128), lambda _: out.allclose(reference(*inputs), atol=0.01)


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
