"""With real launches on the CPU backend. `test_gpu.py` has what only a GPU shows."""

import json
import sys
import threading
import warnings

import pytest
import torch
import triton

import knobs
from knobs.backends.cache.entry import key_of
from knobs.backends.cache.local import cache_folders
from knobs.backends.warm import loads, preload
from knobs.backends.warm.preloading import devices
from knobs.testing import count_compiles
from tests.backends.build.cuda import described_libcuda
from tests.backends.warm.support import knobs_run, write
from tests.backends.why.support import load
from tests.backends.workers.support import until


@pytest.fixture(autouse=True)
def alone(known_triton, monkeypatch):
    monkeypatch.setattr(loads, "preloads", [])
    knobs.runtime.backend, knobs.compilation.jobs = "cpu", 1
    knobs.install()
    with warnings.catch_warnings():
        warnings.simplefilter("error", knobs.KnobWarning)
        yield


@pytest.fixture
def loaded(monkeypatch):
    """The thread of each load."""
    utils, threads = triton.runtime.driver.active.utils, []
    stock = utils.load_binary
    monkeypatch.setattr(utils, "load_binary", lambda *args: threads.append(threading.current_thread()) or stock(*args))
    return threads


def launch(model, block, **options):
    out = torch.ones(64)
    model.step[(1,)](out, 64, (2, out), BLOCK=block, THEN=None, **options)
    assert out.sum() == 64 + 8 * block


def record_of(folder, *blocks):
    with knobs.cache.scope(record=folder / "record.jsonl"):
        for block in blocks:
            launch(load(folder), block)
    return folder / "record.jsonl"


@pytest.mark.contract
def test_a_first_launch_neither_compiles_nor_loads(tmp_path, loaded):
    path = record_of(tmp_path, 8)
    knobs.cache.dir, knobs.runtime.on_load = tmp_path / "new", "error"
    loaded.clear()
    assert preload(path).result(120) == (1, 1, [])
    with count_compiles() as compiled:
        launch(load(tmp_path), 8)
        launch(model := load(tmp_path), 8)
    assert (compiled.count, len(loaded)) == (0, 1) and loaded != [threading.current_thread()]
    for _ in range(2):
        with pytest.raises(
            knobs.KnobError, match=r"step was not preloaded on device cpu: .* does not have this variant"
        ):
            launch(model, 16)
    with knobs.runtime.local(on_load="warn"), pytest.warns(knobs.KnobWarning, match="Its launch loaded it") as said:
        launch(model, 16)
        launch(model, 16)
    launch(model, 16)
    assert (len(said), len(loaded)) == (1, 2)


def test_on_load_needs_no_record_and_may_be_for_one_kernel(tmp_path):
    with knobs.scope({"runtime.on_load": "error"}), pytest.raises(knobs.KnobError, match="nothing is preloaded"):
        launch(load(tmp_path), 8)
    with knobs.runtime.scope(on_load="error"), knobs.for_kernels("st*", {"runtime.on_load": "allow"}):
        launch(load(tmp_path), 8)


def test_a_warning_waits_for_the_record_and_the_launch_does_not(tmp_path):
    path = record_of(tmp_path, 8)
    launch(load(tmp_path), 16)
    early, unrecorded = load(tmp_path), load(tmp_path)
    kernel = early.step.warmup(out := torch.ones(64), 64, (2, out), BLOCK=8, THEN=None, grid=(1,))
    knobs.runtime.on_load, store = "warn", cache_folders.own_store()
    key = key_of(kernel.hash)
    assert store.evict(key)
    with pytest.warns(knobs.KnobWarning, match="does not have this variant") as said:
        with store.lock(key).held():  # which holds the fetch up
            future = preload(path)
            launch(early, 8)
            launch(unrecorded, 16)
            assert kernel.module is not None and not said.list
            loads._admit_doubt()  # as at exit
            assert "loaded 2 kernels" in str(said.pop().message)
        future.result(120)
    assert len(said) == 1


def test_loading_pauses_while_a_graph_is_captured(tmp_path, loaded):
    path = record_of(tmp_path, 8, 16)
    loaded.clear()
    devices.capture_begins(graph := threading.Event())
    try:
        knobs.runtime.on_load, future = "error", preload(path)
        launch(load(tmp_path), 16)  # The capturing thread waits for the fetch, and loads for itself.
        loads.preloads[0].fetch.ended.result(120)
        assert (loaded, future.done()) == ([threading.current_thread()], False)
    finally:
        devices.capture_ended(graph)
    assert (future.result(120), len(loaded)) == ((2, 0, []), 2)


def test_each_of_torchs_graph_classes_announces_its_captures(tmp_path, monkeypatch):
    """Without a GPU no graph can be made, so the methods get a stand-in, and fail once they reach torch's C++."""
    preload(record_of(tmp_path, 8)).result(120)
    heard = []
    monkeypatch.setattr(devices, "capture_begins", lambda graph: heard.append("begins"))
    monkeypatch.setattr(devices, "capture_ended", lambda graph: heard.append("ended"))
    for graph in filter(None, [torch.cuda.CUDAGraph, getattr(torch.accelerator, "Graph", None)]):
        heard.clear()
        for method in (graph.capture_begin, graph.capture_end):
            with pytest.raises((TypeError, AttributeError)):
                method(object())
        assert heard == ["begins", "ended", "ended"], graph


def test_an_edit_counts_and_a_forced_binary_is_not_replaced(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "model", model := load(tmp_path))
    with knobs.cache.scope(record=tmp_path / "record.jsonl"):
        launch(model, 8)
    edited = load(tmp_path, "\n" + (tmp_path / "model.py").read_text())
    assert preload(tmp_path / "record.jsonl").result(120) == (1, 1, [])
    knobs.runtime.on_load = "error"
    kernel = edited.step.warmup(out := torch.ones(64), 64, (2, out), BLOCK=8, THEN=None, grid=(1,))
    binary, kernel.kernel = kernel.kernel, kernel.kernel + b"\0"
    with pytest.raises(knobs.KnobError, match="another binary"):
        launch(edited, 8)
    kernel.kernel = binary
    launch(edited, 8)


def test_a_variant_that_fails_costs_only_itself_and_on_miss_is_obeyed(tmp_path):
    path = record_of(tmp_path, 8)
    line = json.loads(path.read_text().splitlines()[-1])
    del line["front_end"]
    with path.open("a") as file:
        for block, more in ((16, {}), (32, {"autotune": "candidate"})):
            print(json.dumps(line | more | {"arguments": line["arguments"] | {"BLOCK": block}}), file=file)
    with (
        knobs.cache.scope(on_miss="error"),
        pytest.warns(knobs.KnobWarning, match=r"step \(line 4\).* not in the cache"),
    ):
        result = preload(path).result(120)
    assert (result.loaded, result.compiled, len(result.problems)) == (1, 0, 1)
    with knobs.runtime.scope(on_load="error"), pytest.raises(knobs.KnobError, match="preloading failed for step"):
        launch(load(tmp_path), 16)
    with knobs.cache.scope(on_miss="warn"), pytest.warns(knobs.KnobWarning, match="Compiling kernel step.*BLOCK"):
        assert preload(path).result(120) == (3, 1, [])


def test_a_remote_tier_that_only_the_workers_ask_does_not_fail_in_silence(tmp_path):
    path = record_of(tmp_path, 8)
    knobs.cache.dir, knobs.redis.url = tmp_path / "new", f"unix://{tmp_path}/no-redis"
    knobs.cache.signing_key = "key"
    with pytest.warns(knobs.KnobWarning) as caught:
        assert preload(path).result(120) == (1, 1, [])
    assert sum(str(each.message).startswith(f"Preloading {path}: The remote cache") for each in caught) == 1


def test_a_bad_record_is_an_error_for_the_call_and_a_warning_for_the_knob(tmp_path):
    with pytest.raises(knobs.KnobError, match="Cannot open the record"):
        preload(tmp_path / "absent")
    with pytest.warns(knobs.KnobWarning, match="cache.preload has no effect: Cannot open the record"):
        knobs.cache.preload = tmp_path / "absent"
    launch(load(tmp_path), 8)


def test_without_a_context_it_compiles_for_the_gpu_that_is_there_and_loads_later(tmp_path):
    path = record_of(tmp_path, 8)
    knobs.runtime.backend = "auto"
    knobs.nvidia.libcuda_path = described_libcuda(tmp_path / "driver", capability=86).parent
    with pytest.warns(knobs.KnobWarning, match="nothing is loaded yet"):
        assert preload(path).result()[:2] == (0, 1)
    (started,) = loads.preloads
    assert started.fetch.target == "sm86"
    knobs.runtime.backend = "cpu"
    until(lambda: started.fetch.target == "cpu" and any(each.handles for each in list(started.fetch.kernels.values())))


SERVER = """
import os, time
import triton, triton.language as tl
from knobs.backends.warm import loads
from tests.backends.workers.support import until
import array

class Buffer(array.array):
    dtype = tl.float32
    def data_ptr(self):
        return self.buffer_info()[0]

print("started", flush=True)

@triton.jit
def fill(out, BLOCK: tl.constexpr):
    tl.store(out + tl.arange(0, BLOCK), 1)

def serve(*blocks):
    for block in blocks:
        fill[(1,)](out := Buffer("f", [0] * 64), BLOCK=block)
        assert sum(out) == block

if not loads.preloads:
    serve(8, 16)
else:
    (started,) = loads.preloads
    started.fetch.ended.result(120)
    time.sleep(0.1)
    assert [each.handles for each in started.fetch.kernels.values()] == [None, None]
    if not (child := os.fork()):
        serve(16)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    serve(8)
    assert started.future.result(120) == (2, 2, [])
    serve(16)
"""


def test_the_knob_serves_an_unmodified_program_and_its_forks(tmp_path):
    write(tmp_path, SERVER, prelude="")
    knobs_run(tmp_path, "--record", "record.jsonl", "--", sys.executable, "train.py")
    settings = ["--set", "cache.preload=record.jsonl", "--set", "runtime.on_load=error", "--set", "cache.dir=new"]
    done = knobs_run(tmp_path, *settings, "--", sys.executable, "train.py")
    assert (done.stdout, "KnobWarning" in done.stderr) == ("started\n", False)
