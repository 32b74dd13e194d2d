"""C text in nested scopes, and the C for one element of any tile."""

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
class _Scope:
    #: The loop variable that this scope brings in. Code that does not use it moves out, unless the scope is `sealed`.
    variable: str = ""
    sealed: bool = True
    lines: list[str] = field(default_factory=list)
    known: dict[object, str] = field(default_factory=dict)


def flatten(shape: Sequence[int], index: Index) -> str:
    """The row-major position of an element."""
    terms = []
    for axis, position in enumerate(index):
        stride = math.prod(shape[axis + 1 :])
        if position != "0":
            terms.append(position if stride == 1 else f"{position} * {stride}L")
    return " + ".join(terms) or "0"


def with_axis(index: Index, axis: int, position: str) -> Index:
    return (*index[:axis], position, *index[axis + 1 :])


def source_index(value: Value, index: Index) -> Index | None:
    """Where in its operand a view finds the element at `index`. None if `value` is not such a view."""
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
    def __init__(self, plan: TilePlan, bounds: Bounds) -> None:
        self.plan = plan
        self.bounds = bounds
        #: The C variable of each scalar, and the buffer of each stored tile.
        self.names: dict[Value, str] = {}
        #: The `struct view` of each tile that was in fact borrowed.
        self.views: dict[Value, str] = {}
        #: The lines before the kernel's function, in order and each once.
        self.preamble: dict[str, None] = {'#include "kernel.h"': None}
        self.arena_size = 0
        self.declarations: list[str] = []
        self._scopes = [_Scope()]
        self._numbers = itertools.count()

    @property
    def lines(self) -> list[str]:
        return self._scopes[-1].lines

    def line(self, text: str) -> None:
        self.lines.append(text)

    def fresh(self, hint: str = "") -> str:
        """A new C name. None in our headers ends in an underscore and digits."""
        stem = re.sub(r"[^A-Za-z0-9_]", "", hint).lstrip("_0123456789")[:24]
        return f"{stem or 't'}_{next(self._numbers)}"

    def let(self, c_type: str, expression: str, hint: str = "") -> str:
        name = self.fresh(hint)
        self.line(f"{c_type} {name} = {expression};")
        return name

    def allocate(self, c_type: str, size: int, hint: str = "") -> str:
        """A pointer to `size` bytes of the arena."""
        name = self.fresh(hint)
        self.declarations.append(f"{c_type} *const {name} = ({c_type} *)(arena + {self.arena_size});")
        # The spare line keeps tiles, whose sizes are powers of two, from falling into the same cache sets.
        self.arena_size += -(-size // _CACHE_LINE) * _CACHE_LINE + (_CACHE_LINE if size >= 1024 else 0)
        return name

    def buffer(self, type: Type, hint: str = "") -> str:
        return self.allocate(scalar.c_type(type), type.count * size_of(type.element), hint)

    def declare(self, value: Value) -> str:
        """Give `value` a variable or a buffer, to be assigned later."""
        if value.type.shape:
            self.names[value] = self.buffer(value.type, value.hint)
        else:
            self.names[value] = self.let(scalar.register_type(value.type), "0", value.hint)
        return self.names[value]

    def slot(self, value: Value, index: Index) -> str:
        """The C lvalue of one element of a declared value."""
        name = self.names[value]
        return f"{name}[{flatten(value.type.shape, index)}]" if value.type.shape else name

    @contextmanager
    def block(self, head: str = "", variable: str = "", sealed: bool = True, pragma: str = "") -> Iterator[None]:
        scope = _Scope(variable, sealed)
        self._scopes.append(scope)
        yield
        self._scopes.pop()
        self.lines.extend(filter(None, (pragma, f"{head} {{".lstrip(), *(f"  {line}" for line in scope.lines), "}")))

    @contextmanager
    def loop(
        self, stop: int | str, start: int | str = 0, step: int | str = 1, vector: bool = False, short: bool = False
    ) -> Iterator[str]:
        """A counted loop. `vector` promises that its iterations do not depend on each other."""
        if (start, stop) == (0, 1):
            yield "0"
            return
        # A 32-bit counter makes a cheaper vector, but serves as an index only if the compiler sees that it cannot wrap.
        i, c_type = self.fresh("i"), "i32" if isinstance(stop, int) and step == 1 else "i64"
        head = f"for ({c_type} {i} = {start}; {i} < {stop}; {i} += {step})"
        with self.block(head, i, sealed=False, pragma=("VECTORIZE_SHORT" if short else "VECTORIZE") if vector else ""):
            yield i

    @contextmanager
    def nest(self, shape: Sequence[int], vector: bool = False) -> Iterator[Index]:
        """Loops over every index of `shape`."""
        innermost = Type("", tuple(shape)).row_axis
        with ExitStack() as stack:
            stack.enter_context(self.block())
            yield tuple(
                stack.enter_context(self.loop(extent, vector=vector and axis == innermost))
                for axis, extent in enumerate(shape)
            )

    def fill(self, buffer: str, value: Value) -> None:
        """Write all of `value` to `buffer`."""
        with self.nest(value.type.shape, vector=True) as index:
            self.line(f"{buffer}[{flatten(value.type.shape, index)}] = {self.element(value, index)};")

    def element(self, value: Value, index: Index = ()) -> str:
        """A name or literal for one element. Fused tiles are computed here, as far outside the loops as possible."""
        if not value.type.shape:
            return self.names[value]
        if value not in self.names:
            assert value.op is not None
            if (inner := source_index(value, index)) is not None:
                return self.element(value.op.operands[0], inner)
            if value.op.name in ("arith.constant", "ub.poison"):
                return scalar.constant(value.op)
        home = self._home(index)
        if (value, index) not in home.known:
            text = self._read(value, index) if value in self.names else self.formula(value, index)
            home.known[value, index] = name = self.fresh(value.hint)
            home.lines.append(f"const {scalar.register_type(value.type)} {name} = {text};")
        return home.known[value, index]

    def formula(self, value: Value, index: Index) -> str:
        """The expression that defines one element of the result of a view or an element-wise operation."""
        op = value.op
        assert op is not None
        if (inner := source_index(value, index)) is not None:
            return self.element(op.operands[0], inner)
        if op.name in ("arith.constant", "ub.poison"):
            return scalar.constant(op)
        if op.name == "tt.make_range":
            return f"(i32){index[0]} + {op.integer('start')}"
        if op.name == "tt.reshape":
            return f"{self.names[op.operands[0]]}[{flatten(value.type.shape, index)}]"
        return scalar.expression(op, self.operands(op, index))

    def operands(self, op: Op, index: Index) -> list[str]:
        return [self.element(operand, index) for operand in op.operands]

    def _read(self, value: Value, index: Index) -> str:
        if value not in self.views:
            return self.slot(value, index)
        axis = value.type.row_axis
        home, row = self._home(index[:axis]), flatten(value.type.shape[:axis], index[:axis])
        if (value, row) not in home.known:
            home.known[value, row] = name = self.fresh("row")
            home.lines.append(f"const {scalar.c_type(value.type)} *{name} = {self.views[value]}.rows[{row}];")
        return f"{home.known[value, row]}[{index[axis]}]"

    def _home(self, index: Index) -> _Scope:
        """The outermost scope in which code that depends only on `index` may stand."""
        used = set(re.findall(r"\w+", " ".join(index)))
        return next(scope for scope in reversed(self._scopes) if scope.sealed or scope.variable in used)
