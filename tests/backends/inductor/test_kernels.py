"""Inductor's real static launcher and bundler, with a real sm80 kernel. Only the driver's load is played."""

import contextlib
import os
import shutil
import types
from pathlib import Path

import pytest

import knobs
from knobs.backends.cache.entry import key_of
from knobs.backends.cache.local import cache_folders, counters
from knobs.core import rules
from tests.backends.cache.real import compile_fill


@pytest.fixture(autouse=True)
def torch(tmp_path, monkeypatch):
    import torch._inductor.codecache
    import torch._inductor.runtime.triton_heuristics

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    monkeypatch.chdir(tmp_path)
    knobs.install()
    with torch._inductor.config.patch(use_static_cuda_launcher=True, strict_static_cuda_launcher=True):
        yield torch


@pytest.fixture
def static(torch, monkeypatch):
    """Makes Inductor's compile result of a kernel. Loading that puts what the driver has read in `kernel.function`."""
    heuristics = torch._inductor.runtime.triton_heuristics
    module = [None] * hasattr(heuristics.StaticallyLaunchedCudaKernel, "close")  # which later releases unload
    driver = types.SimpleNamespace(_load_kernel=lambda path, *_: (*module, Path(path).read_bytes(), 0, 0))
    monkeypatch.setattr(heuristics.StaticallyLaunchedCudaKernel, "C_impl", driver, raising=False)
    monkeypatch.setattr(torch._C, "_StaticCudaLauncher", driver, raising=False)

    def make(kernel):
        meta, result = {"device": 0, "device_type": "cuda"}, heuristics.StaticTritonCompileResult
        return result(
            result.can_statically_launch(kernel, {}, meta, heuristics.HeuristicType.POINTWISE), None, meta, {}
        )

    return make


@pytest.fixture
def bundler(torch):
    return torch._inductor.triton_bundler.TritonBundler


def bundle_of(bundler, key):
    bundler.begin_compile()
    bundler.put(key, 0)
    return bundler.collect()[0]


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@contextlib.contextmanager
def overwritten():
    with knobs.cache.scope(dir="assigned"):
        os.environ["TRITON_CACHE_DIR"] = "a framework's"
        yield


PLACES = {
    "the default": contextlib.nullcontext,
    "a layer": lambda: knobs.cache.scope(layers=[knobs.cache.dir], dir="empty"),
    "per_process": lambda: knobs.cache.scope(per_process=True),
    "local": lambda: knobs.cache.local(dir="mine"),
    "an overwritten variable": overwritten,
}


@pytest.mark.parametrize("place", PLACES)
def test_a_kernel_is_launched_and_bundled_wherever_it_lies(place, static, bundler):
    if place == "a layer":
        compile_fill()
    with PLACES[place]():
        kernel = compile_fill()
        assert Path(static(kernel).kernel.cubin_path).read_bytes() == kernel.kernel
        (bundled,) = bundle_of(bundler, key_of(kernel.hash)).kernel_artifacts
    assert kernel.kernel in [artifact.payload for artifact in bundled.artifacts]


def test_neither_eviction_nor_damage_reaches_a_load(static):
    kernel = compile_fill()
    shutil.rmtree(knobs.cache.dir)
    evicted, damaged = static(kernel).kernel, static(kernel).kernel
    flip_a_bit(Path(damaged.cubin_path))
    damaged.load_kernel(0)
    shutil.rmtree(knobs.cache.dir)
    evicted.load_kernel(0)
    assert evicted.function == damaged.function == kernel.kernel and evicted.cubin_path is None


def test_a_kernel_that_was_compiled_elsewhere_counts_as_a_match_of_a_rule(static):
    loaded = static(compile_fill()).kernel
    with knobs.for_kernels("fi?l", {"runtime.debug": False}):
        loaded.load_kernel(0)
    assert "fi?l" in rules._matched


def test_a_load_needs_no_temporary_folder(static, monkeypatch):
    loaded = static(kernel := compile_fill()).kernel
    monkeypatch.setattr("tempfile.tempdir", "missing")
    loaded.load_kernel(0)
    assert loaded.function == kernel.kernel


def test_the_binary_for_a_stored_graph_is_checked(static):
    kernel = compile_fill()
    good, bad = static(kernel), static(kernel)
    good.kernel.cubin_raw = bad.kernel.cubin_raw = None  # as Inductor stores them
    with PLACES["a layer"]():
        good.reload_cubin_path()
    flip_a_bit(Path(good.kernel.cubin_path))
    good.kernel.load_kernel(0)
    assert good.kernel.function == kernel.kernel
    with pytest.warns(knobs.KnobWarning, match="damaged"), pytest.raises(RuntimeError, match="No tier"):
        bad.reload_cubin_path()


def test_a_kernel_inside_a_graph_is_checked_before_it_is_kept(bundler):
    key = key_of(compile_fill().hash)
    good = bundle_of(bundler, key)
    flip_a_bit(Path(knobs.cache.dir, key, "fill.cubin"))
    bad = bundle_of(bundler, key)
    knobs.cache.dir = "elsewhere"
    with pytest.warns(knobs.KnobWarning, match="fill.cubin does not match its digest"):
        assert not bundler.read_and_emit(bad).cached_kernel_names
    assert bundler.read_and_emit(good).cached_kernel_names == ["fill"]
    knobs.cache.on_miss = "error"
    compile_fill()


def test_inductors_own_folder_is_still_read_and_never_written(tmp_path):
    knobs.uninstall()
    with knobs.cache.scope(dir=tmp_path / "inductor/triton/3"):
        key = key_of(compile_fill().hash)
    shipped = {path: path.read_bytes() for path in tmp_path.glob("inductor/triton/3/*/*")}
    knobs.install()
    with knobs.cache.scope(on_miss="error"), pytest.warns(knobs.KnobWarning, match="stored without knobs"):
        compile_fill()
    compile_fill(1)
    assert counters.of_folder(cache_folders.own_store()).hits == {"layer": 1}
    assert Path(knobs.cache.dir, key, "fill.cubin").exists()
    assert shipped == {path: path.read_bytes() for path in tmp_path.glob("inductor/triton/3/*/*")}


def test_the_variable_that_inductor_set_before_install_is_taken_back(torch, tmp_path):
    knobs.uninstall()
    os.makedirs(folder := torch._inductor.runtime.runtime_utils.triton_cache_dir(0))
    os.environ["TRITON_CACHE_DIR"] = folder
    knobs.install()
    assert "inductor" not in Path(knobs.cache.dir).parts


@pytest.mark.torch216
def test_a_kernel_for_any_rank_leaves_the_variable_unset(monkeypatch):
    from unittest import mock

    from torch._inductor.async_compile import AsyncCompile

    def submit(job, kernel, variables, *_):
        sent.update(variables)
        return mock.Mock()

    sent = {}
    monkeypatch.setattr("torch._inductor.runtime.triton_heuristics._resolve_load_device", lambda *_: 0)
    monkeypatch.setattr(AsyncCompile, "use_process_pool", classmethod(lambda _: True))
    monkeypatch.setattr(AsyncCompile, "get_worker_pool", classmethod(lambda _: types.SimpleNamespace(submit=submit)))
    AsyncCompile().triton("kernel", "DeviceProperties(type='cuda', index=None, cc=80)")
    assert sent["TRITON_CACHE_DIR"] == knobs.cache.dir and "TRITON_CACHE_DIR" not in os.environ


def test_a_fresh_cache_beats_every_way_to_name_the_folder(torch):
    from torch._inductor.utils import fresh_cache

    compile_fill()
    with PLACES["a layer"](), knobs.cache.local(dir="mine"):
        with fresh_cache(entries := {}):
            key = key_of(compile_fill().hash)
        assert key in entries and knobs.cache.dir == "mine" and knobs.cache.layers


def test_a_lock_does_not_stop_a_fresh_cache(torch, tmp_path):
    (tmp_path / "knobs.toml").write_text('locked = ["cache.layers"]\n[cache]\nlayers = ["."]')
    knobs.load(tmp_path / "knobs.toml")
    with pytest.warns(knobs.KnobWarning, match="may not be empty.*cache.layers"), torch._inductor.utils.fresh_cache():
        assert knobs.cache.layers


def test_the_outer_keys_follow_the_knobs_and_the_graph_keys_stay(torch):
    codecache = torch._inductor.codecache
    plain = codecache.CacheBase.get_system()
    with knobs.language.scope(fp32_default="ieee"):
        changed = codecache.CacheBase.get_system()
        assert codecache.FxGraphHashDetails(None, [], {}, []).system_info == plain
    assert (
        changed["hash"] != plain["hash"] and codecache.CacheBase.get_system() == plain and "triton_knobs" not in plain
    )
