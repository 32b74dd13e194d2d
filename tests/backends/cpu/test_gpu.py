"""The same kernels on the CPU and on a GPU, in one process."""

import pytest
import torch
from torch.testing import assert_close

import knobs
from tests.backends.cpu import generated, kernels, ptx_cases

pytestmark = pytest.mark.gpu


def on_both(kernel, grid, *args):
    """What each side leaves in the tensors."""
    results = []
    for backend, device in (("cpu", "cpu"), ("auto", "cuda")):
        copies = [arg.to(device, copy=True) if torch.is_tensor(arg) else arg for arg in args]
        with knobs.runtime.scope(backend=backend):
            kernel[grid](*copies)
        results.append([arg.cpu() for arg in copies if torch.is_tensor(arg)])
    return results


def test_generated_kernels_agree_to_the_bit(tmp_path):
    ours = generated.run(range(6), tmp_path)
    with knobs.runtime.scope(backend="auto"):
        theirs = generated.run(range(6), tmp_path, "cuda")
    assert generated.differences(ours, theirs) == []


def test_dropout_keeps_the_same_elements():
    ours, theirs = on_both(kernels.dropout, (20,), *torch.rand(2, 10_001), 10_001, 0.3, 1234, 512)
    assert torch.equal(ours[1] == 0, theirs[1] == 0)
    assert_close(ours, theirs)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2, torch.int32])
def test_conversions_agree(dtype):
    x = torch.cat([torch.randn(1000) * 10.0 ** torch.randint(-9, 12, (1000,)), torch.tensor([1, -1, 0]) / 0])
    ours, theirs = on_both(kernels.copy, (4,), x, torch.zeros(1003).to(dtype), 1003, 256)
    assert_close(ours[1].double(), theirs[1].double(), atol=0, rtol=0, equal_nan=True)


def test_softmax():
    assert_close(*on_both(kernels.softmax, (37,), *torch.randn(2, 37, 781), 781, 781, 1, 1024))


def test_matmul():
    args = (*torch.randn(3, 93, 93), 93, 93, 93, 93, 1, 1, 93, 32, 32, 16)
    assert_close(*on_both(kernels.matmul, (3, 3), *args), atol=1e-4, rtol=1e-4)


def test_attention():
    args = (*torch.randn(4, 3, 101, 32).half(), 101, 0.3, True, 32, 32, 16)
    assert_close(*on_both(kernels.attention, (4, 3), *args), atol=2e-3, rtol=2e-3)


def test_the_card_gives_what_we_expect_of_inline_ptx():
    """`test_assembly.py` holds the CPU to the same results. Some of the pieces need compute capability 9."""
    words = ptx_cases.inputs()
    cases = ptx_cases.exact(words)
    args = ptx_cases.arguments(cases, words.cuda())
    with knobs.runtime.scope(backend="auto"):
        ptx_cases.each[(ptx_cases.COUNT // 128,)](*args)
    wrong = ptx_cases.mismatches(cases, args[1].cpu())
    assert not wrong, str(wrong)


def test_a_gpu_tensor_is_refused():
    x = torch.zeros(4, device="cuda")
    with pytest.raises(knobs.KnobError, match="is on cuda"):
        kernels.copy[(1,)](x, x, 4, 16)
