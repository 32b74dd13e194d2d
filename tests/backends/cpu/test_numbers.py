"""Conversions to the bit, functions to a few units in the last place, and IEEE behaviour at the edges."""

import contextlib
import inspect
import math
import re

import pytest
import torch
import triton
import triton.language as tl
from torch.testing import assert_close
from triton.language.extra import libdevice
from triton.language.extra.cuda import libdevice as cuda_libdevice
from triton.language.extra.hip import libdevice as hip_libdevice

import knobs
from knobs.backends import cpu
from knobs.backends.cpu import toolchain
from knobs.backends.cpu.compiler import CPUOptions
from knobs.backends.cpu.emit import scalar
from knobs.backends.cpu.ir import Op, Type, Value
from tests.backends.cpu import kernels

EDGES = [0.0, -0.0, 1.0, -1.0, math.inf, -math.inf, math.nan, 1e-45, -1e-40, 3.4e38, -3.4e38, 88.7, 88.8, -103.9, 128.0]
NARROW = [torch.float16, torch.bfloat16, torch.float8_e5m2, torch.float8_e4m3fn]


def assert_same(found, expected):
    """Equal, with the same zeros and NaN in the same places."""
    found, expected = found.double(), expected.double()
    assert_close(found, expected, atol=0, rtol=0, equal_nan=True)
    assert torch.equal(found[found == 0].signbit(), expected[found == 0].signbit())


def converted(x, dtype):
    out = torch.empty(len(x), dtype=dtype)
    kernels.copy[(triton.cdiv(len(x), 256),)](x, out, len(x), BLOCK=256)
    return out


def every(dtype):
    return torch.arange(256**dtype.itemsize).to({1: torch.uint8, 2: torch.int16}[dtype.itemsize]).view(dtype)


def around_every(dtype):
    """Each finite value, each tie between two of them, and the floats on both sides of those."""
    values = every(dtype).double().nan_to_num(0, 0, 0).unique()
    points = torch.cat([values, (values[1:] + values[:-1]) / 2]).float()
    return torch.cat([points, points.nextafter(points + math.inf), points.nextafter(points - math.inf)])


@pytest.mark.parametrize("dtype", NARROW)
def test_narrow_floats_convert_exactly(dtype):
    assert_same(converted(every(dtype), torch.float32), every(dtype))
    x = torch.cat([around_every(dtype), torch.tensor(EDGES)])
    largest = torch.finfo(dtype).max if dtype.itemsize == 1 else math.inf  # 8-bit floats saturate.
    assert_same(converted(x, dtype), x.clamp(-largest, largest).to(dtype))


def test_a_double_is_rounded_once():
    x = torch.tensor([1 + 2**-11 + 2**-40, 1 + 3 * 2**-11 - 2**-40, 1e300], dtype=torch.float64)
    assert converted(x, torch.float16).tolist() == [1 + 2**-10, 1 + 2**-10, math.inf]


@pytest.mark.parametrize("dtype", NARROW[:3])
def test_rounding_toward_zero(dtype):
    @triton.jit
    def kernel(x, out):
        at = tl.program_id(0) * 64 + tl.arange(0, 64)
        tl.store(out + at, tl.load(x + at).to(out.dtype.element_ty, fp_downcast_rounding="rtz"))

    x = around_every(dtype)
    x, sizes = x[: len(x) // 64 * 64], every(dtype).float().nan_to_num(0, 0, 0).abs().unique()
    out = torch.empty(len(x), dtype=dtype)
    kernel[(len(x) // 64,)](x, out)
    assert_same(out, sizes[torch.searchsorted(sizes, x.abs(), right=True) - 1].copysign(x))


@pytest.mark.parametrize("dtype", [torch.int32, torch.uint8, torch.int64])
def test_floats_outside_an_integer_saturate(dtype):
    limits = torch.iinfo(dtype)
    x = torch.tensor([2.9, -0.9, 1e30, -1e30, math.inf, math.nan, 100.0, float(limits.max + 1)])
    assert converted(x, dtype).tolist() == [2, 0, limits.max, limits.min, limits.max, 0, 100, limits.max]


@triton.jit
def vector_functions(x, out, count):
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    v = tl.load(x + at)
    results = (tl.exp(v), tl.exp2(v), tl.log(v), tl.log2(v), tl.erf(v), libdevice.tanh(v))
    results += (tl.sin(v), tl.cos(v), tl.sqrt(v), tl.rsqrt(v), tl.floor(v), tl.ceil(v))
    for slot in tl.static_range(12):
        tl.store(out + slot * count + at, results[slot])


@pytest.mark.parametrize("settings", [{}, {"cpu.arch": "generic"}, {"build.cc": "clang"}], ids=str)
def test_float_functions_are_within_three_units_in_the_last_place(settings):
    any_bits = torch.randint(-(2**31), 2**31, (2**17 - len(EDGES),), dtype=torch.int32).view(torch.float32)
    x = torch.cat([torch.tensor(EDGES), any_bits, torch.linspace(-160, 160, 2**16), torch.linspace(-5, 5, 2**16)])
    out = torch.empty(12, len(x))
    with knobs.scope(settings):
        vector_functions[(len(x) // 256,)](x, out, len(x))
    names = ["exp", "exp2", "log", "log2", "erf", "tanh", "sin", "cos", "sqrt", "rsqrt", "floor", "ceil"]
    for name, found in zip(names, out, strict=True):
        exact = getattr(torch, name)(x.double())
        size = exact.float().abs()
        plain = size.isfinite() & (exact != 0)
        assert_same(found[~plain], exact[~plain].float())
        assert ((found - exact).abs() / (size.nextafter(size + math.inf) - size))[plain].max() <= 3, name


def test_minima_maxima_and_comparisons_follow_ieee():
    @triton.jit
    def kernel(x, out):
        line = tl.arange(0, 8)
        a, b, at = tl.load(x + line)[:, None], tl.load(x + line)[None, :], line[:, None] * 8 + line[None, :]
        results = (
            tl.minimum(a, b, tl.PropagateNan.ALL),
            tl.maximum(a, b, tl.PropagateNan.ALL),
            a / b,
            a * 0 + b,
            a % b,
        )
        results += (a < b, a >= b, a != b, tl.minimum(a, b), tl.maximum(a, b), tl.clamp(a, b * 0 - 1, 1.0))
        for slot in tl.static_range(11):
            tl.store(out + slot * 64 + at, results[slot])

    x, out = torch.tensor(EDGES[:8]), torch.empty(11, 8, 8)
    kernel[(1,)](x, out)
    a, b = x[:, None], x[None, :]
    assert out[:2, :2, :2].signbit().tolist() == [[[False, True], [True, True]], [[False, False], [False, True]]]
    assert_same(out[2:8], torch.stack([a / b, a * 0 + b, a.double().fmod(b), a < b, a >= b, a != b]))
    expected = [a.minimum(b), a.maximum(b), a.fmin(b), a.fmax(b), a.fmax(b * 0 - 1).fmin(torch.ones(1))]
    assert_close(out[[0, 1, 8, 9, 10]], torch.stack(expected), atol=0, rtol=0, equal_nan=True)


def test_fusion_of_multiply_and_add_can_be_turned_off():
    @triton.jit
    def kernel(x):
        tl.store(x + 2, tl.load(x) * tl.load(x) + tl.load(x + 1))
        tl.store(x + 3, tl.fma(tl.load(x), tl.load(x), tl.load(x + 1)))

    x = torch.tensor([1 + 2**-13, -1 - 2**-12, 9, 9])
    kernel[(1,)](x, enable_fp_fusion=False)
    assert x[2:].tolist() == [0, 2**-26]


S = torch.special
LIBDEVICE = {
    **{
        f"{name}(x)": getattr(torch, name)
        for name in "abs floor ceil trunc sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan"  # noqa: SIM905
        " sinh cosh tanh asinh acosh atanh erf erfc erfinv lgamma isnan isinf signbit".split()
    },
    "rint(x * 9)": lambda x: (x * 9).round(),
    "cbrt(x)": lambda x: x.sign() * x.abs() ** (1 / 3),
    "sinpi(x)": lambda x: (x * math.pi).sin(),
    "cospi(x)": lambda x: (x * math.pi).cos(),
    "erfcx(x * x * 9)": lambda x: S.erfcx(x * x * 9),
    "erfcinv(x)": lambda x: (1 - x).erfinv(),
    "normcdf(x)": S.ndtr,
    "normcdfinv(x)": S.ndtri,
    "cyl_bessel_i0(x)": S.i0,
    "cyl_bessel_i1(x)": S.i1,
    "pow(x, x)": lambda x: x**x,
    "pow(x, 3)": lambda x: x**3,
    "atan2(x, x - 1)": lambda x: x.atan2(x - 1),
    "hypot(x, x - 1)": lambda x: x.hypot(x - 1),
    "fmod(x * 9, x + 4)": lambda x: (x * 9).fmod(x + 4),
    "float2int_rd(x.to(tl.float32) * 3)": lambda x: (x * 3).floor(),
    "clz(x.to(tl.int32) + 1)": lambda x: 32 - (x.int() + 1).clamp(max=2),
    "mulhi((x * 16).to(tl.int32) * 65536, 196608)": lambda x: x * 48,
    "exp10(x)": lambda x: 10**x,
    "j1(x)": S.bessel_j1,
    "ldexp(x, 3)": lambda x: x * 8,
    "mul_rn(x, x)": lambda x: x * x,
    "byte_perm((x * 16).to(tl.int32), 0x500, 0x6650)": lambda x: ((x * 16).int() & 255) + 0x500,
    "mul24((x * 16).to(tl.int32), 0x1000003)": lambda x: x * 48,
    "sad((x * 16).to(tl.int32), 5, tl.full((), 2, tl.uint32))": lambda x: (x * 16 - 5).abs() + 2,
    "popc(x.to(tl.int32) & 3)": lambda x: (x.int() & 1) + (x.int() >> 1 & 1),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_libdevice(dtype, tmp_path):
    lines = [f"    tl.store(out + {slot * 64} + at, libdevice.{call})" for slot, call in enumerate(LIBDEVICE)]
    header = "import triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice\n@triton.jit\n"
    source = header + "def kernel(p, out):\n    at = tl.arange(0, 64)\n    x = tl.load(p + at)\n" + "\n".join(lines)
    (path := tmp_path / "uses_libdevice.py").write_text(source)
    exec(compile(source, path, "exec"), scope := {"__name__": path.stem})

    x, out = (torch.arange(-31, 33) / 16).to(dtype), torch.empty(len(LIBDEVICE), 64, dtype=dtype)
    scope["kernel"][(1,)](x, out)
    for found, (call, reference) in zip(out, LIBDEVICE.items(), strict=True):
        assert_close(found, reference(x.double()).to(dtype), equal_nan=True, msg=lambda text, call=call: call + text)


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_every_libdevice_symbol_that_we_claim_builds(compiler):
    """The symbols and their types are read from Triton's own wrappers."""
    types = {"fp32": "f32", "fp64": "f64", "int32": "i32", "uint32": "i32", "int64": "i64", "uint64": "i64"}
    pattern = r'\(((?:\s*core.dtype\("\w+"\),?\s*)+)\):\s*\(("\w+"), core.dtype\("(\w+)"\)'
    functions = []
    for arguments, symbol, returned in re.findall(
        pattern, "".join(map(inspect.getsource, (cuda_libdevice, hip_libdevice)))
    ):
        operands = [Value(Type(types[name])) for name in re.findall(r'"(\w+)"', arguments)]
        op = Op("tt.extern_elementwise", operands, [Value(Type(types[returned]))], {"symbol": symbol})
        names = "abcd"[: len(operands)]
        parameters = ", ".join(f"{value.type.element} {name}" for value, name in zip(operands, names, strict=True))
        with contextlib.suppress(cpu.UnsupportedError):
            body = scalar.expression(op, names)
            functions.append(f"{types[returned]} case_{len(functions)}({parameters}) {{ return {body}; }}")
    assert len(functions) > 320
    with knobs.build.scope(cc=compiler, cflags="-Wl,--no-undefined"):
        binary = toolchain.compile_kernel("\n".join(['#include "kernel.h"', *functions]), CPUOptions(opt_level=0))
    assert b"case_200" in binary


@triton.jit
def row_totals(x, sums, places, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    rows = tl.arange(0, ROWS)
    tile = tl.load(x + rows[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :])
    tl.store(sums + rows, tl.sum(tile, 1))
    tl.store(places + rows, tl.argmax(tile, 1))


@pytest.mark.parametrize(("rows", "width"), [(1, 2**17), (8, 2**14)])
def test_a_long_sum_stays_accurate(rows, width):
    x, sums, places = torch.full((rows, width), 0.1), torch.empty(rows), torch.empty(rows, dtype=torch.int64)
    x[torch.arange(rows), torch.randint(width, (rows,))] = 0.2
    row_totals[(1,)](x, sums, places, rows, width)
    assert_close(sums.double(), x.double().sum(1), rtol=2e-6, atol=0)
    assert torch.equal(places, x.argmax(1))
