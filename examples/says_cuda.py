"""A program for a GPU that knows nothing of knobs. Without one: knobs run --pretend h100 -- python says_cuda.py"""

import kernels
import torch
import triton

tiles = [triton.Config({"BLOCK": 16}, num_warps=warps) for warps in (64, 2, 4)]
matmul = triton.autotune(tiles, key=["size"])(kernels.matmul)

left, right, out = torch.randn(3, 64, 64, device="cuda")
matmul[4, 4](left, right, out, 64)
torch.testing.assert_close(out, left @ right, atol=1e-4, rtol=1e-4)
print(
    f"The product is right, on {out.device}: {torch.cuda.get_device_name()}, with {matmul.best_config.num_warps} warps"
)
