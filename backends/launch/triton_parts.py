"""What the short path needs of Triton. The bridge hands it in."""

from __future__ import annotations

from typing import Any, NamedTuple

ABSENT: Any = object()  # a parameter's default; the `grid` of a call of `run`, which has it among its keywords
# The `__reduce__` of what we keep on a kernel: a copy starts without it, and unpickling needs no knobs.
UNSHARED = (tuple, ())

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


class TritonParts(NamedTuple):
    knobs: Any
    """The module `triton.knobs`."""
    driver: Any
    """The object whose `active` is the driver."""
    compiled_kernel: type
    config: Any
    constexpr: Any
    dtype: Any
    function: Any
    picks: type
    """The subclass of `dict` that an autotuner's `cache` is. Each of its items is a pick that Triton would use."""
