"""Collects the lines of a kernel's C, and gives the C for one element of any tile."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from knobs.backends.cpu.emit import scalar
from knobs.backends.cpu.emit.bounds import Bounds
from knobs.backends.cpu.emit.fuse import TilePlan, regroups
from knobs.backends.cpu.ir import Op, Type, Value, size_of

#: One C expression for each axis.
Index = tuple[str, ...]

_CACHE_LINE = 64


@dataclass
class _Braces:
    """The lines inside one pair of braces that is still open."""

    #: The variable of the loop that these braces belong to. Code that does not use it moves out, unless `sealed`.
    variable: str = ""
    sealed: bool = True
    lines: list[str] = field(default_factory=list)
    #: The C variable of each element and row that has been computed here.
    known: dict[object, str] = field(default_factory=dict)


def flatten(shape: Sequence[int], index: Index) -> str:
    """Return the C for the row-major position of an element."""
    terms = []
    for axis, position in enumerate(index):
        stride = math.prod(shape[axis + 1 :])
        if position != "0":
            terms.append(position if stride == 1 else f"{position} * {stride}L")
    return " + ".join(terms) or "0"


def with_axis(index: Index, axis: int, position: str) -> Index:
    """Return `index` with another position along one axis."""
    return (*index[:axis], position, *index[axis + 1 :])


def operand_index(value: Value, index: Index) -> Index | None:
    """Return the index in its operand of an element of a rearranged tile, or None if `value` is no such tile."""
    op = value.op
    assert op is not None
    shape = op.operands[0].type.shape if op.operands else ()
    if op.name == "tt.splat":
        return ()
    if op.name == "tt.broadcast":
        return tuple("0" if extent == 1 else position for extent, position in zip(shape, index, strict=True))
    if op.name == "tt.trans":
        order = op.integers("order")
        return tuple(index[order.index(axis)] for axis in range(len(order)))
    if op.name == "tt.split":
        return (*index, str(op.results.index(value)))
    if op.name in ("tt.expand_dims", "tt.reshape") and not regroups(op):
        kept = (position for extent, position in zip(value.type.shape, index, strict=True) if extent > 1)
        return tuple("0" if extent == 1 else next(kept) for extent in shape)
    return None


class Writer:
    """Holds the C that has been written for a kernel, and the C name of each of its values."""

    def __init__(self, plan: TilePlan, bounds: Bounds) -> None:
        self.plan = plan
        self.bounds = bounds
        #: The C variable of each scalar, and the buffer of each stored tile.
        self.names: dict[Value, str] = {}
        #: The `struct borrowing` of each tile that was in fact borrowed.
        self.borrowings: dict[Value, str] = {}
        #: The lines before the kernel's function, in order and each once.
        self.preamble: dict[str, None] = {'#include "kernel.h"': None}
        self.arena_size = 0
        self.declarations: list[str] = []
        self._open = [_Braces()]
        self._numbers = itertools.count()

    @property
    def lines(self) -> list[str]:
        return self._open[-1].lines

    def line(self, text: str) -> None:
        """Add a line inside the innermost open braces."""
        self.lines.append(text)

    def fresh(self, hint: str = "") -> str:
        """Return a new C name. It ends in an underscore and digits, as none in our headers does."""
        stem = re.sub(r"[^A-Za-z0-9_]", "", hint).lstrip("_0123456789")[:24]
        return f"{stem or 't'}_{next(self._numbers)}"

    def let(self, c_type: str, expression: str, hint: str = "") -> str:
        """Write the definition of a new C variable, and return its name."""
        name = self.fresh(hint)
        self.line(f"{c_type} {name} = {expression};")
        return name

    def allocate(self, c_type: str, size: int, hint: str = "") -> str:
        """Reserve `size` bytes of the arena, and return the name of a pointer to them."""
        name = self.fresh(hint)
        self.declarations.append(f"{c_type} *const {name} = ({c_type} *)(arena + {self.arena_size});")
        # The spare line keeps tiles, whose sizes are powers of two, from falling into the same cache sets.
        self.arena_size += -(-size // _CACHE_LINE) * _CACHE_LINE + (_CACHE_LINE if size >= 1024 else 0)
        return name

    def buffer(self, type: Type, hint: str = "") -> str:
        """Reserve room for a tile in the arena, and return the name of a pointer to it."""
        return self.allocate(scalar.c_type(type), type.count * size_of(type.element), hint)

    def declare(self, value: Value) -> str:
        """Give `value` a variable or a buffer, to be assigned later, and return its name."""
        if value.type.shape:
            self.names[value] = self.buffer(value.type, value.hint)
        else:
            self.names[value] = self.let(scalar.register_type(value.type), "0", value.hint)
        return self.names[value]

    def lvalue(self, value: Value, index: Index) -> str:
        """Return the C lvalue of one element of a declared value."""
        name = self.names[value]
        return f"{name}[{flatten(value.type.shape, index)}]" if value.type.shape else name

    @contextmanager
    def braces(self, head: str = "", variable: str = "", sealed: bool = True, pragma: str = "") -> Iterator[None]:
        """Open a pair of braces after `head`, such as `if (x)`. Lines go inside until the `with` ends."""
        braces = _Braces(variable, sealed)
        self._open.append(braces)
        yield
        self._open.pop()
        if pragma:
            self.line(pragma)
        self.lines.extend([f"{head} {{".lstrip(), *(f"  {line}" for line in braces.lines), "}"])

    @contextmanager
    def loop(
        self, stop: int | str, start: int | str = 0, step: int | str = 1, vector: bool = False, short: bool = False
    ) -> Iterator[str]:
        """Open a counted loop, and yield its counter. `vector` promises that its iterations are independent."""
        if (start, stop) == (0, 1):
            yield "0"
            return
        # A 32-bit counter makes a cheaper vector, but serves as an index only if the compiler sees that it cannot wrap.
        c_type = "i32" if isinstance(stop, int) and step == 1 else "i64"
        i = self.fresh("i")
        head = f"for ({c_type} {i} = {start}; {i} < {stop}; {i} += {step})"
        pragma = ""
        if vector:
            pragma = "VECTORIZE_SHORT" if short else "VECTORIZE"
        with self.braces(head, i, sealed=False, pragma=pragma):
            yield i

    @contextmanager
    def nest(self, shape: Sequence[int], vector: bool = False) -> Iterator[Index]:
        """Open loops over every index of `shape`, and yield the index."""
        innermost = Type("", tuple(shape)).row_axis
        with ExitStack() as stack:
            stack.enter_context(self.braces())
            yield tuple(
                stack.enter_context(self.loop(extent, vector=vector and axis == innermost))
                for axis, extent in enumerate(shape)
            )

    def fill(self, buffer: str, value: Value) -> None:
        """Write the loops that copy all of `value` to `buffer`."""
        with self.nest(value.type.shape, vector=True) as index:
            self.line(f"{buffer}[{flatten(value.type.shape, index)}] = {self.element(value, index)};")

    def element(self, value: Value, index: Index = ()) -> str:
        """Return a name or literal for one element. A fused one is computed as far outside the loops as possible."""
        if not value.type.shape:
            return self.names[value]
        if value not in self.names:
            assert value.op is not None
            inner = operand_index(value, index)
            if inner is not None:
                return self.element(value.op.operands[0], inner)
            if value.op.name in ("arith.constant", "ub.poison"):
                return scalar.constant(value.op)
        outer = self._outermost(index)
        if (value, index) not in outer.known:
            text = self._read(value, index) if value in self.names else self.formula(value, index)
            outer.known[value, index] = name = self.fresh(value.hint)
            outer.lines.append(f"const {scalar.register_type(value.type)} {name} = {text};")
        return outer.known[value, index]

    def formula(self, value: Value, index: Index) -> str:
        """Return the expression for one element of the result of a rearranging or element-wise operation."""
        op = value.op
        assert op is not None
        inner = operand_index(value, index)
        if inner is not None:
            return self.element(op.operands[0], inner)
        if op.name in ("arith.constant", "ub.poison"):
            return scalar.constant(op)
        if op.name == "tt.make_range":
            return f"(i32){index[0]} + {op.integer('start')}"
        if op.name == "tt.reshape":
            return f"{self.names[op.operands[0]]}[{flatten(value.type.shape, index)}]"
        return scalar.expression(op, self.operands(op, index))

    def operands(self, op: Op, index: Index) -> list[str]:
        """Return the element at `index` of each operand of `op`."""
        return [self.element(operand, index) for operand in op.operands]

    def _read(self, value: Value, index: Index) -> str:
        """Return the C that reads one element of a stored or borrowed tile."""
        if value not in self.borrowings:
            return self.lvalue(value, index)
        axis = value.type.row_axis
        outer = self._outermost(index[:axis])
        row = flatten(value.type.shape[:axis], index[:axis])
        if (value, row) not in outer.known:
            outer.known[value, row] = name = self.fresh("row")
            outer.lines.append(f"const {scalar.c_type(value.type)} *{name} = {self.borrowings[value]}.rows[{row}];")
        return f"{outer.known[value, row]}[{index[axis]}]"

    def _outermost(self, index: Index) -> _Braces:
        """Return the outermost braces in which code that depends only on `index` may stand."""
        used = set(re.findall(r"\w+", " ".join(index)))
        return next(braces for braces in reversed(self._open) if braces.sealed or braces.variable in used)
