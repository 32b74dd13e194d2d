"""Racing. The kernels run for real; a hook moves the device's clock on, so that each has a known time."""

import math
import random
from collections import Counter
from unittest.mock import Mock

import pytest
import triton
import triton.language as tl

import knobs
from knobs.backends.autotune.results import store
from knobs.backends.autotune.search import arrivals, racing
from knobs.backends.bridge.triton.autotune import precompile
from knobs.backends.cpu.driver import Event
from knobs.backends.workers.compiles import InPlace
from knobs.namespaces import release
from tests import process_state
from tests.backends.autotune.kernels import BLOCKS, Paced, Tuned, Vector, double

pytestmark = pytest.mark.usefixtures("launch_path", "rigged_clock")
TIMES = {16: 9.0, 32: 1.01, 64: 1.0, 128: 1.5}


@pytest.mark.contract
def test_clear_losers_drop_out_and_close_candidates_take_turns():
    kernel = Paced({16: 9.0, 32: 1.01, 64: 1.0, 1024: 0.1})
    assert kernel() == 64
    runs = Counter(kernel.launched)
    assert runs[16] == 3 and runs[32] == runs[64] > 40
    assert kernel.launched[-4:].count(32) == 2
    medians = [timing[0] for timing in kernel.kernel.configs_timings.values()]
    assert medians == pytest.approx([9.0, 1.01, 1.0, math.inf])


def test_a_slow_kernel_is_launched_less_often_than_by_triton():
    kernel = Paced({16: 1000.0, 32: 1001.0})
    assert kernel() == 16 and kernel.launched.count(32) < 8


def test_a_race_finds_the_winner_through_noise():
    def regret(chance):
        true = [chance.uniform(0.1, 0.2) for _ in range(40)]
        contenders = [racing.Contender(time, [time * chance.choice((1, 1, 8))]) for time in true]
        racing.run_rounds(contenders, lambda runs: [t * chance.gauss(1, 0.03) + (chance.random() < 0.1) for t in runs])
        return min(contenders, key=lambda each: each.timing).launch / min(true)

    regrets = [regret(random.Random(seed)) for seed in range(200)]
    assert sum(regrets) / len(regrets) < 1.005 and max(regrets) < 1.06


@pytest.mark.parametrize("setting", [{"autotuning.search": "exhaustive"}, {"autotuning.together": "lockstep"}], ids=str)
def test_an_exhaustive_search_benchmarks_each_in_turn(setting):
    kernel = Paced({32: 20.0, 16: 90.0})
    with knobs.scope(setting):
        assert kernel() == 32
    runs = kernel.launched.count(32)
    assert kernel.launched == [32] * runs + [16] * 8 and runs > 8


def test_without_install_only_the_knob_itself_turns_racing_on():
    knobs.uninstall()
    stock, asked = Paced({32: 20.0, 16: 90.0}), Paced({32: 20.0, 16: 90.0})
    stock()
    knobs.autotuning.search = "race"
    asked()
    assert (stock.launched.count(16), asked.launched.count(16)) == (8, 2)


def test_an_own_benchmark_gets_each_candidate_once_in_the_declared_order(caching, monkeypatch):
    monkeypatch.setattr(precompile, "compile_ahead", lambda _, configs, *more, **named: InPlace(configs[::-1]))
    Tuned(blocks=(64, 16))()
    kernel = Tuned(blocks=(64, 16, 32, 16))
    assert kernel() == 32 and kernel.timed == [64, 16, 32, 16]


@pytest.mark.contract
def test_an_own_benchmark_that_only_wraps_the_default_races_and_is_around_the_launches():
    def wrapper(launch, quantiles):
        before = len(kernel.launched)
        try:
            return triton.runtime.driver.active.get_benchmarker()(launch, quantiles=quantiles)
        finally:
            wrapped.extend(kernel.launched[before:])

    wrapped, kernel, default = [], Paced(TIMES), Paced(TIMES)
    kernel.kernel._do_bench = wrapper
    assert kernel() == 64
    process_state.forget_tuning()
    assert default() == 64 and Counter(kernel.launched) == Counter(default.launched)
    assert set(Counter(kernel.launched) - Counter(wrapped)) <= {64}
    assert triton.runtime.driver.active.get_benchmarker() is triton.testing.do_bench


def test_an_own_benchmark_that_meets_other_ranks_is_called_once_for_each_candidate():
    def wrapper(launch, quantiles):
        ranks.barrier()
        return triton.runtime.driver.active.get_benchmarker()(launch, quantiles=quantiles)

    ranks, kernel = Mock(), Paced(TIMES)
    kernel.kernel._do_bench = wrapper
    assert kernel() == 64 and ranks.barrier.call_count == len(TIMES)


@pytest.mark.parametrize(
    ("search", "duration", "runs"), [("race", {}, 1 + 3 + 10), ("race", {"rep": 100}, 68), ("exhaustive", {}, 68)]
)
def test_another_own_benchmark_that_leaves_the_duration_to_the_driver_is_brief(search, duration, runs):
    def negated(launch, quantiles):
        times = triton.runtime.driver.active.get_benchmarker()(launch, quantiles=quantiles, **duration)
        return [-time for time in times]

    knobs.autotuning.search, kernel = search, Paced({16: 1.99, 32: 1.98})
    kernel.kernel._do_bench = negated
    assert kernel() == 16 and kernel.launched == [16] * runs + [32] * runs
    assert [timing[0] for timing in kernel.kernel.configs_timings.values()] == pytest.approx([-1.99, -1.98])


def test_a_subclass_with_its_own_bench_and_heuristics_on_both_sides():
    class Own(triton.runtime.Autotuner):
        def _bench(self, *args, config, **kwargs):
            asked.append(config.kwargs["BLOCK"])
            return super()._bench(*args, config=config, **kwargs)

    class Plain(triton.runtime.Autotuner):
        def run(self, *args, **kwargs):
            return super().run(*args, **kwargs)

    for kind, runs in ((Own, 8), (Plain, 2)):
        asked, kernel = [], Paced({32: 20.0, 16: 90.0})
        inner = triton.heuristics({"KIND": lambda arguments: 0})(double)
        tuner = kind(inner, double.arg_names, kernel.kernel.configs, ["count"], None, None, post_hook=kernel.ran)
        kernel.kernel = triton.heuristics({"KIND": lambda arguments: 1})(tuner)
        assert kernel() == 32 and kernel.launched.count(16) == runs and asked == [32, 16] * (kind is Own)


@triton.jit
def mark(out, value, WIDTH: tl.constexpr):
    tl.store(out, value)


@pytest.mark.contract
def test_candidates_with_one_binary_and_launch_are_timed_once():
    launched = set()
    kinds = [(1, 1, 4), (1, 1, 8), (2, 1, 4), (1, 2, 4), (1, 2, 2)]
    configs = [triton.Config({"value": 2.0 * value, "WIDTH": width}, num_warps=n) for value, width, n in kinds]
    kernel = triton.autotune(configs, [])(mark)
    kernel.pre_hook = lambda given, reset_only=False: launched.add(
        (given["value"] / 2, given["WIDTH"], given["num_warps"])
    )
    with knobs.compilation.scope(jobs=1):  # The first of twins to arrive is the one that runs.
        kernel[lambda meta: (meta["WIDTH"],)](Vector([0]))
    assert launched == {(1, 1, 4), (2, 1, 4), (1, 2, 4)} and len(kernel.configs_timings) == 5


def test_a_post_hook_sees_a_candidate_fail():
    failed = {}
    kernel = Tuned(
        blocks=(16, 1024),
        do_bench=None,
        post_hook=lambda given, exception: failed.update({given["BLOCK"]: bool(exception)}),
    )
    assert kernel() == 16 and failed == {16: False, 1024: True}


@pytest.mark.contract
def test_a_pruner_may_yield_its_candidates():
    kernel = Tuned(prune_configs_by={"early_config_prune": lambda configs, *_, **__: configs[1:]})
    if not release.has("3.8+"):  # which asks for their number
        kernel.kernel.early_config_prune = lambda configs, *_, **__: (yield from configs[1:])
    assert kernel() == 32 and kernel.timed == [32, 64, 128]


def test_an_added_candidate_runs_only_against_the_stored_winner(caching):
    assert Paced({block: TIMES[block] for block in (16, 32, 128)})() == 32
    process_state.forget_tuning()
    added, removed = Paced(TIMES), Paced({16: 0.1, 64: 5.0})
    assert added() == 64 and set(added.launched) == {32, 64}
    assert [timing[0] for timing in added.kernel.configs_timings.values()] == pytest.approx(list(TIMES.values()))
    assert removed() == 64 and not removed.launched


def test_that_holds_when_the_new_candidate_moves_the_kernel_down_a_line_but_not_after_an_edit(caching, tmp_path):
    def launched(times, before, kind):
        text = f"{before}@triton.jit\ndef moved(source, out, block, count, KIND: tl.constexpr, BLOCK: tl.constexpr):\n"
        (file := tmp_path / f"{len(before)}{kind}.py").write_text(
            f"{text}    double(source, out, block, count, {kind}, BLOCK)"
        )
        exec(compile(file.read_text(), file, "exec"), scope := {**globals()})
        (kernel := Paced(times, function=scope["moved"]))()
        return set(kernel.launched)

    launched({16: 9.0, 32: 1.0}, "", 0)
    assert launched({16: 9.0, 32: 1.0, 64: 2.0}, "\n", 0) == {32, 64}
    assert launched({16: 9.0, 32: 1.0}, "\n", 1) == {16, 32}


def test_an_interrupted_run_keeps_what_it_had_timed(caching, tmp_path):
    with pytest.raises(TypeError):
        Paced(TIMES | {64: None})()
    (journal,) = (tmp_path / "store").glob("*/.*.timed-1")
    journal.write_bytes(journal.read_bytes() + b'\n["BLOCK=64, num_w')
    process_state.forget_tuning()
    kernel = Paced(TIMES)
    assert kernel() == 64 and set(kernel.launched) == {32, 64, 128}
    assert kernel.kernel.configs_timings[kernel.kernel.configs[0]][0] == pytest.approx(9.0) and not journal.exists()


class Uneven(InPlace):
    """The last candidate has taken `late` seconds, and comes when it has been asked for three times."""

    def __init__(self, configs, late, pressure):
        super().__init__(configs)
        self._pressure = pressure
        self._last, self._late, self._polls = configs[-1], late, iter(range(2))

    def next(self, timeout=None):
        return None if len(self.pending) == 1 and next(self._polls, None) is not None else super().next()

    def seconds(self, config):
        return self._late if config is self._last else 1.0

    def pressure(self, config):
        return self._pressure if config is self._last else 0.05


@pytest.mark.parametrize("own_bench", [False, True])
@pytest.mark.parametrize(
    ("late", "pressure", "on_gpu", "winner"),
    [
        (3.0, None, True, 128),
        (60.0, None, True, 32),
        (60.0, None, False, 128),
        (60.0, 0.9, True, 128),
        (60.0, 1.2, True, 32),
    ],
)
def test_only_a_straggler_on_a_gpu_is_not_waited_for(caching, monkeypatch, late, pressure, on_gpu, winner, own_bench):
    if on_gpu:
        monkeypatch.setattr(arrivals, "_stragglers_lose", lambda: True)
    monkeypatch.setattr(arrivals, "_FEWEST_SIBLINGS", 3)
    monkeypatch.setattr(precompile, "compile_ahead", lambda _, configs, *more, **named: Uneven(configs, late, pressure))
    kernel = Paced(dict(zip(BLOCKS, (3.0, 2.0, 3.0, 1.0), strict=True)))
    if own_bench:
        kernel.kernel._do_bench = lambda launch, quantiles: triton.testing.do_bench(launch, 1, 1, quantiles=quantiles)
    assert kernel() == winner
    (result,) = store.everything().values()
    assert [name[:9] for name in result.skipped] == ["BLOCK=128"] * (winner == 32)


@pytest.mark.parametrize("search", ["race", "exhaustive"])
def test_a_candidate_whose_worker_is_lost_is_never_launched(monkeypatch, search):
    def losing_the_first(_, configs, *more, **named):
        compiles = InPlace(configs[1:])
        compiles.lost = configs[:1]
        return compiles

    monkeypatch.setattr(precompile, "compile_ahead", losing_the_first)
    knobs.autotuning.search = search
    kernel = Paced({16: 10.0, 32: 20.0, 64: 30.0})
    assert kernel() == 32 and 16 not in kernel.launched


def test_a_host_that_lags_while_it_compiles_does_not_spoil_the_rounds(monkeypatch):
    """The device catches up, and so times the host, at each of the first launches and now and then later."""

    def has_caught_up(event):
        return kernel.lagged

    class Lagging(Paced):
        def ran(self, arguments, exception):
            self.lagged = len(self.launched) < 20 or len(self.launched) % 3 == 0
            Paced.now += self.lagged * chance.random() / 1000
            super().ran(arguments, exception)

    monkeypatch.setattr(Event, "query", has_caught_up, raising=False)
    chance, kernel = random.Random(0), Lagging({16: 0.013, 32: 0.012, 64: 0.010, 128: 0.011})
    assert kernel() == 64
    assert kernel.kernel.configs_timings[kernel.kernel.best_config] == pytest.approx([0.010] * 3)
