"""The smallest kernel that shows whether Triton can compile, load and launch on this GPU."""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl


def _store_seven(out):  # type: ignore[no-untyped-def]
    tl.store(out, 7)


def launch() -> bool:
    """Run the kernel, and return whether its result is right."""
    kernel: Any = triton.jit(_store_seven)
    out = torch.empty(1, dtype=torch.int32, device="cuda")
    kernel[(1,)](out)
    return bool(out.item() == 7)
