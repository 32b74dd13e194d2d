"""Each test lets the short path take over, changes something, and looks at the very next launch."""

import contextlib
import copy
import functools
import gc
import inspect
import itertools
import pickle
import sys
import threading
import weakref
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime import Autotuner, JITFunction
from triton.tools.tensor_descriptor import TensorDescriptor

import knobs
from knobs.backends.bridge.triton.autotune import precompile
from knobs.backends.bridge.triton.autotune.tuner import is_tuner_cache_stable
from knobs.backends.launch import function
from knobs.backends.warm import loads, preload
from knobs.namespaces import release
from tests import process_state
from tests.backends.autotune.kernels import Vector
from tests.backends.autotune.test_guessing import Held
from tests.backends.launch.support import called_by, shortened, slow_runs
from tests.backends.warm.support import variants

OFFSET = tl.constexpr(0)


@triton.jit
def put(out, value, STEP: tl.constexpr = 0):
    tl.store(out, value + STEP + OFFSET)


@triton.jit
def ignore(anything):
    pass


@pytest.fixture(autouse=True)
def on_cpu():
    knobs.runtime.backend, knobs.compilation.jobs = "cpu", 1
    process_state.forget_tuning()


@pytest.fixture
def out():
    return torch.zeros(1, dtype=torch.int32)


def launcher(kernel, out, value=7, **kwargs):
    return lambda: kernel[(1,)](out, value, **kwargs)


def tuner(kernel=put, cls=Autotuner):
    """By its clock, the second candidate wins."""

    def bench(launch, quantiles):
        return [next(times)] * 3

    times = itertools.cycle([2.0, 1.0])
    configs = [triton.Config({"STEP": step}) for step in (1, 2)]
    return cls(kernel, put.arg_names, configs, ["value"], None, None, do_bench=bench)


@pytest.mark.contract
def test_all_three_layers_are_passed_and_a_hook_hears_the_next_launch(out, reasons):
    seen = []
    kernel = tuner(triton.heuristics({"num_warps": lambda named: seen.append(named["STEP"]) or 4})(triton.jit(put.fn)))
    launch = launcher(kernel, out)
    launch()
    compiled = shortened(launch)
    assert (out.item(), seen[-2:], kernel.best_config.kwargs, reasons()) == (9, [2, 2], {"STEP": 2}, [])
    heard = []
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.launch_enter_hook = lambda metadata: heard.append(metadata.get()["name"])
        assert launch() is launch() is compiled
    with knobs.runtime.local(launch_exit_hook=lambda _: heard.append("left")):
        launch()
    assert heard == ["put", "put", "left"] and shortened(launch) is compiled
    assert reasons() == []


def test_a_profiler_that_joins_a_chain_or_wraps_run_sees_each_launch(out, monkeypatch):
    launch, heard = launcher(put, out), []
    compiled, stock = shortened(launch), JITFunction.run
    knobs.runtime.launch_enter_hook.add(hook := lambda _: heard.append("hook"))
    launch()
    knobs.runtime.launch_enter_hook.remove(hook)
    with monkeypatch.context() as patch:
        patch.setattr(JITFunction, "run", lambda *args, **kwargs: heard.append("run") or stock(*args, **kwargs))
        shortened(launch)
    native = compiled.run
    monkeypatch.setattr(compiled, "_run", lambda *args: heard.append("launcher") or native(*args))
    launch()
    assert heard == ["hook", "run", "run", "launcher"]


def test_pre_hooks_run_and_the_log_says_so_once(out, reasons):
    kernel, heard = tuner(triton.jit(put.fn)), []
    launch = launcher(kernel, out)
    launch()
    shortened(launch)
    kernel.best_config.pre_hook = lambda named: heard.append(named["STEP"])
    kernel.fn.add_pre_run_hook(lambda *args, **kwargs: heard.append(args[1]))
    launch(), launch()
    assert heard == [2, 7, 2, 7]
    assert [each.split(": ")[1] for each in reasons()] == ["it has a pre-run hook"]


def test_a_changed_global_is_still_an_error(out, monkeypatch):
    shortened(launch := launcher(put, out))
    monkeypatch.setitem(globals(), "OFFSET", tl.constexpr(1))
    with pytest.raises(RuntimeError, match="Global variable OFFSET has changed"):
        launch()


@pytest.mark.parametrize("change", [knobs.scope, knobs.local, functools.partial(knobs.for_kernels, "put")])
@pytest.mark.parametrize("values", [{"runtime.debug": True}, {"cpu.fast_math": True}], ids=str)
def test_a_changed_knob_gets_its_own_kernel_and_then_the_short_path(out, change, values):
    plain = shortened(launch := launcher(put, out))
    with change(values):
        changed = launch()
        assert changed.hash != plain.hash and shortened(launch) is changed
    assert launch() is plain
    with knobs.for_kernels("ignore", values):
        assert shortened(launch) is plain
        ignore[(1,)](None)


def test_a_variable_that_turns_invalid_is_an_error(out, monkeypatch):
    shortened(launch := launcher(put, out))
    monkeypatch.setenv("TRITON_DEBUG", "ture")
    with pytest.raises(knobs.KnobError, match="TRITON_DEBUG='ture'"):
        launch()


def test_a_kernel_that_the_program_replaces_or_drops_is_not_launched_again(out):
    kernel = triton.jit(put.fn)
    first, other = shortened(launch := launcher(kernel, out)), launcher(kernel, out, STEP=2)()
    kept = kernel.device_caches["cpu"][0]
    kept[next(iter(kept))] = other
    assert (launch(), out.item()) == (other, 9)
    kernel.device_caches.clear()
    assert launch() not in (first, other) and out.item() == 7


@pytest.mark.parametrize("mapping", [None, OrderedDict])
def test_a_write_to_a_tuners_cache_decides_the_next_launch(out, mapping):
    launch = launcher(kernel := tuner(), out)
    launch()
    if mapping:
        kernel.cache = mapping(kernel.cache)
    shortened(launch)
    [key] = kernel.cache
    kernel.cache[key] = triton.Config({"STEP": 1})
    launch()
    assert out.item() == 8
    kernel.cache[key].kwargs["STEP"] = 0
    launch()
    assert out.item() == 7
    kernel.cache.clear()
    launch()
    assert out.item() == 9


def test_a_copy_of_a_tuner_keeps_a_cache_of_its_own(out):
    launch = launcher(kernel := tuner(), out)
    launch()
    shortened(launch)
    other = copy.copy(kernel)
    other.cache = dict.fromkeys(kernel.cache, triton.Config({"STEP": 1}))
    assert [(launcher(each, out)(), out.item())[1] for each in (kernel, other) * 3] == [9, 8] * 3


def test_a_copy_that_gets_other_candidates_runs_its_own(out):
    kernel = tuner()
    both, kernel.configs = kernel.configs, kernel.configs[:1]
    shortened(launcher(kernel, out))
    other = copy.copy(kernel)
    other.cache = {}
    kernel.configs, other.configs = both, [triton.Config({"STEP": step}) for step in (3, 4)]
    assert [(launcher(each, out)(), out.item())[1] for each in (kernel, kernel, other) * 2] == [9, 9, 11] * 2


def test_a_tuner_that_gets_another_class_goes_by_its_cache(out):
    launch = launcher(kernel := tuner(), out)
    launch(), shortened(launch)
    pinned = dict.fromkeys(kernel.cache, triton.Config({"STEP": 1}))
    kernel.__class__ = type("Pinned", (Autotuner,), {"cache": property(lambda _: pinned)})
    launch()
    assert out.item() == 8


def test_what_was_read_before_a_tuners_first_run_does_not_last(out):
    seeds = (kernel := tuner()).cache
    launcher(kernel, out)(), launcher(kernel, out)()
    assert is_tuner_cache_stable(kernel, kernel.cache) and not is_tuner_cache_stable(kernel, seeds)


@pytest.mark.contract
def test_an_unchanged_launch_calls_none_of_our_properties(out):
    launch = launcher(tuner(), out)
    launch(), launch(), shortened(launch)
    called = called_by(launch)
    assert "_getitem" in called and not called & {"_picks", "_read", "renew"}


@pytest.mark.contract
def test_a_programs_own_properties_are_asked_at_each_launch(out):
    shortened(launch := launcher(put, out))
    debug = [False]
    with mock.patch.object(type(triton.knobs.runtime), "debug", property(lambda _: debug[0])):
        assert not shortened(launch).metadata.debug
        debug[0] = True
        assert launch().metadata.debug
    driver, asked = triton.runtime.driver, []
    own = property(lambda _, active=driver.active: asked.append(active) or active)
    with mock.patch.object(type(driver), "active", own, create=True):
        shortened(launch), asked.clear(), launch()
    assert asked


@pytest.mark.parametrize("way", ["assignment", "variable", "local"])
def test_another_tag_has_other_picks_from_the_next_launch(out, way, monkeypatch):
    launch = launcher(kernel := tuner(), out)
    launch()
    shortened(launch), shortened(launch)
    kernel.configs[:] = [triton.Config({"STEP": step}) for step in (3, 4)]
    launch()
    assert out.item() == 9
    with knobs.autotuning.local(tag="new") if way == "local" else contextlib.nullcontext():
        if way == "assignment":
            knobs.autotuning.tag = "new"
        elif way == "variable":
            monkeypatch.setenv(type(knobs.autotuning).tag.key, "new")
        launch()
    assert out.item() == 11


def test_a_copy_in_place_of_a_namespace_of_tritons_counts_from_the_next_launch(out, monkeypatch):
    shortened(launch := launcher(put, out))
    monkeypatch.setattr(triton.knobs, "runtime", other := triton.knobs.runtime.copy())
    heard = []
    launch(), launch()
    other.launch_enter_hook = heard.append
    launch()
    assert len(heard) == 1


def test_a_function_that_does_more_than_look_names_up_gets_every_argument(out):
    seen = []

    def grid(named):
        seen.append(dict(named))
        named["value"] += 10
        return (1,)

    rules = {"STEP": lambda named: named["value"] * 2, "num_warps": lambda named: seen.append(dict(named)) or 4}
    kernel = triton.heuristics(rules)(put)
    with knobs.runtime.scope(fast_launch=False):
        kernel[grid](out, 7)
    expected, total = seen.copy(), out.item()
    shortened(lambda: kernel[grid](out, 7))
    assert (seen[-2:], out.item()) == (expected, total)
    shortened(lambda: kernel[lambda named: (named["STEP"] // 14,)](out, 7))
    with pytest.raises(KeyError, match="missing"):
        kernel[lambda named: (named["missing"],)](out, 7)


def test_a_guess_takes_the_short_path_and_gives_way_to_the_later_race(out, monkeypatch):
    monkeypatch.setattr(precompile, "compile_ahead", lambda _, configs, *more, **named: Held(configs))
    knobs.autotuning.on_miss = "background"
    launch = launcher(kernel := tuner(), out)
    launch()
    shortened(launch)
    assert (out.item(), dict(kernel.cache)) == (8, {})
    monkeypatch.setattr(Held, "released", True)
    launch()
    assert out.item() == 9 and kernel.cache


def test_a_record_that_starts_later_gets_the_variant(out, tmp_path):
    shortened(launch := launcher(put, out))
    with knobs.cache.scope(record=tmp_path / "record.jsonl"):
        launch()
    assert len(variants(tmp_path / "record.jsonl")) == 1


def test_on_load_meets_a_new_variant_and_a_preloaded_one_takes_the_short_path(out, tmp_path, monkeypatch):
    monkeypatch.setattr(loads, "preloads", [])
    with knobs.cache.scope(record=tmp_path / "record.jsonl"):
        launcher(triton.jit(put.fn), out)()
    assert preload(tmp_path / "record.jsonl").result(120).loaded == 1
    knobs.runtime.on_load = "error"
    shortened(launcher(kernel := triton.jit(put.fn), out))
    for _ in range(2):
        with pytest.raises(knobs.KnobError, match="put was not preloaded"):
            launcher(kernel, out, 16)()


def test_a_subclass_keeps_its_run(out, reasons):
    class Counting(Autotuner):
        runs = 0

        def run(self, *args, **kwargs):
            self.runs += 1
            return super().run(*args, **kwargs)

    launch = launcher(kernel := tuner(cls=Counting), out)
    launch()
    shortened(launch)
    assert (kernel.runs, out.item()) == (3, 9)
    assert [each.partition(":")[0] for each in reasons()] == [f"put has another `run` ({__file__}"]


class Subclass(torch.Tensor):
    pass


@pytest.mark.contract
def test_descriptors_and_what_is_like_a_tensor_take_it_and_an_unknown_argument_is_named(reasons):
    kernel, values = triton.jit(ignore.fn), torch.zeros(16, 16)
    known = [values.as_subclass(Subclass), triton.reinterpret(values, tl.int32)]
    known += [TensorDescriptor.from_tensor(each, [rows, 16]) for each in (values, values.int()) for rows in (8, 16)]
    assert len({shortened(lambda each=each: kernel[(1,)](each)).hash for each in known}) == len(known)
    with slow_runs() as entered:
        kernel[(1,)](Vector([0])), kernel[(1,)](Vector([0]))
    assert entered == ["JITFunction"] * 2 and "of type Vector " in reasons()[0]
    assert len(reasons()) == 1


def test_a_tensor_on_another_device_is_still_an_error(out):
    shortened(launcher(put, out))
    with pytest.raises(knobs.KnobError, match="out is on meta"):
        launcher(put, out.to("meta"))()


def test_the_knob_uninstall_and_an_unknown_release_give_triton_its_code_back(out, monkeypatch, reasons):
    kept = put[(1,)]
    shortened(lambda: kept(out, 7))

    def is_stock():
        return "dynamic_func" in called_by(lambda: kept(out, 7))  # Triton's binder

    with knobs.runtime.scope(fast_launch=False):
        assert is_stock()
    assert not is_stock()
    knobs.uninstall()
    assert is_stock()
    monkeypatch.setattr(release, "KNOWN", [each for each in release.KNOWN if each != release.version()])
    knobs.install()
    assert is_stock() and "does not know this release" in reasons()[-1]


def test_a_run_that_does_more_than_we_know_is_left_alone(out, monkeypatch, reasons):
    knobs.uninstall()
    code = (run := inspect.unwrap(JITFunction.run)).__code__
    monkeypatch.setattr(run, "__code__", code.replace(co_names=(*code.co_names, "novelty")))
    knobs.install()
    assert "novelty" in run.__code__.co_names and reasons()[-1].endswith("it also uses novelty")
    launcher(put, out)()
    assert out.item() == 7
    knobs.uninstall()


def test_nothing_of_a_call_stays_alive_and_nothing_leaks():
    kernel = tuner(triton.heuristics({"num_warps": lambda named: 4})(put))

    def launch(grid=lambda named: (1,)):
        out = torch.zeros(1, dtype=torch.int32)
        kernel[grid](out, 2**20)
        return weakref.ref(out)

    def launch_and_fail():
        assert launch()() is None
        try:
            launch(lambda named: 1 / 0)
        except ZeroDivisionError:
            return sys.getallocatedblocks()

    launch(), shortened(launch)
    gc.collect()
    blocks = [launch_and_fail() for _ in range(2000)]
    assert blocks[-1] - blocks[1000] < 1500  # The list's own numbers are 1000.


def test_the_table_is_bounded(out, monkeypatch):
    monkeypatch.setattr(function, "SPARE_VARIANTS", -2)
    kernel = triton.jit(put.fn, do_not_specialize=["value"])
    for value in (1, 2, 16, 1, 2):
        shortened(launcher(kernel, out, value))
        assert out.item() == value and len(kernel._knobs_plan.variants) <= 2


def test_a_copy_needs_nothing_of_ours(out):
    shortened(launcher(kernel := triton.jit(put.fn), out))
    assert copy.deepcopy(kernel._knobs_plan) == pickle.loads(pickle.dumps(kernel._knobs_plan)) == ()


def test_threads_share_it_and_each_gets_its_own_knobs():
    kernel = tuner()

    def work(number):
        out = torch.zeros(1, dtype=torch.int32)
        with knobs.runtime.local(debug=bool(number % 2)):
            for turn in range(300):
                value = (7, 16)[turn % 2]
                assert launcher(kernel, out, value)().metadata.debug == bool(number % 2)
                assert out.item() == value + 2

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(4)))
    finally:
        sys.setswitchinterval(interval)


def test_torch_compile_makes_the_same_graphs(out):
    kept = put[(1,)]

    def model(out):
        put[(1,)](out, 7)
        total = out + 1
        kept(out, 16)
        return total + out

    def looping(out):
        for _ in range(2):  # A break in a loop makes the whole frame run as it is, and its callees compile.
            torch._dynamo.graph_break()
            put[(1,)](out, 7)
        return out + 1

    def graphs(function, **options):
        torch._dynamo.reset()
        found = []
        compiled = torch.compile(function, backend=lambda graph, _: found.append(graph.code) or graph, **options)
        return compiled(out).item(), len(found)

    def both():
        return graphs(model), graphs(looping)

    shortened(lambda: model(out))
    with knobs.runtime.scope(fast_launch=False):
        expected = both()
    assert both() == expected


@pytest.mark.contract
def test_nargs_and_what_a_pre_hook_gets_are_tritons(out):
    def seen(fast):
        heard, kernel = [], tuner()
        for config in kernel.configs:
            config.pre_hook = lambda named: heard.append({**named, "grid": None, "nargs": dict(kernel.nargs)})
        launch = functools.partial(kernel[lambda _: heard.append(kernel.nargs) or (1,)], out, value=7)
        with knobs.runtime.scope(fast_launch=fast):
            launch(), launch(), (shortened if fast else lambda each: [each(), each()])(launch)
        return [list(each.items()) for each in heard], kernel.nargs

    assert seen(True) == seen(False)


@pytest.mark.parametrize("fails", ["in the grid", "in a hook", "in tuning", "for one candidate", "for all candidates"])
@pytest.mark.parametrize("jobs", [1, 2])
def test_no_tensor_is_held_after_a_failure_though_the_collector_is_off(out, fails, jobs):
    @triton.jit
    def picky(out, value, LIMIT: tl.constexpr, STEP: tl.constexpr):
        tl.static_assert(STEP < LIMIT)
        tl.store(out, value)

    def fail_if(where):
        if where == failing:
            raise torch.OutOfMemoryError

    knobs.compilation.jobs, failing = jobs, None
    configs = [triton.Config({"STEP": step}, pre_hook=lambda _: fail_if("in a hook")) for step in (1, 2, 3)]

    def bench(launch, quantiles):
        return launch() or fail_if("in tuning") or [1.0] * 3

    kernel = triton.autotune(configs, ["LIMIT"], do_bench=bench)(picky)
    launch = kernel[lambda _: fail_if("in the grid") or (1,)]
    launch(out, 7, 9), shortened(lambda: launch(out, 7, 9))
    large, failing = torch.zeros(1, dtype=torch.int32), fails
    held = weakref.ref(large)
    gc.disable()
    try:
        with contextlib.suppress(torch.OutOfMemoryError, triton.CompilationError):
            launch(large, 7, {"in tuning": 8, "for one candidate": 3, "for all candidates": 0}.get(fails, 9))
        del large
        assert held() is None
    finally:
        gc.enable()


def test_more_variants_than_the_spare_ones_all_stay_on_the_short_path(out, monkeypatch):
    monkeypatch.setattr(function, "SPARE_VARIANTS", 2)
    launches = [launcher(kernel, out, STEP=step) for kernel in [triton.jit(put.fn)] for step in range(5)]
    [launch() for launch in launches]
    with slow_runs() as entered:
        [launch() for launch in launches]
    assert not entered


def test_launches_that_nest_without_end_raise_in_a_small_stack(out):
    def grid(_):
        return kernel[grid](out, 7)

    kernel, usual = tuner(triton.heuristics({"num_warps": lambda _: 4})(put)), threading.stack_size(1 << 20)
    launcher(kernel, out)(), shortened(launcher(kernel, out))
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(grid, None)
        threading.stack_size(usual)
    assert type(result.exception()) is RecursionError
