"""`autotuning.on_miss` = first, nearest and background."""

import itertools
import time
from collections import OrderedDict

import pytest
import torch
import triton
import triton.language as tl

import knobs
from knobs.backends import autotune
from knobs.backends.autotune.results import session, store
from knobs.backends.autotune.search import guessing
from knobs.backends.bridge.triton.autotune import precompile
from knobs.backends.cpu.driver import DeviceInterface
from knobs.backends.workers.compiles import InPlace
from tests import process_state
from tests.backends.autotune.kernels import Tuned

pytestmark = pytest.mark.usefixtures("launch_path")


@pytest.mark.contract
def test_first_runs_the_first_candidate_that_fits_and_stores_nothing(caching):
    pruned = []
    pruning = {"early_config_prune": lambda configs, *_, **__: pruned.append(1) or configs}
    kernel = Tuned(blocks=(1024, 16, 32), prune_configs_by=pruning)
    with knobs.autotuning.scope(on_miss="first"):
        assert (kernel(), kernel(), kernel.timed, len(pruned)) == (16, 16, [], 1)
        assert autotune.save() == 0 and store.everything() == kernel.kernel.cache == {}
    assert kernel() == 32
    with knobs.autotuning.scope(on_miss="first"):
        assert kernel() == Tuned(blocks=(1024, 16, 32))() == 32 and kernel(112) == 16


def test_a_guess_stays_out_of_a_mapping_of_the_programs_own():
    knobs.autotuning.on_miss, kernel = "first", Tuned()
    kernel.kernel.cache = own = OrderedDict()
    assert (kernel(), kernel(), kernel.timed, own) == (16, 16, [], {})
    knobs.autotuning.on_miss = "tune"
    assert kernel() == 32 and len(own) == 1 and kernel.kernel.cache is own


def test_a_guess_among_candidates_that_all_fail_says_why():
    with knobs.autotuning.scope(on_miss="first"), pytest.raises(triton.CompilationError, match="too large"):
        Tuned(blocks=(1024, 2048))()


@pytest.mark.parametrize("stored", [False, True])
def test_nearest_takes_the_winner_of_the_nearest_key_if_pruning_keeps_it(stored):
    knobs.autotuning.cache = stored
    Tuned(32)(96)
    Tuned(64)(960)
    if stored:
        process_state.forget_tuning()
    knobs.autotuning.on_miss, kernel = "nearest", Tuned(128)
    assert (kernel(128), kernel(480), kernel(16), kernel.timed) == (32, 64, 32, [])
    without_32 = {"early_config_prune": lambda configs, *_, **__: [configs[3], configs[2]]}
    assert Tuned(prune_configs_by=without_32)(128) == 128
    assert len(session.known) + len(store.everything()) == 2


@pytest.mark.parametrize(
    ("ours", "near", "far"),
    [
        ("100, 'fp32'", "190, 'fp32'", "40, 'fp32'"),
        ("100, 'fp32'", "9999, 'fp32'", "100, 'fp16'"),
        ("(8, 8), True, 'fp32'", "(8, 9999), True, 'fp32'", "(8, 8), False, 'fp32'"),
        ("0, 'a, b', 'fp32'", "1, 'c', 'fp32'", "0, 'a', 'b', 'fp32'"),
        ("1, triton.language.float16, 'fp32'", "None, triton.language.float16, 'fp32'", "1, torch.int8, 'fp32'"),
    ],
)
def test_which_key_is_nearer(ours, near, far):
    ours, near, far = map(guessing._PART.findall, (ours, near, far))
    assert guessing._distance(ours, near, len(ours) - 1) < guessing._distance(ours, far, len(ours) - 1)


def test_nearest_does_not_cross_dtypes():
    configs = [triton.Config({"STEP": step}) for step in (1, 2)]
    kernel = triton.autotune(configs, ["count"], do_bench=lambda *_, times=[1, 2], **__: times.pop())(increment)
    kernel[(1,)](torch.zeros(1), 2)
    knobs.autotuning.on_miss = "nearest"
    for dtype, step in ((torch.float32, 2), (torch.float64, 1)):
        kernel[(1,)](torch.zeros(1, dtype=dtype), 3)
        assert kernel.best_config.kwargs["STEP"] == step


def test_a_loaded_result_replaces_a_guess(tmp_path):
    Tuned(64)()
    autotune.save(tmp_path / "tuned.json")
    process_state.forget_tuning()
    knobs.autotuning.on_miss, kernel = "first", Tuned()
    assert (kernel(), autotune.load(tmp_path / "tuned.json"), kernel()) == (16, 1, 64)


class Held(InPlace):
    released = False

    def next(self, timeout=None):
        return super().next() if Held.released else None


def test_background_begins_with_the_candidate_that_compiles_soonest(monkeypatch):
    monkeypatch.setattr(precompile, "compile_ahead", lambda _, configs, *more, **named: Held(configs))
    knobs.autotuning.on_miss = "background"
    assert Tuned(blocks=(128, 16, 32))() == 16


@pytest.mark.contract
def test_background_tunes_in_the_first_call_after_the_compiles_that_is_not_captured(caching, monkeypatch):
    monkeypatch.setattr(precompile, "compile_ahead", lambda _, configs, *more, **named: Held(configs))
    knobs.autotuning.on_miss, kernel = "background", Tuned(blocks=(16, 32))
    assert (kernel(), kernel()) == (16, 16)
    monkeypatch.setattr(Held, "released", True)
    with monkeypatch.context() as patch:
        patch.setattr(DeviceInterface, "is_current_stream_capturing", staticmethod(lambda: True), raising=False)
        assert (kernel(), kernel.timed, store.everything()) == (16, [], {})
    assert (kernel(), kernel(), kernel.timed, len(store.everything())) == (32, 32, [16, 32], 1)


@triton.jit
def increment(total, count, STEP: tl.constexpr):
    tl.atomic_add(total, 1.0)


def test_a_later_race_leaves_the_tensors_as_one_launch_does():
    knobs.autotuning.on_miss, total = "background", torch.full((1,), 100.0)
    kernel = triton.autotune([triton.Config({"STEP": step}) for step in (1, 2)], [], reset_to_zero=["total"])(increment)
    for calls in itertools.count(1):
        kernel[(1,)](total, 2)
        if kernel.cache or calls > 3000:
            break
        time.sleep(0.02)
    assert total.item() == calls > 1 and kernel.cache
