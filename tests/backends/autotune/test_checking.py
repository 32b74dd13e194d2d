"""`autotuning.check`, on a kernel that is wrong where the test says so."""

import pytest
import torch
import triton
import triton.language as tl
from click.testing import CliRunner

import knobs
from knobs.backends.autotune.results import store
from knobs.backends.autotune.search import copies
from knobs.cli import tune
from tests import process_state
from tests.backends.autotune.kernels import Tuned

pytestmark = pytest.mark.usefixtures("launch_path")


@triton.jit
def accumulate(total, source, error):
    index = tl.arange(0, 8)
    tl.store(total + index, tl.load(total + index) + tl.load(source + index) + error)


class Faulty:
    """Each candidate adds its error to the output. The first is the fastest, and so on."""

    def __init__(self, *errors, **options):
        self.timed = []
        configs = [triton.Config({"error": error}, num_stages=place + 1) for place, error in enumerate(errors)]
        self.kernel = triton.autotune(configs, [], do_bench=self.bench, **options)(accumulate)

    def bench(self, launch, quantiles):
        launch()
        self.timed.append(1)
        return [float(len(self.timed))] * 3

    def __call__(self):
        """The winner's place, and how far the output is from that of one right launch."""
        total, source = torch.ones(8), torch.arange(8.0)
        self.kernel[(1,)](total, source)
        return self.kernel.best_config.num_stages - 1, float((total - source - 1).abs().max())


@pytest.fixture(autouse=True)
def checking(on_cpu):
    knobs.autotuning.check = True


@pytest.mark.parametrize("options", [{}, {"restore_value": ["total"]}], ids=["in place", "restored"])
def test_an_outlier_cannot_win_and_is_named(caching, options):
    told = r"\(error=0.5, .*num_stages=1\): total is off by up to 0.5 in 8 of 8 elements, against 2 of 3"
    with pytest.warns(knobs.KnobWarning, match=told):
        assert Faulty(0.5, 0.0, 1e-6, **options)() == (1, 0)
    process_state.forget_tuning()
    assert Faulty(0.5, 0.0, 1e-6)() == (1, 0)
    listed = CliRunner().invoke(tune.command, ["ls"]).output
    assert "wrong: accumulate" in listed and "error=0.5" in listed and "off by up to 0.5" in listed


@pytest.mark.parametrize("stored", [False, True])
def test_a_pick_from_before_the_check_is_checked_without_timing(stored):
    knobs.autotuning.cache, kernel = stored, Faulty(0.5, 0.0, 0.0)
    with knobs.autotuning.scope(check=False):
        assert kernel()[0] == 0
    if stored:
        process_state.forget_tuning()
        kernel = Faulty(0.5, 0.0, 0.0)
    kernel.timed.clear()
    with pytest.warns(knobs.KnobWarning, match="cannot win"):
        assert kernel() == (1, 0)
    with knobs.autotuning.scope(check=False):
        assert kernel() == (1, 0) and not kernel.timed
    assert [result.check for result in store.everything().values()] == ["passed"] * stored


@pytest.mark.parametrize("on_miss", ["tune", "first"])
def test_neither_a_race_nor_a_guess_takes_an_outlier(on_miss):
    knobs.autotuning.on_miss, kernel = on_miss, Faulty(float("nan"), 0.0, 0.0)
    kernel.kernel._do_bench = None
    with pytest.warns(knobs.KnobWarning, match="off by up to inf"):
        assert kernel() == (1, 0)


def test_a_winner_that_is_right_only_once_cannot_win():
    def second_run_differs(arguments):
        after_timing.extend(kernel.timed[2:])
        arguments["total"][3] += len(after_timing) > 1

    kernel, after_timing = Faulty(0.0, 0.0, 0.0), []
    kernel.kernel.configs[0].pre_hook = second_run_differs
    with pytest.warns(knobs.KnobWarning, match="1 of 8 elements, against its own earlier run"):
        assert kernel() == (1, 0)


def test_without_a_majority_the_fastest_wins_with_a_warning(caching):
    with pytest.warns(knobs.KnobWarning, match="no majority on total"):
        assert Faulty(0.5, 0.0)() == (0, 0.5)
    assert "in doubt: accumulate" in CliRunner().invoke(tune.command, ["ls"]).output


def test_what_cannot_be_compared_is_tuned_unchecked_with_one_warning(caching):
    kernel = Tuned()
    with pytest.warns(knobs.KnobWarning, match="cannot check .*size of a Vector is not known"):
        kernel()
    kernel()
    assert [result.check for result in store.everything().values()] == [""]


def test_views_and_what_autograd_has_saved_survive():
    whole, weight = torch.ones(3, 8), torch.ones(8, requires_grad=True)
    loss = (weight * whole[0]).sum()
    Faulty(0.0, 1e-7).kernel[(1,)](whole[1], whole[0].expand(5, 8))
    loss.backward()
    assert whole[:, 0].tolist() == [1, 2, 1]


@pytest.mark.parametrize(
    ("dtype", "beside", "tolerated", "refused"),
    [
        (torch.float64, None, 1e-12, 1e-7),
        (torch.float32, None, 1e-5, 1e-3),
        (torch.float32, torch.bfloat16, 1e-2, 0.2),
        (torch.float16, None, 2e-3, 0.05),
        (torch.bfloat16, None, 1e-2, 0.2),
        (torch.float8_e4m3fn, None, 0.1, 1),
        (torch.int64, torch.bfloat16, 0, 0.01),
    ],
    ids=str,
)
def test_the_tolerance_follows_the_dtype_and_ignores_what_was_never_written(dtype, beside, tolerated, refused):
    def written(error):
        return torch.tensor([100 * (1 + error), 100 * error, 400], dtype=torch.float64).to(dtype)

    before = torch.tensor([7, 7, 400]).to(dtype)
    copy, coarsest = (
        copies.TensorCopy("out", before),
        copies.tolerance_for([torch.ones(1, dtype=beside or dtype)], set()),
    )
    assert not copy.difference(written(tolerated), written(0), coarsest)
    assert copy.difference(written(refused), written(0), coarsest)
