"""Candidates that cannot fit or cannot win are stopped early, and equal ones compile once. The compiles are a GPU's."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import triton
import triton.language as tl
from triton.runtime.errors import OutOfResources
from triton.runtime.jit import MockTensor

import knobs
from knobs.backends.autotune.results import store
from knobs.backends.kernels import front_end, registers
from knobs.backends.why import history
from knobs.backends.workers import sending
from tests import kernels, process_state

HALF, SINGLE = MockTensor(tl.float16), MockTensor(tl.float32)
SHARED_MEMORY = 20_000


class IdleGPU(kernels.AbsentGPU):
    """It loads any binary, and its launches do nothing."""

    launcher_cls = staticmethod(lambda *_: lambda *_: None)
    utils = SimpleNamespace(
        get_device_properties=lambda device: {"max_shared_mem": SHARED_MEMORY},
        load_binary=lambda *_: (None, None, 1, 0, 1024),
    )


@pytest.fixture
def compiled(tmp_path):
    """The metadata of each compile that has run to its end."""
    triton.runtime.driver.set_active(IdleGPU("sm80"))
    triton.compiler.compiler.max_shared_mem.cache_clear()
    knobs.cache.dir = tmp_path
    knobs.autotuning.check = knobs.autotuning.restore = False
    seen = []
    knobs.compilation.listener = lambda metadata, cache_hit, **_: cache_hit or seen.append(metadata)
    yield seen
    triton.compiler.compiler.max_shared_mem.cache_clear()


def multiply(left, right, out, DEPTH: tl.constexpr):
    across, along = tl.arange(0, 32), tl.arange(0, DEPTH)
    tile = tl.dot(tl.load(left + across[:, None] * DEPTH + along), tl.load(right + along[:, None] * 32 + across))
    tl.store(out + across[:, None] * 32 + across, tile)


def double(out, BLOCK: tl.constexpr):
    at = out + tl.arange(0, BLOCK)
    tl.store(at, 2 * tl.load(at))


def launch_once(launch, quantiles):
    launch()
    return [1.0] * 3


def tuned(function, configs, **more):
    return triton.autotune(configs, [], do_bench=launch_once, **more)(triton.jit(function))


def blocks(*sizes):
    return [triton.Config({"BLOCK": size}, num_warps=1) for size in sizes]


@pytest.mark.parametrize(("jobs", "target"), [pytest.param(1, "sm80", marks=pytest.mark.contract), (2, "gfx942")])
def test_what_needs_too_much_shared_memory_ends_early_with_stocks_error(compiled, jobs, target):
    triton.runtime.driver.active.target = kernels.TARGETS[target]
    knobs.compilation.jobs = jobs
    errors = []
    configs = [triton.Config({"DEPTH": depth}) for depth in (512, 16, 32)]
    kernel = tuned(multiply, configs, post_hook=lambda _, exception: errors.append(exception))
    kernel[(1,)](HALF, HALF, SINGLE)
    assert kernel.best_config is configs[1] and len(compiled) == 2

    whole = kernel.fn.warmup(HALF, HALF, SINGLE, grid=(1,), **configs[0].all_kwargs())
    with pytest.raises(OutOfResources) as stocks:
        whole._init_handles()
    assert [(type(error), str(error)) for error in errors if error] == [(OutOfResources, str(stocks.value))]


def test_a_stopped_candidate_is_not_begun_again(compiled, monkeypatch):
    def tune():
        process_state.forget_tuning()
        tuned(multiply, [triton.Config({"DEPTH": depth}) for depth in (256, 16)])[(1,)](HALF, HALF, SINGLE)
        tuned(double, blocks(16384, 32))[(1,)](SINGLE)

    tune()
    monkeypatch.setattr(front_end, "run", lambda *_: pytest.fail("the front end ran"))
    tune()
    with knobs.cache.scope(on_miss="error"):
        tune()
    assert len(compiled) == 2
    assert sorted(event.outcome for event in history.events()) == ["compiled", "compiled", "stopped", "stopped"]


def test_a_candidate_may_be_listed_twice_and_all_spill(compiled):
    kernel = tuned(double, blocks(8192, 8192, 32768))
    kernel[(1,)](SINGLE)
    assert kernel.best_config.kwargs == {"BLOCK": 8192} and len(compiled) == 1


def test_a_rank_calls_its_own_benchmark_for_every_candidate(compiled, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(registers, "pressure", lambda ttgir: 9.0 if "tensor<64x" in ttgir else 0.1)
    kernel = tuned(double, blocks(64, 32))
    kernel[(1,)](SINGLE)
    assert list(kernel.configs_timings.values()) == [[1.0] * 3] * 2


def test_if_none_fits_the_launch_says_so(compiled):
    with pytest.raises(OutOfResources, match="shared memory"):
        tuned(multiply, [triton.Config({"DEPTH": 256}, num_warps=warps) for warps in (4, 8)])[(1,)](HALF, HALF, SINGLE)


@pytest.mark.parametrize(
    ("search", "jobs", "sizes", "timed"),
    [
        ("race", 1, (8192, 32, 4096), {32, 4096}),
        ("race", 2, (8192, 32, 4096), {32, 4096}),
        ("race", 1, (32768, 8192), {8192}),  # All spill.
        ("exhaustive", 1, (8192, 32), {8192, 32}),
    ],
)
def test_tiles_far_too_large_for_the_registers_are_given_up(compiled, search, jobs, sizes, timed):
    knobs.autotuning.search, knobs.compilation.jobs = search, jobs
    kernel = tuned(double, blocks(*sizes), cache_results=True)
    kernel[(1,)](SINGLE)
    assert {config.kwargs["BLOCK"] for config, times in kernel.configs_timings.items() if times[0] == 1} == timed
    (result,) = store.everything().values()
    assert len(compiled) == len(timed) == len(sizes) - len(result.skipped)
    assert all("registers" in reason for reason in result.skipped.values())


@pytest.mark.contract
def test_the_pressure_is_read_from_the_layouts(absent_gpu):
    absent_gpu("sm80")
    ttgir = triton.jit(double).warmup(SINGLE, BLOCK=512, num_warps=2, grid=(1,)).asm["ttgir"]
    assert registers.pressure(ttgir) == pytest.approx(1.5 * 8 / 255)


def with_activation(left, right, out, depth):
    rows, columns, along = tl.arange(0, 128)[:, None], tl.arange(0, 256), tl.arange(0, 16)
    tile = tl.dot(tl.load(left + rows * 16 + along), tl.load(right + along[:, None] * 256 + columns))
    tl.store(out + rows * 256 + columns, 0.5 * tile * tl.sigmoid(tile + 0.04 * tile * tile * tile))


def with_outer_product(left, right, out, depth):
    rows, columns = tl.load(left + tl.arange(0, 256)), tl.load(right + tl.arange(0, 256))
    tl.store(out + tl.arange(0, 256), tl.sum(rows.to(tl.float32)[:, None] * columns.to(tl.float32), 1))


def with_descriptor(left, right, out, depth):
    tiles = tl.make_tensor_descriptor(out, [depth, depth], [depth, 1], [256, 256])
    tiles.store([0, 0], tl.zeros((256, 256), tl.float32))


@pytest.mark.parametrize("function", [with_activation, with_outer_product, with_descriptor])
def test_tiles_that_never_lie_in_registers_do_not_count(absent_gpu, monkeypatch, function):
    def stop(backend, module, *_):
        raise InterruptedError(str(module))

    absent_gpu("sm90")
    monkeypatch.setattr(type(triton.compiler.make_backend(kernels.TARGETS["sm90"])), "make_llir", stop)
    with pytest.raises(InterruptedError) as stopped:
        triton.jit(function).warmup(HALF, HALF, SINGLE, 256, num_warps=8, grid=(1,))
    assert registers.pressure(str(stopped.value)) < 1


def entries(folder):
    """The kernels' files by key, without the lists that hold their paths."""
    paths = Path(folder).glob("*/double.*")
    return {(path.parent.name, path.name): path.read_bytes() for path in paths}


@pytest.mark.parametrize("target", [pytest.param("sm80", marks=pytest.mark.contract), "gfx942"])
def test_equal_code_compiles_once_and_each_candidate_gets_stocks_entry(compiled, tmp_path, caplog, target):
    triton.runtime.driver.active.target = kernels.TARGETS[target]
    knobs.compilation.jobs = 2
    caplog.set_level("DEBUG", "knobs")
    configs = [
        triton.Config({"BLOCK": 64, "enable_fp_fusion": fusion}, num_stages=stages)
        for fusion in (True, False)
        for stages in (1, 2, 3)
    ]
    with knobs.cache.scope(dir=tmp_path / "ours"):
        tuned(double, configs)[(1,)](SINGLE)
    assert sum("has the code of another" in line for line in caplog.messages) == 4
    heard = {(each["hash"], each["num_stages"], each["enable_fp_fusion"]) for each in compiled}

    knobs.uninstall()
    with knobs.cache.scope(dir=tmp_path / "stock"):
        stocks = tuned(double, configs).warmup(SINGLE, grid=(1,))
    assert heard == {(each.hash, each.metadata.num_stages, each.metadata.enable_fp_fusion) for each in stocks}
    assert entries(tmp_path / "ours") == entries(tmp_path / "stock") != {}


def test_an_option_that_the_later_stages_read_is_not_shared_over(compiled, monkeypatch, caplog):
    def send(request, **callbacks):
        answer = original(request, **callbacks)
        return answer._replace(result=answer.result._replace(may_be_shared=False))

    original = sending.send
    monkeypatch.setattr(sending, "send", send)
    knobs.compilation.jobs = 2
    caplog.set_level("DEBUG", "knobs")
    tuned(double, [triton.Config({"BLOCK": 64}, num_stages=stages) for stages in (1, 2, 3)])[(1,)](SINGLE)
    assert len(compiled) == 3 and not any("has the code" in line or "in a thread" in line for line in caplog.messages)


def test_the_later_stages_reads_of_options_are_seen():
    src = SimpleNamespace(options=triton.compiler.make_backend(kernels.TARGETS["sm80"]).parse_options({}))
    names = front_end.note_reads(src.options)
    assert src.options.num_stages == 3 and names == {"num_stages"}
