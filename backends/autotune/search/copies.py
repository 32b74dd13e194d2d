"""A copy of one argument of a launch, to put back afterwards, and to compare what several candidates wrote there."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from knobs.backends.adapters import torch
from knobs.backends.workers.width import free_memory

_CHUNK = 1 << 21  # elements that are compared at once
_HEADROOM = 256 << 20  # what a benchmark allocates on a GPU
_MASKS = 1e20  # Values beyond this stand for infinity, and say nothing of a tensor's scale.
_ROUNDED_SHARE = 0.01  # of integers that come from floating-point values, which may round or tie another way

# About five units in the last place, except that long sums in another order need more.
_TOLERANCES = {"float64": 1e-9, "float32": 1e-4, "float16": 5e-3, "bfloat16": 4e-2}
_EIGHT_BITS = 0.3


class CannotCopy(Exception):
    """An argument cannot be copied. The text says why."""


class NoRoom(CannotCopy):
    def __init__(self) -> None:
        super().__init__("there is no memory for a copy")


class BufferCopy:
    """A copy of an argument with Python's buffer protocol, such as a NumPy array. It can only be put back."""

    def __init__(self, buffer: Any) -> None:
        try:
            self._memory = memoryview(buffer).cast("B")
        except (TypeError, ValueError):
            raise CannotCopy(f"the size of a {type(buffer).__name__} is not known") from None
        _require_room_on_the_host(self._memory.nbytes)
        self._before = self._memory.tobytes()

    def restore(self) -> None:
        self._memory[:] = self._before


class Tolerance(NamedTuple):
    """How far rounding alone may part two results of one launch."""

    relative: float
    """The tolerance of the least exact values which the kernel computes with."""
    absolute: float = 0.0
    """For a result that cancels out, such as the mean of normalised data."""


class TensorCopy:
    """A copy of a torch tensor's own elements. The gaps between them are left alone, since others may use them."""

    @torch.unobserved()
    def __init__(self, name: str, tensor: Any) -> None:
        self.name = name
        try:
            self.elements = _own_elements(tensor)
            self.before = _clone_anywhere(self.elements)
        except RuntimeError as error:
            raise CannotCopy(f"it cannot be copied ({error})") from None

    @property
    def is_beside_its_tensor(self) -> bool:
        """Whether the copy is on the tensor's device. One that fitted only on the host is too slow to compare."""
        return bool(self.before.device == self.elements.device)

    @torch.unobserved()
    def restore(self) -> None:
        """Put the copy back, unless nothing has changed: the memory may be read-only."""
        if not (self.before.is_cpu and self.elements.is_cpu and _are_equal(self.elements, self.before)):
            self.elements.copy_(self.before)

    @torch.unobserved()
    def content(self) -> Any:
        """Return a copy of what the tensor holds now. Raises `NoRoom`."""
        return self.before if _are_equal(self.elements, self.before) else _clone(self.elements)

    @torch.unobserved()
    def is_same(self, content: Any, other: Any) -> bool:
        return _are_equal(content, other)

    @torch.unobserved()
    def changed(self, content: Any) -> int:
        """Return how many elements of `content` differ from the copy."""
        return sum(len(piece) for piece, _, _ in self._written(content, self.before))

    def _written(self, content: Any, other: Any) -> Iterator[tuple[Any, Any, Any]]:
        """Yield, in pieces, the elements that either content has changed: from `content`, `other` and the copy."""
        pieces = (_bits(each).reshape(-1).split(_CHUNK) for each in (content, other, self.before))
        for piece, other_piece, before in zip(*pieces, strict=True):
            if not (piece.equal(before) and other_piece.equal(before)):
                at = ((piece != before) | (other_piece != before)).nonzero().squeeze(1)
                yield piece[at].view(content.dtype), other_piece[at].view(content.dtype), before[at].view(content.dtype)

    @torch.unobserved()
    def difference(self, got: Any, expected: Any, tolerance: Tolerance, *, where_both_wrote: bool = False) -> str:
        """Return, in words, how two contents differ, or an empty text if they are close.

        They are close if each error is small beside its value, or beside the typical size of the written values.
        """
        relative = tolerance_of(got) and max(tolerance_of(got), tolerance.relative)
        squares, written = 0.0, 0
        for _, expected_piece, _ in self._written(got, expected):
            values = expected_piece.double()
            values = values[values.abs() < _MASKS]
            squares += float(values.square().sum())
            written += len(values)
        margin = max(relative * (squares / max(written, 1)) ** 0.5, tolerance.absolute)
        count, worst = 0, 0.0
        for got_piece, expected_piece, before in self._written(got, expected):
            off = _bits(got_piece) != _bits(expected_piece)
            if where_both_wrote:
                off &= (_bits(got_piece) != _bits(before)) & (_bits(expected_piece) != _bits(before))
            if relative:
                off &= ~got_piece.double().isclose(expected_piece.double(), relative, margin, equal_nan=True)
            errors = (got_piece.double() - expected_piece.double())[off].abs().nan_to_num(math.inf, math.inf)
            if len(errors):
                count += len(errors)
                worst = max(worst, float(errors.max()))
        if count <= (_ROUNDED_SHARE * written if tolerance.relative and not relative else 0):
            return ""
        return f"{self.name} is off by up to {worst:.3g} in {count} of {got.numel()} elements"

    @torch.unobserved()
    def divides_the_same_total(self, content: Any, other: Any, tolerance: Tolerance) -> bool:
        """Return whether two contents could be the parts of one sum, divided in two ways.

        The same parts in another order do not count.
        """
        relative = max(tolerance_of(content), tolerance.relative)
        sums, squares = [0.0, 0.0], [0.0, 0.0]
        for *both, before in self._written(content, other):
            differ = ~both[0].double().isclose(both[1].double(), relative, 0)
            for side, values in enumerate(both):
                parts = values.double()[differ & (_bits(values) != _bits(before))]
                sums[side] += float(parts.sum())
                squares[side] += float(parts.square().sum())
        norm, other_norm = (each**0.5 for each in squares)
        return bool(norm and other_norm) and abs(sums[0] - sums[1]) <= relative * other_norm < abs(norm - other_norm)


def tolerance_of(tensor: Any) -> float:
    """Return the relative difference that rounding alone may cause in a tensor: 0 for integers."""
    name = str(tensor.dtype).removeprefix("torch.")
    if name == "float32" and not tensor.is_cpu:  # `tl.dot` rounds it to tf32, which has the digits of float16.
        name = "float16"
    return _TOLERANCES.get(name, _EIGHT_BITS) if tensor.is_floating_point() else 0.0


def tolerance_for(tensors: list[Any], dtypes: set[str]) -> Tolerance:
    """Return the tolerance of a launch: that of the least exact of its tensors and of the dtypes it uses."""
    found = [*map(tolerance_of, tensors), *(_TOLERANCES.get(name, 0.0) for name in dtypes)]
    return Tolerance(min(max(found, default=0.0), _TOLERANCES["bfloat16"]))


@torch.unobserved()
def noise_of(inputs: list[Any]) -> float:
    """Return what is left of values of these inputs' size when they cancel out, judged by the start of each."""
    sizes = [0.0]
    for tensor in inputs:
        with contextlib.suppress(RuntimeError):  # It has no storage of its own.
            if tensor.is_floating_point():
                start = _own_elements(tensor)
                values = start[(0,) * (start.dim() - 1)][:4096].double().abs()
                sizes.append(float(values.where(values < _MASKS, 0).mean()) * min(tolerance_of(tensor), 1e-4) / 100)
    return max(sizes)


@torch.unobserved()
def share_an_address(table: Any, other: Any) -> bool:
    """Return whether two tables of addresses have one in common."""
    return bool(torch.package().isin(_bits(table), _bits(other)).any())


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | NoRoom) or bool(re.search("out of memory|allocate memory", str(error)))


def _own_elements(tensor: Any) -> Any:
    """Return a tensor on the same memory with each element once.

    It is no view, or autograd would take it for modified.
    """
    sizes = [1 if stride == 0 else size for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    empty = torch.package().empty(0, dtype=tensor.dtype, device=tensor.device)
    return empty.set_(tensor.untyped_storage(), tensor.storage_offset(), sizes or [1], tensor.stride() or [1])


def _clone_anywhere(tensor: Any) -> Any:
    """Return a copy on the same device if there is room, or else on the host."""
    try:
        return _clone(tensor)
    except NoRoom:
        _require_room_on_the_host(tensor.nbytes)
        return tensor.to("cpu", copy=True)


def _clone(tensor: Any) -> Any:
    """Return a copy on the same device, which leaves room there for a benchmark."""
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
    """Raise `NoRoom` unless `size` bytes are free. Linux would grant them, and then end the process."""
    if size > 1 << 20 and size > free_memory() / 2:
        raise NoRoom


def _are_equal(one: Any, other: Any) -> bool:
    return bool(_bits(one).equal(_bits(other)))


def _bits(tensor: Any) -> Any:
    """Return a tensor's elements as integers, so that equal bits compare equal even for a NaN."""
    size = tensor.element_size()
    return tensor.view(getattr(torch.package(), f"int{8 * size}")) if size <= 8 else tensor
