"""Tuning leaves the tensors as one launch of the winner does."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from torch.utils._python_dispatch import TorchDispatchMode

import knobs
from knobs.backends.autotune.results import store
from knobs.backends.autotune.search import copies
from tests.support import run_python

LARGE = 1 << 19  # elements


@triton.jit
def increment(x, stride, BLOCK: tl.constexpr):
    at = (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)) * stride
    tl.store(x + at, tl.load(x + at) + 1)


@triton.jit
def shift(source, out, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(source + at) + 1)


@triton.jit
def mark_blocks(marks, BLOCK: tl.constexpr):
    tl.store(marks + tl.program_id(0), 1)


class Tuned:
    """Over 64 elements. The last candidate wins, and each is timed by three launches."""

    def __init__(self, function, during_timing=lambda: None, **options):
        self.timed, self._during_timing = 0, during_timing
        configs = [triton.Config({"BLOCK": block}) for block in (8, 16, 32)]
        self.kernel = triton.autotune(configs, [], **{"do_bench": self.bench, **options})(function)

    def bench(self, launch, quantiles):
        self.timed += 1
        launch(), launch(), launch(), self._during_timing()
        return [1 / self.timed] * 3

    def __call__(self, *arguments):
        self.kernel[lambda meta: (64 // meta["BLOCK"],)](*arguments)


@pytest.fixture
def no_room(monkeypatch):
    monkeypatch.setattr(copies, "free_memory", lambda: 1000)


@pytest.mark.parametrize(
    "settings",
    [{}, {"check": False}, {"check": True}, {"search": "exhaustive"}, {"on_miss": "background"}, {"on_miss": "first"}],
    ids=str,
)
@pytest.mark.parametrize("options", [{}, {"do_bench": None}, {"restore_value": ["x"]}], ids=str)
def test_each_call_adds_one(settings, options):
    x, kernel = torch.zeros(64), Tuned(increment, **options)
    with knobs.autotuning.scope(**settings):
        kernel(x, 1)
        assert x.unique().tolist() == [1]
    with knobs.autotuning.scope(tag="tunes again"):
        kernel(x, 1)
    assert x.unique().tolist() == [2]


def test_with_the_knob_off_the_data_is_spoilt_as_in_triton():
    x = torch.zeros(64)
    with knobs.autotuning.scope(restore=False):
        Tuned(increment)(x, 1)
    assert x.unique().tolist() == [10]


def test_a_buffer_that_is_no_tensor():
    class Array(np.ndarray):
        def data_ptr(self):
            return self.ctypes.data

    x = np.zeros(64, np.float32).view(Array)
    Tuned(increment)(x, 1)
    assert set(x.tolist()) == {1}


def test_what_only_a_loser_wrote_is_gone():
    marks = torch.zeros(8)
    Tuned(mark_blocks)(marks)
    assert marks.tolist() == [1, 1, 0, 0, 0, 0, 0, 0]


def test_the_gaps_of_an_argument_keep_what_others_write_meanwhile():
    whole = torch.zeros(64, 2)
    Tuned(increment, lambda: whole[:, 1].add_(1))(whole[:, 0], 2)
    assert whole.unique(dim=0).tolist() == [[1, 3]]


def test_an_output_that_is_also_the_input():
    x = torch.zeros(64)
    Tuned(shift)(x, x)
    assert x.unique().tolist() == [1]


def test_reset_to_zero_zeroes_at_the_first_call_of_a_key_and_at_no_other():
    x, kernel = torch.full((64,), 5.0), Tuned(increment, reset_to_zero=["x"])
    kernel(x, 1)
    assert x.unique().tolist() == [1]
    with knobs.autotuning.scope(tag="tunes again"):
        kernel(x, 1)
    assert kernel.timed == 6 and x.unique().tolist() == [2]


def test_an_input_needs_no_room(no_room):
    out = torch.zeros(64)
    Tuned(shift)(torch.ones(LARGE), out)
    assert out.unique().tolist() == [2]


def test_an_output_without_room_goes_without_a_copy(no_room):
    out, kernel = torch.zeros(LARGE), Tuned(shift)
    with pytest.warns(knobs.KnobWarning, match="without a copy of its argument out: there is no memory"):
        kernel(torch.ones(64), out)
    assert kernel.timed == 3 and out.sum() == 128


@pytest.mark.parametrize("by_two_names", [False, True])
def test_a_tensor_that_is_read_and_has_no_room_is_not_timed(no_room, caching, by_two_names):
    x, kernel = torch.zeros(LARGE), Tuned(shift if by_two_names else increment)
    with pytest.warns(knobs.KnobWarning, match="is not tuned.* reads and writes its argument .*no memory"):
        kernel(x, x if by_two_names else 1)
    kernel(x, x if by_two_names else 1)
    assert (kernel.timed, kernel.kernel.best_config.kwargs, x.sum()) == (0, {"BLOCK": 8}, 128)
    assert not store.everything()


def test_the_authors_own_restoring_needs_no_room_of_ours(no_room):
    x, kernel = torch.zeros(LARGE), Tuned(increment, restore_value=["x"])
    kernel(x, 1)
    assert (kernel.timed, x.sum()) == (3, 64)


def test_an_update_through_a_table_of_addresses_is_not_timed():
    @triton.jit
    def through_table(table, BLOCK: tl.constexpr):
        at = tl.load(table).to(tl.pointer_type(tl.float32)) + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(at, tl.load(at) + 1)

    x = torch.zeros(64)
    with pytest.warns(knobs.KnobWarning, match="table of addresses"):
        Tuned(through_table)(torch.tensor([x.data_ptr()]))
    assert x.unique().tolist() == [1]


def test_memory_that_other_processes_share_is_left_alone():
    x, kernel = torch.zeros(64).share_memory_(), Tuned(increment)
    kernel(x, 1)
    assert x.unique().tolist() == [3 * kernel.timed + 1]


def test_a_benchmark_that_raises_leaves_the_data_as_it_was():
    x = torch.zeros(64)
    with pytest.raises(ZeroDivisionError):
        Tuned(increment, lambda: 1 / 0)(x, 1)
    assert not x.any()


class OwnTuner(triton.runtime.Autotuner):
    def run(self, *args, **kwargs):
        self.nargs = dict(zip(self.arg_names, args, strict=False))
        times = {config: self._bench(*args, config=config, **kwargs) for config in self.configs}
        return self.fn.run(*args, **kwargs, **min(times, key=times.get).all_kwargs())


def with_its_own_run():
    tuned = Tuned(increment)
    tuned.kernel = OwnTuner(increment, increment.arg_names, tuned.kernel.configs, [], None, None, do_bench=tuned.bench)
    return tuned


def test_a_tuner_with_its_own_run_leaves_the_data_too_and_obeys_on_miss_or_says_that_it_cannot():
    x = torch.zeros(64)
    with_its_own_run()(x, 1)
    with knobs.autotuning.scope(on_miss="first"), pytest.warns(knobs.KnobWarning, match="on_miss cannot steer it"):
        with_its_own_run()(x, 1)
    with knobs.autotuning.scope(on_miss="error"), pytest.raises(knobs.KnobError, match="OwnTuner of increment"):
        with_its_own_run()(x, 1)
    assert x.unique().tolist() == [2]


def test_under_the_interpreter():
    code = """
        import knobs, torch
        knobs.install()
        from tests.backends.autotune.test_backups import Tuned, increment
        Tuned(increment)(x := torch.zeros(64), 1)
        print(x.unique().tolist())
    """
    assert run_python(code, env={"TRITON_INTERPRET": 1, "KNOBS_RUNTIME_BACKEND": None}).stdout == "[1.0]\n"


@triton.jit
def between_tables(sources, targets, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    source, target = tl.load(sources).to(tl.pointer_type(tl.float32)), tl.load(targets + 1)
    tl.store(target.to(tl.pointer_type(tl.float32)) + at, tl.load(source + at) + 1)


def test_tables_of_addresses_are_timed_unless_they_share_one():
    x, out = torch.zeros(2, 64)
    (apart := Tuned(between_tables))(torch.tensor([x.data_ptr()] * 2), torch.tensor([out.data_ptr()] * 2))
    with pytest.warns(knobs.KnobWarning, match="table of addresses"):
        Tuned(between_tables)(torch.tensor([x.data_ptr()] * 2), torch.tensor([x.data_ptr()] * 2))
    assert (apart.timed, x.sum(), out.sum()) == (3, 64, 64)


def test_the_rows_of_a_cache_that_another_thread_fills_meanwhile_stay():
    def fill_a_row():
        cache[kernel.timed] = sum(range(10**6)) % 2 + 7

    cache = torch.zeros(6, 64)
    with ThreadPoolExecutor(1) as pool:
        kernel = Tuned(shift, lambda: pool.submit(fill_a_row).result())
        kernel(torch.zeros(64), cache)
    assert cache[:, 0].tolist() == [1, 7, 7, 7, 0, 0]


def test_the_authors_hooks_stand_around_every_launch_of_the_check():
    x, saved = torch.zeros(64, 2), []
    hooks = {
        "pre_hook": lambda _, reset_only=False: reset_only or saved.append(x.clone()),
        "post_hook": lambda _, exception: x.copy_(saved.pop()),
    }
    with knobs.cpu.scope(check_bounds=False):
        Tuned(increment, **hooks)(x[0], 2)
    assert x.sum() == 64 and not saved


def test_the_programs_modes_see_nothing_of_it():
    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    x, seen = torch.zeros(64), []
    with Noting():
        Tuned(increment)(x, 1)
    assert (seen, x.sum()) == ([], 64)


@pytest.mark.torch213  # Later releases drop `torch.jit.trace`.
@pytest.mark.filterwarnings("error::torch.jit.TracerWarning", "ignore:`torch.jit.trace` is deprecated")
def test_a_tracer_sees_nothing_of_it():
    x = torch.zeros(64)
    traced = torch.jit.trace(lambda y: Tuned(increment)(y, 1) or y + 1, x, check_trace=False)
    assert (x.sum(), str(traced.graph).count("aten::")) == (64, 1)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("transposed", [False, True])
def test_a_nested_tensor_is_put_back(transposed):
    x = torch.nested.nested_tensor([torch.zeros(2, 8), torch.zeros(6, 8)])
    Tuned(increment)(x.transpose(1, 2) if transposed else x, 1)
    assert x.values().unique().tolist() == [1]


def test_read_only_memory_that_is_passed_to_a_helper(tmp_path):
    @triton.jit(noinline=True)
    def first_of(source):
        return tl.load(source)

    @triton.jit
    def kernel(source, out, BLOCK: tl.constexpr):
        tl.store(out, first_of(source))

    np.save(tmp_path / "weights.npy", np.ones(4, np.float32))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*not writable")
        weights = torch.from_numpy(np.load(tmp_path / "weights.npy", mmap_mode="r"))
    Tuned(kernel)(weights, out := torch.zeros(1))
    assert out == 1
