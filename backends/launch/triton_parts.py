"""What the short path needs of Triton. The bridge hands it in."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

# Also a parameter's default; and the `grid` of a call of `run`, which has it among its keywords.
from knobs.backends.kernels.guards import ABSENT as ABSENT

# The `__reduce__` of what we keep on a kernel: a copy starts without it, and unpickling needs no knobs.
UNSHARED = (tuple, ())

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Places = list[tuple[Any, Any]]


class Source(NamedTuple):
    """Something that a launch reads of a kernel, and keeps a memo of. See memos.py."""

    read: Callable[[Any], Any]
    places: Callable[[Any], Places]
    lasts: Callable[[Any, Any], bool]
    """Given the kernel and what was read: whether these places are all that it goes by, as things are."""


class TritonParts(NamedTuple):
    knobs: Any
    """The module `triton.knobs`."""
    surroundings: Source
    """For a function: `triton.knobs.runtime`, the knobs that `run` makes options of, the driver, `device_caches`."""
    tuners_cache: Source
    compiled_kernel: type
    config: Any
    constexpr: Any
    dtype: Any
    function: Any
    picks: type
    """The subclass of `dict` that an autotuner's `cache` is. Each of its items is a pick that Triton would use."""
