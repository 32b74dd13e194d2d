import collections
import gc
import logging
import os
import threading
import types
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import triton
import triton.language as tl
from triton.compiler.errors import CompileTimeAssertionFailure

import knobs
from knobs.backends.bridge.triton.autotune.precompile import compile_ahead
from knobs.backends.cache.entry import key_of
from knobs.backends.cache.local import cache_folders, counters
from knobs.backends.cache.trust import Judge
from knobs.backends.kernels import front_end
from knobs.backends.why import history
from knobs.backends.workers import batch, jobs, pool, sending
from knobs.testing import count_compiles
from tests import idle_gpu
from tests.backends.workers.support import OUT, ahead, arrivals, finish, fresh, is_alive, load, stayed, tuned, until
from tests.support import executable

settings = types.ModuleType("settings_that_no_worker_can_import")
settings.WIDTH = tl.constexpr(3)
OFFSET = tl.constexpr(1)


@pytest.fixture(autouse=True)
def logged(caplog):
    caplog.set_level(logging.INFO, "knobs")


@triton.jit
def doubled(value):
    return value * 2


@triton.jit(repr=lambda found: f"named_{found.constants['BLOCK']}")
def varied(out, BLOCK: tl.constexpr, HALF: tl.constexpr):
    tl.static_print("half is", HALF)
    tl.store(out + tl.arange(0, BLOCK), tl.sum(doubled(tl.load(out + tl.arange(0, HALF)))) / settings.WIDTH + OFFSET)


@pytest.mark.contract
@pytest.mark.parametrize("target", ["sm80", "gfx942"])
def test_a_worker_makes_the_files_that_this_process_would(target, absent_gpu, caplog, capsys, tmp_path):
    absent_gpu(target)
    tuner = tuned(triton.heuristics({"HALF": lambda named: named["BLOCK"] // 2})(varied))
    with knobs.language.local(default_fp_fusion=False):
        varied.device_caches.clear()
        there = finish(tuner)
        assert stayed(caplog) == []
        assert sorted(capsys.readouterr().out.splitlines()) == ["half is 16", "half is 4", "half is 8"]
        varied.device_caches.clear()
        with knobs.cache.scope(dir=tmp_path), count_compiles() as compiled:
            here = load(tuner, tuner.configs[0])
    varied.device_caches.clear()
    assert compiled.count == 1
    assert (here.name, here.hash, here.metadata) == ("named_8", there[8].hash, there[8].metadata)
    assert here.asm == there[8].asm


@pytest.mark.contract
def test_everyone_sees_each_compile_once(caplog):
    tuner, seen, store = tuned(fresh(), (8, 16, 1024)), collections.Counter(), cache_folders.own_store()
    tuner.fn.add_pre_run_hook(lambda *args, **kwargs: seen.update(["run"]))
    knobs.runtime.jit_cache_hook = lambda *, is_manual_warmup, **_: seen.update([("before", is_manual_warmup)])
    knobs.runtime.jit_post_compile_hook = lambda **_: seen.update(["after"])
    knobs.compilation.listener = lambda *, cache_hit, times, **_: seen.update([(cache_hit, times.total_lowering > 0)])
    counters.reset(store)
    before = collections.Counter(event.outcome for event in history.events())
    with count_compiles() as compiled, ahead(tuner) as compiles:
        assert sorted(map(str, arrivals(compiles))) == sorted(map(str, tuner.configs))
        assert (compiles.pending, compiles.lost) == ([], [])
        assert compiles.seconds(tuner.configs[0]) > 0
        assert seen["run"] == 0
        with pytest.raises(CompileTimeAssertionFailure, match="too wide"):
            load(tuner, tuner.configs[2])
        assert len({load(tuner, config).hash for config in tuner.configs[:2]}) == 2
    assert seen == {"run": 3, ("before", False): 3, "after": 2, (False, True): 2}
    assert compiled.count == 2  # The third ended in the front end.
    counts = counters.of_folder(store)
    assert (counts.hits, sum(counts.misses.values())) == ({}, 2)
    assert collections.Counter(event.outcome for event in history.events()) - before == {"compiled": 2}
    assert stayed(caplog) == []


def test_a_hook_can_refuse_and_on_miss_is_obeyed():
    with count_compiles() as compiled, knobs.runtime.scope(jit_cache_hook=lambda **_: True):
        assert finish(tuned(fresh())) == {8: None, 16: None, 32: None}
    assert compiled.count == 0
    with knobs.cache.scope(on_miss="error"), pytest.raises(knobs.KnobError, match="not in the cache"):
        finish(tuned(fresh()))
    with knobs.cache.scope(on_miss="warn"), pytest.warns(knobs.KnobWarning, match="Compiling kernel fill") as said:
        finish(tuned(fresh()))
    assert len(said) == 3


def test_no_worker_starts_where_none_would_pay(monkeypatch):
    finish(cached := tuned(fresh(), (1, 2, 4, 8, 16, 32)))
    cached.fn.device_caches.clear()
    monkeypatch.setattr(pool, "_shared", {})
    monkeypatch.setattr(batch, "_seconds_lost", 0.0)
    assert len(finish(cached)) == 6
    with knobs.compilation.scope(jobs=1):
        assert list(finish(tuned(fresh()))) == [8, 16, 32]
    with knobs.compilation.scope(jobs=None):
        assert list(finish(tuned(fresh(), (8, 16)))) == [8, 16]
    knobs.uninstall()
    assert list(finish(tuned(fresh()))) == [8, 16, 32]
    assert not pool._shared


def test_the_largest_begin_first():
    with knobs.compilation.scope(jobs=2), ahead(tuned(fresh(), (2, 4, 8, 16, 32, 64, 128, 256, 512))) as compiles:
        assert [config.kwargs["BLOCK"] for config in compiles.pending[:2]] == [2, 4]
        assert compiles.next(120).kwargs["BLOCK"] >= 256


def test_the_wait_for_a_worker_is_no_part_of_a_compiles_time(monkeypatch):
    def take(self, kind, check):
        check()
        clocks.append(compiles.seconds(tuner.configs[0]))
        return stock(self, kind, check)

    stock, clocks, tuner = pool.Pool._take, [], tuned(fresh(), (8,))
    monkeypatch.setattr(pool.Pool, "_take", take)
    with ahead(tuner) as compiles:
        compiles._begin()
        assert compiles.seconds(compiles.next(120)) > 0 and clocks == [0]


def test_ctrl_c_while_the_threads_start_gives_up_the_compiles(monkeypatch):
    def start(thread):
        stock(thread)
        started.append(thread)
        if len(started) == 1:
            raise KeyboardInterrupt

    stock, started, errors, tuner = threading.Thread.start, [], [], tuned(fresh())
    monkeypatch.setattr(threading.Thread, "start", start)
    monkeypatch.setattr(threading, "excepthook", errors.append)
    with pytest.raises(KeyboardInterrupt):
        ahead(tuner)
    started[0].join()
    assert (errors, batch._open, batch._threads) == ([], [], {})


class Unit:
    size = 4


@triton.jit
def bound(out, BLOCK: tl.constexpr):
    tl.store(out + tl.arange(0, BLOCK), Unit.size)


def test_every_kernel_travels_whatever_its_python_reads(caplog, monkeypatch):
    knobs.compilation.allow_non_constexpr_globals = True
    with count_compiles() as compiled:
        assert len({kernel.hash for kernel in finish(tuned(bound)).values()}) == compiled.count == 3
    arange = tl.arange
    shifted = tl.core.builtin(lambda start, end, _semantic: arange(7, 7 + end, _semantic=_semantic))
    monkeypatch.setattr(tl, "arange", shifted)
    assert all("start = 7" in kernel.asm["ttir"] for kernel in finish(tuned(fresh())).values())
    assert stayed(caplog) == []


def test_a_worker_compiles_what_it_is_asked_for_even_if_the_cache_has_it_by_then(caplog, monkeypatch):
    kernel = fresh(repr=lambda _: "named")
    first = finish(tuned(kernel))
    kernel.device_caches.clear()
    monkeypatch.setattr(Judge, "objection", lambda *_: "differs")
    assert finish(tuned(kernel))[8].kernel == first[8].kernel and stayed(caplog) == []


@triton.jit
def threads(out, BLOCK: tl.constexpr):
    tl.store(out + tl.arange(0, BLOCK), tl.extra.cuda.num_threads())


@pytest.mark.contract
def test_candidates_share_a_run_of_the_front_end_unless_it_reads_an_option_that_differs(monkeypatch):
    runs, stock = [], front_end.run
    monkeypatch.setattr(front_end, "run", lambda src, *more: runs.append(threading.get_ident()) or stock(src, *more))
    configs = [triton.Config({"BLOCK": 8}, num_warps=warps, num_stages=stages) for warps in (1, 2) for stages in (1, 2)]
    for kernel, expected in ((fresh(), 1), (threads, 2)):
        runs.clear()
        with ahead(tuner := triton.autotune(configs, [], do_bench=print)(kernel)) as compiles:
            compiled = [load(tuner, config) for config in arrivals(compiles)]
        assert runs == [threading.get_ident()] * expected
    assert all(f"dense<{32 * each.metadata.num_warps:e}>" in each.asm["ttir"] for each in compiled)


def test_a_programs_own_knob_does_not_keep_a_kernel_here(caplog):
    class own_knobs(knobs.base_knobs, in_key=True):
        unroll = knobs.env_int("OWN_UNROLL", 1)

    with knobs.register("own", own_knobs()).scope(unroll=2):
        assert [each.metadata.OWN_UNROLL for each in finish(tuned(fresh())).values()] == ["2"] * 3
    assert stayed(caplog) == []


def test_a_candidate_whose_hook_may_steer_the_front_end_is_left_to_its_launch():
    folded = getattr(triton, "constexpr_function", None) or tl.constexpr_function

    @folded
    def chosen():
        return int(os.environ["CHOSEN"])

    @triton.jit
    def steered(out, BLOCK: tl.constexpr):
        tl.store(out, chosen())

    os.environ["CHOSEN"] = "0"
    tuner = tuned(steered, pre_hook=lambda given: os.environ.update(CHOSEN=str(given["BLOCK"])))
    with ahead(tuner) as compiles:
        list(arrivals(compiles))
    assert not tuner.fn.device_caches[0][0]


def test_a_key_that_differs_in_the_worker_is_not_stored(caplog, monkeypatch):
    variables = sending._variables
    monkeypatch.setattr(sending, "_variables", lambda: variables() | {"TRITON_F32_DEFAULT": "ieee"})
    assert len(finish(tuned(fresh()))) == 3
    assert ["another key" in line for line in stayed(caplog)] == [True] * 3


@pytest.mark.parametrize("jobs", [1, 2])
def test_a_lock_held_elsewhere_is_waited_for_last(jobs, request):
    request.addfinalizer((elsewhere := ThreadPoolExecutor(1)).shutdown)
    knobs.compilation.jobs = jobs
    tuner = tuned(fresh(), (4, 8, 16, 32))
    store = cache_folders.own_store()
    keys = [key_of(load(tuner, config).hash) for config in tuner.configs[:2]]
    tuner.fn.device_caches.clear()
    locks = [store.lock(key) for key in keys]
    assert all(store.evict(key) for key in keys) and all(elsewhere.submit(lock.acquire).result() for lock in locks)
    asked = []
    knobs.runtime.jit_cache_hook = lambda *, key, **_: asked.append(key)
    with ahead(tuner) as compiles:
        assert {compiles.next(60), compiles.next(60)} == set(tuner.configs[2:])
        assert jobs == 1 or compiles.next(0.05) is None
        assert compiles.pending == tuner.configs[:2]
        for lock in locks:
            lock.release()
        assert {compiles.next(60), compiles.next(60)} == set(tuner.configs[:2])
    assert len(asked) == len(set(asked)) == 4


@pytest.fixture
def faulty_ptxas(tmp_path):
    """With two warps it kills the worker that calls it, and with one it hangs."""
    real, started = knobs.nvidia.ptxas.path, tmp_path / "started"
    knobs.nvidia.ptxas = executable(
        tmp_path / "ptxas",
        f"""for file; do case $file in *.ptx)
          grep -q 'ntid 64' $file && kill -SEGV $PPID
          grep -q 'ntid 32' $file && echo $$ > {started} && exec sleep 600
        esac; done; exec {real} "$@" """,
    )
    return started


def by_warps(*counts):
    configs = [triton.Config({"BLOCK": 8}, num_warps=count) for count in counts]
    return triton.autotune(configs, [], do_bench=print)(fresh())


def test_a_candidate_whose_worker_is_killed_once_is_compiled_again(tmp_path):
    once = f'case "$*" in *.ptx*) mkdir {tmp_path}/killed 2>/dev/null && kill -KILL $PPID;; esac'
    knobs.nvidia.ptxas = executable(tmp_path / "ptxas", f'{once}; exec {knobs.nvidia.ptxas.path} "$@"')
    with ahead(tuner := by_warps(2, 4, 8)) as compiles:
        assert set(arrivals(compiles)) == set(tuner.configs) and not compiles.lost
    assert (tmp_path / "killed").exists()


@pytest.mark.parametrize("on_miss", ["tune", "background"])
def test_the_last_candidates_are_compiled_here_and_not_given_up(tmp_path, on_miss):
    in_a_worker = f'case "$*" in *.ptx*) [ $PPID = {os.getpid()} ] || kill -KILL $PPID;; esac'
    knobs.nvidia.ptxas = executable(tmp_path / "ptxas", f'{in_a_worker}; exec {knobs.nvidia.ptxas.path} "$@"')
    knobs.autotuning.on_miss = on_miss
    idle_gpu.activate()
    tuner = triton.autotune([triton.Config({"BLOCK": block}) for block in (2048, 8, 16)], [])(fresh())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", knobs.KnobWarning)
        tuner[(1,)](idle_gpu.Pointer())
    assert tuner.best_config.kwargs["BLOCK"] < 2048


def test_a_crash_or_a_hang_costs_one_candidate_and_one_warning(faulty_ptxas, monkeypatch):
    tuner = by_warps(2, 4, 8)
    with pytest.warns(knobs.KnobWarning, match="num_warps: 2.*Segmentation fault") as said, ahead(tuner) as compiles:
        assert set(arrivals(compiles)) == set(tuner.configs[1:])
    assert (len(said), compiles.lost) == (1, tuner.configs[:1])
    with ahead(tuner) as again:
        assert (again.lost, again.pending) == (tuner.configs[:1], tuner.configs[1:])
    with pytest.raises(knobs.KnobError, match=r"Set compilation.jobs to 1"):
        load(tuner, tuner.configs[0])
    with knobs.compilation.scope(jobs=1), ahead(tuner) as here:
        assert (here.lost, here.pending) == ([], tuner.configs)

    knobs.autotuning.timeout = 0.3
    tuner = by_warps(1)
    with knobs.autotuning.scope(on_miss="tune"), pytest.warns(knobs.KnobWarning, match=r"more than 0.3 s"):
        tuner.configs *= 3
        with ahead(tuner) as compiles:
            assert compiles.next() is None


def test_an_open_batch_holds_no_tensor_and_cancel_ends_its_tools(faulty_ptxas):
    tuner, out = by_warps(1, 4, 8), type(OUT)(tl.float32)
    compiles, reference = ahead(tuner, out), weakref.ref(out)
    del out
    gc.collect()
    assert reference() is None
    until(lambda: faulty_ptxas.exists() and faulty_ptxas.read_text() and len(compiles._ready) == 2)
    compiles.cancel()
    until(lambda: not is_alive(int(faulty_ptxas.read_text())) and not batch._threads)
    assert (compiles.next(), compiles.pending, compiles.lost) == (None, [], [])
    with count_compiles() as compiled:
        load(tuner, tuner.configs[2])
    assert compiled.count == 0


@triton.jit
def through(descriptor, BLOCK: tl.constexpr):
    descriptor.store([0, 0], tl.zeros((BLOCK, BLOCK), tl.float32))


def test_a_pre_hook_shapes_a_copy_of_the_descriptor(absent_gpu, caplog):
    import torch
    from triton.tools.tensor_descriptor import TensorDescriptor

    def shape(named):
        named["descriptor"].block_shape = [named["BLOCK"]] * 2

    absent_gpu("sm90")
    descriptor = TensorDescriptor.from_tensor(torch.ones(64, 64), [1, 1])
    tuner = tuned(through, pre_hook=shape)
    with ahead(tuner, descriptor) as compiles:
        assert len(list(arrivals(compiles))) == 3
    assert (descriptor.block_shape, stayed(caplog)) == ([1, 1], [])
    with count_compiles() as compiled:
        for config in tuner.configs:
            shape({"descriptor": descriptor, **config.kwargs})
            load(tuner, config, descriptor)
    assert compiled.count == 0


@pytest.mark.contract
def test_a_switch_of_llvms_stays_with_its_compiles(caplog):
    with knobs.compilation.scope(disable_llvm_opt="disable-lsr"):
        switched = finish(tuned(kernel := fresh()))
    plain = finish(tuned(kernel))
    assert stayed(caplog) == []
    assert switched[8].metadata.DISABLE_LLVM_OPT == "disable-lsr"
    assert not hasattr(plain[8].metadata, "DISABLE_LLVM_OPT")


def test_a_kernel_that_cannot_be_hashed_fails_each_time():
    """Triton leaves a placeholder for the hash, under which a second attempt would be stored."""

    @triton.jit
    def unhashable(out, BLOCK: tl.constexpr):
        tl.store(out, doubled(stayed()))

    for _ in range(2):
        with pytest.raises((RuntimeError, AssertionError), match="stayed"):
            finish(tuned(unhashable))


def test_a_python_without_memfd_create_compiles_ahead_too(monkeypatch, caplog):
    monkeypatch.delattr(os, "memfd_create")
    pool.close()
    caplog.set_level("INFO", "knobs")
    assert sorted(finish(tuned(fresh()))) == [8, 16, 32] and not stayed(caplog)
    with knobs.compilation.scope(jobs=1):
        assert list(finish(tuned(fresh()))) == [8, 16, 32]


def test_a_front_end_that_asks_for_the_class_of_its_options():
    def make_ir(*arguments):
        return arguments[-4].__class__.__name__ and arguments[-4].num_warps

    target = triton.runtime.driver.active.get_current_target()
    options = triton.compiler.make_backend(target).parse_options({})
    assert front_end.run(SimpleNamespace(make_ir=make_ir), target, options).options_read["num_warps"] == 4


def test_compiles_that_no_one_awaits_give_way_to_a_launch(monkeypatch):
    def run(job, *more):
        may_go_on.wait(120)
        original(job, *more)

    may_go_on, original = threading.Event(), jobs.Job.run
    monkeypatch.setattr(jobs.Job, "run", run)
    tuners = [tuned(fresh()) for _ in range(2)]
    with knobs.compilation.scope(jobs=4), batch.serving_a_launch():
        batches = [compile_ahead(each, each.configs, (OUT,), {"grid": (1,)}, is_awaited=False) for each in tuners]
        working = len(batch._working)
        may_go_on.set()
    assert working == 1 and [len(list(arrivals(each))) for each in batches] == [3, 3]
