"""Translates one PTX instruction to C.

Only instructions that compute on a thread's own registers are known, and those that a CPU has no need of. An
instruction with a modifier that is not listed here is refused. The approximate ones are computed accurately.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

from knobs.backends.cpu.emit import scalar

_Item = TypeVar("_Item")


class NotTranslated(Exception):
    """An instruction, or one of its modifiers or operands, has no C here."""


class Register(NamedTuple):
    """An unsigned C variable that holds the bits of a PTX register."""

    name: str
    bits: int


Registers = Mapping[str, Register]


class Type(NamedTuple):
    """A PTX type: `copies` numbers of one format side by side, as `f16x2` has two."""

    format: str
    bits: int
    copies: int = 1

    @property
    def width(self) -> int:
        return self.bits * self.copies

    @property
    def is_float(self) -> bool:
        return self.format in _FLOATS

    @property
    def c_type(self) -> str:
        """The C type in which one number is computed."""
        if self.is_float:
            return "f64" if self.bits == 64 else "f32"
        return f"{'i' if self.format == 's' else 'u'}{max(self.bits, 8)}"


class _Float(NamedTuple):
    """How the numbers of one float format are read and written."""

    bits: int
    #: The C function that gives the number for its bits.
    decoder: str
    #: For each rounding modifier, the C function that gives the bits for a number.
    encoders: dict[str, str]
    #: The bound that `.satfinite` sets, where the encoders do not saturate by themselves.
    largest: str = ""
    #: The bits of the exponent, where `.ftz` applies.
    exponent: int = 0


_FLOATS = {
    "f64": _Float(64, "f64_from_bits", {"rn": "f64_bits"}),
    "f32": _Float(32, "f32_from_bits", {"rn": "f32_bits", "rz": "f32_bits"}, exponent=0x7F800000),
    "tf32": _Float(32, "f32_from_bits", {mode: f"f32_to_tf32_{mode}" for mode in ("rn", "rna", "rz")}, "0x1.ffcp127f"),
    "f16": _Float(16, "f16_to_f32", {"rn": "f32_to_f16", "rz": "f32_to_f16_rtz"}, "65504", 0x7C00),
    "bf16": _Float(16, "bf16_to_f32", {"rn": "f32_to_bf16", "rz": "f32_to_bf16_rtz"}, "0x1.fep127f", 0x7F80),
    "e5m2": _Float(8, "e5m2_to_f32", {"rn": "f32_to_e5m2"}),
    "e4m3": _Float(8, "e4m3_to_f32", {"rn": "f32_to_e4m3"}),
    "e2m1": _Float(4, "e2m1_to_f32", {"rn": "f32_to_e2m1"}),
    "ue8m0": _Float(8, "e8m0_to_f32", {"rz": "f32_to_e8m0_rtz", "rp": "f32_to_e8m0_up"}, "0x1p127f"),
}
_TYPES = {
    "pred": Type("pred", 1),
    **{f"{sign}{bits}": Type(sign, bits) for sign in "bus" for bits in (8, 16, 32, 64)},
    **{name: Type(name, each.bits) for name, each in _FLOATS.items() if each.bits >= 16},
    **{f"{name}x2": Type(name, each.bits, 2) for name, each in _FLOATS.items() if name not in ("f64", "tf32")},
}

# A program is one thread, and launches never overlap.
_NO_EFFECT = re.compile(r"(griddepcontrol|prefetchu?|cp\.async\.bulk\.prefetch|nanosleep)\..*")
_FENCE = re.compile(r"(fence|membar)\..*|bar(rier)?(\.cta|\.warp)?\.sync(\.aligned)?")

# {0}, {1}, ...: the operands as numbers of the instruction's type. {f}: the C type of those. {x}: its suffix in libm.
_FLOAT_INSTRUCTIONS = {
    **{name: f"{{0}} {symbol} {{1}}" for name, symbol in (("add", "+"), ("sub", "-"), ("mul", "*"))},
    **{  # With a rounding modifier, they are never fused.
        f"{name}.rn": f"rounded_{{f}}(rounded_{{f}}({{0}}) {symbol} rounded_{{f}}({{1}}))"
        for name, symbol in (("add", "+"), ("sub", "-"), ("mul", "*"))
    },
    **dict.fromkeys(("fma.rn", "mad.rn"), "{fma}({0}, {1}, {2})"),
    **dict.fromkeys(("div.rn", "div.full", "div.approx"), "{0} / {1}"),
    **dict.fromkeys(("rcp.rn", "rcp.approx"), "1 / {0}"),
    **dict.fromkeys(("sqrt.rn", "sqrt.approx"), "__builtin_sqrt{x}({0})"),
    "rsqrt.approx": "1 / __builtin_sqrt{x}({0})",
    "ex2.approx": "exp2_{f}({0})",
    "lg2.approx": "log2_{f}({0})",
    **{f"{name}.approx": name + "_{f}({0})" for name in ("tanh", "sin", "cos")},
    "neg": "-{0}",
    "abs": "__builtin_fabs{x}({0})",
    "copysign": "__builtin_copysign{x}({1}, {0})",
    **{
        f"{name}{nan}{sign}": template.replace("CHOOSE", function)
        for name in ("min", "max")
        for nan, function in (("", f"{name}_skipping_nan_{{f}}"), (".NaN", f"{name}imum_{{f}}"))
        for sign, template in (
            ("", "CHOOSE({0}, {1})"),
            (".xorsign.abs", "xor_signs(CHOOSE(__builtin_fabsf({0}), __builtin_fabsf({1})), {0}, {1})"),
        )
    },
}
_FLOAT_TESTS = {
    "finite": "__builtin_fabs{x}({0}) < __builtin_inf{x}()",
    "infinite": "__builtin_fabs{x}({0}) == __builtin_inf{x}()",
    "number": "{0} == {0}",
    "notanumber": "{0} != {0}",
}
# {r0}, {r1}, ...: all the bits of an operand that has another type. {w}: the type's width. {wide}: a C type twice that.
_INTEGER_INSTRUCTIONS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul.lo": "{0} * {1}",
    "mul.hi": "({wide}){0} * {1} >> {w}",
    "mul.wide": "({wide}){0} * {1}",
    "mad.lo": "{0} * {1} + {2}",
    "mad.hi": "(({wide}){0} * {1} >> {w}) + {2}",
    "mad.wide": "({wide}){0} * {1} + {r2}",
    "div": "{1} ? ({wide}){0} / {1} : 0",
    "rem": "{1} ? ({wide}){0} % {1} : 0",
    "neg": "-{0}",
    "abs": "{0} < 0 ? -{0} : {0}",
    "min": "{0} < {1} ? {0} : {1}",
    "max": "{0} > {1} ? {0} : {1}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "not": "~{0}",
    "shl": "(u32){r1} < {w} ? {0} << (u32){r1} : 0",
    "shr": "(u32){r1} < {w} ? {0} >> (u32){r1} : {0} >> ({w} - 1) >> 1",
    "shf.l.wrap": "((u64){1} << 32 | {0}) << ({2} & 31) >> 32",
    "shf.r.wrap": "((u64){1} << 32 | {0}) >> ({2} & 31)",
    "shf.l.clamp": "((u64){1} << 32 | {0}) << ({2} < 32 ? {2} : 32) >> 32",
    "shf.r.clamp": "((u64){1} << 32 | {0}) >> ({2} < 32 ? {2} : 32)",
    "popc": "__builtin_popcountll({0})",
    "clz": "{0} ? __builtin_clzll({0}) - (64 - {w}) : {w}",
    "brev": "reverse_bits({0}) >> (64 - {w})",
    "bfe": "extract_bits({0}, {r1}, {r2}, ({f})-1 < 0)",
    "bfi": "insert_bits({0}, {1}, {r2}, {r3})",
    "prmt": "permute_bytes({0}, {1}, {2})",
    "lop3": "look_up_bits({0}, {1}, {2}, {3})",
}
_WIDE = {"i16": "i32", "u16": "u32", "i32": "i64", "u32": "u64", "i64": "__int128", "u64": "unsigned __int128"}

_FLOAT_ORDER = ("eq", "gt", "ge", "lt", "le", "ne", "num", "equ", "gtu", "geu", "ltu", "leu", "neu", "nan")
_FLOAT_COMPARISONS = dict(zip(_FLOAT_ORDER, scalar.FLOAT_PREDICATES[1:], strict=False))
_INTEGER_COMPARISONS = {
    name: f"{{0}} {symbol} {{1}}"
    for name, symbol in {**scalar.COMPARISONS, "lo": "<", "ls": "<=", "hi": ">", "hs": ">="}.items()
}
_LOGIC = {"and": "&", "or": "|", "xor": "^"}
_TO_WHOLE = {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
# The modifiers that any float instruction may have. `_read` and `_encoded` apply them.
_FLOAT_FLAGS = frozenset({"ftz", "sat", "relu", "satfinite"})


def type_named(name: str) -> Type:
    """Return the type with this name, such as `f16x2`. Raise `NotTranslated` for an unknown one."""
    return _look_up(_TYPES, name)


def translate(opcode: str, operands: Sequence[str], registers: Registers) -> str:
    """Return the C statement for an instruction, or "" if it has nothing to do. Raise `NotTranslated` if unknown."""
    if _NO_EFFECT.fullmatch(opcode):
        return ""
    if _FENCE.fullmatch(opcode):
        return "__atomic_thread_fence(__ATOMIC_SEQ_CST);"
    name, *words = opcode.split(".")
    types = [_TYPES[word] for word in words if word in _TYPES]
    if len(types) != (2 if name == "cvt" else 1) or len(operands) < 2:
        raise NotTranslated
    flags = _FLOAT_FLAGS.intersection(words) if name == "cvt" or types[0].is_float else frozenset()
    modifiers = [word for word in words if word not in _TYPES and word not in flags]
    instruction = _Instruction(types[-1], modifiers, flags, operands[1:], registers)

    if name == "setp":
        return _assign(operands[0].split("|"), instruction.compare(), registers)
    value = instruction.convert(types[0]) if name == "cvt" else instruction.compute(name)
    targets = _items(operands[0])
    if len(targets) > 1 and (name != "mov" or len(targets) > types[0].width):
        raise NotTranslated
    shifts = range(0, types[0].width, types[0].width // len(targets))
    return _assign(targets, [f"(u64)({value}) >> {shift}" if shift else value for shift in shifts], registers)


def condition(operand: str, registers: Registers) -> str:
    """Return the C for a predicate such as `p` or `!p`."""
    name = _look_up(registers, operand.lstrip("! ")).name
    return f"!{name}" if operand.startswith("!") else name


def joined(parts: Sequence[str], bits: int) -> str:
    """Return the C that puts unsigned numbers of `bits` bits side by side, the first one lowest."""
    if len(parts) == 1:
        return parts[0]
    c_type = "u64" if bits * len(parts) > 32 else "u32"
    return f"({' | '.join(f'({c_type}){part} << {position * bits}' for position, part in enumerate(parts))})"


class _Instruction(NamedTuple):
    """An instruction without its name and destination. Its methods return the C for the bits of its result."""

    #: The type of the sources.
    type: Type
    modifiers: list[str]
    flags: frozenset[str]
    sources: Sequence[str]
    registers: Registers

    def compute(self, name: str) -> str:
        """Return the result of any instruction but `setp` and `cvt`."""
        key = ".".join([name, *self.modifiers])
        if key == "mov" and len(self.sources) == 1:
            return self._bits(self.sources[0])
        if key == "selp" and len(self.sources) == 3:
            chosen, other = map(self._bits, self.sources[:2])
            return f"{condition(self.sources[2], self.registers)} ? {chosen} : {other}"
        if name == "testp":
            return self._fill(_look_up(_FLOAT_TESTS, ".".join(self.modifiers)), self.sources)[0]
        if not self.type.is_float:
            return self._fill(_look_up(_INTEGER_INSTRUCTIONS, key), self.sources)[0]
        numbers = self._fill(_look_up(_FLOAT_INSTRUCTIONS, key), self.sources)
        return joined([_encoded(self.type, number, "rn", self.flags) for number in numbers], self.type.bits)

    def compare(self) -> list[str]:
        """Return the two predicates of `setp`: one for each number of a pair, or else the answer and its opposite."""
        if len(self.modifiers) not in (1, 2) or len(self.sources) != len(self.modifiers) + 1:
            raise NotTranslated
        comparisons = _FLOAT_COMPARISONS if self.type.is_float else _INTEGER_COMPARISONS
        answers = self._fill(_look_up(comparisons, self.modifiers[0]), self.sources[:2])
        if len(answers) == 1:
            answers.append(f"!({answers[0]})")
        if len(self.modifiers) == 1:
            return answers
        symbol, other = _look_up(_LOGIC, self.modifiers[1]), condition(self.sources[2], self.registers)
        return [f"({answer}) {symbol} {other}" for answer in answers]

    def convert(self, target: Type) -> str:
        """Return the result of `cvt`. Of two sources, the first goes into the upper half."""
        if len(self.sources) * self.type.copies != target.copies or len(self.modifiers) > 1:
            raise NotTranslated
        flush = "ftz" in self.flags and self.type.format == "f32"
        numbers = [number for source in reversed(self.sources) for number in self._read(source, flush)]
        rounding = "".join(self.modifiers)
        if target.is_float:
            return joined([self._to_float(target, number, rounding) for number in numbers], target.bits)
        return self._to_integer(target, numbers[0], rounding)

    def _to_float(self, target: Type, number: str, rounding: str) -> str:
        """Return the bits of `number` converted to a float type."""
        source = self.type
        if source.is_float and rounding in _TO_WHOLE:
            number, rounding = self._whole(number, rounding), "rn"
        if not source.is_float and (rounding != "rn" or (source.bits == 64 and target.bits < 32)):
            raise NotTranslated
        if source.c_type != "f32" and target.bits < 64:
            if rounding == "rz":
                number = f"f64_to_f32_rtz({number})"
            elif target.format != "f32":  # Rounding to odd first keeps a second rounding from going the wrong way.
                number = f"f64_to_f32_odd({number})"
        flags = self.flags if target.format == "f32" else self.flags - {"ftz"}
        return _encoded(target, number, rounding or "rn", flags)

    def _to_integer(self, target: Type, number: str, rounding: str) -> str:
        """Return `number` converted to an integer type."""
        source = self.type
        if source.is_float:
            converted = f"{source.c_type}_to_{target.c_type}({self._whole(number, rounding)})"
            if 64 in (source.bits, target.bits):  # Here NaN gives the top bit alone, and not 0.
                return f"({target.c_type})({number} != {number} ? 1ull << {target.bits - 1} : {converted})"
            return converted
        if rounding:
            raise NotTranslated
        if "sat" in self.flags:
            bits = target.bits
            limits = f"INT{bits}_MIN, INT{bits}_MAX" if target.format == "s" else f"0, UINT{bits}_MAX"
            number = f"clamp_integer({number}, {limits})"
        return f"({target.c_type}){number}"

    def _whole(self, number: str, rounding: str) -> str:
        """Return a float rounded to a whole number, in the way that a modifier such as `rni` names."""
        return f"__builtin_{_look_up(_TO_WHOLE, rounding)}{'' if self.type.bits == 64 else 'f'}({number})"

    def _fill(self, template: str, sources: Sequence[str]) -> list[str]:
        """Return `template` filled in with `sources`, once for each number that the type holds."""
        if len(set(re.findall(r"\{r?(\d)\}", template))) != len(sources):
            raise NotTranslated
        type = self.type
        suffix = "" if type.bits == 64 else "f"
        fields = {"f": type.c_type, "x": suffix, "w": str(type.bits), "wide": _WIDE.get(type.c_type, "i32")}
        fields["fma"] = "fma_to_odd" if type.bits == 16 else f"__builtin_fma{suffix}"
        fields.update({f"r{position}": self._bits(source) for position, source in enumerate(sources)})
        operands = [self._read(source, "ftz" in self.flags) for source in sources]
        return [template.format(*numbers, **fields) for numbers in zip(*operands, strict=True)]

    def _read(self, operand: str, flush: bool) -> list[str]:
        """Return the numbers in an operand, the lowest first. `flush` turns subnormals into zeros."""
        type, bits = self.type, self._bits(operand)
        if not type.is_float:
            return [f"({type.c_type}){bits}"]
        parts = [f"{bits} >> {position * type.bits}" for position in range(type.copies)]
        return [f"{_FLOATS[type.format].decoder}({_flushed(type, part) if flush else part})" for part in parts]

    def _bits(self, operand: str) -> str:
        """Return the C for the bits of a register, a literal, or a vector of those."""
        items = _items(operand)
        if len(items) > 1:
            part = self._replace(type=Type("b", self.type.width // len(items)))
            return joined([f"({part._bits(item)} & {2**part.type.bits - 1}u)" for item in items], part.type.bits)
        if items[0] in self.registers:
            return self.registers[items[0]].name
        return f"{_literal_bits(items[0], self.type):#x}u"


def _look_up(table: Mapping[str, _Item], key: str) -> _Item:
    """Return what `table` has for `key`, or raise `NotTranslated`."""
    if key not in table:
        raise NotTranslated
    return table[key]


def _items(operand: str) -> list[str]:
    """Return the items of a vector such as `{a, b}`, or else the operand alone."""
    return [item.strip() for item in operand.strip("{}").split(",")]


def _literal_bits(text: str, type: Type) -> int:
    """Return the bits that a literal stands for in an instruction of this type."""
    if re.fullmatch(r"-?(0[xX][\da-fA-F]+|0[bB][01]+|0|[1-9]\d*)U?", text) and not type.is_float:
        return int(text.removesuffix("U"), 0) % 2**64
    if re.fullmatch(r"0[fF][\da-fA-F]{8}|0[dD][\da-fA-F]{16}", text):
        data = bytes.fromhex(text[2:])
        if 8 * len(data) == type.bits:
            return int.from_bytes(data, "big")
        (number,) = struct.unpack(">f" if len(data) == 4 else ">d", data)
    elif re.fullmatch(r"[-+]?((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+)", text):
        number = float(text)
    else:
        raise NotTranslated
    if type.format not in ("f32", "f64", "b") or type.bits < 32 or type.copies > 1:
        raise NotTranslated
    try:
        return int.from_bytes(struct.pack(">f" if type.bits == 32 else ">d", number), "big")
    except OverflowError:
        raise NotTranslated from None


def _encoded(type: Type, number: str, rounding: str, flags: frozenset[str]) -> str:
    """Return the C for the bits of `number` in a float type, after the flags have limited it."""
    format, c_type = _FLOATS[type.format], type.c_type
    if "relu" in flags:
        number = f"maximum_{c_type}({number}, 0)"
    if "sat" in flags:
        number = f"minimum_{c_type}(max_skipping_nan_{c_type}({number}, 0), 1)"
    if "satfinite" in flags and format.largest:
        number = f"minimum_f32(maximum_f32({number}, -{format.largest}), {format.largest})"
    bits = f"{_look_up(format.encoders, rounding)}({number})"
    return _flushed(type, bits) if "ftz" in flags else bits


def _flushed(type: Type, bits: str) -> str:
    """Return the C for the bits of a float, with a subnormal turned into the zero of its sign."""
    exponent = _FLOATS[type.format].exponent
    if not exponent:
        raise NotTranslated
    return f"flush_subnormal({bits}, {exponent:#x}, {1 << type.bits - 1:#x})"


def _assign(targets: Sequence[str], values: Sequence[str], registers: Registers) -> str:
    """Return the C statement that computes all values and then sets the registers. The name `_` drops its value."""
    if len(targets) > len(values):
        raise NotTranslated
    computing, setting = [], []
    for position, (target, value) in enumerate(zip(targets, values, strict=False)):
        if target.strip() != "_":
            register = _look_up(registers, target.strip())
            computing.append(f"const u{max(register.bits, 8)} value{position} = {value};")
            setting.append(f"{register.name} = value{position}{' & 1' if register.bits == 1 else ''};")
    return " ".join(["{", *computing, *setting, "}"])
