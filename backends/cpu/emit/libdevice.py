"""Gives the C for the functions of NVIDIA's and AMD's device libraries, in the notation of `scalar`.

Kernels call Triton's own wrappers, which choose a symbol by argument types. The table goes by NVIDIA's names.
"""

import re

from knobs.backends.cpu.ir import Op

_OURS = "exp exp2 log log2 erf tanh sin cos sinpi cospi erfinv erfcinv erfcx"
_LIBM = {
    1: "fabs floor ceil trunc sqrt cbrt rint nearbyint round llrint llround tan asin acos atan sinh cosh asinh acosh"
    " atanh expm1 log10 log1p logb ilogb erfc tgamma",
    2: "atan2 hypot pow fmod remainder fdim copysign nextafter ldexp scalbn",
    3: "fma",
}

# Functions with a double version, `name`, and a float version, `namef`.
_BOTH = {
    **{name: name + "_{f}({0})" for name in _OURS.split()},
    **{
        name: f"__builtin_{name}{{x}}({', '.join(f'{{{number}}}' for number in range(arity))})"
        for arity, names in _LIBM.items()
        for name in names.split()
    },
    **{name: name + "({0})" for name in ("exp10", "j0", "j1", "y0", "y1")},
    **{name: name + "({0}, {1})" for name in ("jn", "yn")},
    "lgamma": "lgamma_{f}({0})",
    "rsqrt": "1 / __builtin_sqrt{x}({0})",
    "rcbrt": "1 / __builtin_cbrt{x}({0})",
    "rhypot": "1 / __builtin_hypot{x}({0}, {1})",
    "norm3d": "__builtin_hypot(__builtin_hypot({0}, {1}), {2})",
    "rnorm3d": "1 / __builtin_hypot(__builtin_hypot({0}, {1}), {2})",
    "norm4d": "__builtin_hypot(__builtin_hypot({0}, {1}), __builtin_hypot({2}, {3}))",
    "rnorm4d": "1 / __builtin_hypot(__builtin_hypot({0}, {1}), __builtin_hypot({2}, {3}))",
    "normcdf": "0.5 * __builtin_erfc({0} * -SQRT_HALF)",
    "normcdfinv": "-erfcinv_f64(2.0 * {0}) / SQRT_HALF",
    "cyl_bessel_i0": "bessel_i(0, {0})",
    "cyl_bessel_i1": "bessel_i(1, {0})",
    "powi": "__builtin_pow({0}, {1})",
}
_TABLE = {
    **_BOTH,
    **{f"{name}f": template for name, template in _BOTH.items()},
    **{f"fast_{name}f": _BOTH[name] for name in "sin cos tan tanh exp exp10 log log2 log10 pow".split()},  # noqa: SIM905
    **dict.fromkeys(("isnanf", "isnand"), "{0} != {0}"),
    **dict.fromkeys(("isinff", "isinfd"), "__builtin_fabs{x}({0}) == __builtin_inf{x}()"),
    **dict.fromkeys(("finitef", "isfinited"), "__builtin_fabs{x}({0}) < __builtin_inf{x}()"),
    **dict.fromkeys(("signbitf", "signbitd"), "{f}_bits({0}) >> (8 * sizeof({f}) - 1)"),
    **dict.fromkeys(("abs", "llabs"), "{0} < 0 ? -{0} : {0}"),
    **dict.fromkeys(("fast_fdividef", "fdiv_rn", "ddiv_rn"), "{0} / {1}"),
    **dict.fromkeys(("frcp_rn", "drcp_rn"), "1 / {0}"),
    **dict.fromkeys(("fsqrt_rn", "dsqrt_rn"), _BOTH["sqrt"]),
    **dict.fromkeys(("fmaf_rn", "fma_rn"), _BOTH["fma"]),
    **{
        f"{precision}{name}_rn": f"rounded_{{f}}(rounded_{{f}}({{0}}) {symbol} rounded_{{f}}({{1}}))"
        for precision in "fd"
        for name, symbol in (("add", "+"), ("sub", "-"), ("mul", "*"))
    },
    "frsqrt_rn": "1 / __builtin_sqrt({0})",
    "saturatef": "minnum_f32(maxnum_f32({0}, 0), 1)",
    "clz": "{0} ? __builtin_clz({0}) : 32",
    "clzll": "{0} ? __builtin_clzll({0}) : 64",
    "popc": "__builtin_popcount({0})",
    "popcll": "__builtin_popcountll({0})",
    "ffs": "__builtin_ffs({0})",
    "ffsll": "__builtin_ffsll({0})",
    "brev": "reverse_bits({u0}) >> 32",
    "brevll": "reverse_bits({u0})",
    "mulhi": "(i64){0} * {1} >> 32",
    "mul64hi": "(__int128){0} * {1} >> 64",
    "umulhi": "mulhi_u32({0}, {1})",
    "umul64hi": "mulhi_u64({0}, {1})",
    "byte_perm": "permute_bytes({0}, {1}, {2} & 0x7777)",
    "mul24": "((i32)({u0} << 8) >> 8) * ((i32)({u1} << 8) >> 8)",
    "umul24": "({u0} & 0xFFFFFF) * ({u1} & 0xFFFFFF)",
    "sad": "({0} > {1} ? {0} - {1} : {1} - {0}) + {2}",
    "usad": "({u0} > {u1} ? {u0} - {u1} : {u1} - {u0}) + {2}",
    "hadd": "((i64){0} + {1}) >> 1",
    "rhadd": "((i64){0} + {1} + 1) >> 1",
    "uhadd": "((u64){u0} + {u1}) >> 1",
    "urhadd": "((u64){u0} + {u1} + 1) >> 1",
    **dict.fromkeys(("int_as_float", "uint_as_float", "longlong_as_double"), "{f}_from_bits({0})"),
    **dict.fromkeys(("float_as_int", "float_as_uint", "double_as_longlong"), "{f}_bits({0})"),
    "double2hiint": "f64_bits({0}) >> 32",
    "double2loint": "f64_bits({0})",
    "hiloint2double": "f64_from_bits((u64){u0} << 32 | {u1})",
    "double2float_rn": "{0}",
    "double2float_rz": "f64_to_f32_rtz({0})",
    **{
        f"{source}2{target}_{mode}": f"{{f}}_to_{sign}{{w}}(__builtin_{rounding}{{x}}({{0}}))"
        for source in ("float", "double")
        for target, sign in (("int", "i"), ("uint", "u"), ("ll", "i"), ("ull", "u"))
        for mode, rounding in (("rn", "rint"), ("rz", "trunc"), ("rd", "floor"), ("ru", "ceil"))
    },
    **{
        f"{source}2{target}_rn": "{u0}" if source.startswith("u") else "{0}"
        for source in ("int", "uint", "ll", "ull")
        for target in ("float", "double")
    },
}

_AMD_SYMBOL = re.compile(r"(?:__ocml_|__ockl_|__triton_hip_)(\w+?)(?:_f32|_f64)?")
# NVIDIA's names for the functions that AMD names otherwise.
_FROM_AMD = {
    "i0": "cyl_bessel_i0",
    "i1": "cyl_bessel_i1",
    "pown": "powi",
    "iabs": "abs",
    "isnan": "isnanf",
    "isinf": "isinff",
    "isfinite": "finitef",
    "signbit": "signbitf",
    "clz_u32": "clz",
    "clz_u64": "clzll",
    "popcount_u32": "popc",
    "popcount_u64": "popcll",
}


def template(op: Op) -> str:
    """Return the C template for a call of an external function. Raise `UnsupportedError` for an unknown one."""
    symbol = op.text("symbol")
    amd = _AMD_SYMBOL.fullmatch(symbol)
    name = ""
    if amd:
        name = _FROM_AMD.get(amd[1], amd[1])
    elif symbol.startswith("__nv_"):
        name = symbol.removeprefix("__nv_")
    if name not in _TABLE:
        raise op.unsupported(f"the external function {symbol}")
    return _TABLE[name]
