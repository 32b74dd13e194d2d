"""Writes loads, stores and atomics as C."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from knobs.backends.cpu.emit import scalar
from knobs.backends.cpu.emit.fuse import MIN_RUN
from knobs.backends.cpu.emit.runs import Run, has_runs
from knobs.backends.cpu.emit.writer import Index, Writer, flatten, with_axis
from knobs.backends.cpu.ir import Op, Type, Value, size_of

# By the number that Triton gives each kind of read-modify-write: a builtin, or an operation to retry.
_FETCH = {1: "fetch_and", 2: "fetch_or", 3: "fetch_xor", 4: "fetch_add", 10: "exchange_n"}
_RETRIED = {5: "arith.addf", 6: "arith.maxsi", 7: "arith.minsi", 8: "arith.maxui", 9: "arith.minui"}
_FOR_FLOATS = (5, 10)  # add and exchange
_ORDER = "__ATOMIC_SEQ_CST"


@dataclass
class _RunVariables:
    """The C variables that describe one run of one row. `runs` says what a run is."""

    index: Index
    start: str
    length: str
    address: str
    step: str
    active: str


def _operand(op: Op, number: int) -> Value | None:
    """Return an optional operand of `op`, or None if it is absent."""
    return op.operands[number] if number < len(op.operands) else None


def _by_runs(writer: Writer, op: Op, mask: Value | None) -> bool:
    """Return whether a load or store can be done a run at a time, and not an element at a time."""
    pointer = op.operands[0]
    return not op.flag("isVolatile") and pointer.type.row_length >= MIN_RUN and has_runs(writer, pointer, mask)


@contextmanager
def _runs(writer: Writer, op: Op, mask: Value | None, row: Index) -> Iterator[_RunVariables]:
    """Open a loop over the runs of one row, and yield the variables of one. Its bounds are checked as a whole."""
    pointer = op.operands[0]
    total = pointer.type.row_length
    start, length = writer.fresh("start"), writer.fresh("length")
    with writer.braces(f"for (i64 {start} = 0, {length}; {start} < {total}; {start} += {length})"):
        writer.line(f"{length} = {total} - {start};")
        index = with_axis(row, pointer.type.row_axis, start)
        run = Run(writer, start, length)
        step = run.step(pointer, index)
        assert step is not None
        if mask:
            run.step(mask, index)
        active = writer.element(mask, index) if mask else "1"
        address = writer.element(pointer, index)
        check = writer.bounds.check(op, address, step, length)
        if check:
            writer.line(f"if ({active}) {check}")
        yield _RunVariables(index, start, length, address, step, active)


def _rows(type: Type) -> tuple[int, ...]:
    """Return the shape that has one element for each row of a tile."""
    return tuple(1 if axis == type.row_axis else extent for axis, extent in enumerate(type.shape))


@contextmanager
def _access(writer: Writer, op: Op, index: Index, mask: Value | None) -> Iterator[str]:
    """Open the braces in which one element is accessed if its mask allows, and yield its address."""
    pointer = op.operands[0]
    address = writer.element(pointer, index)
    with writer.braces(f"if ({writer.element(mask, index)})" if mask else ""):
        check = writer.bounds.check(op, address)
        if check:
            writer.line(check)
        yield address


def copy_borrowed(writer: Writer, op: Op) -> None:
    """Write the calls that copy each borrowed tile which `op` might overwrite into its own buffer."""
    for tile in writer.plan.borrowed_during[op]:
        if tile in writer.borrowings:
            writer.line(f"copy_borrowed(&{writer.borrowings[tile]});")


def load(writer: Writer, op: Op) -> None:
    """Write a load, by runs if it has them and else by elements."""
    tile, mask, other = op.result, _operand(op, 1), _operand(op, 2)
    writer.declare(tile)
    if _by_runs(writer, op, mask):
        _load_runs(writer, op, mask, other)
        return
    qualifier = "volatile " if op.flag("isVolatile") else ""
    with writer.nest(tile.type.shape) as index:
        if mask:
            writer.line(f"{writer.lvalue(tile, index)} = {writer.element(other, index) if other else 0};")
        with _access(writer, op, index, mask) as address:
            writer.line(f"{writer.lvalue(tile, index)} = *({qualifier}{scalar.c_type(tile.type)} *){address};")


def _load_runs(writer: Writer, op: Op, mask: Value | None, other: Value | None) -> None:
    """Write a load that borrows or copies each whole row, and gathers the runs of the others."""
    tile, type = op.result, op.result.type
    axis, total, size = type.row_axis, type.row_length, size_of(type.element)
    borrowing = ""
    if tile in writer.plan.borrowed:
        count = type.count // total
        table = writer.allocate("const void *", 8 * count, "rows")
        empty = f"borrowing_of({table}, {writer.names[tile]}, {count}, {total * size})"
        borrowing = writer.let("struct borrowing", empty, "borrowing")
    with writer.nest(_rows(type)) as row:
        number = flatten(type.shape[:axis], row[:axis])
        if borrowing:
            writer.line(f"{borrowing}.rows[{number}] = &{writer.lvalue(tile, row)};")
        with _runs(writer, op, mask, row) as run:
            whole = f"{run.active} && {run.length} == {total} && {run.step} == {size}"
            with writer.braces(f"if (LIKELY({whole}))"):
                copy = f"__builtin_memcpy(&{writer.lvalue(tile, row)}, (void *){run.address}, {total * size});"
                writer.line(f"borrow_row(&{borrowing}, {number}, {run.address});" if borrowing else copy)
            with writer.braces(f"else if ({run.active})"):
                writer.line(
                    f"gather{size}(&{writer.lvalue(tile, run.index)}, {run.address}, {run.step}, {run.length});"
                )
            if mask:
                with writer.braces("else"):
                    _load_other(writer, tile, other, run)
    if borrowing:
        writer.borrowings[tile] = borrowing


def _load_other(writer: Writer, tile: Value, other: Value | None, run: _RunVariables) -> None:
    """Write the loop that fills a masked-off run with `other`, or with zeros."""
    with writer.loop(f"{run.start} + {run.length}", run.start, vector=True) as position:
        index = with_axis(run.index, tile.type.row_axis, position)
        writer.line(f"{writer.lvalue(tile, index)} = {writer.element(other, index) if other else 0};")


def store(writer: Writer, op: Op) -> None:
    """Write a store, by runs if it has them and else by elements."""
    tile, mask = op.operands[1], _operand(op, 2)
    if _by_runs(writer, op, mask):
        _store_runs(writer, op, mask)
        return
    copy_borrowed(writer, op)
    # The arithmetic is done first, in a loop that can use vectors.
    ready = ""
    if tile in writer.plan.fused:
        ready = writer.buffer(tile.type, "ready")
        writer.fill(ready, tile)
    with writer.nest(tile.type.shape) as index, _access(writer, op, index, mask) as address:
        element = f"{ready}[{flatten(tile.type.shape, index)}]" if ready else writer.element(tile, index)
        writer.line(f"*({scalar.c_type(tile.type)} *){address} = {element};")


def _store_runs(writer: Writer, op: Op, mask: Value | None) -> None:
    """Write a store that computes a contiguous run straight into the tensor, and scatters any other."""
    tile = op.operands[1]
    type = tile.type
    c_type, size = scalar.c_type(type), size_of(type.element)
    spare = writer.buffer(Type(type.element, (type.row_length,)), "spare")
    with writer.nest(_rows(type)) as row, _runs(writer, op, mask, row) as run, writer.braces(f"if ({run.active})"):
        for borrowed in writer.plan.borrowed_during[op]:
            borrowing = writer.borrowings.get(borrowed)
            if borrowing:
                writer.line(f"copy_borrowed_if_hit(&{borrowing}, {run.address}, {run.step}, {run.length}, {size});")
        out = writer.let(f"{c_type} *const", f"{run.step} == {size} ? ({c_type} *){run.address} : {spare}", "out")
        with writer.loop(run.length, vector=True) as offset:
            index = with_axis(row, type.row_axis, f"({run.start} + {offset})")
            writer.line(f"{out}[{offset}] = {writer.element(tile, index)};")
        writer.line(f"if ({run.step} != {size}) scatter{size}({run.address}, {run.step}, {spare}, {run.length});")


@contextmanager
def _atomic(writer: Writer, op: Op, mask: Value | None) -> Iterator[tuple[Index, str]]:
    """Open loops over the elements of an atomic operation. Yield the index, and the address as a typed pointer."""
    pointer = op.operands[0]
    for result in op.results:
        writer.declare(result)
    with writer.nest(pointer.type.shape) as index:
        for result in op.results:
            writer.line(f"{writer.lvalue(result, index)} = 0;")
        with _access(writer, op, index, mask) as address:
            yield index, f"({scalar.c_type(Type(pointer.type.pointee))} *){address}"


def read_modify_write(writer: Writer, op: Op) -> None:
    """Write `tl.atomic_add` or one of its kin, as a builtin or else as a loop around a compare-and-swap."""
    kind, type = op.integer("atomic_rmw_op"), op.result.type
    is_float = type.element in ("f32", "f64") or type.is_narrow_float
    known = _FOR_FLOATS if is_float else _FETCH | _RETRIED
    if kind not in known:
        raise op.unsupported(f"this atomic operation on {type.element}")
    with _atomic(writer, op, _operand(op, 2)) as (index, target):
        c_type, out = scalar.c_type(type), writer.lvalue(op.result, index)
        operand = writer.element(op.operands[1], index)
        if kind in _FETCH and not is_float:
            writer.line(f"{out} = __atomic_{_FETCH[kind]}({target}, {operand}, {_ORDER});")
            return
        old = writer.let(c_type, f"*(volatile {c_type} *){target}", "old")
        new = writer.let(c_type, operand, "new")
        if kind in _RETRIED:
            update = Op(_RETRIED[kind], [op.operands[1]] * 2, [Value(type)])
            writer.line(f"do {new} = {scalar.expression(update, [old, operand])};")
        writer.line(f"while (!__atomic_compare_exchange({target}, &{old}, &{new}, 1, {_ORDER}, {_ORDER}));")
        writer.line(f"{out} = {old};")


def compare_and_swap(writer: Writer, op: Op) -> None:
    """Write `tl.atomic_cas`."""
    c_type = scalar.c_type(op.result.type)
    with _atomic(writer, op, None) as (index, target):
        old, new = (writer.let(c_type, writer.element(operand, index)) for operand in op.operands[1:])
        writer.line(f"__atomic_compare_exchange({target}, &{old}, &{new}, 0, {_ORDER}, {_ORDER});")
        writer.line(f"{writer.lvalue(op.result, index)} = {old};")


def atomic_load(writer: Writer, op: Op) -> None:
    """Write an atomic load."""
    with _atomic(writer, op, _operand(op, 1)) as (index, target):
        seen = writer.let(scalar.c_type(op.result.type), "0", "seen")
        writer.line(f"__atomic_load({target}, &{seen}, {_ORDER});")
        writer.line(f"{writer.lvalue(op.result, index)} = {seen};")


def atomic_poll(writer: Writer, op: Op) -> None:
    """Write a loop that waits until an address holds the expected value."""
    if len(op.operands) > 2:
        raise op.unsupported("a timeout")
    with _atomic(writer, op, None) as (index, target):
        expected = writer.element(op.operands[1], index)
        writer.line(f"while (__atomic_load_n({target}, {_ORDER}) != {expected}) STOP_IF_FAILED();")
        writer.line(f"{writer.lvalue(op.result, index)} = 1;")


def atomic_store(writer: Writer, op: Op) -> None:
    """Write an atomic store."""
    with _atomic(writer, op, _operand(op, 2)) as (index, target):
        new = writer.let(scalar.c_type(op.operands[1].type), writer.element(op.operands[1], index), "new")
        writer.line(f"__atomic_store({target}, &{new}, {_ORDER});")
