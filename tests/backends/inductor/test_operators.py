"""A graph in our tiers is never staler than one in Inductor's folder, which users delete after a change of code."""

import contextlib
import functools
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import triton
from torch._dynamo.utils import counters
from torch._inductor import standalone_compile
from torch._inductor.utils import clear_caches

import knobs

FACTOR = 3.0


@pytest.fixture(autouse=True)
def installed(isolated, tmp_path):
    knobs.install()
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(tmp_path / "inductor")
    with torch._inductor.config.patch({"compile_threads": 1, "cpp.vec_isa_ok": False}):
        yield
    torch._dynamo.reset()
    clear_caches()


def next_process(wipe=True):
    torch._dynamo.reset()
    clear_caches()
    counters.clear()
    torch._subclasses.FakeTensorMode.cache_clear()
    if wipe:
        shutil.rmtree(os.environ["TORCHINDUCTOR_CACHE_DIR"], ignore_errors=True)


def shared():
    return sorted(path.name.rpartition("-")[2] for path in Path(knobs.cache.dir).glob("*/__grp__inductor-*"))


def operator(backward):
    @torch.library.custom_op("shop::times", mutates_args=())
    def times(x: torch.Tensor, by: float) -> torch.Tensor:
        return x * by

    times.register_fake(lambda x, by: torch.empty_like(x))
    times.register_autograd(backward)
    return times


def gradient(times):
    x = torch.ones(4, requires_grad=True)
    torch.compile(lambda x: times(x, 5.0))(x).backward(torch.ones(4))
    return x.grad[0].item()


def by_a_global(context, grad):
    return torch.ops.shop.times(grad, FACTOR), None


def by_a_file(context, grad):
    with open(os.environ["FACTOR_FILE"]) as file:
        return torch.ops.shop.times(grad, float(file.read())), None


def scaled(backward):
    return functools.wraps(backward)(lambda context, grad: backward(context, torch.ops.shop.times(grad, FACTOR)))


class Scaling(torch.autograd.Function):
    @staticmethod
    def forward(context, grad):
        return torch.ops.shop.times(grad, FACTOR)


BACKWARDS = {
    "a global": by_a_global,
    "a decorator": scaled(lambda context, grad: (grad, None)),
    "a method that torch calls": lambda context, grad: (Scaling.apply(grad), None),
}


@pytest.mark.parametrize("through", BACKWARDS)
def test_a_backward_that_can_be_keyed_is_shared_until_it_changes(monkeypatch, through):
    for factor, is_warm in ((3.0, False), (5.0, False), (3.0, True)):
        next_process()
        monkeypatch.setitem(globals(), "FACTOR", factor)
        assert gradient(operator(BACKWARDS[through])) == factor
        assert counters["aot_autograd"]["autograd_cache_hit"] == is_warm


def test_the_body_of_a_triton_op_is_keyed_beside_a_fake_kernel_of_its_own(monkeypatch):
    for factor in (3.0, 5.0):
        next_process()
        monkeypatch.setitem(globals(), "FACTOR", factor)
        inner = operator(by_a_global)

        @torch.library.triton_op("shop::outer", mutates_args=())
        def outer(x: torch.Tensor) -> torch.Tensor:
            return torch.ops.shop.times(x, FACTOR)

        outer.register_fake(lambda x: torch.empty_like(x))
        assert inner and torch.compile(lambda x: torch.ops.shop.outer(x))(torch.ones(4))[0] == factor


def test_one_that_cannot_be_keyed_is_traced_again_and_only_its_traced_graphs_are_shared(tmp_path):
    os.environ["FACTOR_FILE"] = str(tmp_path / "factor")
    for factor, compiled in ((3.0, 2), (5.0, 1), (3.0, 0)):
        next_process()
        (tmp_path / "factor").write_text(str(factor))
        assert gradient(operator(by_a_file)) == factor
        assert counters["inductor"]["fxgraph_cache_miss"] == compiled
    assert set(shared()) == {"graph"}


@contextlib.contextmanager
def repeating(copies):
    with torch.library._scoped_library("engine", "FRAGMENT") as library:
        library.define("repeat(Tensor x) -> Tensor")
        library.impl("repeat", lambda x: x.repeat(copies), "CPU")
        library._register_fake("repeat", lambda x: x.new_empty(x.shape[0] * copies))
        yield


def test_another_shape_from_a_fake_kernel_gives_another_graph():
    for copies in (1, 2):
        next_process()
        with repeating(copies):
            assert torch.compile(lambda x: torch.ops.engine.repeat(x))(torch.ones(4)).shape == (4 * copies,)


def product(x):
    return x @ x


def test_a_frameworks_graph_stays_in_its_folder():
    def backend(graph, inputs):
        return standalone_compile(graph, inputs, dynamic_shapes="from_tracing_context")

    next_process()
    torch.compile(product, backend=backend)(torch.ones(2, 2))
    assert shared() == [] and counters["inductor"]["fxgraph_cache_miss"] == 1


@pytest.mark.parametrize("mode", [0o755, 0o777])
def test_a_graph_is_taken_only_from_a_folder_that_others_cannot_write(mode):
    next_process()
    with knobs.cache.scope(inductor=False):
        torch.compile(product)(torch.ones(2, 2))
    for kind in ("fxgraph", "aotautograd"):
        Path(os.environ["TORCHINDUCTOR_CACHE_DIR"], kind).chmod(mode)
    next_process(wipe=False)
    torch.compile(product)(torch.ones(2, 2))
    assert counters["inductor"]["fxgraph_cache_miss"] == (mode == 0o777) and shared() == ["autograd", "graph"]


def test_inductors_threads_have_the_knobs_of_the_thread_that_asks_and_others_do_not():
    import torch._inductor.async_compile  # noqa: F401

    def read():
        return triton.knobs.language.fp32_default

    def of_inductor():
        return read()

    of_inductor.__module__ = "torch._inductor.runtime.compile_tasks"
    with ThreadPoolExecutor(1) as pool, knobs.language.local(fp32_default="ieee"):
        assert [pool.submit(job).result() for job in (of_inductor, read)] == ["ieee", None]


def test_none_of_torchs_own_lowerings_passes_for_the_programs():
    """One that did would have all of Inductor described for each graph, which takes minutes."""
    from torch._inductor.lowering import lowerings

    from knobs.backends.inductor.operators import _is_torchs

    own = {operator: code for operator, code in lowerings.items() if getattr(operator, "namespace", "") == "aten"}
    assert own and not [operator for operator, code in own.items() if not _is_torchs(code)]
    assert not _is_torchs(functools.wraps(functools.partial(product))(lambda x: x))
