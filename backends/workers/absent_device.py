"""A driver that stands in for a GPU which is not there."""

from __future__ import annotations

from knobs.backends.adapters import torch, triton
from knobs.backends.kernels import targets


class AbsentDevice:
    """All that Triton asks of a driver before it loads a kernel."""

    def __init__(self, target: triton.Target | str) -> None:
        self._target = targets.make(target) if isinstance(target, str) else target

    def get_current_target(self) -> triton.Target:
        return self._target

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: object = None) -> int:
        return 0

    def get_active_torch_device(self) -> object:
        return torch.package().device("cuda", 0)

    def get_benchmarker(self) -> None:
        """Return no benchmark. Triton 3.4 asks for one as soon as `@triton.autotune` decorates."""
