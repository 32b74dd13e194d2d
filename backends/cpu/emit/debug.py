"""Writes `tl.device_assert` and `tl.device_print` as C."""

from knobs.backends.cpu.emit import scalar
from knobs.backends.cpu.emit.writer import Writer
from knobs.backends.cpu.ir import BITS, FLOAT_BITS, Op, Type

_PROGRAM = "program->id[0], program->id[1], program->id[2]"


def assertion(writer: Writer, op: Op) -> None:
    """Write the check that ends the program unless every element of the condition holds."""
    message = scalar.string(f"Device assertion failed: {op.text('message')}, at {op.location.quoted()}")
    condition = op.operands[0]
    holds = writer.let("i32", "1", "holds")
    with writer.nest(condition.type.shape) as index:
        writer.line(f"{holds} &= {writer.element(condition, index)} != 0;")
    writer.line(f"if (!{holds}) FAIL(ASSERTION, {message});")


def print_values(writer: Writer, op: Op) -> None:
    """Write the calls that print one line for each element, laid out as on a GPU."""
    prefix = scalar.string(op.text("prefix"))
    if not op.operands:
        writer.line(f'dprintf(1, "pid (%d, %d, %d)%s\\n", {_PROGRAM}, {prefix});')
    for number, (value, is_signed) in enumerate(zip(op.operands, op.integers("isSigned"), strict=True)):
        shape = value.type.shape
        axes = ", ".join(f"%{len(str(extent - 1))}d" for extent in shape)
        label = f"(operand {number}) " if len(op.operands) > 1 else ""
        with writer.nest(shape) as index:
            code, printed = _format(value.type, writer.element(value, index), bool(is_signed), op.flag("hex"))
            args = ", ".join([_PROGRAM, *(f"(int){position}" for position in index), prefix, printed])
            writer.line(f'dprintf(1, "pid (%d, %d, %d) idx ({axes})%s{label}{code}\\n", {args});')


def _format(type: Type, text: str, is_signed: bool, in_hex: bool) -> tuple[str, str]:
    """Return the `printf` conversion for one element, and the argument that goes with it."""
    if in_hex or type.element == "ptr":
        bits = scalar.to_bits(type, text)
        return f"0x%0{max(BITS[type.element] // 4, 1)}llx", f"(unsigned long long){bits}"
    if type.element in FLOAT_BITS:
        return "%f", f"(f64){scalar.widened(type, text)}"
    if is_signed:
        return "%lld", f"(long long){text}"
    return "%llu", f"(unsigned long long){scalar.unsigned(type, text)}"
