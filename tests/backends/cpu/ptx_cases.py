"""Inline PTX, each piece with what torch makes of the same numbers. `$0` is the result of `$1`, `$2` and `$3`."""

import itertools
import math

import torch
import triton
import triton.language as tl

COUNT = 2048
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def inputs():
    """Return three rows of 32-bit words: pairs of edge cases, ties, ordinary floats, small integers and any bits."""
    edges = [0.0, -0.0, 1.0, -1.0, math.inf, -math.inf, math.nan, 1e-40, -1e-40, 3.4e38, -7e4, 500.0, -140.0]
    pairs = torch.tensor([(a, b, a) for a, b in itertools.product(edges, edges)]).T
    floats = torch.cat([pairs, torch.randint(-40, 40, (3, 200)) / 4, torch.randn(3, 600) * 3], dim=1)
    halves = torch.randn(3, 400).half().view(torch.int32)
    words = torch.cat([floats.view(torch.int32), halves, torch.randint(-3, 40, (3, 300), dtype=torch.int32)], dim=1)
    return torch.cat([words, torch.randint(-(2**31), 2**31, (3, COUNT - words.shape[1]), dtype=torch.int32)], dim=1)


@triton.jit
def each(words, out, PIECES: tl.constexpr, NUMBER: tl.constexpr, COUNT: tl.constexpr):
    at = tl.program_id(0) * 128 + tl.arange(0, 128)
    args = [tl.load(words + at), tl.load(words + COUNT + at), tl.load(words + 2 * COUNT + at)]
    for i in tl.static_range(NUMBER):
        tl.store(out + i * COUNT + at, tl.inline_asm_elementwise(PIECES[i], "=r,r,r,r", args, tl.int32, True, 1))


def arguments(pieces, words):
    """Return the arguments of `each`. The second gets one row of results for each piece."""
    registers = ".reg .pred p, q; .reg .b8 byte<4>; .reg .b16 h<2>; .reg .b32 t; .reg .b64 w;"
    texts = tuple(f"{{ {registers} {piece}; }}" for piece in pieces)
    return words, words.new_zeros(len(texts), COUNT), texts, len(texts), COUNT


def flushed(x):
    return torch.where(x.abs() < torch.finfo(x.dtype).tiny, x * 0, x)


def whole(x, dtype):
    limits = torch.iinfo(dtype)
    return x.double().nan_to_num(0).clamp(limits.min, limits.max).long()


def rounded_once(x):
    """Return positive doubles as halves. torch would round them to floats first."""
    return torch.from_numpy(x.masked_fill(x >= 65520, math.inf).numpy().astype("float16"))


def paired(low, high):
    return torch.stack([low, high], dim=1).flatten()


def nearest_e2m1(x):
    """Return the codes of the nearest 4-bit floats. Even codes come first, so that they win a tie."""
    order = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])
    codes = order[(x.double().abs().clamp(max=6)[:, None] - E2M1[order]).abs().argmin(1)]
    return torch.where(x.isnan(), 7, codes + 8 * x.signbit())


def exact(words):
    """Return the pieces whose results are defined to the bit, and those results."""
    (a, b, c), (x, y, z) = words.long(), words.view(torch.float32)
    (hx, hy, hz), (bx, by, _) = words.view(torch.float16), words.view(torch.bfloat16)
    ua, ub, _ = words.long() % 2**32
    source = torch.stack([word >> 8 * i & 255 for word in (a, b) for i in range(4)])
    picked = [source.gather(0, c[None] >> 4 * i & 7)[0] for i in range(4)]
    permuted = sum(torch.where(c >> 4 * i & 8 > 0, (picked[i] >> 7) * 255, picked[i]) << 8 * i for i in range(4))
    fp8 = words[0].view(torch.uint8).reshape(-1, 4)[:, :2].flatten()
    e4m3, e5m2 = torch.float8_e4m3fn, torch.float8_e5m2
    both, cut = paired(y, x), paired(b >> 16, a >> 16).short().view(torch.bfloat16)
    tf32 = torch.where(x.isnan(), x, ((words[0] + 0x1000) & ~0x1FFF).view(torch.float32))
    return {
        "mov.f32 $0, $1": a,
        "mov.b32 {h0, h1}, ${1}; /* turn */ mov.b32 $0, {h1, h0}": a << 16 | ua >> 16,
        "mov.b32 {byte0, byte1, _, byte3}, $1; cvt.s32.s8 $0, byte3": a >> 24,
        "mov.b64 w, {$1, 0f3F800000}; shr.u64 w, w, 8; cvt.u32.u64 $0, w": ua >> 8,
        "mad.lo.s32 t, $1, $2, -7; sub.u32 t, t, $3; add.s32 $0, t, 0x10U": a * b - 7 - c + 16,
        "mul.hi.s32 $0, $1, $2": a * b >> 32,
        "mul.wide.u32 w, $1, $2; mov.b64 {_, $0}, w": ua * ub >> 32,
        "or.b32 t, $2, 1; rem.u32 $0, $1, t": ua % (ub | 1),
        "div.s32 t, $1, -3; abs.s32 t, t; neg.s32 $0, t": -(a.abs() // 3),
        "min.u32 t, $1, $2; max.s32 $0, t, $3": ua.minimum(ub).int().maximum(c.int()),
        "not.b32 t, $1; and.b32 t, t, $2; xor.b32 $0, t, $3": ~a & b ^ c,
        "shl.b32 $0, $1, $2": a << ub.clamp(max=32),
        "shr.s32 $0, $1, $2": a >> ub.clamp(max=32),
        "shr.b32 $0, $1, $2": ua >> ub.clamp(max=32),
        "shf.r.wrap.b32 $0, $1, $2, $3": (b << 32 | ua) >> (c & 31),
        "shf.l.clamp.b32 $0, $1, $2, $3": (b << 32 | ua) << (c % 2**32).clamp(max=32) >> 32,
        "popc.b32 $0, $1": sum(a >> i & 1 for i in range(32)),
        "clz.b32 $0, $1": sum(ua >> i == 0 for i in range(32)),
        "brev.b32 $0, $1": sum((a >> i & 1) << 31 - i for i in range(32)),
        "bfe.s32 $0, $1, 4, 7": a << 53 >> 57,
        "bfe.u32 $0, $1, 28, 9": ua >> 28,
        "bfi.b32 $0, $1, $2, 8, 4": b & ~0xF00 | (a & 15) << 8,
        "prmt.b32 $0, $1, $2, $3": permuted,
        "lop3.b32 $0, $1, $2, $3, 0xca": a & b | ~a & c,
        "setp.lo.u32 p, $1, $2; setp.ge.and.s32 p|q, $1, $3, !p; selp.b32 $0, 5, $2, q": b.where(
            (a >= c) | (ua < ub), 5
        ),
        "setp.ltu.f32 p, $1, $2; mov.b32 $0, 1; @!p mov.b32 $0, 2": 1 + (x >= y).long(),
        "setp.ne.f16x2 p|q, $1, $2; selp.b32 $0, 1, 0, q": ((hx < hy) | (hx > hy))[1::2].long(),
        "testp.finite.f32 p, $1; not.pred p, p; selp.u32 $0, 1, 0, p": 1 - x.isfinite().long(),
        "mul.rn.f32 t, $1, $2; add.rn.f32 $0, t, $3": x * y + z,
        "sub.ftz.f32 $0, $1, $2": flushed(flushed(x) - flushed(y)),
        "mul.sat.f32 $0, $1, .25": (x / 4).nan_to_num(0).clamp(0, 1),
        "fma.rn.f32 $0, $1, 0f40490FDB, -8.": (x.double() * torch.tensor(math.pi).item() - 8).float(),
        "div.rn.f32 $0, $1, $2": x / y,
        "sqrt.rn.f32 t, $1; rcp.rn.f32 $0, t": 1 / x.double().sqrt().float(),
        "copysign.f32 t, $1, $2; neg.f32 $0, t": -y.copysign(x),
        "min.f32 $0, $1, $2": x.minimum(y).where(~x.isnan(), y).where(~y.isnan(), x),
        "max.NaN.f32 $0, $1, $2": x.maximum(y),
        "min.NaN.xorsign.abs.f32 $0, $1, $2": x.abs().minimum(y.abs()).copysign(a ^ b),
        "max.f16x2 $0, $1, $2": hx.maximum(hy).where(~hx.isnan(), hy).where(~hy.isnan(), hx),
        "mul.bf16x2 $0, $1, $2": bx * by,
        "fma.rn.relu.f16x2 $0, $1, $2, $3": rounded_once((hx.double() * hy.double() + hz.double()).relu()),
        "cvt.rni.s32.f32 $0, $1": whole(x.round(), torch.int32),
        "cvt.rzi.sat.s8.f32 $0, $1": whole(x.trunc(), torch.int8),
        "cvt.rpi.ftz.u32.f32 $0, $1": whole(flushed(x).ceil(), torch.uint32),
        "cvt.rmi.f32.f32 $0, $1": x.floor(),
        "cvt.sat.u8.s32 $0, $1": a.clamp(0, 255),
        "cvt.rn.f32.u32 $0, $1": ua.float(),
        "cvt.f64.f32 w, $1; mul.f64 w, w, 0.1; cvt.rn.f32.f64 $0, w": (x.double() * 0.1).float(),
        "cvt.rn.bf16.f32 h0, $1; cvt.f32.bf16 $0, h0": x.bfloat16().float(),
        "cvt.rz.bf16x2.f32 $0, $1, $2": cut.where(~both.isnan(), math.nan),
        "cvt.rn.satfinite.f16x2.f32 $0, $1, $2": both.clamp(-65504, 65504).half(),
        "cvt.rna.tf32.f32 t, $1; and.b32 t, t, 0xFFFFE000; testp.number.f32 p, $1; selp.b32 $0, t, $1, p": tf32,
        "cvt.u16.u32 h0, $1; cvt.rn.f16x2.e5m2x2 $0, h0": fp8.view(e5m2).half(),
        "cvt.rn.satfinite.e4m3x2.f32 h0, $1, $2; cvt.rn.f16x2.e4m3x2 $0, h0": both.clamp(-448, 448).to(e4m3).half(),
        "griddepcontrol.wait; // nothing; at all\n fence.sc.gpu; mov.b32 $0, $3": c,
    }


def on_blackwell(words):
    """Return more pieces like those of `exact`, which need compute capability 10."""
    a, (x, y, _) = words[0].long(), words.view(torch.float32)
    scale = (x.double().abs().log2().ceil() + 127).clamp(0, 254).nan_to_num(255).long()
    return {
        "cvt.rn.satfinite.e2m1x2.f32 byte0, $1, $2; cvt.u32.u8 $0, byte0": nearest_e2m1(x) << 4 | nearest_e2m1(y),
        "cvt.u8.u32 byte0, $1; cvt.rn.f16x2.e2m1x2 $0, byte0": paired(E2M1[a & 15], E2M1[a >> 4 & 15]).half(),
        "cvt.rp.satfinite.ue8m0x2.f32 h0, 0.0, $1; cvt.u32.u16 $0, h0": scale,
        "mov.b64 w, {$1, $2}; mul.f32x2 w, w, w; mov.b64 {t, $0}, w": y * y,
    }


def approximate(words):
    """Return the pieces that a card only approximates, and their accurate results."""
    x, y, _ = words.view(torch.float32)
    return {
        "ex2.approx.ftz.f32 $0, $1": flushed(x.exp2()),
        "lg2.approx.f32 $0, $1": x.log2(),
        "tanh.approx.f32 $0, $1": x.tanh(),
        "tanh.approx.bf16x2 $0, $1": words[0].view(torch.bfloat16).tanh(),
        "sin.approx.f32 $0, $1": x.sin(),
        "cos.approx.f32 $0, $1": x.cos(),
        "rcp.approx.ftz.f32 $0, $1": flushed(1 / flushed(x)),
        "rsqrt.approx.f32 $0, $1": x.rsqrt(),
        "div.full.f32 $0, $1, $2": x / y,
    }


def mismatches(cases, out, **tolerance):
    """Return, for each piece whose row of `out` is not what `cases` expects, its first wrong elements."""
    wrong = {}
    for (piece, expected), row in zip(cases.items(), out, strict=True):
        if expected.is_floating_point():
            found = row.view(expected.dtype)
            same = torch.isclose(
                found.double(), expected.double(), equal_nan=True, **{"atol": 0, "rtol": 0, **tolerance}
            )
        else:
            found, same = row, row == expected.int()
        if not same.all():
            wrong[piece] = (~same).nonzero()[:3, 0].tolist(), found[~same][:3].tolist(), expected[~same][:3].tolist()
    return wrong
