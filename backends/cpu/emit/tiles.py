"""Writes the operations in which an element of the result depends on other elements than its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from knobs.backends.cpu.emit import scalar
from knobs.backends.cpu.emit.bounds import Checks
from knobs.backends.cpu.emit.writer import Index, Writer, flatten, with_axis
from knobs.backends.cpu.ir import Op, Type, Value, size_of

#: Writes the region of an operation for the given arguments, and returns its results.
Apply = Callable[[Op, Sequence[str]], list[str]]

_LANES = 32  # Partial results of a reduction: enough vectors to hide the latency of an addition.
_LONGEST_CHAIN = 128  # The rounding error of a sum grows with the number of terms that are added one after another.
_MANY_ROWS = 8


def _assign(writer: Writer, targets: Sequence[str], values: Sequence[str]) -> None:
    for target, value in zip(targets, values, strict=True):
        writer.line(f"{target} = {value};")


def _at(arrays: Sequence[str], position: str) -> list[str]:
    """Return the C for the element at `position` of each array."""
    return [f"{array}[{position}]" for array in arrays]


def _without(items: Index, axis: int) -> Index:
    return items[:axis] + items[axis + 1 :]


def _collapsed(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    """Return `shape` with an extent of 1 along `axis`."""
    return (*shape[:axis], 1, *shape[axis + 1 :])


def _is_pure(op: Op) -> bool:
    """Return whether the region of `op` is only arithmetic, which may run for several elements at once."""
    body = op.blocks[0].ops[:-1]
    return len(op.blocks) == 1 and all(scalar.supports(inner) or inner.name == "arith.constant" for inner in body)


def reduce(writer: Writer, op: Op, apply: Apply) -> None:
    """Write a reduction. As on a GPU, its combiner is taken to be associative and commutative."""
    type, axis = op.operands[0].type, op.integer("axis")
    for result in op.results:
        writer.declare(result)
    if axis == type.row_axis:
        _reduce_rows(writer, op, apply)
        return

    def outputs(index: Index) -> list[str]:
        return [writer.lvalue(result, _without(index, axis)) for result in op.results]

    rest = _collapsed(type.shape, axis)
    with writer.nest(rest, vector=True) as index:
        _assign(writer, outputs(index), writer.operands(op, index))
    with writer.loop(type.shape[axis], 1) as position, writer.nest(rest, vector=_is_pure(op)) as index:
        elements = writer.operands(op, with_axis(index, axis, position))
        _assign(writer, outputs(index), apply(op, outputs(index) + elements))


def _reduce_rows(writer: Writer, op: Op, apply: Apply) -> None:
    """Write a reduction along rows, which brings each row down to a few lanes and then combines those."""
    type, axis = op.operands[0].type, op.integer("axis")
    total, vector = type.shape[axis], _is_pure(op)
    rows = type.count // total
    lanes = min(total, _LANES if total >= 4 * _LANES else _LANES // 2)
    together = op.results if rows >= _MANY_ROWS else []
    trees = [writer.buffer(Type(result.type.element, (2, rows, lanes)), "tree") for result in together]
    span = min(total, lanes * _LONGEST_CHAIN)

    def partials(row: Index, first: str) -> list[str]:
        """Write the combining of `span` elements from `first` on into arrays of lanes, and return those."""
        arrays = [writer.fresh("partial") for _ in op.results]
        for array, result in zip(arrays, op.results, strict=True):
            writer.line(f"{scalar.register_type(result.type)} {array}[{lanes}];")
        with writer.loop(lanes, vector=True, short=True) as lane:
            _assign(writer, _at(arrays, lane), writer.operands(op, with_axis(row, axis, f"({first} + {lane})")))
        if span > lanes:
            with writer.loop(span, lanes, lanes) as start, writer.loop(lanes, vector=vector, short=True) as lane:
                elements = writer.operands(op, with_axis(row, axis, f"({first} + {start} + {lane})"))
                _assign(writer, _at(arrays, lane), apply(op, _at(arrays, lane) + elements))
        return arrays

    with writer.nest(_collapsed(type.shape, axis)) as row:
        arrays = partials(row, "0")
        if total > span:
            with writer.loop(total, span, span) as first:
                more = partials(row, first)
                with writer.loop(lanes, vector=vector, short=True) as lane:
                    _assign(writer, _at(arrays, lane), apply(op, _at(arrays, lane) + _at(more, lane)))
        if trees:
            with writer.loop(lanes, vector=True, short=True) as lane:
                leaf = flatten((*type.shape[:axis], lanes), (*row[:axis], lane))
                _assign(writer, _at(trees, f"{rows * lanes} + {leaf}"), _at(arrays, lane))
        else:
            while lanes > 1:
                lanes //= 2
                with writer.loop(lanes, vector=vector, short=True) as lane:
                    _assign(writer, _at(arrays, lane), apply(op, _at(arrays, lane) + _at(arrays, f"{lane} + {lanes}")))
            _assign(writer, [writer.lvalue(result, _without(row, axis)) for result in op.results], _at(arrays, "0"))
    if trees:
        _fold_neighbours(writer, op, apply, trees, rows * lanes)


def _fold_neighbours(writer: Writer, op: Op, apply: Apply, trees: list[str], leaves: int) -> None:
    """Write the loops that halve the lanes of all rows at once, until one is left of each.

    Unlike the loops of a single row, these fill vectors. As in a heap, the children of node n are 2n and 2n + 1, and a
    level of `width` nodes starts at `width`.
    """
    rows, width = op.result.type.count, writer.fresh("width")
    with (
        writer.braces(f"for (i64 {width} = {leaves // 2}; {width} >= {rows}; {width} /= 2)"),
        writer.loop(f"({width} & -{rows})", vector=_is_pure(op)) as i,
    ):
        node = f"({width} + {i})"
        _assign(writer, _at(trees, node), apply(op, _at(trees, f"2 * {node}") + _at(trees, f"2 * {node} + 1")))
    with writer.loop(rows, vector=True) as i:
        _assign(writer, _at([writer.names[result] for result in op.results], i), _at(trees, f"{rows} + {i}"))


def scan(writer: Writer, op: Op, apply: Apply) -> None:
    """Write a scan, which combines each element with the result for the one before it."""
    type, axis = op.operands[0].type, op.integer("axis")
    total, reverse = type.shape[axis], op.flag("reverse")
    for result in op.results:
        writer.declare(result)

    def at(index: Index, count: str) -> Index:
        return with_axis(index, axis, f"({total - 1} - {count})" if reverse else count)

    def outputs(index: Index) -> list[str]:
        return [writer.lvalue(result, index) for result in op.results]

    with writer.nest(type.shape[:axis]) as outer:
        with writer.nest(type.shape[axis + 1 :], vector=True) as inner:
            first = at((*outer, "0", *inner), "0")
            _assign(writer, outputs(first), writer.operands(op, first))
        with writer.loop(total, 1) as count, writer.nest(type.shape[axis + 1 :], vector=_is_pure(op)) as inner:
            previous, current = (at((*outer, "0", *inner), position) for position in (f"({count} - 1)", count))
            _assign(writer, outputs(current), apply(op, outputs(previous) + writer.operands(op, current)))


def map_elementwise(writer: Writer, op: Op, apply: Apply) -> None:
    """Write a loop that applies the region of `op` to each pack of elements."""
    type, pack = op.result.type, op.integer("pack")
    if type.row_length % pack:
        raise op.unsupported(f"a pack of {pack} elements on rows of {type.row_length}")
    for result in op.results:
        writer.declare(result)
    axis = type.row_axis
    with writer.nest(_collapsed(type.shape, axis)) as row, writer.loop(type.row_length, 0, pack) as start:
        group = [with_axis(row, axis, f"({start} + {offset})") for offset in range(pack)]
        elements = [writer.element(operand, index) for operand in op.operands for index in group]
        _assign(writer, [writer.lvalue(result, index) for result in op.results for index in group], apply(op, elements))


def dot(writer: Writer, op: Op) -> None:
    """Write a matrix product. `dot.h` wants the left operand as a table of rows, and the right one in panels."""
    left, right, addend = op.operands
    *batches, m, k = left.type.shape
    n, element = right.type.shape[-1], op.result.type.element
    writer.preamble['#include "dot.h"'] = None
    carried = writer.plan.in_place.get(op.result)
    if carried:
        writer.names[op.result] = writer.names[carried]
    else:
        writer.declare(op.result)
    out = writer.names[op.result]

    from_zero = addend.op is not None and addend.op.name == "arith.constant" and _is_zero(addend.op)
    if not from_zero and writer.names.get(addend) != out:
        writer.fill(out, addend)
    product = f"dot_{element}_{m}x{n}x{k}_{'set' if from_zero else 'add'}"
    writer.preamble[f"DEFINE_DOT({product}, {element}, {m}, {n}, {k}, {int(from_zero)})"] = None
    rows = _row_table(writer, left)
    panels = writer.buffer(Type(element, (k, n)), "panels")
    width = f"DOT_PANEL({element}, {n})"
    with writer.nest(batches) as batch:
        with (
            writer.loop(k) as row,
            writer.loop(n, 0, width) as start,
            writer.loop(width, vector=True, short=True) as lane,
        ):
            value = writer.element(right, (*batch, row, f"({start} + {lane})" if n > 1 else "0"))
            writer.line(f"{panels}[{start} * {k} + {row} * {width} + {lane}] = {value};")
        first = flatten(batches, batch)
        target = f"{out} + ({first}) * {m * n}"
        writer.line(f"{product}({rows} + ({first}) * {m}, {panels}, {target});")


def _is_zero(constant: Op) -> bool:
    return scalar.constant(constant) in ("0", "0.0", "0.0f")


def _row_table(writer: Writer, tile: Value) -> str:
    """Return the name of a C array that points to each line of `tile` along its last axis."""
    type = tile.type
    if tile in writer.borrowings and type.row_axis == len(type.shape) - 1:
        return f"{writer.borrowings[tile]}.rows"
    if tile in writer.names and tile not in writer.borrowings:
        data = writer.names[tile]
    else:
        data = writer.buffer(type, tile.hint)
        writer.fill(data, tile)
    count = type.count // type.shape[-1]
    table = writer.allocate("const void *", 8 * count, "rows")
    with writer.loop(count) as row:
        writer.line(f"{table}[{row}] = {data} + {row} * {type.shape[-1]};")
    return table


def dequantize(writer: Writer, op: Op) -> None:
    """Write the f32 tile that an operand of `tl.dot_scaled` stands for. `simplify` makes this operation."""
    tile, *scales = op.operands
    shape, k_axis = op.result.type.shape, op.integer("k_axis")
    writer.declare(op.result)
    with writer.nest(shape, vector=True) as index:
        if "packed_axis" in op.attrs:  # A byte holds two 4-bit floats, the first in its low bits.
            position = index[op.integer("packed_axis")]
            pair = writer.element(tile, with_axis(index, op.integer("packed_axis"), f"({position} >> 1)"))
            number = f"e2m1_to_f32({pair} >> 4 * ({position} & 1))"
        else:
            number = scalar.widened(tile.type, writer.element(tile, index))
        for scale in scales:
            group = f"({index[k_axis]} / {shape[k_axis] // scale.type.shape[-1]})"
            factor = writer.element(scale, (*_without(index, k_axis), group))
            number += f" * e8m0_to_f32({factor})" if scale.type.element == "i8" else f" * e4m3_to_f32({factor})"
        writer.line(f"{writer.lvalue(op.result, index)} = {number};")


def transpose(writer: Writer, op: Op) -> None:
    """Write the transposition of a 2-D tile into a buffer."""
    tile = op.operands[0]
    rows, columns = tile.type.shape
    table = _row_table(writer, tile)
    writer.line(f"transpose{size_of(tile.type.element)}({writer.declare(op.result)}, {table}, {rows}, {columns});")


def convert_halves(writer: Writer, op: Op) -> None:
    """Write the conversion of a tile between f16 and f32, a row at a time."""
    tile = op.operands[0]
    table, length = _row_table(writer, tile), tile.type.shape[-1]
    function = f"rows_to_{op.result.type.element}"
    writer.line(f"{function}({writer.declare(op.result)}, {table}, {tile.type.count // length}, {length});")


def join(writer: Writer, op: Op) -> None:
    """Write `tl.join`, which pairs the elements of two tiles along a new last axis."""
    writer.declare(op.result)
    with writer.nest(op.operands[0].type.shape, vector=True) as index:
        _assign(writer, [writer.lvalue(op.result, (*index, side)) for side in "01"], writer.operands(op, index))


def concatenate(writer: Writer, op: Op) -> None:
    """Write `tl.cat`, which puts one tile after the other."""
    out = writer.declare(op.result)
    writer.fill(out, op.operands[0])
    writer.fill(f"({out} + {op.operands[0].type.count})", op.operands[1])


def gather(writer: Writer, op: Op) -> None:
    """Write `tl.gather`. An index outside the tile wraps around, unless all bounds are checked."""
    tile, positions = op.operands
    axis = op.integer("axis")
    writer.declare(op.result)
    with writer.nest(op.result.type.shape) as index:
        position, extent = writer.element(positions, index), tile.type.shape[axis]
        if writer.bounds.checks is Checks.CHECK_ALL:
            message = scalar.string(f"tl.gather got an index outside 0 to {extent - 1}, at {op.location.quoted()}")
            writer.line(f"if ((u64){position} >= {extent}) FAIL(OUT_OF_BOUNDS, {message});")
        with writer.braces():
            element = writer.element(tile, with_axis(index, axis, f"({position} & {extent - 1})"))
            writer.line(f"{writer.lvalue(op.result, index)} = {element};")


def histogram(writer: Writer, op: Op) -> None:
    """Write `tl.histogram`. Values outside the bins are not counted."""
    out, bins = writer.declare(op.result), op.result.type.count
    writer.line(f"__builtin_memset({out}, 0, {bins * size_of(op.result.type.element)});")
    with writer.nest(op.operands[0].type.shape) as index:
        value, *mask = writer.operands(op, index)
        writer.line(f"if ({' && '.join([*mask, f'(u64){value} < {bins}'])}) {out}[{value}]++;")
