"""A program without a main guard that checks its kernels' results, on the GPU or on the CPU backend."""

import torch
import triton
import triton.language as tl

from tests.kernels import add, matmul, softmax

device = triton.runtime.driver.active.get_active_torch_device()
torch.manual_seed(0)
SLOPE = tl.constexpr(float("0.25"))


def close(ours, theirs, tolerance=1e-5):
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=tolerance)


@triton.jit
def leaky(value):
    return tl.where(value > 0, value, value * SLOPE)


@triton.autotune([triton.Config({"BLOCK": 128 << n}, num_warps=1 << n) for n in range(3)], key=["count"])
@triton.heuristics({"WHOLE": lambda given: given["count"] % given["BLOCK"] == 0})
@triton.jit
def activate(values, out, count, FUNCTION: tl.constexpr, BLOCK: tl.constexpr, WHOLE: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = None if WHOLE else index < count
    tl.store(out + index, FUNCTION(tl.load(values + index, inside)), inside)


for dtype, count, skip in [(torch.float32, 1024, 0), (torch.float32, 1001, 1), (torch.float16, 1, 0)]:
    left, right, out = (torch.randn(count + skip, device=device).to(dtype)[skip:] for _ in range(3))
    add[(triton.cdiv(count, 256),)](left, right, out, count, BLOCK=256)
    close(out, left + right)

rows, out = torch.randn(2, 8, 100, device=device)
softmax[(8,)](rows, out, 100, BLOCK=128, num_warps=2)
close(out, rows.softmax(1))

left, right, out = torch.randn(3, 64, 64, device=device)
matmul[(2, 2)](left, right, out, 64, BLOCK=32, num_stages=2)
close(out, left @ right, 0.05)

values, out = torch.randn(2, 768, device=device)
activate[lambda chosen: (triton.cdiv(768, chosen["BLOCK"]),)](values, out, 768, leaky)
close(out, torch.nn.functional.leaky_relu(values, 0.25))
print("all right")
