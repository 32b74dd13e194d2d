"""Gives the C expression for one element of an element-wise operation.

Integers are signed C types, compiled to wrap. A pointer is an `i64`. An `i1` is 0 or 1. A float narrower than 32 bits
is held as its bits, and each operation on it computes in `float` and rounds once.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

from knobs.backends.cpu.emit import libdevice
from knobs.backends.cpu.ir import BITS, INT_BITS, Op, Type, size_of

_NARROW_NAMES = {
    "f16": "f16",
    "bf16": "bf16",
    "f8E5M2": "e5m2",
    "f8E4M3FN": "e4m3",
    "f8E5M2FNUZ": "e5m2fnuz",
    "f8E4M3FNUZ": "e4m3fnuz",
}

# {0}, {1}, {2}: the operands. {s0}, {u0}: an integer read as signed or unsigned. {f}: the float type that we compute
# in. {x}: its suffix in libm. {w}: the result's width.
_TEMPLATES = {
    "arith.addi": "{0} + {1}",
    "arith.subi": "{0} - {1}",
    "arith.muli": "{0} * {1}",
    "arith.andi": "{0} & {1}",
    "arith.ori": "{0} | {1}",
    "arith.xori": "{0} ^ {1}",
    # A masked-off lane may divide by zero, which must not trap.
    "arith.divsi": "{s1} == 0 ? 0 : {s1} == -1 ? -{s0} : {s0} / {s1}",
    "arith.remsi": "{s1} == 0 || {s1} == -1 ? 0 : {s0} % {s1}",
    "arith.divui": "{u1} == 0 ? 0 : {u0} / {u1}",
    "arith.remui": "{u1} == 0 ? 0 : {u0} % {u1}",
    "arith.shli": "{u1} < {w} ? {u0} << {u1} : 0",
    "arith.shrui": "{u1} < {w} ? {u0} >> {u1} : 0",
    "arith.shrsi": "{s0} >> ({u1} < {w} ? {u1} : {w} - 1)",
    "arith.minsi": "{s0} < {s1} ? {0} : {1}",
    "arith.maxsi": "{s0} > {s1} ? {0} : {1}",
    "arith.minui": "{u0} < {u1} ? {0} : {1}",
    "arith.maxui": "{u0} > {u1} ? {0} : {1}",
    "math.absi": "{s0} < 0 ? -{s0} : {s0}",
    "tt.mulhiui": "mulhi_u{w}({u0}, {u1})",
    "arith.extsi": "{s0}",
    "arith.extui": "{u0}",
    "arith.trunci": "{0}",
    "tt.ptr_to_int": "{0}",
    "tt.int_to_ptr": "{0}",
    "arith.sitofp": "({f}){s0}",
    "arith.uitofp": "({f}){u0}",
    "arith.fptosi": "{f}_to_i{w}({0})",
    "arith.fptoui": "{f}_to_u{w}({0})",
    "arith.addf": "{0} + {1}",
    "arith.subf": "{0} - {1}",
    "arith.mulf": "{0} * {1}",
    "arith.divf": "{0} / {1}",
    "tt.precise_divf": "{0} / {1}",
    "tt.approx_divf": "{0} / {1}",
    "arith.negf": "-{0}",
    "arith.remf": "__builtin_fmod{x}({0}, {1})",
    **{f"arith.{name}f": name + "_{f}({0}, {1})" for name in ("minnum", "maxnum", "minimum", "maximum")},
    **{f"math.{name}": name + "_{f}({0})" for name in ("exp", "exp2", "log", "log2", "erf", "sin", "cos")},
    **{f"math.{name}": "__builtin_" + name + "{x}({0})" for name in ("sqrt", "floor", "ceil")},
    "math.absf": "__builtin_fabs{x}({0})",
    "math.fma": "__builtin_fma{x}({0}, {1}, {2})",
    "math.rsqrt": "1 / __builtin_sqrt{x}({0})",
    "tt.precise_sqrt": "__builtin_sqrt{x}({0})",
}
INT_PREDICATES = ("eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge")
COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
FLOAT_PREDICATES = (
    *("0", "{0} == {1}", "{0} > {1}", "{0} >= {1}", "{0} < {1}", "{0} <= {1}"),
    *("({0} < {1}) | ({0} > {1})", "({0} == {0}) & ({1} == {1})", "!(({0} < {1}) | ({0} > {1}))"),
    *("!({0} <= {1})", "!({0} < {1})", "!({0} >= {1})", "!({0} > {1})", "{0} != {1}"),
    *("({0} != {0}) | ({1} != {1})", "1"),
)


def c_type(type: Type) -> str:
    """Return the C type of one element in memory."""
    element = type.element
    if type.is_narrow_float or element == "i1":
        return f"u{8 * size_of(element)}"
    return "i64" if element == "ptr" else element


def register_type(type: Type) -> str:
    """Return the C type of one element in a variable. A mask is as wide as a float, so that their vectors match."""
    return "i32" if type.element == "i1" else c_type(type)


def signed(type: Type, text: str) -> str:
    """Return the C for an integer element read as signed. A true `i1` is then -1."""
    return f"(-{text})" if type.element == "i1" else text


def unsigned(type: Type, text: str) -> str:
    """Return the C for an integer element read as unsigned."""
    return text if type.element == "i1" else f"(u{BITS[type.element]}){text}"


def widened(type: Type, text: str) -> str:
    """Return the C for an element as a number that C can compute with."""
    return f"{_NARROW_NAMES[type.element]}_to_f32({text})" if type.is_narrow_float else text


def narrowed(type: Type, text: str) -> str:
    """Return the C that turns a computed number back into an element of this type."""
    if type.is_narrow_float:
        return f"f32_to_{_NARROW_NAMES[type.element]}({text})"
    return f"({text}) & 1" if type.element == "i1" else text


def to_bits(type: Type, text: str) -> str:
    """Return the C for the bits of an element, as an unsigned integer."""
    return f"{type.element}_bits({text})" if type.element in ("f32", "f64") else unsigned(type, text)


def from_bits(type: Type, text: str) -> str:
    """Return the C for the element whose bits are the lowest ones of the integer `text`."""
    if type.element in ("f32", "f64"):
        return f"{type.element}_from_bits({text})"
    return f"({text}) & 1" if type.element == "i1" else text


def string(text: str) -> str:
    """Return `text` as a C string literal. Nothing in it can end the literal, or form a trigraph or a comment."""
    plain = frozenset(b" !#$%&'()+,-./:;<=>@[]^_`{|}~")
    safe = (chr(byte) if bytes([byte]).isalnum() or byte in plain else f"\\{byte:03o}" for byte in text.encode())
    return f'"{"".join(safe)}"'


def constant(op: Op) -> str:
    """Return the C for a scalar constant, or for the one value that a constant tile repeats."""
    type = op.result.type
    if op.name == "ub.poison":
        return "0"
    text = op.attrs["value"].split(" : ")[0].removeprefix("dense<").removesuffix(">")
    text = {"true": "1", "false": "0"}.get(text, text)
    if not re.fullmatch(r"-?[\d.]+([eE][-+]?\d+)?|0x[\dA-F]+", text):
        raise op.unsupported("a constant tile of several values")
    if type.element in INT_BITS:
        if type.element == "i64":
            return f"(i64){int(text) % 2**64}u"
        return f"({text})" if "-" in text else text
    if text.startswith("0x"):
        return text if type.is_narrow_float else f"{type.element}_from_bits({text}u)"
    literal = repr(float(text)) + ("" if type.element == "f64" else "f")
    return narrowed(type, f"({literal})" if text.startswith("-") else literal)


def supports(op: Op) -> bool:
    """Return whether `op` is an element-wise operation for which `expression` has the C."""
    return op.name in _TEMPLATES or op.name in _SPECIAL


def expression(op: Op, args: Sequence[str]) -> str:
    """Return the C for `op` applied to `args`, which are names or literals."""
    special = _SPECIAL.get(op.name)
    return special(op, args) if special else _fill(_TEMPLATES[op.name], op, args)


def _fill(template: str, op: Op, args: Sequence[str]) -> str:
    """Return a template filled in with the operands of `op`, and narrowed to its result's type."""
    types = [operand.type for operand in op.operands]
    result = op.result.type
    double = any(type.element == "f64" for type in (*types, result))
    fields = {"f": "f64" if double else "f32", "x": "" if double else "f", "w": str(BITS[result.element])}
    for number, (type, arg) in enumerate(zip(types, args, strict=True)):
        fields[f"s{number}"] = signed(type, arg)
        fields[f"u{number}"] = unsigned(type, arg)
    return narrowed(result, template.format(*map(widened, types, args), **fields))


def _compare_integers(op: Op, args: Sequence[str]) -> str:
    predicate = INT_PREDICATES[op.integer("predicate")]
    read = unsigned if predicate.startswith("u") else signed
    return f" {COMPARISONS[predicate[-2:]]} ".join(read(op.operands[0].type, arg) for arg in args)


def _convert_float(op: Op, args: Sequence[str]) -> str:
    """Return the C that converts one float type to another, with a single rounding."""
    source, target = op.operands[0].type, op.result.type
    text = widened(source, args[0])
    toward_zero = op.name == "tt.fp_to_fp" and "rounding" in op.attrs and op.integer("rounding") == 0
    if source.element == "f64" and target.element != "f64":
        if toward_zero:
            text = f"f64_to_f32_rtz({text})"
        elif target.is_narrow_float:  # Rounding to odd first keeps a second rounding from going the wrong way.
            text = f"f64_to_f32_odd({text})"
        else:
            text = f"f64_to_f32({text})"
    if toward_zero and target.is_narrow_float:
        return f"f32_to_{_NARROW_NAMES[target.element]}_rtz({text})"
    return narrowed(target, text)


def _convert_integer(op: Op, args: Sequence[str]) -> str:
    """Return the C that converts an integer to a float. A large one would be rounded twice on its way to bf16."""
    source, target = op.operands[0].type, op.result.type
    if target.element != "bf16" or BITS[source.element] < 32:
        return _fill(_TEMPLATES[op.name], op, args)
    read = signed if op.name == "arith.sitofp" else unsigned
    return narrowed(target, f"f64_to_f32_odd((f64){read(source, args[0])})")


def _bitcast(op: Op, args: Sequence[str]) -> str:
    source, target = op.operands[0].type.element, op.result.type.element
    bits = f"{source}_bits({args[0]})" if source in ("f32", "f64") else args[0]
    return f"{target}_from_bits({bits})" if target in ("f32", "f64") else bits


def _clamp(op: Op, args: Sequence[str]) -> str:
    low, high = ("maximum", "minimum") if op.integer("propagateNan") else ("maxnum", "minnum")
    return _fill(f"{high}_{{f}}({low}_{{f}}({{0}}, {{1}}), {{2}})", op, args)


def _add_pointer(op: Op, args: Sequence[str]) -> str:
    return f"{args[0]} + (i64){signed(op.operands[1].type, args[1])} * {size_of(op.result.type.pointee)}"


_SPECIAL: dict[str, Callable[[Op, Sequence[str]], str]] = {
    "arith.cmpi": _compare_integers,
    "arith.cmpf": lambda op, args: _fill(FLOAT_PREDICATES[op.integer("predicate")], op, args),
    "arith.select": lambda op, args: "{} ? {} : {}".format(*args),
    "arith.extf": _convert_float,
    "arith.truncf": _convert_float,
    "tt.fp_to_fp": _convert_float,
    "arith.sitofp": _convert_integer,
    "arith.uitofp": _convert_integer,
    "arith.bitcast": _bitcast,
    "tt.bitcast": _bitcast,
    "tt.clampf": _clamp,
    "tt.addptr": _add_pointer,
    "tt.extern_elementwise": lambda op, args: _fill(libdevice.template(op), op, args),
}
