"""A copy of one argument of a launch, to put back afterwards, and to compare what several candidates wrote there."""

from __future__ import annotations

import re
import sys
from typing import Any

from knobs.backends.workers.width import free_memory

_CHUNK = 1 << 21  # elements that are compared at once
_HEADROOM = 256 << 20  # what a benchmark allocates on a GPU
_MASKS = 1e20  # Values beyond this stand for infinity, and say nothing of a tensor's scale.
_ROUNDED_SHARE = 0.01  # of integers that come from floating-point values, which may round or tie another way

# About five units in the last place, except that long sums in another order need more.
_TOLERANCES = {"float64": 1e-9, "float32": 1e-4, "float16": 5e-3, "bfloat16": 4e-2}
_EIGHT_BITS = 0.3


class CannotCopy(Exception):
    """Says why there is no copy."""


class NoRoom(CannotCopy):
    def __init__(self) -> None:
        super().__init__("there is no memory for a copy")


class BufferCopy:
    """Of an argument that has Python's buffer protocol, such as a NumPy array. It can only be put back."""

    def __init__(self, buffer: Any) -> None:
        try:
            self._memory = memoryview(buffer).cast("B")
        except (TypeError, ValueError):
            raise CannotCopy(f"the size of a {type(buffer).__name__} is not known") from None
        _require_room_on_the_host(self._memory.nbytes)
        self._before = self._memory.tobytes()

    def restore(self) -> None:
        self._memory[:] = self._before


class TensorCopy:
    """Of a torch tensor's own elements. Others may be using the gaps between them, so those are left alone."""

    def __init__(self, name: str, tensor: Any) -> None:
        self.name = name
        try:
            self.elements = _own_elements(tensor)
            self.before = _clone_anywhere(self.elements)
        except RuntimeError as error:
            raise CannotCopy(f"it cannot be copied ({error})") from None

    @property
    def is_beside_its_tensor(self) -> bool:
        """False for one that fitted only on the host, where comparing would take too long."""
        return bool(self.before.device == self.elements.device)

    def restore(self) -> None:
        self.elements.copy_(self.before)

    def content(self) -> Any:
        """What the tensor holds now, as a copy. Raises `NoRoom`."""
        return self.before if _bits(self.elements).equal(_bits(self.before)) else _clone(self.elements)

    def difference(self, got: Any, expected: Any, coarsest: float) -> str:
        """Words for how two contents differ. Empty if they are close, to each value or to the size of those written.

        `coarsest` is the tolerance of the least exact values that the kernel computes with.
        """
        if _bits(got).equal(_bits(expected)):
            return ""
        tolerance = tolerance_of(got) and max(tolerance_of(got), coarsest)
        chunks = list(zip(*(each.reshape(-1).split(_CHUNK) for each in (got, expected, self.before)), strict=True))
        squares, written = 0.0, 0
        for mine, theirs, before in chunks:
            values = theirs.double()[(_bits(theirs) != _bits(before)) | (_bits(theirs) != _bits(mine))]
            values = values[values.abs() < _MASKS]
            squares, written = squares + float(values.square().sum()), written + len(values)
        margin, count, worst = tolerance * (squares / max(written, 1)) ** 0.5, 0, 0.0
        for mine, theirs, _ in chunks:
            off = _bits(mine) != _bits(theirs)
            if tolerance:
                off &= ~mine.double().isclose(theirs.double(), tolerance, margin, equal_nan=True)
            errors = (mine.double() - theirs.double())[off].abs().nan_to_num(*[float("inf")] * 2)
            count, worst = count + len(errors), max(worst, float(errors.max()) if len(errors) else 0.0)
        if count <= (_ROUNDED_SHARE * written if coarsest and not tolerance else 0):
            return ""
        return f"{self.name} is off by up to {worst:.3g} in {count} of {got.numel()} elements"

    def only_writes_more(self, content: Any, other: Any, coarsest: float) -> bool:
        """Whether `content` agrees with `other` in all that `other` has changed."""
        changed = _bits(other) != _bits(self.before)
        return not self.difference(_bits(content).where(changed, _bits(other)).view(other.dtype), other, coarsest)

    def divides_the_same_total(self, content: Any, other: Any, coarsest: float) -> bool:
        """Whether they could be the parts of one sum, divided in two ways. The same parts in another order are not."""
        tolerance = max(tolerance_of(content), coarsest)
        differ = ~content.double().isclose(other.double(), tolerance, 0)
        mine, theirs = (each[differ & (_bits(each) != _bits(self.before))].double() for each in (content, other))
        if not (len(mine) and len(theirs)):
            return False
        return bool(abs(mine.sum() - theirs.sum()) <= tolerance * theirs.norm() < abs(mine.norm() - theirs.norm()))


def is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def tolerance_of(tensor: Any) -> float:
    """The relative difference that rounding alone may cause in it. None for integers."""
    name = str(tensor.dtype).removeprefix("torch.")
    if name == "float32" and not tensor.is_cpu:  # `tl.dot` rounds it to tf32, which has the digits of float16.
        name = "float16"
    return _TOLERANCES.get(name, _EIGHT_BITS) if tensor.is_floating_point() else 0.0


def coarsest_of(tensors: list[Any], dtypes: set[str]) -> float:
    """The tolerance of the coarsest of these tensors and dtypes, since no output is more exact than that."""
    found = [*map(tolerance_of, tensors), *(_TOLERANCES.get(name, 0.0) for name in dtypes)]
    return min(max(found, default=0.0), _TOLERANCES["bfloat16"])


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | NoRoom) or bool(re.search("out of memory|allocate memory", str(error)))


def _own_elements(tensor: Any) -> Any:
    """A tensor on the same memory with each element once. It is no view, or autograd would take it for modified."""
    sizes = [1 if stride == 0 else size for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    empty = sys.modules["torch"].empty(0, dtype=tensor.dtype, device=tensor.device)
    return empty.set_(tensor.untyped_storage(), tensor.storage_offset(), sizes or [1], tensor.stride() or [1])


def _clone_anywhere(tensor: Any) -> Any:
    try:
        return _clone(tensor)
    except NoRoom:
        _require_room_on_the_host(tensor.nbytes)
        return tensor.to("cpu", copy=True)


def _clone(tensor: Any) -> Any:
    """A copy on the same device, which leaves room there for a benchmark."""
    if tensor.is_cpu:
        _require_room_on_the_host(tensor.nbytes)
        return tensor.clone()
    try:
        copy = tensor.clone()
        if tensor.nbytes > _HEADROOM // 16:
            tensor.new_empty(_HEADROOM // tensor.element_size())
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise NoRoom from None
        raise
    return copy


def _require_room_on_the_host(size: int) -> None:
    """A GPU refuses memory that it lacks. Linux grants it, and then ends the process."""
    if size > 1 << 20 and size > free_memory() / 2:
        raise NoRoom


def _bits(tensor: Any) -> Any:
    size = tensor.element_size()
    return tensor.view(getattr(sys.modules["torch"], f"int{8 * size}")) if size <= 8 else tensor
