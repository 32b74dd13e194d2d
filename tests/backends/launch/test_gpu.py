import contextvars
import functools

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import knobs
from tests.backends.launch.support import shortened, slow_runs
from tests.kernels import add

pytestmark = pytest.mark.gpu


def adding(left, right, out):
    return lambda: add[(8,)](left, right, out, 1000, BLOCK=128)


def test_results_streams_and_graphs():
    left, right, out = torch.randn(3, 1024, device="cuda")
    shortened(launch := adding(left, right, out))
    shortened(adding(left[1:], right[1:], out[1:]))
    assert torch.equal(out[:1001], (left + right)[:1001])
    graph = torch.cuda.CUDAGraph()
    with slow_runs() as entered, torch.cuda.graph(graph):  # A launch on any other stream would not be captured.
        launch()
    left += 1
    out.zero_()
    graph.replay()
    assert not entered and torch.equal(out[:1000], (left + right)[:1000])


def test_a_cpu_tensor_is_an_error_and_a_pinned_one_is_not():
    left, right, out = torch.randn(3, 1024, device="cuda")
    shortened(adding(left, right, out))
    with slow_runs() as entered:
        with pytest.raises(ValueError, match="cpu tensor"):
            adding(left.cpu(), right, out)()
        out.zero_()
        adding(pinned := left.cpu().pin_memory(), right, out)()
    assert not entered and torch.equal(out[:1000], (pinned.cuda() + right)[:1000])


def test_a_view_of_a_freed_storage_is_an_error():
    left, right, out = (torch.randn(2048, device="cuda")[1024:] for _ in range(3))
    shortened(launch := adding(left, right, out))
    left.untyped_storage().resize_(0)
    with pytest.raises((ValueError, RuntimeError)):
        launch()
    torch.cuda.synchronize()


@triton.jit
def copy_by_descriptor(source, out):
    tile = tl.make_tensor_descriptor(source, [16, 16], [16, 1], [16, 16]).load([0, 0])
    tl.store(out + tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :], tile)


def test_scratch_memory_is_allocated_at_each_launch():
    source, out = torch.randn(2, 16, 16, device="cuda")
    sizes = []

    def launch_twice():
        triton.set_allocator(lambda size, *_: sizes.append(size) or torch.empty(size, dtype=torch.int8, device="cuda"))
        return shortened(lambda: copy_by_descriptor[(1,)](source, out))

    compiled = contextvars.copy_context().run(launch_twice)
    assert torch.equal(source, out) and len(sizes) == (2 if compiled.metadata.global_scratch_size else 0)


def test_torchs_profiler_sees_the_kernel():
    shortened(launch := adding(*torch.randn(3, 1024, device="cuda")))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        launch()
        torch.cuda.synchronize()
    assert "add" in [each.name for each in profile.events()]


def test_torch_compile_takes_the_kernel_into_its_graph():
    def model(left, right):
        adding(left, right, out := torch.zeros_like(left))()
        return out

    left, right = torch.randn(2, 1008, device="cuda")
    shortened(lambda: model(left, right))
    assert torch.equal(torch.compile(model, fullgraph=True, backend="aot_eager")(left, right), model(left, right))


def liger(leaf):
    from liger_kernel.ops.cross_entropy import LigerCrossEntropyFunction
    from liger_kernel.ops.layer_norm import LigerLayerNormFunction
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction
    from liger_kernel.ops.rope import LigerRopeFunction
    from liger_kernel.ops.swiglu import LigerSiLUMulFunction

    x = LigerRMSNormFunction.apply(leaf(2, 24, 256), leaf(256), 1e-6)
    x = LigerSiLUMulFunction.apply(LigerLayerNormFunction.apply(x, leaf(256), leaf(256), 1e-6), leaf(2, 24, 256))
    angles = torch.rand(1, 24, 64, device="cuda")
    heads = x.view(2, 24, 4, 64).transpose(1, 2)
    q, k = LigerRopeFunction.apply(heads.clone(), leaf(2, 4, 24, 64), angles.cos(), angles.sin())
    return LigerCrossEntropyFunction.apply((q * k).reshape(48, 256), torch.arange(48, device="cuda"), None)[0]


def fla(leaf):
    from fla.ops.gla import chunk_gla

    q, k, v, g = (leaf(1, 128, 2, 64) for _ in range(4))
    return chunk_gla(q, k, v, torch.nn.functional.logsigmoid(g))[0]


@pytest.mark.parametrize("library", [liger, fla])
def test_a_library_gives_the_same_bits_both_ways(library):
    """It needs liger-kernel and fla-core. Each autotuned kernel takes its first candidate."""

    def step():
        def leaf(*shape):
            leaves.append(torch.randn(shape, device="cuda", dtype=torch.bfloat16, requires_grad=True))
            return leaves[-1]

        torch.manual_seed(0)
        leaves = []
        (result := library(leaf)).float().square().sum().backward()
        return [result, *(each.grad for each in leaves)]

    knobs.autotuning.on_miss = "first"
    with knobs.runtime.scope(fast_launch=False):
        expected = step()
    with slow_runs() as learning:
        step()
    with slow_runs() as entered:
        found = step()
    assert learning and not entered
    assert all(map(torch.equal, found, expected))


def test_descriptors_from_the_host():
    @triton.jit
    def copy(source, out):
        out.store([0, 0], source.load([0, 0]))

    for rows in (16, 32, 16):
        source, out = torch.randn(32, 16, device="cuda"), torch.zeros(32, 16, device="cuda")
        shortened(
            functools.partial(copy[(1,)], *(TensorDescriptor.from_tensor(each, [rows, 16]) for each in (source, out)))
        )
        assert torch.equal(source[:rows], out[:rows]) and not out[rows:].any()
