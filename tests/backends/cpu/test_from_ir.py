"""Kernels whose IR was made for an NVIDIA or AMD card."""

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.tools.tensor_descriptor import TensorDescriptor

import knobs
from knobs.backends import cpu
from tests.backends.cpu.gpu_ir import H100, MI300X, build, launch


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


@pytest.mark.contract
@pytest.mark.parametrize("target", [H100, MI300X], ids=["cuda", "hip"])
def test_descriptors_tuples_and_constants_reach_the_kernel(target):
    heard = []
    knobs.compilation.listener = lambda **event: heard.append(event)
    left, right, out = torch.randn(20, 16), torch.randn(16, 16), torch.ones(20, 16)
    launch(target, product, TensorDescriptor.from_tensor(left, [16, 16]), right, out, (2.0, 3), 16, 20, programs=2)
    torch.testing.assert_close(out, left @ right * 2 + 4)
    assert not heard


def test_what_cannot_run_is_named_with_its_line():
    @triton.jit
    def kernel(x):
        tl.store(x, libdevice.add_ru(tl.load(x), 1.0))

    with pytest.raises(cpu.UnsupportedError, match=r"__nv_fadd_ru.*test_from_ir.py:\d+\n +tl.store"):
        build(H100, kernel, torch.zeros(1))
