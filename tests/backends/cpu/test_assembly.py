"""Inline PTX, against torch."""

import pytest
import torch
import triton
import triton.language as tl
from torch.testing import assert_close

import knobs
from knobs.backends import cpu
from tests.backends.cpu import ptx_cases
from tests.backends.cpu.gpu_ir import B200, H100, MI300X, build, launch


def results(cases, words):
    args = ptx_cases.arguments(cases, words)
    launch(B200, ptx_cases.each, *args, programs=ptx_cases.COUNT // 128)
    return args[1]


def test_exact_instructions_agree_to_the_bit():
    knobs.cpu.opt_level = 0  # So many loops take long to optimise.
    words = ptx_cases.inputs()
    cases = ptx_cases.exact(words) | ptx_cases.on_blackwell(words)
    assert ptx_cases.mismatches(cases, results(cases, words)) == {}


def test_approximate_instructions_are_accurate():
    words = ptx_cases.inputs()
    cases = ptx_cases.approximate(words)
    assert ptx_cases.mismatches(cases, results(cases, words), rtol=1e-6, atol=1e-44) == {}


@triton.jit
def larger_size(a, b):
    return tl.inline_asm_elementwise("max.xorsign.abs.f32 $0, $1, $2;", "=f,f,f", [a, b], tl.float32, True, 1)


@triton.jit
def packed(bytes, floats, sums, halves, largest, stop, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    at = tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    x = tl.load(floats + at)
    total, half = tl.inline_asm_elementwise(
        """{ .reg .b8 byte<4>; .reg .f32 f; mov.b32 {byte0, byte1, byte2, byte3}, $6;
        { .reg .f32 f; cvt.rn.f32.s8 f, byte0; add.f32 $0, f, $7; } cvt.rn.f32.s8 f, byte1; add.f32 $1, f, $8;
        cvt.rn.f32.s8 f, byte2; add.f32 $2, f, $9; cvt.rn.f32.s8 f, byte3; add.f32 $3, f, $10;
        cvt.rn.f16x2.f32 $4, $8, $7; cvt.rn.f16x2.f32 $5, $10, $9; }""",
        "=f,=f,=f,=f,=r,=&r, r,f,f,f,f",
        [tl.load(bytes + at), x],
        (tl.float32, tl.float16),
        True,
        4,
    )
    tl.inline_asm_elementwise("bar.sync 0;", "=r,~{memory}", [], tl.int32, False, 1)
    tl.store(sums + at, total)
    tl.store(halves + at, tl.inline_asm_elementwise("neg.f16 $0, $0;", "=h,0", [half], tl.float16, True, 1))
    tl.store(largest, tl.reduce(x, None, larger_size))
    tl.inline_asm_elementwise(".reg .pred p; setp.eq.s32 p, $1, 7; @p trap;", "=r,r", [stop], tl.int32, False, 1)


@pytest.mark.parametrize("shape", [(4, 16), (8, 2)], ids=str)
def test_packs_several_results_scalars_and_traps(shape):
    bytes, floats = torch.randint(-128, 128, shape, dtype=torch.int8), torch.randn(shape)
    sums, halves, largest = torch.empty(shape), torch.empty(shape).half(), torch.empty(())
    packed[(1,)](bytes, floats, sums, halves, largest, 2, *shape)
    expected = [bytes + floats, -floats.half(), floats.abs().max() * floats.sign().prod()]
    assert_close([sums, halves, largest], expected, atol=0, rtol=0)
    with pytest.raises(cpu.KernelAssertionError, match=r"trap, at .*test_assembly.py"):
        packed[(1,)](bytes, floats, sums, halves, largest, 7, *shape)


@triton.jit
def one_piece(x, PIECE: tl.constexpr, CONSTRAINTS: tl.constexpr):
    tl.store(x, tl.inline_asm_elementwise(PIECE, CONSTRAINTS, [tl.load(x)], x.dtype.element_ty, True, 1))


@pytest.mark.parametrize(
    ("piece", "constraints", "named"),
    [
        ("shfl.sync.bfly.b32 $0, $1, 1, 31, -1;", "=r,r", "shfl.sync.bfly.b32"),
        ("mov.u32 $0, %tid.x;", "=r,r", "%tid.x"),
        ("add.rz.f32 $0, $1, $1;", "=r,r", "add.rz.f32"),
        ("add.sat.s32 $0, $1, $1;", "=r,r", "add.sat.s32"),
        ("max.f32 $0, $1, $1, 1.0;", "=r,r", "max.f32"),
        ("cvt.rs.f16x2.f32 $0, $1, $1, $1;", "=r,r", "cvt.rs"),
        ("ld.shared.b32 $0, [$1];", "=r,r", "ld.shared"),
        ("again: bra again;", "=r,r", "again: bra"),
        ("{ .reg .b16 h; } cvt.u32.u16 $0, h;", "=r,r", "cvt.u32.u16"),
        ("mov.b32 $0, $1;", "=f,f", "16 bits of f16 in a register with the constraint 'f'"),
        ("mov.b32 $0, $1;", "=r,r,r", "the results take 1 registers and the arguments 1"),
        ("v_exp_f16 $0, $1", "=v,v", "the constraint 'v'"),
    ],
)
def test_other_assembly_is_refused_by_name(piece, constraints, named):
    with pytest.raises(cpu.UnsupportedError) as caught:
        build(MI300X if "v" in constraints else H100, one_piece, torch.zeros(1).half(), piece, constraints)
    assert named in str(caught.value) and "test_assembly.py:" in str(caught.value)
