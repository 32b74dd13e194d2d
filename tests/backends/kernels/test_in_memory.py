"""A kernel in memory serves a launch only while what its front end read is the same, on both launch paths."""

import dataclasses
import enum
import gc
import os
import sys
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl

import knobs
from knobs.backends.kernels import front_end
from knobs.backends.kernels.in_memory import Kernels
from tests.backends.launch.support import shortened

pytestmark = [pytest.mark.contract, pytest.mark.filterwarnings("error::knobs.KnobWarning")]

folded = getattr(triton, "constexpr_function", None) or tl.constexpr_function
settings = types.ModuleType("settings")


@pytest.fixture(autouse=True)
def on_cpu(launch_path, tmp_path_factory):
    knobs.cache.dir = tmp_path_factory.getbasetemp() / "in-memory"
    knobs.runtime.backend = "cpu"
    knobs.install()


@pytest.fixture
def front_ends(monkeypatch):
    """The name of the kernel at each run of the front end by knobs."""
    runs, stock = [], front_end.run
    monkeypatch.setattr(front_end, "run", lambda src, *more: runs.append(src.name) or stock(src, *more))
    return runs


def result(kernel, *arguments):
    """What the kernel stores, at a launch that may compile and at those that follow."""
    out = torch.zeros(3)
    for place in range(3):
        kernel[(1,)](one := torch.zeros(1), *arguments)
        out[place] = one
    assert len(set(out.tolist())) == 1
    return out[0].item()


class Options:
    def __init__(self, rows):
        self.rows, self.inner = rows, types.SimpleNamespace(rows=rows)

    def __repr__(self):
        return "options"

    twice = property(lambda self: 2 * self.rows)


@triton.jit
def rows_of(OPTIONS: tl.constexpr):
    return tl.full((), OPTIONS.inner.rows, tl.int32)


@folded
def from_the_table():
    return settings.table["rows"]


def test_an_attribute_of_a_module_or_of_its_objects(compile_counter):
    @triton.jit
    def kernel(x):
        tl.store(x, settings.rows + 10 * settings.options.inner.rows + 100 * from_the_table())

    settings.rows, settings.options, settings.table = 1, Options(1), {"rows": 1}
    first = (result(kernel), kernel[(1,)](torch.zeros(1)))
    settings.rows = 2
    assert result(kernel) == 112
    settings.options.inner.rows = 2
    assert result(kernel) == 122
    settings.table["rows"] = 2
    assert result(kernel) == 222
    before = compile_counter.count
    settings.rows, settings.options, settings.table = 1, Options(1), {"rows": 1}
    assert (result(kernel), kernel[(1,)](torch.zeros(1))) == first and first[0] == 111
    settings.options.inner.rows = 2
    assert result(kernel) == 121 and compile_counter.count <= before + 1


def test_an_attribute_of_a_constant_object_also_of_another_with_the_same_text():
    @triton.jit
    def kernel(x, OPTIONS: tl.constexpr):
        tl.store(x, OPTIONS.twice + 10 * rows_of(OPTIONS))

    options = Options(1)
    assert result(kernel, options) == 12
    options.rows = 2
    assert result(kernel, options) == 14
    options.inner.rows = 2
    assert result(kernel, options) == 24
    assert [result(kernel, Options(rows)) for rows in (3, 1, 3)] == [36, 12, 36]


def test_each_threads_own_state():
    @triton.jit
    def kernel(x):
        tl.store(x, settings.thread.rows)

    def launch(rows):
        settings.thread.rows = rows
        seen.append(result(kernel))

    settings.thread, seen = threading.local(), []
    launch(1)
    (other := threading.Thread(target=launch, args=(2,))).start()
    other.join()
    assert [*seen, result(kernel)] == [1, 2, 1]


def test_a_helper_that_is_defined_again():
    def define(value):
        @triton.jit
        def helper():
            return VALUE

        VALUE = tl.constexpr(value)
        return helper

    @triton.jit
    def kernel(x):
        tl.store(x, helper())

    for value in (1, 2, 1):
        helper = define(value)
        assert result(kernel) == value


SCALE = tl.constexpr(2)


def test_a_changed_constexpr_global_raises_as_in_stock_and_poisons_nothing(monkeypatch):
    def fresh():
        @triton.jit
        def kernel(x):
            tl.store(x, SCALE)

        return kernel

    kernel = fresh()
    assert result(kernel) == 2
    with monkeypatch.context() as patched, pytest.raises(RuntimeError, match="SCALE has changed"):
        patched.setattr(sys.modules[__name__], "SCALE", tl.constexpr(3))
        result(kernel)
    assert result(kernel) == result(fresh()) == 2


class Level(enum.IntEnum):
    ONE = 1


@dataclasses.dataclass(frozen=True)
class Frozen:
    value: float


@folded
def number_for(value):
    return sum(map(ord, repr(getattr(value, "value", value)) + type(value).__name__))


@pytest.mark.parametrize(
    "values",
    [(100, 100.0), (0.0, -0.0), (1, True, Level.ONE), (Frozen(100), Frozen(100.0)), ("1", 1), ("inf", float("inf"))],
    ids=repr,
)
def test_constants_that_are_equal_or_look_alike_are_different_kernels(values):
    @triton.jit
    def kernel(x, VALUE: tl.constexpr):
        tl.store(x, number_for(VALUE))

    for value in (*values, *values):
        assert result(kernel, value) == sum(map(ord, repr(getattr(value, "value", value)) + type(value).__name__))


def test_what_a_function_fetches_is_fetched_once_for_a_variant(front_ends):
    settings.calls = 0

    @folded
    def fetched():
        settings.calls += 1
        return settings.calls

    @triton.jit
    def kernel(x, VARIANT: tl.constexpr):
        tl.store(x, fetched())

    assert [result(kernel, variant) for variant in (0, 1, 0, 1)] == [1, 2, 1, 2]
    assert settings.calls == len(front_ends) == 2


def test_an_equal_value_or_one_that_is_not_read_costs_no_front_end(front_ends):
    @triton.jit
    def kernel(x, OPTIONS: tl.constexpr):
        tl.store(x, settings.options.twice * settings.scale + OPTIONS.rows)

    for step in range(3):
        settings.options, settings.scale, settings.step = Options(2), int("1000"), step
        assert result(kernel, Options(1)) == 4001
    assert len(front_ends) == 1


def test_a_variable_counts_from_its_write(monkeypatch):
    @triton.jit
    def kernel(x):
        tl.store(x, 1.0)

    plain = kernel[(1,)](x := torch.zeros(1))
    monkeypatch.setenv("KNOBS_CPU_FAST_MATH", "1")
    assert kernel[(1,)](x).metadata.fast_math
    del os.environ["KNOBS_CPU_FAST_MATH"]
    assert kernel[(1,)](x) is plain


def test_a_kernel_that_reads_nothing_has_no_guards_and_one_that_does_keeps_the_short_path(launch_path):
    @triton.jit
    def plain(x):
        tl.store(x, tl.sum(tl.zeros([2], tl.float32)))

    @triton.jit
    def reading(x):
        tl.store(x, settings.rows)

    settings.rows = 1
    result(plain), result(reading)
    assert [type(each.device_caches["cpu"][0]) is Kernels for each in (plain, reading)] == [True, False]
    if launch_path == "short path":
        shortened(lambda: reading[(1,)](torch.zeros(1)))


def test_no_tensor_of_a_launch_is_held():
    @triton.jit
    def kernel(x, OPTIONS: tl.constexpr):
        tl.store(x, OPTIONS.rows)

    for _ in range(3):
        kernel[(1,)](x := torch.zeros(1), Options(1))
    held = weakref.ref(x)
    del x
    gc.collect()
    assert held() is None


def test_a_counter_that_only_a_branch_not_taken_names_soon_costs_nothing(compile_counter, front_ends):
    @triton.jit
    def kernel(x, TRACE: tl.constexpr):
        if TRACE:
            tl.store(x, settings.step)
        else:
            tl.store(x, settings.rows)

    settings.rows = 2
    for settings.step in range(8):
        assert result(kernel, False) == 2
    assert compile_counter.count <= 2 and len(front_ends) <= 2
    settings.rows = 3
    assert (result(kernel, False), result(kernel, True)) == (3, 7)


def test_a_front_end_that_keeps_running_in_vain_is_told_of():
    @folded
    def option(name):
        return settings.table[name]

    @triton.jit
    def kernel(x):
        tl.store(x, option("rows"))

    settings.table = {"rows": 2}
    with pytest.warns(knobs.KnobWarning, match="50 times and come out the same"):
        for settings.table["step"] in range(52):
            kernel[(1,)](torch.zeros(1))


def test_a_value_that_an_operator_of_a_constant_object_reads():
    class Scale:
        def __mul__(self, other):
            return settings.rows * other

    @triton.jit
    def kernel(x, SCALE: tl.constexpr):
        tl.store(x, SCALE * 2)

    scale = Scale()
    assert [result(kernel, scale) for settings.rows in (2, 3)] == [4, 6]


def test_a_helper_behind_an_object_is_keyed_with_its_globals():
    def made_with(factor):
        FACTOR = tl.constexpr(factor)

        @triton.jit
        def helper():
            return FACTOR

        @triton.jit
        def kernel(x):
            tl.store(x, settings.helpers.helper())

        settings.helpers = types.SimpleNamespace(helper=helper)
        return kernel

    assert [result(made_with(factor)) for factor in (2, 3)] == [2, 3]


@pytest.mark.triton39
def test_a_change_within_an_asynchronous_compile_mode():
    @triton.jit
    def kernel(x):
        tl.store(x, settings.rows)

    with ThreadPoolExecutor(1) as pool, triton.AsyncCompileMode(pool):
        assert [result(kernel) for settings.rows in (2, 3)] == [2, 3]
    assert [result(kernel) for settings.rows in (3, 4, 2)] == [3, 4, 2]


def test_a_text_in_a_tuple_that_is_not_read_is_stored_nowhere(tmp_path):
    @triton.jit
    def kernel(x, pair, CONSTANTS: tl.constexpr):
        tl.store(x, pair[0] + CONSTANTS[0])

    with knobs.cache.scope(dir=tmp_path / "stored", record=tmp_path / "record.jsonl"):
        assert result(kernel, (2, tl.constexpr("sesame")), (4, "sesame")) == 6
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and b"sesame" in file.read_bytes()]


def test_a_candidates_hook_runs_before_its_front_end():
    configs = [
        triton.Config({"ROWS": rows}, pre_hook=lambda named: setattr(settings, "hooked", named["ROWS"]))
        for rows in (2, 4, 8)
    ]

    @triton.autotune(configs, [], do_bench=lambda launch, **_: launch() or [1.0] * 3)
    @triton.jit
    def kernel(x, ROWS: tl.constexpr):
        tl.static_assert(settings.hooked == ROWS)
        tl.store(x, 1)

    vars(settings).pop("hooked", None)
    assert result(kernel) == 1 and list(kernel.configs_timings.values()) == [[1.0] * 3] * 3
