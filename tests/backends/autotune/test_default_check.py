"""The check when nobody has asked for it: it tells of a finding, and of nothing else."""

import pytest
import torch
import triton
import triton.language as tl

import knobs
from tests import process_state
from tests.backends.autotune.test_checking import Faulty


@triton.jit
def sums_of_blocks(source, partial, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(partial + tl.program_id(0), tl.sum(tl.load(source + at, at < count, 0)))


@triton.jit
def sums_in_turns(source, partial, count, BLOCK: tl.constexpr):
    total = 0.0
    for start in range(tl.program_id(0) * BLOCK, count, tl.num_programs(0) * BLOCK):
        at = start + tl.arange(0, BLOCK)
        total += tl.sum(tl.load(source + at, at < count, 0))
    tl.store(partial + tl.program_id(0), total)


@triton.jit
def tells_its_block(source, partial, count, BLOCK: tl.constexpr):
    tl.store(source, tl.load(source) + 1)
    tl.store(partial, BLOCK)


def fastest_last():
    timed = []
    return lambda launch, quantiles: (launch(), timed.append(1), [1 / len(timed)] * 3)[-1]


def test_a_wrong_candidate_cannot_win():
    with pytest.warns(knobs.KnobWarning, match="found wrong results from 1 of the candidates"):
        assert Faulty(0.5, 0.0, 0.0)() == (1, 0)


def test_a_wrong_number_of_warps_among_several_blocks_cannot_win():
    @triton.jit
    def kernel(out, BLOCK: tl.constexpr):
        tl.store(out + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), 1)

    configs = [triton.Config({"BLOCK": block}, num_warps=warps) for block in (8, 16) for warps in (2, 4)]
    configs[-1].pre_hook = lambda arguments: arguments["out"][-1].fill_(9)
    tuned = triton.autotune(configs, [], do_bench=fastest_last())(kernel)
    with pytest.warns(knobs.KnobWarning, match="BLOCK=16, num_warps=4.*off by up to 9"):
        tuned[lambda meta: (32 // meta["BLOCK"],)](torch.zeros(33))
    assert tuned.best_config is configs[2]


def test_false_turns_it_off():
    with knobs.autotuning.scope(check=False):
        assert Faulty(0.5, 0.0, 0.0)() == (0, 0.5)


def test_neither_a_stored_result_nor_a_guess_is_checked(caching):
    with knobs.autotuning.scope(check=False):
        Faulty(0.5, 0.0, 0.0)()
    process_state.forget_tuning()
    assert Faulty(0.5, 0.0, 0.0)() == (0, 0.5)
    with knobs.autotuning.scope(on_miss="first"):
        assert Faulty(0.25, 0.0, 0.0)() == (0, 0.25)


def test_where_it_cannot_judge_it_only_logs(caplog):
    with caplog.at_level("INFO", "knobs"):
        assert Faulty(0.5, 0.0)() == (0, 0.5)
    assert "no majority on total" in caplog.text


@pytest.mark.parametrize(
    ("function", "grid"),
    [(sums_of_blocks, lambda meta: (triton.cdiv(100, meta["BLOCK"]),)), (sums_in_turns, (2,)), (tells_its_block, (1,))],
    ids=["a slot for each block", "fixed slots", "beside an output that agrees"],
)
@pytest.mark.parametrize("shapes", [((64, 1), (64, 2), (64, 4), (16, 4)), ((128, 4), (256, 4), (512, 4), (16, 4))])
def test_scratch_space_that_depends_on_the_candidate_is_no_finding(function, grid, shapes):
    configs = [triton.Config({"BLOCK": block}, num_warps=warps) for block, warps in shapes]
    kernel = triton.autotune(configs, [], do_bench=fastest_last())(function)
    kernel[grid](torch.arange(1.0, 101.0), torch.zeros(8), 100)
    assert kernel.best_config is configs[-1]


@pytest.mark.parametrize("fault", ["drops the tail", "swaps two"])
def test_a_block_size_that_is_wrong_is_not_taken_for_scratch_space(fault):
    @triton.jit
    def kernel(source, out, SWAPS: tl.constexpr, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + (at ^ 1 if SWAPS and BLOCK == 64 else at), tl.load(source + at))

    source, configs = torch.randn(128), [triton.Config({"BLOCK": block}) for block in (8, 16, 32, 64)]
    tuned, count = triton.autotune(configs, [], do_bench=fastest_last())(kernel), 96 if "tail" in fault else 128
    with pytest.warns(knobs.KnobWarning, match="BLOCK=64"):
        tuned[lambda meta: (count // meta["BLOCK"],)](source, out := torch.zeros(128), "swaps" in fault)
    assert out[:count].equal(source[:count])


def test_a_tail_that_is_left_out_against_one_other_block_size():
    @triton.jit
    def fill(out, BLOCK: tl.constexpr):
        tl.store(out + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), 1)

    configs = [triton.Config({"BLOCK": block}, num_warps=warps) for block, warps in ((64, 1), (64, 2), (256, 4))]
    with pytest.warns(knobs.KnobWarning, match="BLOCK=256"):
        triton.autotune(configs, [], do_bench=fastest_last())(fill)[lambda meta: (320 // meta["BLOCK"],)](
            torch.zeros(320)
        )


def test_a_result_that_cancels_out_and_a_tie_are_no_findings():
    @triton.jit
    def kernel(source, mean, best, BLOCK: tl.constexpr):
        total = tl.zeros((BLOCK,), tl.float32)
        for start in range(0, 256, BLOCK):
            total += tl.load(source + start + tl.arange(0, BLOCK))
        tl.store(mean, tl.sum(total) / 256)
        tl.store(best, 1 + (BLOCK == 8))

    configs = [triton.Config({"BLOCK": block}, num_warps=warps) for block, warps in ((64, 1), (64, 2), (8, 4))]
    tuned, source = triton.autotune(configs, [], do_bench=fastest_last())(kernel), torch.randn(256)
    tuned[(1,)](source - source.mean(), torch.ones(1), torch.zeros(1, dtype=torch.int32))
    assert tuned.best_config is configs[-1]
