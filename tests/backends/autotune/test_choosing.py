"""What an autotuned kernel does at a miss."""

import dataclasses
import enum
import json
import math
import os
import pickle
import sys
import threading
import types
import warnings
from pathlib import Path

import numpy as np
import pytest
import triton
import triton.language as tl

import knobs
from knobs.backends import autotune
from knobs.backends.autotune.results import configuration, merging, model, naming, session, store
from knobs.backends.autotune.results.model import Unwritable
from knobs.backends.bridge.triton.autotune import tuner as part
from knobs.backends.kernels.snapshot import Snapshot
from knobs.namespaces import release
from tests import process_state
from tests.backends.autotune.kernels import BLOCKS, Tuned, Vector, double, double_by_adding
from tests.support import run_python

pytestmark = pytest.mark.usefixtures("launch_path")

SETTINGS = types.ModuleType("settings")


def reused(kernel, *arguments):
    """The block that a launch had, which must have benchmarked nothing."""
    before = len(kernel.timed)
    block = kernel(*arguments)
    assert len(kernel.timed) == before
    return block


@pytest.mark.contract
@pytest.mark.slow
def test_a_second_process_benchmarks_nothing_and_compiles_only_the_winner(caching, tmp_path):
    first = Tuned(blocks=(16, 32), do_bench=None)  # on Triton's own clock
    winner = first()
    code = """
        import triton, knobs
        from knobs.backends import cpu
        from tests.backends.autotune.kernels import Tuned
        compiled = []
        knobs.compilation.listener = lambda src, **_: compiled.append(list(src.constants.values())[-1])
        print(Tuned(blocks=(16, 32), do_bench=None)(), compiled, cpu.launch_count())
    """
    assert run_python(code).stdout.split() == [str(winner), f"[{winner}]", "1"]


@pytest.mark.contract
def test_the_file_records_the_winner_and_the_timings(caching):
    assert Tuned(blocks=(32, 16))() == 32
    document = json.loads(Path(autotune.path()).read_text())
    (found,) = document["configurations"]
    (kernel,) = found["kernels"]
    assert document["version"] == 1 and found["triton"].startswith(triton.__version__) and "(cpu " in found["device"]
    assert (kernel["name"], kernel["keyed_by"]) == ("double", ["count", "KIND"])
    assert kernel["results"] == [
        {
            "key": "96, 0, 'fp32', 'fp32', 'fp32'",
            "winner": "BLOCK=32, num_warps=4, num_ctas=1, num_stages=3",
            "timings": [[1.266, 0.766, 1.766], [1.0, 0.5, 1.5]],
        }
    ]


@pytest.mark.contract
def test_a_reused_result_looks_like_a_tuned_one(caching, capsys):
    heard = []
    if release.has("3.8+"):
        knobs.autotuning.listener = lambda cache_hit, best_config, **_: heard.append((cache_hit, best_config))
    knobs.autotuning.print = True
    first, second = Tuned(blocks=(32, 16, 1024)), Tuned(16, blocks=(32, 16, 1024))
    assert first() == 32 and "best config selected" in capsys.readouterr().out
    assert reused(second) == 32 and capsys.readouterr().out == ""
    assert list(second.kernel.configs_timings.items()) == list(first.kernel.configs_timings.items())
    assert second.kernel.configs_timings[second.kernel.configs[2]] == [math.inf] * 3
    assert second.kernel.best_config is second.kernel.configs[0]
    winner = first.kernel.best_config
    assert heard == ([(False, winner), (True, winner)] if release.has("3.8+") else [])


def test_nothing_is_saved_or_reused_unless_asked(tmp_path):
    assert (Tuned(32)(), Tuned(64)()) == (32, 64)
    assert not (tmp_path / "store").exists()


@pytest.mark.contract
def test_the_knob_is_read_at_each_miss_and_cache_results_always_counts():
    early, asking = Tuned(blocks=(16, 32)), Tuned(blocks=(16, 32), cache_results=True)
    with knobs.autotuning.scope(cache=True):
        late = Tuned(blocks=(16, 32))
        early(96)
    late(112)
    asking(128)
    assert sorted(address.key.split(",")[0] for address in store.everything()) == ["128", "96"]


@pytest.mark.parametrize(
    "change",
    [
        {"function": double_by_adding},
        {"blocks": BLOCKS[:3]},
        {"key": ("KIND", "count")},
        {"hook": lambda arguments: None},
        {"prune_configs_by": {"early_config_prune": lambda configs, *_, **__: configs[1:]}},
    ],
    ids=lambda change: next(iter(change)),
)
def test_another_kernel_has_its_own_result(caching, change):
    assert (Tuned(32)(), Tuned(64, **change)()) == (32, 64)
    assert (reused(Tuned(16)), reused(Tuned(16, **change))) == (32, 64)


def test_the_order_of_the_candidates_does_not_count(caching):
    Tuned(32)()
    assert reused(Tuned(16, blocks=BLOCKS[::-1])) == 32


def test_of_equals_the_first_listed_wins_as_in_stock(caching):
    options = {"blocks": (64, 16, 32), "do_bench": lambda launch, quantiles: 1.0}
    second = Tuned(**options)
    assert (Tuned(**options)(), second()) == (64, 64)
    assert list(second.kernel.configs_timings.values()) == [1.0] * 3


@pytest.mark.parametrize(
    "setting", [{"autotuning.tag": "b"}, {"cpu.opt_level": 0}, {"build.cc": "gcc -O0"}, {"cpu.threads": 3}], ids=str
)
@pytest.mark.parametrize("verb", [knobs.scope, knobs.local])
def test_each_configuration_has_its_own_picks_in_memory_and_on_disk(caching, setting, verb):
    kernel, outer = Tuned(32, blocks=(16, 32)), autotune.path()
    assert kernel() == 32
    kernel.favourite = 16
    with verb(setting):
        assert kernel() == 16 and autotune.path() != outer
    assert reused(kernel) == 32
    with verb(setting):
        assert reused(kernel) == reused(Tuned(32, blocks=(16, 32))) == 16


@pytest.mark.parametrize("setting", ["compilation.dump_ir", "compilation.always_compile", "nvidia.dump_nvptx"])
def test_a_knob_that_only_prints_or_dumps_leaves_a_result_valid(caching, tmp_path, setting):
    kernel = Tuned(32, blocks=(16, 32))
    kernel()
    with knobs.scope({setting: True, "cache.dump_dir": tmp_path / "dumps"}):
        assert reused(kernel) == reused(Tuned(16, blocks=(16, 32))) == 32


def test_a_miss_names_the_knob_of_another_process_that_differs(caching):
    with knobs.cpu.scope(threads=3):
        Tuned(blocks=(16, 32))()
        del model.described[configuration.current().knobs]
    process_state.forget_tuning()
    merging._parsed.clear()
    with knobs.autotuning.scope(on_miss="error"), pytest.raises(knobs.KnobError, match=r"cpu\.threads 3, not its def"):
        Tuned(blocks=(16, 32))()


def test_a_result_holds_only_for_the_values_that_the_kernel_read(caching):
    def kernel(factor, favourite):
        SETTINGS.factor = tl.constexpr(factor)

        @triton.jit
        def scaled(source, out, block, count, KIND: tl.constexpr, BLOCK: tl.constexpr):
            double(source, out, block, count, KIND + SETTINGS.factor, BLOCK)

        return Tuned(favourite, blocks=(16, 32), function=scaled)

    assert (kernel(1, 32)(), kernel(2, 16)(), reused(kernel(1, 16))) == (32, 16, 32)


def test_a_file_that_a_candidate_or_a_flag_names_counts_by_its_content(tmp_path):
    def names(text):
        (file := tmp_path / "named.ttir").write_text(text)
        with knobs.nvidia.scope(ptxas_options=f"--options-file {file}"):
            flags = configuration.fingerprint(Snapshot("cuda"))
        return {flags, naming.name_kernel(double, [], [triton.Config({}, ir_override=str(file))])[0]}

    assert not names("one") & names("another")


@pytest.mark.contract
def test_a_stored_pick_resets_what_a_tuned_one_resets(caching):
    def resets():
        seen = []
        hook = lambda arguments, reset_only=False: reset_only and seen.append((arguments["BLOCK"], arguments["KIND"]))  # noqa: E731
        Tuned(blocks=(16, 32), pre_hook=hook)()
        return seen

    assert resets() == resets() == [(32, 0)]


@pytest.mark.contract
def test_threads_may_launch_and_tune_a_kernel_that_another_is_tuning():
    kernel, outcomes = Tuned(blocks=(16, 32)), []
    kernel(112)
    hit, same, other = (threading.Thread(target=lambda n=n: outcomes.append(kernel(n))) for n in (112, 96, 128))

    def bench(launch, quantiles):
        if hit.ident is None:
            for thread in (hit, same, other):
                thread.start()
            hit.join()
        return kernel.bench(launch, quantiles)

    kernel.kernel.do_bench = bench
    kernel()
    same.join()
    other.join()
    assert len(outcomes) == 3 and len(kernel.timed) == 6


def test_the_tools_that_inductor_selects_part_no_results(caching, tmp_path, monkeypatch):
    import torch
    from torch._inductor.runtime import compile_tasks

    library = tmp_path / "nvvm/libdevice/libdevice.10.bc"
    library.parent.mkdir(parents=True)
    library.write_text("the toolkit's")
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    monkeypatch.setitem(sys.modules, "torch.utils.cpp_extension", types.SimpleNamespace(CUDA_HOME=str(tmp_path)))
    kernel, plain = Tuned(32, blocks=(16, 32)), knobs.fingerprint()
    kernel()
    with knobs.scope():
        compile_tasks._set_triton_libdevice_path_impl()
        assert knobs.fingerprint() != plain and configuration.fingerprint(Snapshot("cuda")) == plain[:32]
        assert reused(kernel) == reused(Tuned(16, blocks=(16, 32))) == 32
    os.environ["TRITON_LIBDEVICE_PATH"] = str(library)  # The user's choice counts, also once Inductor repeats it.
    chosen = configuration.fingerprint(Snapshot("cuda"))
    compile_tasks._set_triton_libdevice_path_impl()
    assert configuration.fingerprint(Snapshot("cuda")) == chosen == knobs.fingerprint()[:32] != plain[:32]


def test_a_direct_change_to_the_environment_is_never_filed_under_the_old_knobs(caching):
    kernel = Tuned(32, blocks=(16, 32))
    kernel(96)
    os.environ["KNOBS_CPU_OPT_LEVEL"] = "0"
    kernel.favourite = 16
    assert kernel(97) == 16
    del os.environ["KNOBS_CPU_OPT_LEVEL"]
    knobs.refresh_knobs()
    kernel.favourite = 32
    assert (reused(kernel, 96), kernel(97)) == (32, 32)


def test_a_pick_is_found_though_another_thread_changes_a_knob_between_two_looks():
    kernel = Tuned()
    kernel()
    (key,) = kernel.kernel.cache
    writer = threading.Thread(target=setattr, args=(knobs.autotuning, "tag", "other"))
    writer.start()
    writer.join()
    assert key not in kernel.kernel.cache and kernel.kernel.cache[key].kwargs == {"BLOCK": 32}


def test_results_from_one_gpu_model_are_not_used_on_another(caching, monkeypatch):
    """A machine with two cards of one architecture, whose kernels the CPU runs."""
    names, current = ["H100", "H200", "H100"], [0]
    cards = types.SimpleNamespace(
        device_count=lambda: len(names),
        get_device_properties=lambda index: types.SimpleNamespace(name=names[index], multi_processor_count=132),
    )
    gpu = types.SimpleNamespace(
        get_current_target=lambda: types.SimpleNamespace(backend="cuda", arch=90),
        get_current_device=lambda: current[0],
        get_device_interface=lambda: cards,
    )
    for name in ("device_model", "has_one_model"):
        ask = getattr(configuration, name)
        monkeypatch.setattr(configuration, name, lambda _, ask=ask: ask(gpu))
    stand_in = type("Driver", (), {name: staticmethod(function) for name, function in vars(gpu).items()})()
    monkeypatch.setattr(part, "_driver", types.SimpleNamespace(active=stand_in))
    kernel = Tuned(32)
    assert kernel() == 32
    current[0], kernel.favourite = 1, 64
    assert kernel() == reused(Tuned(16)) == 64
    current[0] = 2
    assert reused(kernel) == reused(Tuned(16)) == 32
    assert {at.configuration.device for at in store.everything()} == {f"{name}, 132 SMs (cuda 90)" for name in names}


def test_another_build_of_triton_has_its_own_results(caching, monkeypatch):
    Tuned(32)()
    monkeypatch.setattr(configuration, "_triton", lambda: f"{triton.__version__} patched")
    assert Tuned(64)() == 64


@pytest.mark.contract
def test_a_dtype_in_the_key_is_saved(caching):
    assert Tuned(32, blocks=(16, 32))(96, tl.float16) == 32
    assert reused(Tuned(16, blocks=(16, 32)), 96, tl.float16) == 32


def test_an_empty_key_is_saved(caching):
    @triton.jit
    def nothing(BLOCK: tl.constexpr):
        pass

    triton.autotune([triton.Config({"BLOCK": n}) for n in (1, 2)], [], do_bench=lambda *_, **__: 1)(nothing)[(1,)]()
    assert [address.key for address in store.everything()] == [""]


@pytest.mark.contract
def test_a_pre_hook_leaves_persistence_on_and_runs_for_the_reused_winner(caching):
    seen = []

    def hook(arguments):
        seen.append(arguments["BLOCK"])

    Tuned(32, blocks=(16, 32), hook=hook)()
    seen.clear()
    assert reused(Tuned(16, blocks=(16, 32), hook=hook)) == 32 and seen == [32]


def test_candidates_that_differ_only_in_a_nameless_hook_stay_apart(caching):
    def run(times):
        ran = []
        configs = [triton.Config({"BLOCK": 32}, pre_hook=lambda _, n=n: ran.append(n)) for n in range(2)]
        kernel = triton.autotune(configs, [], do_bench=lambda *_, **__: times.pop(0))(double)
        kernel[(1,)](Vector([1]), Vector([0]), Vector([0]), 0, KIND=0)
        return ran

    assert run([2, 1]) == run([]) == [1]


def test_heuristics_may_stand_under_the_tuner(caching):
    function = triton.heuristics({"KIND": lambda arguments: 0})(double)
    assert Tuned(32, function=function)() == reused(Tuned(16, function=function)) == 32


@pytest.mark.contract
def test_a_run_in_which_every_candidate_failed_is_no_result(caching):
    with pytest.raises(triton.CompilationError, match="too large"):
        Tuned(blocks=(1024, 2048))()
    assert Tuned(blocks=(16, 32), do_bench=lambda launch, quantiles: [math.inf] * 3)() == 16
    assert autotune.save() == 0 and store.everything() == {}
    assert Tuned(32, blocks=(16, 32))() == 32


def test_a_timing_that_is_not_a_number_never_wins(caching):
    times = iter([math.nan, 2.0, 1.0])
    assert Tuned(blocks=(16, 32, 64), do_bench=lambda launch, quantiles: np.float32(next(times)))() == 64
    assert reused(Tuned(blocks=(16, 32, 64))) == 64


class Nameless:
    pass


def test_a_key_without_a_lasting_name_is_tuned_but_not_saved(caching, tmp_path):
    kernel, kind = Tuned(blocks=(16, 32)), Nameless()
    with pytest.warns(knobs.KnobWarning, match="double cannot be written down.*Nameless.*__repr__"):
        assert kernel(96, kind) == 32
    assert reused(kernel, 96, kind) == 32 and store.everything() == {}
    kernel()
    with pytest.raises(knobs.KnobError, match=r"Nameless.*other results \(1\) were saved"):
        autotune.save(tmp_path / "saved.json")
    assert autotune.load(tmp_path / "saved.json") == 1


class Mode(enum.IntEnum):
    FAST = 1


@dataclasses.dataclass(frozen=True)
class Shape:
    rows: int
    tags: frozenset


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (np.int64(3), "3"),
        (np.float32(0.5), "0.5"),
        ("3", "'3'"),
        ((1, (None, True)), "(1, (None, True))"),
        (tl.constexpr(4), "4"),
        (tl.bfloat16, "triton.language.bfloat16"),
        (Mode.FAST, "Mode.FAST"),
        (Shape(2, frozenset("ba")), "Shape(rows=2, tags={text:03d506a353ec, text:6acda879b12f})"),
        (json.dumps, "json.dumps"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_names_of_values(value, text):
    assert naming.name_key([value]) == text


def test_a_jit_function_is_named_by_its_source():
    assert naming.name_key([double]) != naming.name_key([double_by_adding]).replace("_by_adding", "")
    assert naming.name_key([double], naming.FORMER) == f"double@{double.cache_key[:16]}"


def test_values_that_have_no_name():
    nested = ()
    for _ in range(100):
        nested = (nested,)
    for value in (object(), lambda: 0, Vector([1]), nested):
        with pytest.raises(Unwritable):
            naming.name_key([value])


def test_a_benchmark_that_returns_no_numbers_still_picks(caching):
    times = iter(["slow", "fast"])
    with pytest.warns(knobs.KnobWarning, match="do_bench returned a str"):
        assert Tuned(blocks=(16, 32), do_bench=lambda launch, quantiles: next(times))() == 32
    assert not session.known


def test_on_miss_error_benchmarks_nothing_and_says_what_differs(caching):
    def refusal(kernel, *arguments):
        with knobs.autotuning.scope(on_miss="error"), pytest.raises(knobs.KnobError, match="on_miss") as caught:
            kernel(*arguments)
        assert kernel.timed == []
        return str(caught.value)

    kernel = Tuned()
    assert "double with the key (96, 0, 'fp32', 'fp32', 'fp32'): this kernel has none" in refusal(kernel)
    assert kernel() == 32
    process_state.forget_tuning()
    with knobs.autotuning.scope(on_miss="error"):
        assert reused(Tuned()) == 32
    assert "tuned only for (96, 0," in refusal(Tuned(), 112)
    assert "is for another list of candidates." in refusal(Tuned(blocks=(16, 32)))
    with knobs.autotuning.scope(tag="v2"):
        assert "is for autotuning.tag '', not 'v2'." in refusal(Tuned())
    with knobs.cpu.scope(threads=3):
        assert "is for cpu.threads at its default, not 3." in refusal(Tuned())
    with knobs.autotuning.scope(cache=False):
        assert "while autotuning.cache is off" in refusal(Tuned())

    @triton.jit
    def double(source, out, block, count, KIND: tl.constexpr, BLOCK: tl.constexpr):
        pass

    assert "is for other source" in refusal(Tuned(function=double))


def test_on_miss_warn_warns_and_tunes():
    knobs.autotuning.on_miss = "warn"
    kernel = Tuned()
    with pytest.warns(knobs.KnobWarning, match="no autotune result for double.*Benchmarking"):
        assert kernel() == 32
    assert reused(kernel) == 32


def test_the_knobs_need_no_install(caching):
    knobs.uninstall()
    assert Tuned(32, blocks=(16, 32))() == reused(Tuned(16, blocks=(16, 32))) == 32


def test_a_program_may_clear_fill_or_replace_the_picks():
    kernel = Tuned(32)
    kernel()
    (key,) = kernel.kernel.cache
    kernel.kernel.cache.clear()
    kernel.favourite = 64
    assert kernel() == 64
    kernel.kernel.cache = {key: kernel.kernel.configs[0]}
    assert reused(kernel) == 16
    seeded = Tuned(32)
    seeded.kernel.cache[key] = seeded.kernel.configs[3]
    assert reused(seeded) == 128


def test_picks_can_be_read_after_their_device_is_gone():
    kernel = Tuned(32)
    kernel()
    with knobs.runtime.scope(backend="auto"):
        assert [config.kwargs for config in kernel.kernel.cache.values()] == [{"BLOCK": 32}]


def test_a_subclass_with_its_own_store_keeps_it_switched_off():
    class Own(triton.runtime.Autotuner):
        def check_disk_cache(self, *arguments):
            raise AssertionError("not asked for")

    kernel = Tuned()
    kernel.kernel = Own(double, double.arg_names, kernel.kernel.configs, ["count"], None, None, do_bench=kernel.bench)
    assert kernel() == 32


def test_a_kernel_from_before_the_bridge_attached_follows_and_the_interpreter_is_left_alone(caching):
    code = """
        import triton, triton.language as tl
        from tests.backends.autotune.kernels import Tuned
        early = Tuned(32)
        import knobs
        knobs.install()
        knobs.runtime.backend, knobs.autotuning.cache = "cpu", True
        print(early(), Tuned(16)())

        knobs.runtime.backend, knobs.runtime.interpret, knobs.autotuning.on_miss = "auto", True, "error"

        @triton.autotune([triton.Config({"N": n}) for n in (1, 2)], [], do_bench=lambda *_, **__: 1)
        @triton.jit
        def nothing(N: tl.constexpr):
            pass

        nothing[(1,)]()
        print(nothing.best_config.kwargs["N"])
    """
    bare = dict.fromkeys(["KNOBS_INSTALL", "KNOBS_RUNTIME_BACKEND", "TRITON_CACHE_AUTOTUNING"])
    knobs.uninstall()
    assert run_python(code, env=bare).stdout.split() == ["32", "32", "1"]


def test_a_dictionary_of_the_programs_own_is_used_and_not_copied():
    kernel = Tuned(32)
    own = kernel.kernel.cache = {}
    assert kernel() == 32 and kernel.kernel.cache is own and len(own) == 1
    later = Tuned(64)
    later.kernel.cache = pickle.loads(pickle.dumps(own))
    assert (later(), later.timed) == (32, [])


@pytest.mark.parametrize("held_from_the_start", [False, True])
def test_a_pick_that_the_program_made_stays_when_a_knob_changes(held_from_the_start):
    kernel = Tuned(32)
    early = kernel.kernel.cache
    kernel()
    (key,) = memory = early if held_from_the_start else kernel.kernel.cache
    memory[key] = kernel.kernel.configs[3]
    kernel.timed.clear()
    with knobs.autotuning.scope(tag="another"):
        assert (kernel(), kernel.timed) == (128, [])
    assert kernel() == 128


@pytest.mark.parametrize("settings", [{}, {"check": True}, {"on_miss": "first"}, {"cache": True}], ids=str)
def test_a_hook_runs_once_for_each_launch(settings):
    hooked, launched = [], []
    warnings.filterwarnings("ignore", "autotuning.check cannot check")
    with knobs.autotuning.scope(**settings), knobs.runtime.scope(launch_enter_hook=launched.append):
        knobs.compilation.jobs = 2
        for _ in range(2):
            process_state.forget_tuning()
            Tuned(hook=lambda arguments: hooked.append(1), do_bench=lambda launch, **_: launch() or [1.0] * 3)()
    assert len(hooked) == len(launched) > 0


@pytest.mark.parametrize("hook", [None, repr])
def test_a_stored_pick_that_does_not_compile_for_this_call_is_tuned_again(caching, hook):
    @triton.jit
    def limited(source, out, block, count, KIND: tl.constexpr, BLOCK: tl.constexpr):
        tl.static_assert(KIND * BLOCK < 100)
        double(source, out, block, count, KIND, BLOCK)

    assert Tuned(128, function=limited, key=["count"], hook=hook)(kind=0) == 128
    process_state.forget_tuning()
    assert Tuned(128, function=limited, key=["count"], hook=hook)(kind=2) == 16
