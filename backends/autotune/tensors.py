"""Copies of a launch's tensors, to run several candidates from the same inputs and compare what they wrote."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from itertools import chain, starmap
from typing import Any

from knobs.backends.workers.width import free_memory

_CHUNK = 1 << 21  # elements that are compared at once
_HEADROOM = 256 << 20  # what a benchmark allocates on a GPU
_MASKS = 1e20  # Values beyond this stand for infinity, and say nothing of a tensor's scale.

# About five units in the last place, except that long sums in another order need more.
_TOLERANCES = {"float64": 1e-9, "float32": 1e-4, "float16": 5e-3, "bfloat16": 4e-2}
_EIGHT_BITS = 0.3


class CannotCopy(Exception):
    pass


class Copy:
    """The memory from a tensor's first element to its last, and what that held."""

    def __init__(self, name: str, memory: Any, tolerance: float) -> None:
        self.name, self.memory, self._tolerance = name, memory, tolerance
        self.before = memory.clone()

    def holds(self, content: Any) -> bool:
        return bool(_bits(self.memory).equal(_bits(content)))

    def restore(self) -> None:
        if not self.holds(self.before):
            self.memory.copy_(self.before)

    def content(self) -> Any:
        if self.holds(self.before):
            return self.before
        _require_room([self.memory])
        return self.memory.clone()

    def error(self, got: Any, expected: Any) -> str:
        """Empty if they are close: relative to each value, or to the size of the values that were written."""
        if _bits(got).equal(_bits(expected)):
            return ""
        chunks = list(zip(got.split(_CHUNK), expected.split(_CHUNK), self.before.split(_CHUNK), strict=True))
        squares, written = 0.0, 0
        for mine, theirs, before in chunks:
            values = theirs.double()[(_bits(theirs) != _bits(before)) | (_bits(theirs) != _bits(mine))]
            values = values[values.abs() < _MASKS]
            squares, written = squares + float(values.square().sum()), written + len(values)
        margin, count, worst = self._tolerance * (squares / max(written, 1)) ** 0.5, 0, 0.0
        for mine, theirs, _ in chunks:
            off = _bits(mine) != _bits(theirs)
            if self._tolerance:
                off &= ~mine.double().isclose(theirs.double(), self._tolerance, margin, equal_nan=True)
            if len(errors := (mine.double() - theirs.double())[off].abs().nan_to_num(*[float("inf")] * 2)):
                count, worst = count + len(errors), max(worst, float(errors.max()))
        return f"{self.name} is off by up to {worst:.3g} in {count} of {len(got)} elements" if count else ""


def copy_all(arguments: dict[str, Any]) -> list[Copy]:
    spans: dict[object, tuple[str, Any]] = {}
    try:
        for name, tensor in chain.from_iterable(starmap(_tensors_in, arguments.items())):
            if tensor.numel():
                memory = _span(tensor)
                spans.setdefault((memory.data_ptr(), len(memory), memory.dtype), (name, memory))
        memories = [memory for _, memory in spans.values()]
        _require_room(memories)
        # An output is no more exact than the coarsest values that went into it.
        coarsest = min(max(map(_tolerance, memories), default=0.0), _TOLERANCES["bfloat16"])
        copies = [
            Copy(name, each, _tolerance(each) and max(_tolerance(each), coarsest)) for name, each in spans.values()
        ]
        if on_device := [memory for memory in memories if not memory.is_cpu]:
            on_device[0].new_empty(_HEADROOM // on_device[0].element_size())
        return copies
    except (RuntimeError, MemoryError) as error:
        raise CannotCopy(why_not(error)) from None


def why_not(error: Exception) -> str:
    if isinstance(error, MemoryError) or re.search("out of memory|allocate memory", str(error)):
        return "there is no memory for copies of its tensors"
    return f"its tensors cannot be copied ({error})"


def _tensors_in(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ())):
        yield name, value
    elif isinstance(value, tuple | list):
        for place, item in enumerate(value):
            yield from _tensors_in(f"{name}[{place}]", item)
    elif hasattr(getattr(value, "base", None), "data_ptr"):  # a descriptor, or `triton.reinterpret`
        yield from _tensors_in(name, value.base)
    elif hasattr(value, "data_ptr"):
        raise CannotCopy(f"its argument {name} is a {type(value).__name__}, and only torch's tensors can be copied")


def _span(tensor: Any) -> Any:
    """Not a view of `tensor`: autograd would take a restored one for modified."""
    length = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    empty = sys.modules["torch"].empty(0, dtype=tensor.dtype, device=tensor.device)
    return empty.set_(tensor.untyped_storage(), tensor.storage_offset(), (length,), (1,))


def _bits(tensor: Any) -> Any:
    return tensor.view(getattr(sys.modules["torch"], f"int{8 * tensor.element_size()}"))


def _tolerance(tensor: Any) -> float:
    name = str(tensor.dtype).removeprefix("torch.")
    if name == "float32" and not tensor.is_cpu:  # `tl.dot` rounds it to tf32, which has the digits of float16.
        name = "float16"
    return _TOLERANCES.get(name, _EIGHT_BITS) if tensor.is_floating_point() else 0.0


def _require_room(memories: list[Any]) -> None:
    """A GPU refuses what it lacks. Linux grants it, and then ends the process."""
    if (needed := sum(memory.nbytes for memory in memories if memory.is_cpu)) and needed > free_memory() / 2:
        raise MemoryError
