"""Autotuning on a real GPU, with NCCL as far as one card allows."""

import contextlib
import json
import math

import pytest
import torch
import triton
import triton.language as tl

import knobs
from knobs.backends.autotune.search import copies
from tests import kernels
from tests.backends.autotune import test_backups
from tests.backends.cache.servers import free_port
from tests.backends.workers.support import stayed, until
from tests.support import run_python

pytestmark = pytest.mark.gpu
DEVICE = "cuda"


@pytest.fixture(autouse=True)
def on_gpu(on_cpu):
    knobs.runtime.backend = "auto"


def matmul(*shapes):
    """The kernel with these blocks and stages, its launch, and a check of the output."""
    left, right = torch.randn(2, 2048, 2048, device=DEVICE, dtype=torch.float16)
    out, expected = torch.empty(2048, 2048, device=DEVICE), left.float() @ right.float()
    configs = [triton.Config({"BLOCK": block}, num_stages=stages) for block, stages in shapes]
    kernel = triton.autotune(configs, ["size"])(kernels.matmul)
    return (
        kernel,
        lambda: kernel[lambda meta: (2048 // meta["BLOCK"],) * 2](left, right, out.zero_(), 2048),
        lambda: torch.testing.assert_close(out, expected, atol=0.1, rtol=0.01),
    )


@pytest.mark.parametrize("check", [False, True])
def test_a_race_of_what_workers_compiled_passes_over_what_does_not_fit(caplog, check):
    knobs.compilation.jobs, knobs.autotuning.check = 4, check
    kernel, launch, verify = matmul((64, 30), (16, 2), (32, 2), (64, 2))
    with caplog.at_level("INFO", "knobs"):
        launch()
    verify()
    unfit, *times = (timing[0] for timing in kernel.configs_timings.values())
    assert unfit == math.inf and kernel.configs_timings[kernel.best_config][0] == min(times) > 0
    assert not stayed(caplog) and "3 candidates, 3 distinct" in caplog.text


def test_background_does_not_race_inside_a_graph_capture():
    knobs.autotuning.on_miss = "background"
    kernel, launch, verify = matmul((64, 31), (16, 1), (64, 1))
    launch()
    (guess,) = kernel.cache.guesses.values()
    until(guess.others.are_over)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        launch()
    assert kernel.best_config.kwargs["BLOCK"] == 16 and not kernel.cache
    launch()
    assert len(kernel.cache) == 1
    graph.replay()
    verify()


@triton.jit
def add_rows(total, rows, COUNT: tl.constexpr):
    """Eight rows, if COUNT is right."""
    column = tl.arange(0, 256)
    sums = tl.sum(tl.load(rows + tl.arange(0, 8)[:, None] * 256 + column, tl.arange(0, 8)[:, None] < COUNT, 0.0), 0)
    tl.store(total + column, tl.load(total + column) + sums)


def test_the_check_bars_an_outlier_and_leaves_the_tensors_as_one_launch_does():
    knobs.autotuning.check = True
    configs = [triton.Config({"COUNT": count}, num_warps=warps) for count, warps in ((7, 1), (8, 2), (8, 4), (8, 8))]
    kernel = triton.autotune(configs, [])(add_rows)
    total, rows = torch.ones(256, device=DEVICE), torch.randint(1, 9, (8, 256), device=DEVICE).bfloat16()
    with pytest.warns(knobs.KnobWarning, match="COUNT=7.*total is off by .* against 3 of 4"):
        kernel[(1,)](total, rows)
    torch.testing.assert_close(total, 1 + rows.float().sum(0), atol=0.1, rtol=0.02)


RANKS = """
    import json, os, sys, traceback, warnings
    from pathlib import Path
    import torch, torch.distributed as dist, triton
    import knobs
    from knobs.backends import autotune
    from knobs.backends.autotune.results import configuration
    from tests import kernels

    warnings.simplefilter("error", knobs.KnobWarning)
    knobs.install()
    knobs.autotuning.timeout = 30

    def play(rank):
        store = dist.TCPStore("127.0.0.1", int(os.environ["PORT"]), 2, rank == 0)
        dist.init_process_group("nccl", store=store, rank=rank, world_size=2)
        left, right = torch.randn(2, 512, 512, device="cuda", dtype=torch.float16)
        out = torch.empty(512, 512, device="cuda")

        def tuned(**options):
            # The last needs more shared memory than any card has.
            configs = [triton.Config({"BLOCK": block}, num_stages=n) for block, n in ((16, 3), (64, 3), (64, 30))]
            return triton.autotune(configs, ["size"], **options)(kernels.matmul)

        def launch(kernel):
            kernel[lambda meta: (512 // meta["BLOCK"],) * 2](left, right, out.zero_(), 512)
            torch.testing.assert_close(out, left.float() @ right.float(), atol=0.1, rtol=0.01)
            return kernel.best_config.kwargs["BLOCK"]

        times = iter([1 + 2 * rank, 2, 9])
        kernel = tuned(do_bench=lambda launch, quantiles: next(times))
        seen = {"device": configuration.current().device, "sync": [launch(kernel), autotune.sync(), launch(kernel)]}
        for mode in ("share", "lockstep"):
            with knobs.autotuning.scope(together=mode, tag=mode, cache=True):
                kernel, again = tuned(), tuned()
                seen[mode] = [launch(kernel), [timing[0] for timing in kernel.configs_timings.values()]]
                with knobs.autotuning.scope(on_miss="error", together="off"):
                    assert launch(again) == seen[mode][0]
        with knobs.autotuning.scope(tag=str(rank)):
            try:
                autotune.sync()
            except knobs.KnobError as error:
                seen["refusal"] = str(error)
        Path(f"{rank}.json").write_text(json.dumps(seen | {"name": torch.cuda.get_device_name()}))

    for rank in range(2):
        if os.fork() == 0:
            try:
                play(rank)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
    assert [os.wait()[1] for _ in range(2)] == [0, 0]
"""


def test_two_nccl_ranks_sync_and_tune_together(tmp_path):
    env = {"PORT": free_port(), "KNOBS_RUNTIME_BACKEND": None, "NCCL_SOCKET_IFNAME": "lo"}
    run_python(RANKS, cwd=tmp_path, env=env)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert (first.pop("sync"), second.pop("sync")) == ([16, 1, 16], [64, 1, 16])
    assert first == second
    assert first["device"].startswith(first["name"]) and " SMs (cuda " in first["device"]
    assert "on rank 1: autotuning.tag '1', not '0'" in first["refusal"]
    for mode in ("share", "lockstep"):
        winner, (small, large, unfit) = first[mode]
        assert winner == (16 if small <= large else 64) and max(small, large) < unfit == float("inf")


def test_tuning_leaves_a_tensor_as_one_launch_does():
    x = torch.zeros(64, device=DEVICE)
    test_backups.Tuned(test_backups.increment, do_bench=None)(x, 1)
    assert x.unique().tolist() == [1]


@pytest.mark.parametrize("host_has_room", [True, False])
def test_on_a_full_device_the_copy_goes_to_the_host_or_nothing_is_timed(host_has_room, monkeypatch):
    torch.cuda.empty_cache()
    x, kernel = torch.zeros(1 << 28, device=DEVICE), test_backups.Tuned(test_backups.increment)
    ballast = torch.empty(torch.cuda.mem_get_info()[0] - x.nbytes // 2, dtype=torch.int8, device=DEVICE)
    if not host_has_room:
        monkeypatch.setattr(copies, "free_memory", lambda: 1000)
    with contextlib.nullcontext() if host_has_room else pytest.warns(knobs.KnobWarning, match="is not tuned"):
        kernel(x, 1)
    del ballast
    torch.cuda.empty_cache()
    assert (kernel.timed, x.sum()) == (3 * host_has_room, 64)


@pytest.mark.parametrize("kind", ["sent", "symmetric"])
def test_memory_that_other_processes_reach_is_left_alone(kind):
    code = f"""
        import knobs, torch, torch.distributed._symmetric_memory as symmetric
        knobs.install()
        from tests.backends.autotune.test_backups import Tuned, increment
        torch.distributed.init_process_group("nccl", "tcp://127.0.0.1:{free_port()}", rank=0, world_size=1)
        x = (torch if "{kind}" == "sent" else symmetric).empty(64, device="cuda").zero_()
        if "{kind}" == "sent":
            torch.multiprocessing.reductions.reduce_tensor(x)
        Tuned(increment)(x, 1)
        print(int(x[0]))
        torch.distributed.destroy_process_group()
    """
    assert run_python(code).stdout.split()[-1] == "10"


def test_nothing_is_copied_or_checked_into_a_graph():
    x, kernel, graph = (
        torch.zeros(64, device=DEVICE),
        test_backups.Tuned(test_backups.increment),
        torch.cuda.CUDAGraph(),
    )
    kernel(x, 1)
    with knobs.autotuning.scope(tag="tunes again"), torch.cuda.graph(graph):
        kernel(x, 1)
    graph.replay()
    assert x.unique().tolist() == [1 + 10]
