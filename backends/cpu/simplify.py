"""Rewrites a module into one function with fewer kinds of operation."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import replace

from knobs.backends.cpu.ir import BITS, INT_BITS, Block, Op, Type, Value, make, unquote

_SEARCH_DEPTH = 14
_E2M1 = 4  # The number by which `tt.dot_scaled` names the format of 4-bit floats.


def simplify(module: Op) -> Op:
    """Return the kernel's function, rewritten so that it needs nothing else of the module."""
    functions = {op.text("sym_name"): op for op in module.blocks[0].ops if op.name == "tt.func"}
    kernel = next(op for op in functions.values() if op.attrs.get("sym_visibility", '"public"') == '"public"')
    _inline_calls(kernel, functions, ())
    for op in reversed(list(kernel.walk())):
        _check_types(op)
        op.regions = [_in_flow_order(region, op) for region in op.regions]
    for rewrite in (_carry_offsets, _transpose_column_major, _widen_sum, _unscale_dot, _widen_dot):
        _rewrite(kernel, rewrite)
    _hoist_conversions(kernel)
    return kernel


def _rewrite(parent: Op, rewrite: Callable[[Op], list[Op]]) -> None:
    """Replace every operation, inner ones first, by those that `rewrite` returns for it."""
    for block in parent.blocks:
        for op in block.ops:
            _rewrite(op, rewrite)
        block.ops = [new for op in block.ops for new in rewrite(op)]


def _check_types(op: Op) -> None:
    """Raise `UnsupportedError` if `op` defines a value of a type that the backend lacks."""
    for value in (*op.results, *(arg for block in op.blocks for arg in block.args)):
        for element in (value.type.element, value.type.pointee):
            if element and element not in BITS:
                raise op.unsupported(f"the type {element}")


def _inline_calls(function: Op, functions: dict[str, Op], callers: tuple[str, ...]) -> None:
    """Give each call a copy of its callee's body as a region."""
    for op in list(function.walk()):
        if op.name == "tt.call":
            name = op.attrs["callee"].removeprefix("@")
            if name.startswith('"'):
                name = unquote(name)
            if name in callers:
                raise op.unsupported("recursion")
            callee = _clone(functions[name], {}, {})
            _inline_calls(callee, functions, (*callers, name))
            op.regions = callee.regions


def _clone(op: Op, values: dict[Value, Value], blocks: dict[Block, Block]) -> Op:
    """Return a deep copy of `op`. `values` and `blocks` collect the copy of each value and block."""

    def copy_of(value: Value) -> Value:
        return values.setdefault(value, copy.copy(value))

    for block in op.blocks:
        blocks[block] = Block([copy_of(arg) for arg in block.args])
    for block in op.blocks:
        blocks[block].ops = [_clone(inner, values, blocks) for inner in block.ops]
    return replace(
        op,
        operands=[copy_of(operand) for operand in op.operands],
        results=[copy_of(result) for result in op.results],
        regions=[[blocks[block] for block in region] for region in op.regions],
        successors=[blocks[block] for block in op.successors],
    )


def _in_flow_order(region: list[Block], owner: Op) -> list[Block]:
    """Return the reachable blocks of a region, ordered so that every jump goes forward."""
    order: list[Block] = []

    def visit(block: Block, path: tuple[Block, ...]) -> None:
        if block in path:
            raise owner.unsupported("a loop made of jumps")
        if block not in order:
            for successor in reversed(block.ops[-1].successors):
                visit(successor, (*path, block))
            order.insert(0, block)

    if len(region) < 2:
        return region
    visit(region[0], ())
    return order


def _carry_offsets(loop: Op) -> list[Op]:
    """Turn `tile += scalar` across iterations into `first_tile + offset`, with only the offset carried.

    The addresses in a loop then stay a formula, in which the analysis of runs can see contiguous rows.
    """
    if loop.name != "scf.for":
        return [loop]
    body = loop.blocks[0]
    end = body.ops[-1]
    before: list[Op] = []
    after: list[Op] = []
    for number, tile in enumerate(body.args[1:]):
        if not tile.type.shape:
            continue
        steps = _uniform_steps(end.operands[number], tile)
        if steps is None:
            continue
        is_pointer = tile.type.element == "ptr"
        scalar = Type("i64" if is_pointer else tile.type.element)
        first, last = loop.operands[3 + number], loop.results[number]

        before.append(make("arith.constant", [], Value(scalar), loop, value="0"))
        loop.operands[3 + number] = before[-1].result
        total = body.args[1 + number] = Value(scalar, "offset")
        loop.results[number] = Value(scalar, "offset", loop)
        body.ops[:0] = _shifted(first, total, tile, loop)
        after += _shifted(first, loop.results[number], last, loop)
        for step in steps:
            added = [make("tt.unsplat", [step], Value(Type(step.type.element)), loop)]
            if step.type.element != scalar.element:
                added.append(make("arith.extsi", [added[-1].result], Value(scalar), loop))
            added.append(make("arith.addi", [total, added[-1].result], Value(scalar), loop))
            body.ops[-1:-1] = added
            total = added[-1].result
        end.operands[number] = total
    return [*before, loop, *after]


def _uniform_steps(value: Value, start: Value) -> list[Value] | None:
    """Return the tiles of one repeated number whose sum with `start` is `value`, or None if it is no such sum."""
    steps = []
    while value is not start:
        if value.op is None or value.op.name not in ("tt.addptr", "arith.addi"):
            return None
        value, step = value.op.operands
        if step.op is None or step.op.name not in ("tt.splat", "arith.constant"):
            return None
        steps.append(step)
    return steps


def _shifted(tile: Value, offset: Value, result: Value, like: Op) -> list[Op]:
    """Return the operations that define `result` as `tile` plus a scalar `offset`."""
    splat = make("tt.splat", [offset], Value(Type(offset.type.element, tile.type.shape)), like)
    name = "tt.addptr" if tile.type.element == "ptr" else "arith.addi"
    return [splat, make(name, [tile, splat.result], result, like)]


def _transpose_column_major(op: Op) -> list[Op]:
    """Turn the load or store of a column-major tile into one of its transpose, whose rows are contiguous."""
    if op.name not in ("tt.load", "tt.store"):
        return [op]
    shape = op.operands[0].type.shape
    if len(shape) != 2 or min(shape) < 4:
        return [op]
    steps = [_fixed_step(op.operands[0], axis, _SEARCH_DEPTH) for axis in (0, 1)]
    if steps[0] != 1 or steps[1] in (0, 1):
        return [op]

    def transposed(value: Value) -> Value:
        return Value(replace(value.type, shape=shape[::-1]), value.hint)

    order = "array<i32: 1, 0>"
    before = [make("tt.trans", [operand], transposed(operand), op, order=order) for operand in op.operands]
    access = replace(op, operands=[trans.result for trans in before], results=[transposed(tile) for tile in op.results])
    return [*before, access, *(make("tt.trans", access.results, tile, op, order=order) for tile in op.results)]


def _fixed_step(value: Value, axis: int, depth: int) -> int | None:
    """Return what `value` seems to grow by along `axis`, if that is a constant. Only speed depends on the answer."""
    op, shape = value.op, value.type.shape
    if shape[axis] == 1 or (op and op.name in ("tt.splat", "arith.constant")):
        return 0
    if op is None or depth == 0:
        return None
    if op.name == "tt.make_range":
        return 1
    if op.name in ("tt.expand_dims", "tt.reshape"):
        source = op.operands[0]
        is_line = source.type.count == source.type.row_length == shape[axis]
        return _fixed_step(source, source.type.row_axis, depth - 1) if is_line else None
    if op.name in ("tt.broadcast", "tt.bitcast", "arith.extsi", "arith.remsi"):
        return _fixed_step(op.operands[0], axis, depth - 1)
    if op.name not in ("tt.addptr", "arith.addi", "arith.muli"):
        return None
    left, right = (_fixed_step(operand, axis, depth - 1) for operand in op.operands)
    if left is None or right is None or (op.name == "arith.muli" and (left or right)):
        return None
    return left + right


def _computed_in(op: Op, element: str) -> list[Op]:
    """Return `op` between conversions of its operands to `element` and of its result back."""
    before, after = [], []
    for number, operand in enumerate(op.operands):
        if operand.type.element != element:
            name = "arith.extsi" if element in INT_BITS else "arith.extf"
            before.append(make(name, [operand], Value(Type(element, operand.type.shape)), op, hoist=""))
            op.operands[number] = before[-1].result
    if op.result.type.element != element:
        narrow = op.result
        op.results[0] = Value(Type(element, narrow.type.shape), narrow.hint, op)
        after.append(make("arith.truncf", [op.result], narrow, op))
    return [*before, op, *after]


def _widen_sum(op: Op) -> list[Op]:
    """Make a sum of 16-bit floats add in 32 bits: our chains of additions are longer than a GPU's, and lose more."""
    if op.name not in ("tt.reduce", "tt.scan") or len(op.results) != 1 or not op.result.type.is_narrow_float:
        return [op]
    body = op.blocks[0]
    *arithmetic, end = body.ops
    plain = all(
        inner.name in ("arith.addf", "arith.extf", "arith.truncf")
        and all(value in body.args or value.op in arithmetic for value in inner.operands)
        for inner in arithmetic
    )
    if not plain or [len(set(inner.operands)) for inner in arithmetic if inner.name == "arith.addf"] != [2]:
        return [op]
    body.args = [Value(Type("f32")), Value(Type("f32"))]
    body.ops = [make("arith.addf", body.args, Value(Type("f32")), op), end]
    end.operands = [body.ops[0].result]
    return _computed_in(op, "f32")


def _unscale_dot(op: Op) -> list[Op]:
    """Turn `tt.dot_scaled` into a plain product of its operands, each unpacked and scaled in f32."""
    if op.name != "tt.dot_scaled":
        return [op]
    left, right, addend, *given = op.operands
    left_scales = op.integers("operandSegmentSizes")[3]
    rank = len(op.result.type.shape)
    before = [
        _dequantized(op, left, given[:left_scales], rank - 1, op.integer("a_elem_type"), op.flag("lhs_k_pack")),
        _dequantized(op, right, given[left_scales:], rank - 2, op.integer("b_elem_type"), op.flag("rhs_k_pack")),
    ]
    return [*before, make("tt.dot", [before[0].result, before[1].result, addend], op.result, op)]


def _dequantized(dot: Op, tile: Value, scales: list[Value], k_axis: int, format: int, packs_k: bool) -> Op:
    """Return the operation that gives one operand of `tt.dot_scaled` in f32. `scales` has its scale, if it has one."""
    shape, attrs = list(tile.type.shape), {"k_axis": str(k_axis)}
    if format == _E2M1:
        last = len(shape) - 1
        other_axis = last - 1 if k_axis == last else last
        packed_axis = k_axis if packs_k else other_axis
        shape[packed_axis] *= 2
        attrs["packed_axis"] = str(packed_axis)
    elif not tile.type.is_narrow_float:
        raise dot.unsupported(f"an operand of the type {tile.type.element}")
    for scale in scales:
        has_rows = list(scale.type.shape[:-1]) == shape[:k_axis] + shape[k_axis + 1 :]
        if not has_rows or scale.type.shape[-1] > shape[k_axis] or scale.type.element not in ("i8", "f8E4M3FN"):
            raise dot.unsupported(f"{scale.type.element} scales of the shape {list(scale.type.shape)} for {shape}")
    return make("knobs.dequantize", [tile, *scales], Value(Type("f32", tuple(shape)), tile.hint), dot, **attrs)


def _widen_dot(op: Op) -> list[Op]:
    """Make a product compute in i32, f32 or f64, the only types that `dot.h` has."""
    if op.name != "tt.dot":
        return [op]
    return _computed_in(op, "f32" if op.result.type.is_narrow_float else op.result.type.element)


def _hoist_conversions(kernel: Op) -> None:
    """Move the conversions that we added up to their operands' definitions, and so out of loops."""
    block_of = {op: block for parent in kernel.walk() for block in parent.blocks for op in block.ops}
    for op, block in block_of.items():
        if "hoist" not in op.attrs:
            continue
        definition = op.operands[0].op
        if definition is not None and block_of[definition] is not block:
            block.ops.remove(op)
            outer = block_of[definition].ops
            outer.insert(outer.index(definition) + 1, op)
