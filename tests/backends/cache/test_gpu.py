import json
import os
import subprocess
import sys

import pytest

import knobs
from knobs.backends.cache.local import cache_folders, counters, inventory, verify

PROGRAM = """
import knobs

knobs.install()

import json
import torch
from torch._inductor.async_compile import AsyncCompile


def model(x, weight):
    hidden = torch.nn.functional.layer_norm(x, x.shape[-1:])
    hidden = torch.nn.functional.gelu(hidden @ weight) + x
    return torch.softmax(hidden, -1).sum(0), hidden.amax(1)


if __name__ == "__main__":
    missed_here = []
    import knobs

    knobs.compilation.listener = lambda *, cache_hit, **_: cache_hit or missed_here.append(1)
    AsyncCompile.warm_pool()
    AsyncCompile.wait_pool_ready()
    torch.manual_seed(0)
    inputs = torch.randn(512, 256, device="cuda"), torch.randn(256, 256, device="cuda")
    input()
    torch.testing.assert_close(torch.compile(model)(*inputs), model(*inputs), atol=1e-2, rtol=1e-2)
    print(json.dumps(len(missed_here)))
"""


@pytest.mark.gpu
def test_torch_compile_with_its_workers_compiles_each_kernel_once_and_is_then_warm(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    knobs.cache.dir = tmp_path / "cache"
    store = cache_folders.shared_store()

    def rank(name):
        """Each has an empty Inductor folder, so that only our cache can make it warm."""
        env = {**os.environ, "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / name), "TORCHINDUCTOR_COMPILE_THREADS": "4"}
        env["KNOBS_CACHE_INDUCTOR"] = "0"  # or the graph would answer for its kernels
        command = [sys.executable, tmp_path / "program.py"]
        return subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)

    def run(*ranks):
        counters.reset(store)
        for each in ranks:
            each.stdin.write(b"go\n")
        in_parents = sum(json.loads(each.communicate()[0]) for each in ranks)
        counts = counters.of_folder(store)
        hits, misses = counts.hits, counts.misses
        print(f"{len(ranks)} rank(s): hits {hits}, misses {misses}, of which outside the workers {in_parents}")
        return sum(hits.values()), sum(misses.values()), in_parents

    first, second, later = map(rank, "abc")  # importing torch is slow, so all start now and wait for their turn
    hits, misses, in_parents = run(first, second)
    items = list(inventory.scan(store.root))
    kernels = sum(inventory.describe(store, item)[0] == "kernel" for item in items)
    assert misses == kernels > in_parents and hits >= kernels
    assert {verify.verify(store, item.key).state for item in items} == {"ok"}
    hits, misses, _ = run(later)
    assert misses == 0 and hits >= kernels
