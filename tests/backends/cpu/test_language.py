"""Each part of the language, against torch or a value worked out by hand."""

import math

import pytest
import torch
import triton
import triton.language as tl
from torch.testing import assert_close
from triton.language.extra import libdevice
from triton.tools.tensor_descriptor import TensorDescriptor

import knobs
from knobs.backends import cpu
from knobs.namespaces import release


@pytest.mark.contract
def test_every_program_of_a_3d_grid_runs_once():
    @triton.jit
    def count(out):
        number = (tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)) * tl.num_programs(0) + tl.program_id(0)
        tl.atomic_add(out + number, number + 1)

    for grid in ((7, 5, 3), (1, 1, 901), (31, 29, 23), (4, 0, 2)):
        out = torch.zeros(math.prod(grid) + 1, dtype=torch.int32)
        count[grid](out)
        assert out.tolist() == [*range(1, math.prod(grid) + 1), 0]


@triton.jit(noinline=True)
def collatz(n):
    steps = 0
    while n != 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        steps += 1
    return steps, n


@triton.jit
def signed_tile(tile, n):
    if n % 3 == 0:
        return -tile
    return tile


@pytest.mark.contract
def test_helpers_loops_and_early_returns():
    @triton.jit
    def kernel(out):
        n = tl.program_id(0)
        if n == 0:
            return
        steps, one = collatz(n)
        total = tl.zeros((8,), tl.int32)
        for i in range(n, 0, -2):
            total += signed_tile(tl.arange(0, 8) * i, i)
        tl.store(out + n * 8 + tl.arange(0, 8), total + steps * one + collatz(n + 1)[0] * 1000)

    out = torch.zeros(8, 8, dtype=torch.int32)
    kernel[(8,)](out)
    steps = [0, 0, 1, 7, 2, 5, 8, 16, 3]
    totals = [sum(-i if i % 3 == 0 else i for i in range(n, 0, -2)) for n in range(8)]
    assert out.tolist() == [[totals[n] * i + steps[n] + steps[n + 1] * 1000 for i in range(8)] for n in range(8)]


def test_a_loop_may_end_at_the_largest_integer():
    @triton.jit
    def kernel(out, stop):
        turns = 0
        for _ in range(stop - 5, stop, 4):
            turns += 1
        tl.store(out, turns)

    out = torch.zeros(1, dtype=torch.int32)
    for stop in (2**31 - 1, 2**63 - 1):
        kernel[(1,)](out, stop)
        assert out.item() == 2


if release.version() < (3, 9):

    @pytest.mark.contract
    def test_block_pointers():
        @triton.jit
        def kernel(x, out, rows, columns):
            source = tl.make_block_ptr(x, (rows, columns), (columns, 1), (0, 0), (8, 16), (1, 0))
            target = tl.make_block_ptr(out, (rows, columns), (1, rows), (0, 0), (8, 16), (0, 1))
            for _ in range(0, columns, 16):
                tile = tl.load(source, boundary_check=(0, 1), padding_option="zero")
                tl.store(target, tile + tl.sum(tile, 0)[None, :], boundary_check=(0, 1))
                source, target = tl.advance(source, (0, 16)), tl.advance(target, (0, 16))

        x, out = torch.randn(7, 37), torch.zeros(37, 7)
        kernel[(1,)](x, out, 7, 37)
        assert_close(out.T, x + x.sum(0))


@pytest.mark.contract
def test_tensor_descriptors_from_the_host_and_the_kernel():
    @triton.jit
    def kernel(source, out, rows, columns):
        target = tl.make_tensor_descriptor(out, [rows, columns], [columns, 1], [8, 16])
        at = [tl.program_id(0) * 8, tl.program_id(1) * 16]
        tile = source.load(at)
        target.store(at, tile + tl.sum(tile, 0)[None, :])

    x, out = torch.randn(7, 36), torch.zeros(8, 36)
    kernel[(1, 3)](TensorDescriptor.from_tensor(x, [8, 16]), out, 7, 36)
    assert_close(out[:7], x + x.sum(0))
    assert not out[7].any()


@pytest.mark.contract
def test_kinds_of_argument():
    @triton.jit
    def kernel(out, nothing, one, flag, big, huge, real, double: tl.float64, nested, UNUSED: tl.constexpr):
        values = (one, flag, big, huge, real, double, tl.load(nested[0]), nested[1][0], nested[1][1])
        for slot in tl.static_range(9):
            tl.store(out + slot, values[slot])

    out = torch.zeros(9, dtype=torch.float64)
    kernel[(1,)](out, None, 1, True, -(2**40), 2**63 + 2048, 0.5, 0.1, (torch.tensor([3]), (1, -2.5)), "text")
    assert out.tolist()[:5] + out.tolist()[6:] == [1, 1, -(2**40), 2**63 + 2048, 0.5, 3, 1, -2.5]
    assert out[5].item() == 0.1


@pytest.mark.contract
def test_rearranging_three_axes():
    @triton.jit
    def kernel(x, out):
        at = tl.arange(0, 64)
        cube = tl.reshape(tl.load(x + at), (2, 4, 8))
        tl.store(out + at, tl.ravel(tl.permute(cube, (2, 0, 1))))
        tl.store(out + 64 + at, tl.ravel(cube - tl.sum(cube, 1, keep_dims=True) + tl.max(cube, 0)[None, :, :]))
        tl.store(out + 128 + at, tl.ravel(tl.cumsum(cube, 1, reverse=True)))
        tl.store(out + 192 + at, tl.ravel(tl.gather(cube, (cube.to(tl.int32) * 3) & 7, 2)))
        tl.store(out + 256 + tl.arange(0, 32), tl.ravel(tl.dot(cube, tl.permute(cube, (0, 2, 1)))))

    x, out = torch.randperm(64).float().view(2, 4, 8), torch.zeros(288)
    kernel[(1,)](x, out)
    expected = [x.permute(2, 0, 1), x - x.sum(1, True) + x.amax(0), x.flip(1).cumsum(1).flip(1)]
    expected += [x.gather(2, x.long() * 3 & 7), x @ x.mT]
    assert torch.equal(out, torch.cat([tensor.flatten() for tensor in expected]))


@pytest.mark.filterwarnings("ignore:tl.cat")
def test_sort_histogram_and_cat():
    @triton.jit
    def kernel(x, out):
        at = tl.arange(0, 16)
        values = tl.load(x + at)
        tl.store(out + at, tl.sort(values, descending=True))
        tl.store(out + 16 + at, tl.flip(values, 0))
        tl.store(out + 32 + tl.arange(0, 8), tl.histogram(values, 8, mask=at != 3))
        tl.store(out + 40 + tl.arange(0, 32), tl.cat(values, at, can_reorder=True))

    x, out = torch.randint(8, (16,), dtype=torch.int32), torch.zeros(72, dtype=torch.int32)
    kernel[(1,)](x, out)
    counts = torch.bincount(x[torch.arange(16) != 3], minlength=8)
    assert out[:40].tolist() == torch.cat([x.sort(descending=True).values, x.flip(0), counts]).tolist()
    assert sorted(out[40:].tolist()) == sorted([*x.tolist(), *range(16)])


@triton.jit
def merge_moments(count_a, mean_a, spread_a, count_b, mean_b, spread_b):
    count, gap = count_a + count_b, mean_b - mean_a
    return count, mean_a + gap * count_b / count, spread_a + spread_b + gap * gap * count_a * count_b / count


@triton.jit
def compose(scale_a, shift_a, scale_b, shift_b):
    return scale_a * scale_b, shift_a * scale_b + shift_b


@triton.jit
def larger_in_size(a, b):
    if tl.abs(a) > tl.abs(b):
        return a
    return b


@pytest.mark.contract
@pytest.mark.parametrize("axis", [0, 1])
def test_custom_combiners(axis):
    @triton.jit
    def kernel(x, out, scanned, AXIS: tl.constexpr):
        line = tl.arange(0, 64)
        at = line[:, None] * 64 + line[None, :]
        values = tl.load(x + at)
        count, _, spread = tl.reduce((values * 0 + 1, values, values * 0), AXIS, merge_moments)
        tl.store(out + line, spread / count)
        tl.store(out + 64 + line, tl.argmin(tl.floor(values), AXIS))
        tl.store(out + 128 + line, tl.reduce(values, AXIS, larger_in_size))
        tl.store(scanned + at, tl.associative_scan((tl.sigmoid(values), values), AXIS, compose)[1])

    (x, scanned), out = torch.randn(2, 64, 64), torch.zeros(3, 64)
    kernel[(1,)](x, out, scanned, axis)
    largest = x.gather(axis, x.abs().argmax(axis, True)).flatten()
    assert_close(out, torch.stack([x.var(axis, correction=0), x.floor().argmin(axis), largest]))
    state = 0
    for given, found in zip(x.unbind(axis), scanned.unbind(axis), strict=True):
        state = state * given.sigmoid() + given
        assert_close(found, state)


def test_a_long_sum_in_bfloat16_does_not_stall():
    @triton.jit
    def kernel(x, out):
        values = tl.load(x + tl.arange(0, 1024)[:, None] * 2 + tl.arange(0, 2)[None, :])
        tl.store(out + tl.arange(0, 2), tl.sum(values, 0))

    out = torch.zeros(2)
    kernel[(1,)](torch.ones(2048, dtype=torch.bfloat16), out)
    assert out.tolist() == [1024, 1024]


@pytest.mark.contract
def test_atomics_from_many_threads():
    @triton.jit
    def kernel(wholes, reals, halves, tickets, lock):
        me = tl.program_id(0)
        tl.store(tickets + me, tl.atomic_add(wholes, 1))
        tl.atomic_max(wholes + 1, me - 7)
        tl.atomic_min(wholes + 2, 7 - me)
        tl.atomic_xor(wholes + 3, me)
        tl.atomic_or(wholes + 4, 1 << (me % 20))
        tl.atomic_and(wholes + 5, ~(1 << (me % 20)))
        tl.atomic_add(reals + tl.arange(0, 8) % 2, 0.25, mask=tl.arange(0, 8) < 3)
        tl.atomic_min(reals + 2, 5.5 - me)
        tl.atomic_add(halves, 1.0, mask=me < 1000)
        while tl.atomic_cas(lock, 0, 1) == 1:
            pass
        tl.store(wholes + 6, tl.load(wholes + 6) + 1)
        tl.atomic_xchg(lock, 0)

    count = 40_001
    wholes, reals, halves = torch.tensor([0, 0, 0, 0, 0, -1, 0]).int(), torch.zeros(3), torch.zeros(1).half()
    tickets = torch.zeros(count).int()
    kernel[(count,)](wholes, reals, halves, tickets, torch.zeros(1).int())
    assert wholes.tolist() == [count, count - 8, 8 - count, count - 1, 2**20 - 1, -(2**20), count]
    assert (reals.tolist(), halves.item()) == ([count / 2, count / 4, 6.5 - count], 1000)
    assert sorted(tickets.tolist()) == list(range(count))


@pytest.mark.triton39
def test_atomic_loads_stores_and_polls():
    @triton.jit
    def kernel(flags, totals):
        me = tl.program_id(0)
        tl.atomic_poll(flags + me, 1)
        tl.atomic_store(totals + me + 1, tl.atomic_load(totals + me) + me)
        tl.atomic_store(flags + me + 1, 1)

    flags, totals = (torch.arange(301) == 0).int(), torch.zeros(301)
    kernel[(300,)](flags, totals)
    assert torch.equal(totals[1:], torch.arange(300.0).cumsum(0))


@triton.jit
def halve_or_add(a, b):
    if a % 2 == 0:
        return a // 2
    return a + b


@triton.jit
def pairwise(a0, a1, b0, b1):
    return a0 - b0, a1 - b1, a0 * b0, a1 * b1


def test_map_elementwise():
    @triton.jit
    def kernel(out):
        at = tl.arange(0, 8)
        difference, product = tl.map_elementwise(pairwise, at * 3, at + 1, pack=2)
        tl.store(out + at, tl.map_elementwise(halve_or_add, product + at, difference))

    out = torch.zeros(8, dtype=torch.int32)
    kernel[(1,)](out)
    assert out.tolist() == [n // 2 if (n := 3 * i * (i + 1) + i) % 2 == 0 else n + 2 * i - 1 for i in range(8)]


def test_column_major_tiles():
    @triton.jit
    def kernel(x, out, rows, columns):
        row, column = tl.arange(0, 16)[:, None], tl.arange(0, 32)[None, :]
        at, inside = row + column * rows, (row < rows) & (column < columns)
        tile = tl.load(x + at, mask=inside, other=row.to(x.dtype.element_ty))
        tl.store(out + at, tile + tl.max(tile, 1)[:, None].to(tile.dtype), mask=inside)

    for dtype in (torch.int8, torch.float16, torch.float64):
        x, out = torch.randint(-30, 9, (2, 27, 13)).to(dtype)
        kernel[(1,)](x, out, 13, 27)
        assert torch.equal(out, x + x.amax(0).maximum(torch.arange(13).to(dtype)))


def test_random_numbers_are_philox():
    @triton.jit
    def kernel(words, normal):
        tl.store(words, tl.randint(0, tl.program_id(0)))
        tl.store(normal + tl.arange(0, 8192), tl.randn(5, tl.arange(0, 8192)))

    words, normal = torch.zeros(1, dtype=torch.int64), torch.zeros(8192)
    kernel[(1,)](words, normal)
    assert words.item() % 2**32 == 0x6627E8D5  # Philox 4x32-10 of a zero key and counter.
    assert (normal.mean().item(), normal.std().item()) == pytest.approx((0, 1), abs=0.05)


def test_masked_lanes_may_divide_by_zero():
    @triton.jit
    def kernel(x, y, out):
        at = tl.arange(0, 8)
        a, b = tl.load(x + at, mask=at < 3, other=0), tl.load(y + at, mask=at < 3, other=0)
        tl.store(out + at, a // b + a % b, mask=at < 3)

    x, y, out = torch.tensor([[-7, 7, -(2**31)], [2, -2, -1], [0, 0, 0]], dtype=torch.int32)
    kernel[(1,)](x, y, out)
    assert out.tolist() == [-4, -2, -(2**31)]


def test_offsets_that_wrap_are_followed():
    @triton.jit
    def kernel(x, out, start):
        at = tl.arange(0, 16)
        tl.store(out + at, tl.load(x + at, mask=start + at > 0, other=-1))

    out = torch.zeros(16, dtype=torch.int64)
    kernel[(1,)](torch.arange(16), out, 2**31 - 5)
    assert out.tolist() == [0, 1, 2, 3, 4] + [-1] * 11


def test_a_store_does_not_change_what_was_loaded():
    @triton.jit
    def kernel(x, alias):
        rows, columns = tl.arange(0, 16)[:, None], tl.arange(0, 16)[None, :]
        tl.store(alias + 1 + rows * 16 + columns, tl.trans(tl.load(x + rows * 16 + columns)))

    x = torch.arange(257.0)
    kernel[(1,)](x, x)
    assert torch.equal(x[1:], torch.arange(256.0).view(16, 16).T.flatten())


def test_an_accumulator_that_is_read_after_its_product():
    @triton.jit
    def kernel(x, out, turns):
        at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
        a = tl.load(x + at)
        first, second, third, seen = a, a, a, a
        for _ in range(turns):
            before = first
            first = tl.dot(a, a, first)
            seen += before
            second = tl.dot(a, a, tl.trans(second))
            third = tl.dot(third, a, third)
        tl.store(out + at, first + 2 * second + 3 * third + 5 * seen)

    a, out = torch.randint(-2, 3, (2, 16, 16)).float()
    kernel[(1,)](a, out, 2)
    square = a @ a
    third = a + 2 * square + square @ a
    assert torch.equal(out, a + 2 * square + 2 * (square + square.T + a) + 3 * third + 5 * (3 * a + square))


def test_booleans_and_tables_of_pointers():
    @triton.jit
    def kernel(table, flags, out):
        at = tl.arange(0, 8)
        chosen = tl.load(flags + at)
        source = tl.load(table).to(tl.pointer_type(tl.float32))
        tl.store(out + at, tl.load(source + at, mask=chosen, other=-1.0) + chosen.to(tl.float32))
        tl.store(flags + at, ~chosen ^ (at == 0))

    x, flags, out = torch.arange(8.0), torch.arange(8) % 3 == 0, torch.zeros(8)
    kernel[(1,)](torch.tensor([x.data_ptr()]), flags, out)
    assert out.tolist() == [1, -1, -1, 4, -1, -1, 7, -1]
    assert flags.tolist() == [True, True, True, False, True, True, False, True]


def test_a_long_chain_of_operations():
    @triton.jit
    def kernel(x):
        values = tl.load(x + tl.arange(0, 8))
        for _ in tl.static_range(400):
            values = 1.5 - values
        tl.store(x + tl.arange(0, 8), values + 1)

    x = torch.arange(8.0)
    kernel[(1,)](x)
    assert torch.equal(x, torch.arange(1.0, 9))


@pytest.mark.contract
def test_device_print(capfd):
    @triton.jit
    def kernel(x):
        values = tl.load(x + tl.arange(0, 2))
        tl.device_print('%s %n "); /* ??/', values)
        tl.device_print("both", values.to(tl.int8), values.to(tl.int8).to(tl.uint8))
        tl.device_print("bits", tl.load(x), hex=True)
        tl.device_print("alone")

    kernel[(1,)](torch.tensor([1.5, -2]))
    assert [line.removeprefix("pid (0, 0, 0) ") for line in capfd.readouterr().out.splitlines()] == [
        'idx (0) %s %n "); /* ??/: 1.500000',
        'idx (1) %s %n "); /* ??/: -2.000000',
        "idx (0) both: (operand 0) 1",
        "idx (1) both: (operand 0) -2",
        "idx (0) both: (operand 1) 1",
        "idx (1) both: (operand 1) 254",
        "idx () bits: 0x3fc00000",
        "alone",
    ]


@pytest.mark.contract
@pytest.mark.slow
def test_device_assert():
    @triton.jit
    def kernel(x):
        tl.device_assert(tl.load(x + tl.program_id(0) * 4 + tl.arange(0, 4)) < 30, 'too "large"')

    x = torch.arange(32)
    kernel[(8,)](x)  # As on a GPU, assertions are compiled in only for debugging.
    with knobs.runtime.scope(debug=True):
        kernel[(7,)](x)
        with pytest.raises(
            cpu.KernelAssertionError, match=r'program \(7, 0, 0\).*too "large".*test_language.py:\d+\n.*< 30'
        ):
            kernel[(8,)](x)


def test_a_failure_ends_programs_that_wait_for_it():
    @triton.jit(debug=True)
    def kernel(lock):
        while tl.atomic_cas(lock, 0, 1) == 1:
            pass
        tl.device_assert(tl.program_id(0) != 20_000, "holds the lock")
        tl.atomic_xchg(lock, 0)

    with pytest.raises(cpu.KernelAssertionError, match="holds the lock"):
        kernel[(40_000,)](torch.zeros(1, dtype=torch.int32))


@triton.jit
def with_assembly(x):
    return tl.inline_asm_elementwise("mov.b32 $0, %laneid;", "=r,r", [x], tl.float32, True, 1)


@triton.jit
def with_directed_rounding(x):
    return libdevice.add_ru(x, x)


@pytest.mark.contract
@pytest.mark.parametrize(
    ("helper", "named"), [(with_assembly, "tt.elementwise_inline_asm"), (with_directed_rounding, "__nv_fadd_ru")]
)
def test_what_is_unsupported_is_named_with_its_line(helper, named):
    @triton.jit
    def kernel(x, helper: tl.constexpr):
        tl.store(x + tl.arange(0, 8), helper(tl.load(x + tl.arange(0, 8))))

    line = helper.fn.__code__.co_firstlineno + 2
    with pytest.raises(cpu.UnsupportedError, match=rf"{named}.*test_language.py:{line}\n +return "):
        kernel[(1,)](torch.zeros(8), helper)
