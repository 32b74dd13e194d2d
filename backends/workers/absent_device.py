"""A driver that stands in for a GPU which is not there."""

from __future__ import annotations

from typing import Any


class AbsentDevice:
    """All that Triton asks of a driver before it loads a kernel."""

    def __init__(self, name: Any) -> None:
        """`name` is a target's, or the target itself."""
        from triton.backends.compiler import GPUTarget

        if not isinstance(name, str):
            self._target = name
        elif name.startswith("sm"):
            self._target = GPUTarget("cuda", int(name[2:]), 32)
        else:
            self._target = GPUTarget("hip", name, 64 if name.startswith("gfx9") else 32)

    def get_current_target(self) -> Any:
        return self._target

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: object = None) -> int:
        return 0

    def get_active_torch_device(self) -> Any:
        import torch

        return torch.device("cuda", 0)

    def get_benchmarker(self) -> None:
        """Triton 3.4 asks when `@triton.autotune` decorates."""
