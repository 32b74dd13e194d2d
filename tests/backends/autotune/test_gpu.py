"""Autotuning on a real GPU, with NCCL as far as one card allows."""

import json

import pytest

from tests.backends.cache.servers import free_port
from tests.support import run_python

pytestmark = pytest.mark.gpu

RANKS = """
    import json, os, sys, traceback, warnings
    from pathlib import Path
    import torch, torch.distributed as dist, triton
    import knobs
    from knobs.backends import autotune
    from knobs.backends.autotune import configuration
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
