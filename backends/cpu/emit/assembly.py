"""Writes `tl.inline_asm_elementwise` as C: the registers, and the statements in order. `ptx` has the instructions."""

from __future__ import annotations

import itertools
import re
from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from knobs.backends.cpu.emit import ptx, scalar
from knobs.backends.cpu.emit.writer import Index, Writer
from knobs.backends.cpu.ir import BITS, Op, Value

_CONSTRAINT_BITS = {"b": 1, "c": 16, "h": 16, "r": 32, "f": 32, "l": 64, "d": 64}
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_STATEMENT = re.compile(r"[{}]|[^\s;{}][^;]*")  # A brace that starts no statement is part of a vector operand.
_DECLARATION = re.compile(r"\.reg ?\.(\w+) (.*)")
_INSTRUCTION = re.compile(r"(?:@(\S+) )?([\w.:]+) ?(.*)")
_OPERAND = re.compile(r"\{[^}]*\}|[^,\s][^,]*")


class _Share(NamedTuple):
    """The elements of an operand or result that one register holds, from its lowest bits up."""

    value: Value
    elements: Sequence[Index]


def inline_assembly(writer: Writer, op: Op) -> None:
    """Write a loop that runs the PTX of `op` once for each pack of elements."""
    for result in op.results:
        writer.declare(result)
    writer.preamble['#include "ptx.h"'] = None
    with _packs(writer, op) as pack:
        outputs, inputs = _shares(op.results, pack), _shares(op.operands, pack)
        registers = _bind(writer, op, outputs, inputs)
        _write_statements(writer, op, registers)
        for share, register in zip(outputs, registers, strict=False):
            type = share.value.type
            for position, index in enumerate(share.elements):
                bits = f"{register.name} >> {position * BITS[type.element]}"
                writer.line(f"{writer.lvalue(share.value, index)} = {scalar.from_bits(type, bits)};")


@contextmanager
def _packs(writer: Writer, op: Op) -> Iterator[list[Index]]:
    """Open loops over the packs of neighbouring elements, and yield the indices in one. A small tile is repeated."""
    shape, size = op.result.type.shape, op.integer("packed_element")
    steps: list[int] = []
    left = size
    for extent in reversed(shape):
        steps.insert(0, min(extent, left))
        left //= steps[0]
    if size & (size - 1):
        raise op.unsupported(f"a pack of {size} elements")
    with ExitStack() as stack:
        stack.enter_context(writer.braces())
        positions = []
        for axis, (extent, step) in enumerate(zip(shape, steps, strict=True)):
            vector = op.flag("pure") and axis == op.result.type.row_axis
            start = stack.enter_context(writer.loop(extent, 0, step, vector=vector))
            positions.append([start, *(f"({start} + {offset})" for offset in range(1, step))])
        yield list(itertools.product(*positions)) * left


def _shares(values: Sequence[Value], pack: list[Index]) -> list[_Share]:
    """Divide a pack of each value among registers. As in Triton, small elements share 32 bits."""
    shares = []
    for value in values:
        count = max(32 // BITS[value.type.element], 1)
        shares += [_Share(value, pack[start : start + count]) for start in range(0, len(pack), count)]
    return shares


def _bind(writer: Writer, op: Op, outputs: list[_Share], inputs: list[_Share]) -> list[ptx.Register]:
    """Return the registers `$0`, `$1` and so on, with the inputs loaded into theirs."""
    written = [each.strip() for each in op.text("constraints").split(",")]
    written = [each for each in written if not each.startswith("~")]  # Those only say what else may change.
    constraints = [each.lstrip("=&") for each in written]
    if [each.startswith("=") for each in written] != [True] * len(outputs) + [False] * len(inputs):
        raise op.unsupported(
            f"the constraints {op.text('constraints')!r}",
            f"With this pack, the results take {len(outputs)} registers and the arguments {len(inputs)}.",
        )

    registers: list[ptx.Register] = []
    for constraint, share in zip(constraints, (*outputs, *inputs), strict=True):
        is_input = len(registers) >= len(outputs)
        type = share.value.type
        needed = BITS[type.element] * len(share.elements)
        if is_input and constraint.isdigit() and int(constraint) < len(outputs):  # It shares an output's register.
            register = registers[int(constraint)]
        elif constraint in _CONSTRAINT_BITS:
            register = _declare(writer, _CONSTRAINT_BITS[constraint])
        else:
            raise op.unsupported(f"inline assembly with the constraint {constraint!r}, which is no register of PTX")
        # LLVM converts a float that is narrower than a float register, where it would only extend other bits.
        if needed > register.bits or (constraint in ("f", "d") and needed < register.bits):
            raise op.unsupported(f"{needed} bits of {type.element} in a register with the constraint {constraint!r}")
        if is_input:
            parts = [scalar.to_bits(type, writer.element(share.value, index)) for index in share.elements]
            writer.line(f"{register.name} = {ptx.joined(parts, BITS[type.element])};")
        registers.append(register)
    return registers


def _declare(writer: Writer, bits: int) -> ptx.Register:
    """Declare a register that starts as zero."""
    return ptx.Register(writer.let("u32" if bits == 1 else f"u{bits}", "0", "register"), bits)


def _write_statements(writer: Writer, op: Op, bound: list[ptx.Register]) -> None:
    """Write the C for each statement of the PTX. `bound` are the registers `$0`, `$1` and so on."""
    registers = ChainMap({f"${number}": register for number, register in enumerate(bound)})
    text = re.sub(r"\$\{(\d+)\}", r"$\1", _COMMENT.sub(" ", op.text("asm_string")))
    for spaced in _STATEMENT.findall(text):
        statement = " ".join(spaced.split())
        if statement == "{":
            registers = registers.new_child()
        elif statement == "}":
            registers = registers.parents
        else:
            try:
                _write_statement(writer, op, statement, registers)
            except ptx.NotTranslated:
                raise op.unsupported(f"the PTX statement `{statement}`") from None


def _write_statement(writer: Writer, op: Op, statement: str, registers: ChainMap[str, ptx.Register]) -> None:
    """Write the C for one declaration or instruction. Raise `ptx.NotTranslated` for an unknown one."""
    declaration = _DECLARATION.fullmatch(statement)
    if declaration:
        for name in _declared_names(declaration[2]):
            registers[name] = _declare(writer, ptx.type_named(declaration[1]).width)
        return

    instruction = _INSTRUCTION.fullmatch(statement)
    if instruction is None:
        raise ptx.NotTranslated
    predicate, opcode, operands = instruction.groups()
    if opcode == "trap":
        message = scalar.string(f"Inline PTX reached a trap, at {op.location.quoted()}")
        code = f"FAIL(ASSERTION, {message});"
    else:
        code = ptx.translate(opcode, [each.strip() for each in _OPERAND.findall(operands)], registers)
    if code and predicate:
        writer.line(f"if ({ptx.condition(predicate, registers)}) {code}")
    elif code:
        writer.line(code)


def _declared_names(text: str) -> Iterator[str]:
    """Yield the names in a declaration such as `a, b<2>`, which are a, b0 and b1."""
    for item in text.replace(" ", "").split(","):
        numbered = re.fullmatch(r"(.+)<(\d+)>", item)
        if numbered:
            yield from (f"{numbered[1]}{number}" for number in range(int(numbered[2])))
        else:
            yield item
