"""Holds Triton's IR as plain Python objects, which `parse` makes and the rest of the backend reads."""

from __future__ import annotations

import linecache
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from knobs.backends.cpu.errors import UnsupportedError

INT_BITS = {"i1": 1, "i8": 8, "i16": 16, "i32": 32, "i64": 64}
FLOAT_BITS = {"f8E4M3FN": 8, "f8E5M2": 8, "f8E4M3FNUZ": 8, "f8E5M2FNUZ": 8, "f16": 16, "bf16": 16, "f32": 32, "f64": 64}
BITS = {**INT_BITS, **FLOAT_BITS, "ptr": 64}


def size_of(element: str) -> int:
    """Return the bytes that one element takes in memory."""
    return max(BITS[element] // 8, 1)


@dataclass(frozen=True)
class Type:
    """The type of a scalar (empty shape) or of a tile. All extents of a tile are powers of two."""

    element: str
    shape: tuple[int, ...] = ()
    pointee: str = ""

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def row_axis(self) -> int:
        """The axis along which elements are neighbours: the last one longer than 1."""
        return max((axis for axis, extent in enumerate(self.shape) if extent > 1), default=len(self.shape) - 1)

    @property
    def row_length(self) -> int:
        return self.shape[self.row_axis] if self.shape else 1

    @property
    def is_narrow_float(self) -> bool:
        """Whether this is a float of under 32 bits. C has none, so we hold its bits and compute in `float`."""
        return FLOAT_BITS.get(self.element, 32) < 32


@dataclass(frozen=True)
class Location:
    """A line of the user's source. It is empty where the IR names none."""

    file: str = ""
    line: int = 0

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.file else "an unknown line"

    def quoted(self) -> str:
        """Return the file and line, followed by the line's text where it can be read."""
        text = linecache.getline(self.file, self.line).strip()
        return f"{self}\n    {text}" if text else str(self)


@dataclass(eq=False)
class Value:
    """A result of `op`, or an argument of a block if `op` is None. `hint` is its name in the user's source."""

    type: Type
    hint: str = ""
    op: Op | None = field(default=None, repr=False)


@dataclass(eq=False)
class Block:
    """A sequence of operations, the last of which returns or jumps."""

    args: list[Value] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)


@dataclass(eq=False)
class Op:
    """One operation. Its attributes are kept as MLIR prints them."""

    name: str
    operands: list[Value] = field(default_factory=list)
    results: list[Value] = field(default_factory=list)
    attrs: dict[str, str] = field(default_factory=dict)
    regions: list[list[Block]] = field(default_factory=list)
    successors: list[Block] = field(default_factory=list)
    location: Location = Location()

    def __post_init__(self) -> None:
        for result in self.results:
            result.op = self

    @property
    def result(self) -> Value:
        return self.results[0]

    @property
    def blocks(self) -> list[Block]:
        return [block for region in self.regions for block in region]

    def integer(self, name: str) -> int:
        """Return the number in an attribute such as `4 : i32`."""
        return int(self.attrs[name].split(":")[0])

    def integers(self, name: str) -> list[int]:
        """Return the numbers in an attribute such as `array<i32: 1, 0>`."""
        return [int(item) for item in self.attrs[name].rstrip(">").partition(":")[2].split(",") if item.strip()]

    def flag(self, name: str) -> bool:
        """Return whether an attribute is present and not false."""
        return self.attrs.get(name, "false") != "false"

    def text(self, name: str) -> str:
        """Return the text of a string attribute."""
        return unquote(self.attrs[name])

    def walk(self) -> Iterator[Op]:
        """Yield this operation and all that it contains, in program order."""
        yield self
        for block in self.blocks:
            for op in block.ops:
                yield from op.walk()

    def unsupported(self, what: str = "", advice: str = "") -> UnsupportedError:
        """Return the error that names this operation and its source line. `what` is the part that is unsupported."""
        subject = f"{what} ({self.name})" if what else f"the operation {self.name}"
        return UnsupportedError(
            f"The CPU backend does not support {subject}, used at {self.location.quoted()}\n"
            + (advice or "Write it with other operations, or run this kernel on a GPU.")
        )


def unquote(literal: str) -> str:
    """Return the text of an MLIR string, whose escapes are `\\\\` and a backslash before two hex digits."""
    data = bytearray()
    for number, part in enumerate(literal[1:-1].replace("\\\\", "\\5C").split("\\")):
        if number == 0:
            data += part.encode()
        else:  # It follows a backslash.
            data += bytes.fromhex(part[:2]) + part[2:].encode()
    return data.decode(errors="replace")


def make(name: str, operands: Sequence[Value], result: Value, like: Op, **attrs: str) -> Op:
    """Return a new operation that defines `result`, on the source line of `like`."""
    return Op(name, list(operands), [result], attrs, location=like.location)
