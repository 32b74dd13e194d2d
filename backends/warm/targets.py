"""The names of targets, and a driver that stands in for a GPU which is not there."""

from __future__ import annotations

import re
from typing import Any

from knobs.core.errors import KnobValueError

_NAME = re.compile(r"sm([5-9]\d|[12]\d\d)|gfx(9|1\d)[0-9a-f]{2}|cpu")


def canonical(text: str) -> str:
    """Also takes the spellings `sm_90`, `sm_90a` and `gfx942:xnack-`."""
    name = re.sub(r"^sm_?(\d+)a?$", r"sm\1", text.strip().lower().partition(":")[0])
    if not _NAME.fullmatch(name):
        raise KnobValueError(
            f"{text!r} is not a target. Name an NVIDIA architecture (sm80 for the A100, sm90 for the H100), "
            "an AMD one (gfx942 for the MI300), or cpu."
        )
    return name


def backend_of(name: str) -> str:
    return "cuda" if name.startswith("sm") else "hip" if name.startswith("gfx") else name


class AbsentDevice:
    """All that Triton asks of a driver before it loads a kernel."""

    def __init__(self, name: str) -> None:
        from triton.backends.compiler import GPUTarget

        if name.startswith("sm"):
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
