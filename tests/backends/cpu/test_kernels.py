"""Kernels that people run, against torch, at awkward sizes and strides."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from triton import cdiv

import knobs
from tests.backends.cpu import kernels

LOOSE = {"atol": 2e-2, "rtol": 2e-2}


def tolerance(dtype):
    return LOOSE if dtype in (torch.float16, torch.bfloat16) else {"atol": 1e-4, "rtol": 1e-4}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.int8])
def test_add_is_exact_and_stays_inside(dtype):
    for count in (3, 255, 70_001):
        x, y = (torch.randn(2, count + 1) * 40).to(dtype)[:, 1:]
        out = torch.full((count + 2,), 7, dtype=dtype)
        kernels.add[(cdiv(count, 256),)](x, y, out[1:], count, BLOCK=256)
        assert torch.equal(out[1:-1], x + y)
        assert out[0] == out[-1] == 7


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("transposed", [False, True])
def test_softmax(dtype, transposed):
    x = (torch.randn(781, 37).T if transposed else torch.randn(37, 803)[:, :781]).to(dtype)
    x[3, 5], x[4, 6], x[5, 7] = -torch.inf, torch.inf, torch.nan
    out = torch.empty(37, 781, dtype=dtype)
    kernels.softmax[(37,)](x, out, 781, *x.stride(), BLOCK=1024)
    assert_close(out, x.softmax(1), equal_nan=True)


def check_matmul(dtype, out_dtype, blocks, transposed=False):
    m, n, k = 67, 93, 131
    a = (torch.randn(m, k + 3) * (20 if dtype == torch.int8 else 1)).to(dtype)[:, :k]
    b = (torch.randn(n, k).T if transposed else torch.randn(k, n)).to(dtype)
    out = torch.empty(m, n, dtype=out_dtype)
    grid = (cdiv(m, blocks[0]), cdiv(n, blocks[1]))
    kernels.matmul[grid](a, b, out, m, n, k, *a.stride(), *b.stride(), *blocks)
    assert_close(out, (a.double() @ b.double()).to(out_dtype), **tolerance(out_dtype))


@pytest.mark.contract
def test_matmul():
    check_matmul(torch.float32, torch.float32, (32, 64, 16))


@pytest.mark.parametrize(
    ("dtype", "out_dtype", "blocks", "transposed"),
    [
        (torch.float32, torch.float32, (16, 16, 32), True),
        (torch.float32, torch.float32, (2, 4, 2), False),
        (torch.float32, torch.float32, (8, 1, 1), False),
        (torch.float16, torch.float16, (64, 32, 32), False),
        (torch.bfloat16, torch.float32, (16, 128, 16), True),
        (torch.float64, torch.float64, (16, 32, 16), False),
        (torch.int8, torch.int32, (32, 32, 32), False),
    ],
)
def test_matmul_types_and_tiles(dtype, out_dtype, blocks, transposed):
    check_matmul(dtype, out_dtype, blocks, transposed)


def test_dropout():
    x = torch.rand(100_003) + 1
    first, again, other = torch.empty(3, 100_003)
    for out, seed in ((first, 7), (again, 7), (other, 8)):
        kernels.dropout[(cdiv(len(x), 512),)](x, out, len(x), 0.25, seed, BLOCK=512)
    kept = first != 0
    assert_close(first[kept], x[kept] / 0.75)
    assert kept.float().mean() == pytest.approx(0.75, abs=0.01)
    assert torch.equal(first, again)
    assert (kept == (other != 0)).float().mean() == pytest.approx(0.75**2 + 0.25**2, abs=0.01)


@pytest.mark.parametrize(("centred", "dtype"), [(True, torch.float32), (False, torch.float32), (True, torch.float16)])
def test_norms_forward_and_backward(centred, dtype):
    rows, width = 203, 333
    x, grad = torch.randn(rows, 341).to(dtype)[:, :width], torch.randn(rows, width).to(dtype)
    weight, bias = torch.randn(2, width).to(dtype)
    (out, d_x), (d_weight, d_bias) = torch.empty(2, rows, width, dtype=dtype), torch.zeros(2, width)
    means, scales = torch.empty(2, rows)
    kernels.norm[(rows,)](x, weight, bias, out, means, scales, width, 341, 1e-5, centred, 512)
    kernels.norm_backward[(rows,)](x, weight, grad, means, scales, d_x, d_weight, d_bias, width, 341, centred, 512)

    x, weight, bias = inputs = [tensor.float().requires_grad_() for tensor in (x, weight, bias)]
    expected = F.layer_norm(x, (width,), weight, bias) if centred else F.rms_norm(x, (width,), weight, 1e-5) + bias
    wanted = (expected, *torch.autograd.grad(expected, inputs, grad.float()))
    assert_close([tensor.float() for tensor in (out, d_x, d_weight, d_bias)], list(wanted), **tolerance(dtype))


def check_attention(causal, dtype):
    q, k, v, out = torch.randn(4, 3, 101, 32).to(dtype)
    kernels.attention[(cdiv(101, 32), 3)](q, k, v, out, 101, 0.3, causal, D=32, M=32, N=16)
    expected = F.scaled_dot_product_attention(q.float(), k.float(), v.float(), is_causal=causal, scale=0.3)
    assert_close(out.float(), expected, **tolerance(dtype))


@pytest.mark.contract
def test_causal_attention():
    check_attention(True, torch.float32)


def test_attention_in_half_precision():
    check_attention(False, torch.float16)


def test_cross_entropy():
    logits, labels, losses = torch.randn(19, 1013)[:, :1001], torch.randint(1001, (19,)), torch.empty(19)
    labels[4] = -100
    reference = logits.clone().requires_grad_()
    expected = F.cross_entropy(reference, labels, reduction="none")
    expected.sum().backward()
    kernels.cross_entropy[(19,)](logits, labels, losses, 1001, 1013, IGNORED=-100, BLOCK=128)
    assert_close(losses, expected)
    assert_close(logits, reference.grad)


def test_rope():
    x = torch.randn(29, 3, 24)
    angles = torch.arange(29)[:, None, None] * 10_000 ** (-torch.arange(12) / 12)
    expected = torch.view_as_real(torch.view_as_complex(x.view(29, 3, 12, 2)) * torch.exp(1j * angles)).flatten(2)
    kernels.rope[(29,)](x, 3, 12, 10_000.0, HEADS=4, HALF=16)
    assert_close(x, expected, **tolerance(torch.float32))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_cumulative_sum(dtype):
    x = (torch.randn(5, 1554) * 3).to(dtype)[:, ::2]
    out = torch.empty(5, 777, dtype=dtype)
    kernels.cumulative_sum[(5,)](x, out, 777, *x.stride(), BLOCK=64)
    assert_close(out, x.cumsum(1), **tolerance(dtype))


@pytest.mark.parametrize(
    "settings",
    [
        {"build.cc": "clang"},
        {"cpu.arch": "generic"},
        {"cpu.opt_level": 0},
        {"cpu.opt_level": 3, "cpu.fast_math": True},
        {"cpu.check_bounds": True, "runtime.debug": True},
    ],
    ids=lambda settings: ",".join(settings),
)
def test_other_compilers_and_settings(settings):
    with knobs.scope(settings):
        check_attention(True, torch.float16)
