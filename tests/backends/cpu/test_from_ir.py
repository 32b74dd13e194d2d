"""Kernels whose IR was made for an NVIDIA or AMD card."""

import os

import pytest
import torch
import triton
import triton.language as tl
from torch.testing import assert_close
from triton.language.extra import libdevice
from triton.language.semantic import TritonSemantic
from triton.tools.tensor_descriptor import TensorDescriptor

import knobs
from knobs.backends import cpu
from tests.backends.cpu.gpu_ir import B200, H100, MI300X, build, launch
from tests.backends.cpu.ptx_cases import E2M1
from tests.backends.cpu.test_numbers import EDGES, around_every, assert_same, every


@pytest.fixture(autouse=True)
def on_cpu():
    """Replace the folder's fixture: none of this needs the CPU backend to be selected."""
    torch.manual_seed(0)


@triton.jit
def product(left, right, out, scales, SIZE: tl.constexpr, rows):
    right_tiles = tl.make_tensor_descriptor(right, [SIZE, SIZE], [SIZE, 1], [SIZE, SIZE])
    tile = tl.dot(left.load([tl.program_id(0) * SIZE, 0]), right_tiles.load([0, 0]))
    tl.debug_barrier()
    row = tl.program_id(0) * SIZE + tl.arange(0, SIZE)[:, None]
    tl.atomic_add(out + row * SIZE + tl.arange(0, SIZE)[None, :], tile * scales[0] + scales[1], mask=row < rows)


@pytest.mark.parametrize("target", [pytest.param(H100, marks=pytest.mark.contract), MI300X], ids=["cuda", "hip"])
def test_descriptors_tuples_and_constants_reach_the_kernel(target):
    heard = []
    knobs.compilation.listener = lambda **event: heard.append(event)
    left, right, out = torch.randn(20, 16), torch.randn(16, 16), torch.ones(20, 16)
    launch(target, product, TensorDescriptor.from_tensor(left, [16, 16]), right, out, (2.0, 3), 16, 20, programs=2)
    assert_close(out, left @ right * 2 + 4)
    assert not heard


def test_what_cannot_run_is_named_with_its_line():
    @triton.jit
    def kernel(x):
        tl.store(x, libdevice.add_ru(tl.load(x), 1.0))

    with pytest.raises(cpu.UnsupportedError, match=r"__nv_fadd_ru.*test_from_ir.py:\d+\n +tl.store"):
        build(H100, kernel, torch.zeros(1))

    @triton.jit
    def with_tma(tiles):
        tiles.atomic_max([0, 0], tiles.load([0, 0]))

    with pytest.MonkeyPatch.context() as patch:  # Triton asks the active driver whether the card can do that.
        patch.setattr(TritonSemantic, "_has_native_tma", lambda self: True)
        with pytest.raises(cpu.UnsupportedError, match=r"tt.descriptor_reduce.*test_from_ir.py:\d+\n +tiles"):
            build(H100, with_tma, TensorDescriptor.from_tensor(torch.zeros(16, 16).half(), [16, 16]))


def test_descriptors_gather_scatter_and_reduce_and_every_precision_is_full():
    @triton.jit
    def kernel(rows, tiles, out):
        order = tl.arange(0, 16)
        tile = rows.gather(15 - order, 0)
        tiles.atomic_add([0, 0], tl.dot(tile, tile, input_precision="tf32"))
        tiles.atomic_add([0, 0], tl.dot(tile, tile, input_precision="tf32x3"))
        tiles.atomic_add([8, 0], tl.dot(tile, tile, input_precision="bf16x3"))
        out.scatter(tile, order * 2, 0)

    x, sums, out = torch.randn(16, 16), torch.ones(16, 16), torch.zeros(16, 16)
    blocks = [[1, 16], [16, 16], [1, 16]]
    launch(B200, kernel, *map(TensorDescriptor.from_tensor, (x, sums, out), blocks))
    square = x.flip(0) @ x.flip(0)
    assert_close(sums, 1 + 2 * square + torch.cat([torch.zeros(8, 16), square[:8]]))
    assert torch.equal(out[::2], x.flip(0)[:8]) and not out[1::2].any()


def test_a_grid_that_waits_for_itself_runs_at_once():
    @triton.jit
    def kernel(arrived):
        tl.extra.cuda.gdc_wait()
        tl.atomic_add(arrived, 1)
        while tl.atomic_add(arrived, 0) < tl.num_programs(0):
            tl.debug_barrier()

    arrived = torch.zeros(1, dtype=torch.int32)
    programs = len(os.sched_getaffinity(0)) + 3
    launch(H100, kernel, arrived, programs=programs)
    assert arrived.item() == programs


@triton.jit
def scaled_product(
    a, a_scales, b, b_scales, out, A: tl.constexpr, B: tl.constexpr, GROUPS: tl.constexpr, PACKS_K: tl.constexpr
):
    """Multiply 32 by 64 with 64 by 16."""
    left = tile_of(a, 16 if A == "e2m1" and not PACKS_K else 32, 32 if A == "e2m1" and PACKS_K else 64)
    right = tile_of(b, 32 if B == "e2m1" and PACKS_K else 64, 8 if B == "e2m1" and not PACKS_K else 16)
    left_scales = None if a_scales is None else tile_of(a_scales, 32, GROUPS)
    right_scales = None if b_scales is None else tile_of(b_scales, 16, GROUPS)
    total = tl.dot_scaled(
        left, left_scales, A, right, right_scales, B, tile_of(out, 32, 16), lhs_k_pack=PACKS_K, rhs_k_pack=PACKS_K
    )
    tl.store(out + tl.arange(0, 32)[:, None] * 16 + tl.arange(0, 16)[None, :], total)


@triton.jit
def tile_of(x, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    return tl.load(x + tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :])


def scaled_operand(rows, format, scale_type, packs_k):
    """Return an operand with K last, its scales, and the numbers that they stand for."""
    if format == "e2m1":
        codes = torch.randint(0, 16, (rows, 64), dtype=torch.uint8)
        numbers = E2M1[codes.long()]
        data = codes[:, ::2] | codes[:, 1::2] << 4 if packs_k else codes[::2] | codes[1::2] << 4
    else:
        dtypes = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2, "bf16": torch.bfloat16}
        data = numbers = torch.randn(rows, 64).to(dtypes[format])
    if scale_type is None:
        return data, None, numbers.double()
    if scale_type == "e8m0":
        scales = torch.randint(124, 131, (rows, 2), dtype=torch.uint8)
        scales[1, 0], scales[2, 1] = 255, 0
        factors = scales.view(torch.float8_e8m0fnu)
    else:
        scales = factors = torch.rand(rows, 4).to(torch.float8_e4m3fn)
    return data, scales, numbers.double() * factors.double().repeat_interleave(64 // scales.shape[1], dim=1)


@pytest.mark.parametrize(
    ("formats", "scale_types", "packs_k"),
    [
        pytest.param(("e4m3", "e2m1"), ("e8m0", "e8m0"), True, marks=pytest.mark.contract),
        (("bf16", "e5m2"), (None, "e8m0"), True),
        (("e2m1", "e2m1"), ("e8m0", None), False),
        (("e2m1", "e2m1"), ("e4m3", "e4m3"), True),
    ],
    ids=str,
)
def test_dot_scaled(formats, scale_types, packs_k):
    a, a_scales, left = scaled_operand(32, formats[0], scale_types[0], packs_k)
    b, b_scales, right = scaled_operand(16, formats[1], scale_types[1], packs_k)
    out, groups = torch.ones(32, 16), 4 if "e4m3" in scale_types else 2
    launch(B200, scaled_product, a, a_scales, b.T.contiguous(), b_scales, out, *formats, groups, packs_k)
    assert_close(out, (1 + left @ right.T).float(), equal_nan=True, atol=1e-4, rtol=1e-5)


@triton.jit
def there_and_back(x, narrow, every, wide):
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.store(narrow + at, tl.load(x + at).to(narrow.dtype.element_ty))
    tl.store(wide + tl.arange(0, 256), tl.load(every + tl.arange(0, 256)).to(tl.float32))


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fnuz, torch.float8_e5m2fnuz], ids=str)
def test_the_8_bit_floats_of_amd(dtype):
    x = torch.cat([around_every(dtype), torch.tensor(EDGES)])
    x = torch.cat([x, torch.zeros(-len(x) % 256)])
    narrow, wide, largest = torch.empty(len(x), dtype=dtype), torch.empty(256), torch.finfo(dtype).max
    launch(MI300X, there_and_back, x, narrow, every(dtype), wide, programs=len(x) // 256)
    assert_same(wide, every(dtype))
    assert_same(narrow, x.clamp(-largest, largest).where(x.isfinite(), x).to(dtype))


def test_the_8_bit_float_that_triton_converts_in_ptx():
    codes = torch.arange(256, dtype=torch.uint8)
    numbers = ((codes.short() & 127) << 7 | (codes.short() & 128) << 8).view(torch.float16).float()
    narrow, wide = torch.empty(256, dtype=torch.uint8), torch.empty(256)
    launch(H100, there_and_back, numbers, *(triton.reinterpret(x, tl.float8e4b15) for x in (narrow, codes)), wide)
    assert_same(wide, numbers)
    assert_same(wide[narrow.long()], numbers.clamp(-1.75, 1.75))


def test_the_library_of_amd():
    @triton.jit
    def kernel(p, out):
        at = tl.arange(0, 64)
        x = tl.load(p + at)
        whole = (x * 16).to(tl.int64)
        results = (libdevice.tanh(x), libdevice.rsqrt(x), libdevice.pow(x, 3), libdevice.cyl_bessel_i1(x))
        results += (libdevice.fast_expf(x), libdevice.abs(x), libdevice.abs(whole), libdevice.llrint(x * 4))
        results += (libdevice.isnan(libdevice.log(x)), libdevice.signbit(x.to(tl.float64)), libdevice.popc(whole))
        for i in tl.static_range(11):
            tl.store(out + i * 64 + at, results[i])

    x, out = torch.arange(-31, 33) / 16, torch.empty(11, 64)
    launch(MI300X, kernel, x, out)
    expected = [x.tanh(), x.rsqrt(), x**3, torch.special.i1(x), x.exp(), x.abs(), x.abs() * 16, (x * 4).round()]
    expected += [x < 0, x < 0, sum((x * 16).long() >> i & 1 for i in range(64))]
    assert_close(out, torch.stack(expected), equal_nan=True)
