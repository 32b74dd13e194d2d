"""Times the first call of an autotuned matmul. The tour runs it twice, each time with an empty cache.

Usage: python examples/cold_start.py [--install]
"""

import sys
import time

import kernels
import torch
import triton

import knobs

CANDIDATES = [triton.Config({"BLOCK": block}, num_warps=warps) for block in (16, 32, 64) for warps in (2, 4, 8, 16)]
matmul = triton.autotune(CANDIDATES, key=["size"])(kernels.matmul)

device = "cuda" if torch.cuda.is_available() else "cpu"
left, right, out = (torch.randn(256, 256, device=device) for _ in range(3))
install = "--install" in sys.argv

began = time.perf_counter()
if device == "cpu":
    knobs.runtime.backend = "cpu"
if install:
    knobs.install()
matmul[lambda meta: (256 // meta["BLOCK"],) * 2](left, right, out, 256)
result = out.cpu()
seconds = time.perf_counter() - began

torch.testing.assert_close(result, (left @ right).cpu(), atol=1e-3, rtol=1e-3)
label = "after knobs.install()" if install else "as Triton tunes it"
print(f"  {label:38} {seconds:5.1f} s   {len(CANDIDATES)} candidates, BLOCK={matmul.best_config.kwargs['BLOCK']} wins")
