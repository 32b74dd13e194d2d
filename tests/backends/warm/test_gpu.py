import contextlib
import os
import subprocess
import sys
import time

import pytest
import torch

import knobs
from knobs.backends.warm import loads, preload
from knobs.backends.warm.preloading import devices
from tests import kernels
from tests.backends.warm.support import warm
from tests.support import ROOT

pytestmark = pytest.mark.gpu

SERVER = """
import sys, time, knobs
knobs.install()
import torch
from knobs.backends.warm import loads, preload
from tests import kernels

future = preload(sys.argv[1])
(started,) = loads.preloads
started.fetch.ended.result(60)
assert len(started.fetch.kernels) == 2 and not torch.cuda.is_initialized()
torch.cuda.get_device_properties(0)
time.sleep(0.2)
assert not torch._C._cuda_hasPrimaryContext(0) and not future.done()

ones, out = torch.ones(2, 64, device="cuda")
assert future.result() == (2, 0, [])
import triton
triton.runtime.driver.active.utils.load_binary = None
for block in (32, 64):
    kernels.add[(1,)](ones, ones, out, 64, BLOCK=block)
    assert out.sum() == 64 + block
"""


@pytest.fixture
def record(tmp_path, monkeypatch):
    monkeypatch.setattr(loads, "preloads", [])
    knobs.install()
    knobs.compilation.jobs, kernels.add.device_caches = 2, {}
    ones, out = torch.ones(2, 64, device="cuda")
    with knobs.cache.scope(record=tmp_path / "record.jsonl"):
        for block in (32, 64):
            kernels.add[(1,)](ones, ones, out, 64, BLOCK=block)
    kernels.add.device_caches = {}
    return tmp_path / "record.jsonl"


def test_a_warmed_machine_needs_no_compiler_and_preloading_creates_no_context(record, tmp_path):
    knobs.cache.dir = tmp_path / "warmed"
    assert warm(record, modules=True)["notes"] == []
    strict = {"PATH": str(tmp_path), "KNOBS_CACHE_ON_MISS": "error", "KNOBS_RUNTIME_ON_LOAD": "error"}
    subprocess.run([sys.executable, "-c", SERVER, record], env=os.environ | strict, cwd=ROOT, check=True, timeout=120)


def test_loading_pauses_while_a_graph_is_captured(record):
    ones, out = torch.ones(2, 64, device="cuda")
    with contextlib.ExitStack() as capture:
        with devices.turn:  # No load comes before the capture.
            knobs.runtime.on_load, future = "error", preload(record)
            capture.enter_context(torch.cuda.graph(graph := torch.cuda.CUDAGraph()))
        kernels.add[(1,)](ones, ones, out, 64, BLOCK=64)
        (fetch := loads.preloads[0].fetch).ended.result(60)
        time.sleep(0.2)
        assert sorted(bool(each.handles) for each in fetch.kernels.values()) == [False, True]
    assert future.result(60) == (2, 0, [])
    assert out.sum() == 64
    graph.replay()
    assert out.sum() == 128
