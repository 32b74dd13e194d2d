"""Kernels on a pretended card, in this process."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
from click.testing import CliRunner
from torch._subclasses import FakeTensorMode
from triton.runtime.errors import OutOfResources

import knobs
from knobs.backends.autotune.results import session
from knobs.backends.build import load_module
from knobs.backends.doctor.card import of_this_gpu
from knobs.backends.kernels import cards
from knobs.backends.pretend import CannotPretend
from knobs.cli.main import cli
from knobs.testing import count_compiles
from tests import process_state
from tests.backends.pretend import kernels
from tests.backends.pretend.kernels import REFUSED, TOO_WIDE, launch, tuned

EXTENSION = """
#include <Python.h>
__attribute__((section(".nv_fatbin"), used)) static const char code[] = "code for a GPU";
static PyObject *same(PyObject *self, PyObject *value) { Py_INCREF(value); return value; }
static PyMethodDef methods[] = {{"same", same, METH_O, NULL}, {NULL}};
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "for_cuda", NULL, -1, methods};
PyMODINIT_FUNC PyInit_for_cuda(void) { return PyModule_Create(&module); }
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(autouse=True)
def shared_cache(isolated, folder):
    """The CPU backend's runtime is then built once."""
    knobs.cache.dir = folder


def pretending(card="h100", **more):
    return knobs.runtime.scope(pretend=card, **more)


def test_it_ends_with_its_scope_in_every_thread():
    def state():
        attributes = (torch.Generator, torch.cuda.Stream, torch.version.cuda, triton.testing.do_bench.__code__)
        modes = torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()
        return attributes, modes, torch.cuda.is_available(), dict(vars(triton.runtime.driver))

    before, is_over, seen = state(), threading.Event(), []
    with pretending():
        tensor, kernel = torch.zeros(16, device="cuda"), triton.jit(kernels.fill)
        compiled = kernel[(1,)](tensor, 16, BLOCK=16)
        thread = threading.Thread(target=lambda: (is_over.wait(), seen.append(tensor.is_cuda)))
        thread.start()
    is_over.set()
    thread.join()
    assert state() == before and seen == [False] and tensor.numpy().tolist() == [16] * 16
    with pytest.raises(CannotPretend, match="no longer set"):
        compiled.run(1, 1, 1, 0, None, None, None, None, None, tensor, 16, 16)
    assert not any(kernel.device_caches.values())


def test_what_a_module_imported_by_name_is_real_again_afterwards(monkeypatch):
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda device: 77, raising=False)  # as a CUDA build has
    with pretending():
        from torch._C import _cuda_getCurrentRawStream as raw_stream
        from torch.cuda import Event, Stream

        assert raw_stream(0) == 0
    monkeypatch.setattr(torch.cuda, "Event", list)
    monkeypatch.setattr(torch.cuda, "Stream", dict)
    assert (raw_stream(0), Event(), Stream()) == (77, [], {})


@pytest.mark.parametrize("name", cards.names())
def test_each_card_is_described_as_its_file_has_it(name, tmp_path):
    path = tmp_path / "card.json"
    with pretending(name):
        path.write_text(of_this_gpu().text())
        assert bool(torch.version.hip) != bool(torch.version.cuda) == (name != "mi300x")
    with pretending(path):
        assert of_this_gpu() == cards.load(name)


def test_a_wrong_setting_is_refused():
    with (
        pytest.raises(knobs.KnobError, match=r"runtime.pretend .*'h10' is not a card. Did you mean"),
        pretending("h10"),
    ):
        pass
    with pytest.raises(knobs.KnobError, match="Unset one"), pretending(backend="cpu"):
        pass
    with pytest.warns(knobs.KnobWarning, match="skip_launches has no effect"):
        knobs.runtime.skip_launches = True
    assert not torch.cuda.is_available()


def test_the_first_candidate_that_fits_runs_and_nothing_is_timed_or_stored(capsys):
    def bench(*_, **__):
        raise AssertionError("timed")

    process_state.forget_tuning()
    knobs.autotuning.cache = True
    kernel = tuned(REFUSED, TOO_WIDE, (32, 1), (64, 1), do_bench=bench, reset_to_zero=["out"])
    with pretending(), count_compiles() as compiles:
        out = torch.ones(64, device="cuda")
        launch(kernel, out, 64)
        assert out.tolist() == [32] * 32 + [0] * 32
        first = compiles.count
        launch(kernel, out, 64)
        assert compiles.count == first >= 3
        launch(kernel, out, 63)  # the same key, and another variant of every candidate
        assert compiles.count >= first + 3
    assert not session.known and not dict(kernel.cache)
    report = capsys.readouterr().err
    assert "has 6 variants of 1 kernel" in report and "fill        3 of 7  is refused with CompileTime" in report


def test_on_miss_first_compiles_only_what_runs():
    knobs.autotuning.on_miss = "first"
    with pretending(), count_compiles() as compiles:
        out = torch.zeros(128, device="cuda")
        launch(tuned((128, 1), (256, 1)), out, 128)
    assert compiles.count == 1 and out.tolist() == [128] * 128


def test_an_error_in_any_candidate_is_raised_as_a_tuning_would():
    with pretending(skip_launches=True), pytest.raises(triton.CompilationError, match=r"tl\.arange"):
        launch(tuned((32, 1), (33, 1)))


def test_skipped_launches_leave_zeros_and_give_their_kernel_on_demand():
    knobs.install()
    with pretending(skip_launches=True):
        torch.full((4096,), 7.0, device="cuda")
        out, kernel = torch.empty(4096, device="cuda"), tuned(TOO_WIDE, (32, 1))
        compiled = launch(kernel, out, 64)
        assert not out.any() and compiled.metadata.num_warps == 1 and compiled.n_regs > 1
        with torch.inference_mode():
            small, large = (torch.ones(size, size, device="cuda") for size in (2, 512))
            assert (small @ small).sum() == 8 and not torch.nn.functional.linear(large[None], large).any()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            launch(kernel, out, 64)
        graph.replay()


def test_too_much_shared_memory_raises_what_triton_raises():
    with (
        pretending("l4"),
        pytest.raises(OutOfResources, match="shared memory, Required: 131072, Hardware limit: 101376"),
    ):
        tensor = torch.zeros(1, device="cuda", dtype=torch.float16)
        kernels.product[(1,)](tensor, tensor, tensor, 64, 512, num_warps=16)


def test_a_kernel_on_demand_is_not_run_once_launches_are_no_longer_skipped():
    knobs.install()
    with pretending():
        out = torch.zeros(16, device="cuda")
        with knobs.runtime.scope(skip_launches=True):
            asked_now, asked_later = (launch(tuned(TOO_WIDE, (block, 1)), out) for block in (64, 128))
        assert asked_now.n_regs > 1 and not out.any()
    with pytest.raises(CannotPretend, match="no longer set"):
        _ = asked_later.n_regs


def test_an_overridden_kernel_does_not_run_as_its_python(tmp_path):
    with pretending():
        out, kernel = torch.zeros(16, device="cuda"), triton.jit(kernels.fill)
        path = tmp_path / "fill.ttir"
        path.write_text(kernel[(1,)](out, 16, BLOCK=16).asm["ttir"])
        with pytest.raises(CannotPretend, match="A file overrides"):
            kernel[(1,)](out, 16, BLOCK=16, ir_override=str(path))
        overriding = {"compilation.override": True, "cache.override_dir": tmp_path}
        with knobs.scope(overriding), pytest.warns(knobs.KnobWarning), pytest.raises(CannotPretend, match="overrides"):
            kernel[(1,)](out, 16, BLOCK=16)


def test_a_kernel_from_a_binary_only_bundle_runs(tmp_path):
    knobs.install()
    bundle = str(tmp_path / "kernels.tar.gz")
    with pretending():
        out = torch.zeros(16, device="cuda")
        triton.jit(kernels.fill)[(1,)](out, 16, BLOCK=16)
        assert CliRunner().invoke(cli, ["cache", "export", bundle, "--binary-only"]).exit_code == 0
        knobs.cache.dir = tmp_path / "image"
        assert CliRunner().invoke(cli, ["cache", "import", bundle]).exit_code == 0
        compiled = triton.jit(kernels.fill)[(1,)](out.zero_(), 16, BLOCK=16)
    assert "source" not in compiled.asm and out.tolist() == [16] * 16


def test_a_call_that_the_card_would_tune_obeys_on_miss():
    with pretending(skip_launches=True):
        with knobs.autotuning.scope(on_miss="error"), pytest.raises(knobs.KnobError, match="no autotune result"):
            launch(tuned(TOO_WIDE, (32, 1)))
        with knobs.autotuning.scope(on_miss="warn"), pytest.warns(knobs.KnobWarning, match="The card would benchmark"):
            launch(tuned(TOO_WIDE, (32, 1)))


def test_a_kernel_for_amd_runs():
    with pretending("mi300x"):
        out = torch.zeros(64, device="cuda")
        compiled = triton.jit(kernels.fill)[(1,)](out, 64, BLOCK=64)
    assert out.tolist() == [64] * 64 and "hsaco" in compiled.asm


def test_what_cannot_be_pretended_says_so():
    with pretending():
        extension, tensor = load_module("for_cuda", EXTENSION), torch.zeros(1, device="cuda", dtype=torch.int32)
        library = torch.library.Library("for_cuda", "DEF")
        library.define("same(Tensor x) -> Tensor")
        library.m.impl("same", "CUDA", lambda x: x, False)  # unknown to Python's own list, as a C++ kernel is
        attempts = {
            "for_cuda.same, a function of a CUDA extension, needs": lambda: extension.same(tensor),
            "which a CUDA extension implements": lambda: torch.ops.for_cuda.same(tensor),
            "compiles and fits the pretended NVIDIA H100.*cannot run": lambda: kernels.only_for_a_gpu[(1,)](tensor),
            "A second device": lambda: tensor.to("cuda:1"),
            "A CUDA graph": torch.cuda.CUDAGraph,
            "This call of torch": torch.cuda.cudart,
            "DLPack": lambda: torch.from_dlpack(tensor),
        }
        for words, attempt in attempts.items():
            with pytest.raises(CannotPretend, match=words):
                attempt()
        assert extension.same(1) == 1 and "KNOBS_JOB_FINDINGS" not in os.environ


def test_tracing_with_gradients_is_refused_where_torch_would_abort():
    with pretending():
        weight = torch.ones(2, device="cuda", requires_grad=True)
        with FakeTensorMode() as mode:
            fake = mode.from_tensor(weight)
            with pytest.raises(CannotPretend, match="Tracing with gradients"):
                fake * 2
            with torch.no_grad():
                assert (fake * 2).is_cuda


def test_the_profiler_records_the_cpu(capfd):
    with pretending(), torch.autograd.profiler.profile(use_device="cuda") as profile:
        torch.ones(1, device="cuda")
    assert "aten::ones" in [each.name for each in profile.function_events] and "CUDA" not in capfd.readouterr().err


def test_a_thread_that_draws_on_the_host_keeps_its_own_numbers():
    def draws(device):
        return [torch.rand(1 << 12, device=device)[0].item() for _ in range(200)]

    with pretending(), ThreadPoolExecutor(2) as pool:
        torch.manual_seed(0)
        alone = [draws("cpu"), draws("cuda")]
        torch.manual_seed(0)
        assert list(pool.map(draws, ["cpu", "cuda"])) == alone


def test_gloo_stands_in_for_nccl():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with pretending():
        ranks, tensor = torch.distributed, torch.ones(2, device="cuda")
        ranks.init_process_group("nccl", store=ranks.HashStore(), rank=0, world_size=1, device_id=tensor.device)
        try:
            ranks.all_reduce(tensor)
            ranks.barrier()
        finally:
            ranks.destroy_process_group()
        assert tensor.is_cuda and tensor.tolist() == [1, 1]
