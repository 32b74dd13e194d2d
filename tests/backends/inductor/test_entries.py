import dataclasses

import pytest

import knobs
from knobs.backends.inductor import graphs
from knobs.backends.inductor.misses import ingredients
from knobs.backends.kernels import processor

MADE_OF = ingredients("graph:step", "train.py")


def compile_graph(content):
    """As torch does when no variant fits."""
    lookup = graphs.Lookup(graphs.GRAPH, "key")
    offered = list(lookup.variants())
    lookup.missed(MADE_OF)
    lookup.made(content)
    return offered


def test_a_variant_joins_those_of_a_layer():
    compile_graph(b"small")
    knobs.cache.layers, knobs.cache.dir = [knobs.cache.dir], knobs.cache.dir + "-new"
    with knobs.cache.scope(on_miss="warn"), pytest.warns(knobs.KnobWarning, match="are for other sizes"):
        assert compile_graph(b"large") == [b"small"]
    assert compile_graph(b"huge") == [b"small", b"large"]


def test_a_variant_that_torch_takes_and_cannot_use_is_replaced():
    compile_graph(b"stale")
    lookup = graphs.Lookup(graphs.GRAPH, "key")
    assert next(lookup.variants()) == b"stale"
    lookup.made(b"new")
    assert compile_graph(b"") == [b"new"]


def test_variants_are_bounded(monkeypatch):
    monkeypatch.setattr(graphs, "MAX_VARIANTS", 2)
    assert [compile_graph(content) for content in (b"a", b"b", b"c", b"d")][-1] == [b"a", b"c"]


def test_cpp_serves_only_its_processor_and_a_cpp_wrapper_stays_with_its_files(monkeypatch):
    for content in (b"async_compile.cpp_pybinding(", b"CppWrapperCodeCache.load", b"async_compile.triton("):
        compile_graph(content)
    assert list(graphs.Lookup(graphs.GRAPH, "key").variants()) == [b"async_compile.cpp_pybinding(", content]
    monkeypatch.setattr(processor, "cpuinfo", lambda: ["flags: other"])
    assert compile_graph(b"") == [content]


def test_a_trace_is_refused_only_once_it_proves_that_it_could_have_been_stored():
    knobs.cache.on_miss = "error"
    lookup = graphs.Lookup(graphs.AUTOGRAD, "key")
    lookup.missed(MADE_OF)
    with pytest.raises(knobs.KnobError, match="first compile"):
        lookup.made(b"trace")


@dataclasses.dataclass(frozen=True)
class Choice:
    name: str

    def hash_key(self):
        return self.name


def test_the_timings_of_matmul_templates_reach_a_machine_with_an_empty_inductor_folder(tmp_path, monkeypatch):
    from torch._inductor import config
    from torch._inductor.codecache import PersistentCache
    from torch._inductor.utils import clear_caches

    def look_up(machine, inputs):
        monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / machine))
        clear_caches()
        with config.patch(max_autotune=True):
            return PersistentCache().lookup(list(timings), "mm", inputs, lambda _: timings)

    knobs.install()
    timings = {Choice("aten"): 2.0, Choice("triton"): 1.0, Choice("broken"): float("inf")}
    look_up("first", "64x64")
    knobs.autotuning.on_miss = "error"
    assert look_up("second", "64x64") == timings
    with pytest.raises(knobs.KnobError, match="tuning:mm has no result"):
        look_up("second", "32x32")
    clear_caches()


@pytest.mark.torch216
def test_timings_are_kept_apart_by_a_backends_own_precision(tmp_path, monkeypatch):
    import torch
    from torch._inductor.codecache import PersistentCache
    from torch._inductor.utils import clear_caches

    def look_up(machine, precision, milliseconds):
        monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / machine))
        clear_caches()
        torch.backends.cuda.matmul.fp32_precision = precision
        return PersistentCache().lookup([choice], "mm", "64x64", lambda _: {choice: milliseconds})[choice]

    knobs.install()
    choice, before = Choice("triton"), torch.backends.cuda.matmul.fp32_precision
    try:
        assert [look_up("first", "tf32", 1.0), look_up("second", "ieee", 2.0), look_up("third", "tf32", 3.0)] == [
            1,
            2,
            1,
        ]
    finally:
        torch.backends.cuda.matmul.fp32_precision = before
        clear_caches()
