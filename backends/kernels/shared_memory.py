"""Asks Triton how much shared memory a kernel needs, without compiling the kernel to its end.

Triton allocates that memory in the first, quick passes of its LLVM stage. So that stage runs on a copy of the TTGIR,
and is left just before the slow pass that lowers it.
"""

from __future__ import annotations

import contextlib
from typing import Any

from knobs.backends.adapters import triton
from knobs.backends.kernels import front_end


class _Allocated(BaseException):
    """Leaves the LLVM stage."""


def needed(ttgir: str, context: Any, target: triton.Target, options: dict[str, Any] | None) -> int | None:
    """Return the bytes of shared memory that a kernel needs at least, or `None` if this Triton does not tell."""

    def run_the_passes_so_far(passes: Any, *_: object) -> None:
        triton.run_passes(passes, module)
        raise _Allocated

    with contextlib.suppress(Exception):  # The compile itself reports any fault.
        module = front_end.parse(ttgir, context)
        try:
            triton.llvm_stage(target, options, in_place_of_lowering=run_the_passes_so_far)(module, {})
        except _Allocated:
            return int(module.get_int_attr("ttg.shared"))
    return None
