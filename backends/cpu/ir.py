"""Triton IR as plain Python objects: what the parser makes and every later stage reads."""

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
    """The bytes that one element takes in memory."""
    return max(BITS[element] // 8, 1)


@dataclass(frozen=True)
class Type:
    """A scalar (empty shape) or a tile. All extents of a tile are powers of two."""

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
        """Whether C has no such type, so that we hold its bits and compute in `float`."""
        return FLOAT_BITS.get(self.element, 32) < 32


@dataclass(frozen=True)
class Location:
    file: str = ""
    line: int = 0

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.file else "an unknown line"

    def quoted(self) -> str:
        """The file and line, followed by the line's text where it can be read."""
        text = linecache.getline(self.file, self.line).strip()
        return f"{self}\n    {text}" if text else str(self)


@dataclass(eq=False)
class Value:
    """The result of `op`, or an argument of a block when `op` is None."""

    type: Type
    hint: str = ""
    op: Op | None = field(default=None, repr=False)


@dataclass(eq=False)
class Block:
    args: list[Value] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)


@dataclass(eq=False)
class Op:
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
        """An attribute such as `4 : i32`."""
        return int(self.attrs[name].split(":")[0])

    def integers(self, name: str) -> list[int]:
        """An attribute such as `array<i32: 1, 0>`."""
        return [int(item) for item in self.attrs[name].rstrip(">").partition(":")[2].split(",") if item.strip()]

    def flag(self, name: str) -> bool:
        return self.attrs.get(name, "false") != "false"

    def text(self, name: str) -> str:
        return unquote(self.attrs[name])

    def walk(self) -> Iterator[Op]:
        """This operation and all that it contains, in program order."""
        yield self
        for block in self.blocks:
            for op in block.ops:
                yield from op.walk()

    def unsupported(self, what: str = "", advice: str = "") -> UnsupportedError:
        subject = f"{what} ({self.name})" if what else f"the operation {self.name}"
        return UnsupportedError(
            f"The CPU backend does not support {subject}, used at {self.location.quoted()}\n"
            + (advice or "Write it with other operations, or run this kernel on a GPU.")
        )


def unquote(literal: str) -> str:
    """The text of an MLIR string, whose escapes are `\\\\` and a backslash before two hex digits."""
    data = bytearray()
    for number, part in enumerate(literal[1:-1].replace("\\\\", "\\5C").split("\\")):
        data += bytes.fromhex(part[:2]) + part[2:].encode() if number else part.encode()
    return data.decode(errors="replace")


def make(name: str, operands: Sequence[Value], result: Value, like: Op, **attrs: str) -> Op:
    """A new operation that defines `result`, on the source line of `like`."""
    return Op(name, list(operands), [result], attrs, location=like.location)
