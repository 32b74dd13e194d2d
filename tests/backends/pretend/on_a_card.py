"""Tests that know nothing of knobs, and pass on a real NVIDIA card. A pretended one must pass them too."""

import copy
import ctypes
import io
import threading

import numpy
import pytest
import torch
import torch.nn.attention
import torch.nn.functional as F
import torch.utils.checkpoint
import triton
import triton.language as tl
from triton.runtime.errors import OutOfResources

CARD = torch.device("cuda", 0)


@triton.jit
def double(source, target, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + at, 2 * tl.load(source + at, at < count), at < count)


def doubled(tensor):
    out = torch.empty_like(tensor)
    double[(triton.cdiv(tensor.numel(), 64),)](tensor.contiguous(), out, tensor.numel(), BLOCK=64)
    return out


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        return doubled(tensor), doubled(tensor)

    @staticmethod
    def backward(ctx, used, unused):
        assert used.is_cuda and unused.is_cuda
        return doubled(used.contiguous()) + torch.zeros(1, device=used.device) + unused


def test_the_device():
    assert torch.cuda.is_available() and torch.cuda.current_device() == 0 and torch.version.cuda
    assert torch.accelerator.current_accelerator().type == "cuda" and torch.get_device_module() is torch.cuda
    driver, properties = triton.runtime.driver.active, torch.cuda.get_device_properties("cuda:0")
    assert driver.get_current_target().arch == 10 * properties.major + properties.minor
    assert driver.utils.get_device_properties(0)["multiprocessor_count"] == properties.multi_processor_count
    assert driver.get_active_torch_device() == CARD == torch.device(0)
    with torch.cuda.device(0):
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    assert 0 <= torch.cuda.max_memory_allocated() < torch.cuda.mem_get_info()[1]


@pytest.fixture(params=[torch.enable_grad, torch.inference_mode])
def each_mode(request):
    with request.param():
        yield


def test_each_tensor_says_where_it_was_put(each_mode):
    host, card = torch.ones(2, 3), torch.ones(2, 3, device="cuda")
    on_card = [
        *(host.cuda(), host.to("cuda"), host.to(0), host.to(card), host.to(device=CARD, dtype=torch.half)),
        *(host.type_as(card), torch.zeros_like(host, device="cuda"), host.new_ones(1, device="cuda")),
        *(card.T, card[0], card + 1, card.sum(), card.half(), card[torch.tensor([0])], card * torch.tensor(2.0)),
        *(card.new_zeros(1), card.new_tensor([1]), card.new(2), torch.empty_like(card), torch.cat([card, card])),
        *(torch.tensor([1], device="cuda"), torch.as_tensor(host, device="cuda"), torch.as_tensor(card)),
        *(copy.deepcopy(card), torch.nn.Parameter(card), card.to_sparse(), *card.max(0), F.pad(card, (1, 1))),
        *(card.T.reshape(6), card.T.contiguous()),
        torch.vmap(lambda row: row.to(row.device) * 2)(card),
    ]
    on_host = [
        *(host, host + 1, card.cpu(), card.to("cpu"), card.to(host), torch.zeros_like(card, device="cpu")),
        *(torch.arange(card.sum().long()), torch.tensor([card.sum()]), host.clone().copy_(card), host.pin_memory()),
    ]
    assert [each.device for each in on_card] == [CARD] * len(on_card)
    assert [each.device.type for each in on_host] == ["cpu"] * len(on_host)
    assert (card.is_cuda, card.is_cpu, card.get_device(), card.type()) == (True, False, 0, "torch.cuda.FloatTensor")
    assert (host.is_cuda, host.is_cpu, host.get_device(), host.type()) == (False, True, -1, "torch.FloatTensor")
    assert card.cuda() is card and card.to("cuda") is card and host.cpu() is host
    assert repr(card[0]) == "tensor([1., 1., 1.], device='cuda:0')"
    assert torch.empty(1, pin_memory=True).is_pinned() and not host.is_pinned()


def test_a_move_copies():
    array = numpy.zeros(2)
    host = torch.from_numpy(array)
    for moved in (host.cuda(), torch.as_tensor(array, device="cuda")):
        moved += 1
        moved.cpu().add_(1)
        assert moved.tolist() == [1, 1]
    assert array.tolist() == [0, 0] and not host.is_cuda


def test_the_default_device():
    with torch.device("cuda"):
        assert torch.nn.Linear(2, 2).weight.is_cuda and torch.tensor(1).is_cuda and torch.ones(1, device="cpu").is_cpu
        assert torch.get_default_device() == CARD
    with torch.device("meta"):
        layer = torch.nn.Linear(2, 2)
    assert layer.weight.is_meta and layer.to_empty(device="cuda").weight.is_cuda and torch.ones(1).is_cpu


def test_mistakes_raise():
    host, card = torch.ones(4), torch.ones(4, device="cuda")
    with pytest.raises(RuntimeError, match="same device"):
        host + card
    with pytest.raises(TypeError, match=r"Use Tensor\.cpu\(\)"):
        card.numpy()
    with pytest.raises(ValueError, match="cpu tensor"):
        double[(1,)](host, card, 4, BLOCK=64)
    with pytest.raises(RuntimeError, match="invalid argument"):
        double[(1, 65536)](card, card, 4, BLOCK=64)
    with pytest.raises(RuntimeError, match="device type for generator"):
        torch.rand(1, device="cuda", generator=torch.Generator())
    with pytest.raises(RuntimeError, match="device type for generator"):
        torch.rand(1, generator=torch.Generator("cuda"))
    with pytest.raises(RuntimeError, match="unsafe to autocast"), torch.autocast("cuda"):
        F.binary_cross_entropy(card, card)
    with pytest.raises(RuntimeError, match="not implemented for"):
        card.long()[:, None] @ card.long()[None]


def test_a_tensor_that_was_left_on_the_host_raises():
    host, card, index = torch.ones(4, 4), torch.ones(4, 4, device="cuda"), torch.arange(4)
    mistakes = [
        *(lambda: F.cross_entropy(card, index), lambda: F.mse_loss(card, host), lambda: torch.stack([card, host])),
        *(lambda: card.index_add(0, index, card), lambda: torch.allclose(card, host), lambda: host[index.cuda()]),
        *(lambda: card @ host, lambda: torch.cat([card, host]), lambda: torch.nn.GroupNorm(2, 4)(card)),
    ]
    for mistake in mistakes:
        with pytest.raises(RuntimeError, match="same device"):
            mistake()
    card[index] = card[index] + 1
    card[0] = host[0]
    assert card[:, 0].tolist() == [1, 2, 2, 2]


def test_a_gradient_is_where_its_tensor_is():
    scalar, host = torch.tensor(2.0, requires_grad=True), torch.ones(2, requires_grad=True)
    card = torch.ones(2, device="cuda", requires_grad=True)
    (torch.empty(2, device="cuda").copy_(host) * scalar).sum().backward()
    torch.empty(2).copy_(card).sum().backward()
    assert (scalar.grad.is_cpu, host.grad.is_cpu, card.grad.is_cuda) == (True, True, True)
    assert (scalar.grad.item(), host.grad.tolist(), card.grad.tolist()) == (2, [2, 2], [1, 1])


@pytest.mark.filterwarnings("ignore")
def test_older_and_newer_ways_to_reach_the_card():
    card = torch.cuda.FloatTensor([1, 2])
    assert f"{card}" == "tensor([1., 2.], device='cuda:0')" and card.type(torch.cuda.HalfTensor).is_cuda
    assert isinstance(card, torch.cuda.FloatTensor) and not isinstance(card.cpu(), torch.cuda.FloatTensor)
    assert torch.nn.DataParallel(torch.nn.LazyLinear(1, device="cuda"), [0])(card.cpu()[None]).is_cuda
    assert torch.sparse_coo_tensor(card.long()[None], card).is_cuda
    assert torch.Generator("cuda").clone_state().device.type == "cuda"
    with torch.Stream("cuda") as stream:
        assert isinstance(stream, torch.Stream) and isinstance(stream.record_event(torch.Event("cuda")), torch.Event)


def test_too_many_threads_raise():
    card = torch.ones(4, device="cuda")
    with pytest.raises(OutOfResources, match=r"threads, Required: 2048, Hardware limit: 1024"):
        double[(1,)](card, card, 4, BLOCK=64, num_warps=64)


def test_forward_and_backward():
    host = torch.arange(1.0, 5.0, requires_grad=True)
    layer, seen = torch.nn.Linear(4, 4).cuda(), []
    moved = host.cuda()
    moved.register_hook(lambda gradient: seen.append(gradient.device))
    twice = torch.utils.checkpoint.checkpoint(lambda x: Double.apply(x.abs())[0], moved, use_reentrant=False)
    (twice[1:].sum() + 0 * layer(moved).sum()).backward()
    assert twice.tolist() == [2, 4, 6, 8] and host.grad.tolist() == [0, 2, 2, 2]
    assert seen == [CARD] and host.grad.is_cpu and layer.weight.grad.is_cuda
    torch.nn.utils.clip_grad_norm_(layer.parameters(), 1.0)
    optimizer = torch.optim.AdamW(layer.parameters())
    optimizer.step()
    assert optimizer.state[layer.weight]["exp_avg"].is_cuda


def test_saved_tensors_may_wait_on_the_host():
    card = torch.full((2,), 3.0, device="cuda", requires_grad=True)
    with torch.autograd.graph.save_on_cpu(pin_memory=True):
        square = card * card
    square.sum().backward()
    assert card.grad.is_cuda and card.grad.tolist() == [6, 6]


def test_autocast():
    single, low = torch.ones(4, 4, device="cuda"), torch.ones(4, 4, device="cuda", dtype=torch.bfloat16)
    target = torch.zeros(4, dtype=torch.long, device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        lowered = [single @ single, F.linear(single, single), torch.einsum("ij,jk", single, single), low + low]
        lowered += [F.gelu(low), low.mean(), low.sum(dtype=torch.bfloat16), F.conv1d(single, single[..., None])]
        widened = [low.softmax(0), low.sum(), low**2, low.exp(), F.layer_norm(low, (4,)), F.cross_entropy(low, target)]
        widened += [torch.addcmul(single, low, low), 1 / low, F.normalize(low), torch.ones(2, 2) @ torch.ones(2, 2)]
        with torch.autocast("cuda", enabled=False):
            widened.append(single @ single)
    with torch.autocast("cpu"):
        widened.append(single @ single)
    assert [each.dtype for each in lowered] == [torch.bfloat16] * len(lowered)
    assert [each.dtype for each in widened] == [torch.float32] * len(widened)
    assert torch.mm(low, low, out_dtype=torch.float32).dtype == torch.float32


@pytest.mark.parametrize("function", [F.softmax, F.log_softmax])
def test_a_softmax_over_a_vocabulary_is_exact(function):
    def with_gradient(scores):
        out = function(scores.requires_grad_(), 1)
        return out, *torch.autograd.grad(out, scores, scores.detach().cos())

    scores = torch.linspace(-3, 3, 1 << 16)[None]
    for found, exact in zip(with_gradient(scores.cuda()), with_gradient(scores.double()), strict=True):
        assert found.is_cuda and (found.cpu() - exact).abs().max() < 4e-6 * exact.abs().max()


def test_random_numbers():
    def draw(device, **more):
        return torch.rand(4, device=device, **more).tolist()

    torch.manual_seed(1)
    of_host = draw("cpu")
    torch.manual_seed(1)
    state, of_card = torch.cuda.get_rng_state(), draw("cuda")
    assert draw("cpu") == of_host != of_card != draw("cuda") and torch.cuda.initial_seed() == 1
    torch.cuda.set_rng_state(state)
    generator = torch.Generator("cuda").manual_seed(1)
    assert draw("cuda") == of_card == draw("cuda", generator=generator)
    assert generator.device.type == "cuda" and isinstance(torch.default_generator, torch.Generator)


def test_streams_events_and_threads():
    stream, found = torch.cuda.Stream(), []
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)

    def work():
        with torch.cuda.stream(stream):
            start.record()
            out = doubled(torch.ones(4, device="cuda"))
            out.record_stream(stream)
            end.record()
            found.extend([torch.cuda.current_stream() == stream, out.is_cuda, out.tolist()])

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    torch.cuda.current_stream().wait_stream(stream)
    end.synchronize()
    assert found == [True, True, [2] * 4] and start.elapsed_time(end) > 0
    assert torch.cuda.current_stream() == torch.cuda.default_stream() != stream
    assert ctypes.c_void_p(stream.cuda_stream).value


def test_saving_and_loading():
    def reloaded(**options):
        return [each.device.type for each in torch.load(io.BytesIO(file.getvalue()), **options)]

    torch.save([torch.ones(1), torch.ones(1, device="cuda")], file := io.BytesIO())
    assert reloaded() == ["cpu", "cuda"]
    assert reloaded(map_location="cuda") == ["cuda"] * 2 and reloaded(map_location="cpu") == ["cpu"] * 2


def test_an_operator_that_is_only_for_cuda():
    @torch.library.custom_op("on_a_card::doubled", mutates_args=(), device_types="cuda")
    def operator(tensor: torch.Tensor) -> torch.Tensor:
        return doubled(tensor) + torch.ones(1, device=tensor.device)

    library = torch.library.Library("on_a_card", "FRAGMENT")
    library.define("composite(Tensor tensor) -> Tensor")
    library.impl("composite", lambda tensor: operator(tensor.cuda()), "CompositeImplicitAutograd")
    for out in (operator(torch.ones(4, device="cuda")), torch.ops.on_a_card.composite(torch.ones(4))):
        assert out.is_cuda and out.tolist() == [3] * 4


def test_attention_and_sequences():
    values = torch.ones(1, 2, 8, 16, device="cuda", dtype=torch.half)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.EFFICIENT_ATTENTION):
        torch.testing.assert_close(F.scaled_dot_product_attention(values, values, values), values)
    packed = torch.nn.utils.rnn.pack_padded_sequence(values[0], [2] * 8)
    assert packed.data.is_cuda and packed.batch_sizes.is_cpu


def test_a_data_loader_that_pins():
    (batch,) = next(iter(torch.utils.data.DataLoader([(torch.ones(2),)], pin_memory=True)))
    assert batch.is_pinned() and batch.cuda(non_blocking=True).is_cuda
