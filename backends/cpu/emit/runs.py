"""Finds the contiguous memory in a load or store.

Along a row of a tile, an address usually grows by a fixed step and a mask stays the same, up to the point where a
bound is crossed, a remainder wraps or an integer overflows. Such a stretch is a *run*. This analysis writes the C that
finds, at run time, the step of a value and how long the run is that starts at a given element. It assumes nothing:
where its reasoning would not hold the run is one element long, and what it cannot follow at all gets no runs.
"""

from __future__ import annotations

from knobs.backends.cpu.emit import scalar
from knobs.backends.cpu.emit.writer import Index, Writer, operand_index
from knobs.backends.cpu.ir import BITS, Op, Value, size_of

NO_STEP = "0"  # The step of a value that is the same all through the run.

_POSITION = "position"
_SIGNED = ("arith.divsi", "arith.remsi", "arith.minsi", "arith.maxsi", "arith.extsi", "arith.cmpi")
_UNSIGNED = ("arith.divui", "arith.remui", "arith.extui")
_SAME_STEP = ("arith.trunci", "tt.bitcast", "tt.ptr_to_int", "tt.int_to_ptr")


def has_runs(writer: Writer, pointer: Value, mask: Value | None) -> bool:
    """Return whether an access has runs: stretches in which its addresses have a step and its mask stays the same."""
    shape, axis = pointer.type.shape, pointer.type.row_axis
    index = tuple(_POSITION if other == axis else "0" for other in range(len(shape)))
    trial = Run(writer, _POSITION, None)
    return trial.step(pointer, index) is not None and (mask is None or trial.step(mask, index) == NO_STEP)


class Run:
    """Analyses the run that starts at the C variable `position`. Asking for a step shortens the variable `length`.

    A step wraps like the value's own type, so sums and products need no care. Only an operation that looks at a
    value's sign or size has to end the run before that value leaves a range. Without `length` nothing is written.
    """

    def __init__(self, writer: Writer, position: str, length: str | None) -> None:
        self.writer = writer
        self.position = position
        self.length = length
        self.steps: dict[tuple[Value, Index], str | None] = {}
        self.limits: set[tuple[str, ...]] = set()

    def step(self, value: Value, index: Index) -> str | None:
        """Return the C for what `value` grows by from one element of the run to the next, or None if that varies."""
        if self.position not in index or not value.type.shape:
            return NO_STEP
        if (value, index) not in self.steps:
            self.steps[value, index] = self._find(value, index) if value in self.writer.plan.fused else None
        return self.steps[value, index]

    def _find(self, value: Value, index: Index) -> str | None:
        """Work out the step of a fused tile from the steps of its operands."""
        op = value.op
        assert op is not None
        inner = operand_index(value, index)
        if inner is not None:
            return self.step(op.operands[0], inner)
        if op.name == "tt.make_range":
            return "1"
        if op.name == "tt.reshape":
            return None
        steps = [self.step(operand, index) for operand in op.operands]
        known = [step for step in steps if step is not None]
        if len(known) < len(steps):
            return None
        if all(step == NO_STEP for step in known):
            return NO_STEP
        step = self._combine(op, index, known)
        if step is None or step == NO_STEP:
            return step
        if value.type.element not in ("ptr", "i8", "i16", "i32", "i64"):
            return None
        return self.writer.let(f"const {scalar.c_type(value.type)}", step, "step") if self.length else "step"

    def _combine(self, op: Op, index: Index, steps: list[str]) -> str | None:
        """Return the step of an element-wise operation whose operands have `steps`, of which some are not zero."""
        first = self.writer.operands(op, index) if self.length else ["first"] * len(steps)
        if op.name in ("arith.addi", "arith.subi"):
            return f"{steps[0]} {'+' if op.name == 'arith.addi' else '-'} {steps[1]}"
        if op.name in _SAME_STEP:
            return steps[0]
        if op.name == "arith.select" and steps[0] == NO_STEP:
            return f"{first[0]} ? {steps[1]} : {steps[2]}"
        if op.name == "tt.addptr":
            bits = BITS[op.operands[1].type.element]
            if steps[1] != NO_STEP and bits < 64:
                self._shorten("stay_within", first[1], steps[1], f"INT{bits}_MIN", f"INT{bits}_MAX")
            return f"{steps[0]} + (i64){steps[1]} * {size_of(op.result.type.pointee)}"

        moving = [number for number, step in enumerate(steps) if step != NO_STEP]
        if len(moving) > 1:
            return None
        number = moving[0]
        step, own, other = steps[number], first[number], first[number - 1]
        if op.name == "arith.muli":
            return f"({scalar.c_type(op.result.type)}){step} * {other}"
        if op.name == "arith.shli" and number == 0:
            return scalar.expression(op, [step, other])
        divides = op.name.startswith(("arith.div", "arith.rem"))
        if op.name not in _SIGNED + _UNSIGNED or (number == 1 and divides):
            return None

        bits = BITS[op.operands[number].type.element]
        predicate = scalar.INT_PREDICATES[op.integer("predicate")] if op.name == "arith.cmpi" else ""
        # An unsigned number is followed only while it is also a non-negative signed one.
        unsigned = op.name in _UNSIGNED or predicate.startswith("u")
        self._shorten("stay_within", own, step, "0" if unsigned else f"INT{bits}_MIN", f"INT{bits}_MAX")
        if op.name in ("arith.extsi", "arith.extui"):
            return step
        if divides:
            self._shorten("stay_in_period", own, step, other)
            return step if "rem" in op.name else NO_STEP
        if predicate in ("eq", "ne"):
            self._shorten("stay_below_or_not", own, step, other)
            self._shorten("stay_above_or_not", own, step, other)
        elif predicate:
            below = (predicate[-2:] in ("lt", "ge")) == (number == 0)
            self._shorten("stay_below_or_not" if below else "stay_above_or_not", own, step, other)
        else:
            below = op.name == "arith.minsi"
            self._shorten("stay_below_or_not" if below else "stay_above_or_not", own, step, other)
            return f"{own} {'<' if below else '>'} {other} ? {step} : 0"
        return NO_STEP

    def _shorten(self, condition: str, *args: str) -> None:
        """Write, once, the line that ends the run where `condition` stops holding. runs.h has the conditions."""
        if self.length and (condition, *args) not in self.limits:
            self.limits.add((condition, *args))
            self.writer.line(f"{self.length} = {condition}({self.length}, {', '.join(args)});")
