"""What raises when a kernel reaches outside its tensors, and what must run all the same."""

import array
import ctypes
import importlib.util
import random

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import knobs
from knobs.backends import cpu
from knobs.namespaces import release
from tests.backends.cpu import kernels


@triton.jit(do_not_specialize=["first", "step", "count"], do_not_specialize_on_alignment=["out", "other"])
def fill(out, other, first: tl.int64, step: tl.int64, count, BLOCK: tl.constexpr = 16):
    """With a BLOCK of 4, each element is stored by itself, and with 16 they are stored as a run."""
    at = tl.arange(0, BLOCK)
    tl.store(out + first + at * step, 1.0, mask=at < count)


class Address:
    """Tells where its memory starts, and nothing else."""

    dtype = tl.float32

    def __init__(self, tensor):
        self.data_ptr = tensor.data_ptr


def outside(words):
    return pytest.raises(cpu.OutOfBoundsError, match=words)


def changed(memory):
    return memory.nonzero().flatten().tolist()


@pytest.mark.contract
def test_a_store_outside_raises_and_names_the_kernel_the_line_and_the_argument():
    memory = torch.zeros(100)
    x, out = torch.ones(40), memory[30:50]
    kernels.copy[(3,)](x, out, 20, BLOCK=16)  # Lanes that are masked off may point anywhere.
    line = kernels.copy.fn.__code__.co_firstlineno + 3
    place = rf"store at element 20 of target, which spans 20, in .*kernels.py:{line}\n +tl.store"
    with outside(rf"^copy, program \(1, 0, 0\).*{place}.*\n.*cpu.check_bounds = false"):
        kernels.copy[(3,)](x, out, 21, BLOCK=16)
    assert changed(memory) == list(range(30, 50))


def test_the_knob_and_the_launch_option_choose_what_is_checked():
    memory = torch.ones(40)

    def refused(**option):
        found = []
        for access, x, out in (("load", memory[:5], torch.zeros(6)), ("store", torch.ones(6), memory[:5])):
            try:
                kernels.copy[(1,)](x, out, 6, BLOCK=16, **option)
            except IndexError as error:
                assert f"{access} at element 5" in str(error)
                found.append(access)
            else:
                assert out.all()
        return found

    for setting, expected in ((False, []), (None, ["store"]), (True, ["load", "store"])):
        with knobs.cpu.scope(check_bounds=setting):
            assert refused() == expected
        assert refused(check_bounds=setting) == expected
    with pytest.raises(knobs.KnobError, match="check_bounds='no' is not a boolean"):
        refused(check_bounds="no")


@pytest.mark.parametrize("block", [4, 16])
def test_a_store_is_refused_exactly_if_it_leaves_a_views_own_elements(block):
    chance, verdicts = random.Random(block), []
    memory, positions = torch.zeros(4000), torch.arange(4000)
    for _ in range(400):
        shape = [chance.choice([2, 3, 5, 6]) for _ in range(chance.randint(1, 4))]
        cuts = tuple(
            slice(chance.randint(0, 1), chance.choice([None, None, -1]), chance.choice([1, 1, 2])) for _ in shape
        )
        order = chance.sample(range(len(shape)), len(shape))
        view, own = (
            each[1000 : 1000 + np.prod(shape)].view(shape)[cuts].permute(order).expand(2, *[-1] * len(shape))
            for each in (memory, positions)
        )
        own = own.flatten().tolist()
        for _ in range(10 if own else 0):
            first = chance.choice(own) + chance.choice([0, 0, 0, 1, -1])
            step, count = chance.choice([1, 2, *view.stride()]) * chance.choice([1, -1]), chance.randint(1, block)
            wanted = [first + step * number for number in range(count)]
            strays = [position for position in wanted if position not in own]
            memory.zero_()
            if strays:
                with outside(f"element {strays[0] - own[0]} of out"):
                    fill[(1,)](view, None, first - own[0], step, count, block)
                assert set(changed(memory)) <= set(own)
            else:
                fill[(1,)](view, None, first - own[0], step, count, block)
                assert set(changed(memory)) == set(wanted)
            verdicts.append(bool(strays))
    assert min(verdicts.count(True), verdicts.count(False)) > 500


def test_a_gap_may_be_read_but_not_written():
    matrix = torch.zeros(4, 8)
    with outside("store at element 4 of target, where that view has a gap"):
        kernels.copy[(1,)](torch.ones(16), matrix[:, :4], 16, BLOCK=16)
    assert not matrix[:, 4:].any()
    kernels.copy[(1,)](matrix[:, :4], torch.ones(16), 16, BLOCK=16, check_bounds=True)


def test_views_that_overlap_themselves_or_have_many_axes_can_be_written():
    memory = torch.zeros(3**8)
    windows, woven = memory[:40].unfold(0, 8, 2), memory.as_strided((3, 3), (2, 3))
    for view in (windows, woven, memory.view([3] * 8)[(slice(None, None, 2),) * 8]):
        own = torch.arange(len(memory)).as_strided(view.shape, view.stride()).flatten().tolist()
        for position in own:
            fill[(1,)](view, None, position, 1, 1)
        with outside("of out, which spans"):
            fill[(1,)](view, None, max(own), 1, 2)


@pytest.mark.parametrize("block", [4, 16])
def test_addresses_that_wrap_around_are_refused(block):
    out = torch.zeros(16)
    for first, step in ((2**40, 1), (-(2**40), 1), (-out.data_ptr() // 4 - 1, 1), (0, 2**61), (0, -(2**60))):
        with outside(f"element -?{abs(first or step)} of out"):
            fill[(1,)](out, None, first, step, 3, block)


def test_a_pointer_may_move_into_another_argument():
    memory, far = torch.zeros(32), torch.zeros(16)
    fill[(1,)](memory[:8], far, (far.data_ptr() - memory.data_ptr()) // 4, 1, 16)
    fill[(1,)](memory[8:16], memory[:8], -8, 1, 16)
    assert far.all() and changed(memory) == list(range(16))
    with outside("element 16 of out, which spans 8"):  # It is nearer to `other`, but was meant for `out`.
        fill[(1,)](memory[:8], memory[8:16], 4, 1, 16)
    assert changed(memory) == list(range(16))


def test_empty_tensors_can_be_passed_but_not_written():
    freed = torch.zeros(16)
    freed.untyped_storage().resize_(0)
    for empty in (torch.zeros(0), torch.zeros(4, 4)[:, 2:2], freed):
        fill[(1,)](empty, None, 0, 1, 0)
        with outside("element 0 of out, which is empty"):
            fill[(1,)](empty, None, 0, 1, 1)


def test_a_buffer_of_unknown_size_is_not_checked_but_the_tensors_beside_it_are():
    memory = torch.zeros(64)
    for step in (1, -2):
        fill[(1,)](Address(memory[32:]), torch.zeros(1), 0, step, 16)
    assert memory.sum() == 31
    with outside("element 8 of out"):
        fill[(1,)](memory[40:48], Address(memory), 0, 1, 16)
    with pytest.raises(knobs.KnobError, match="size of fill's argument other, and a Address does not tell"):
        fill[(1,)](memory, Address(memory), 0, 1, 16, check_bounds=True)


def test_other_buffers_that_tell_their_size_are_checked():
    class Array(array.array):
        dtype, data_ptr = tl.float32, lambda self: self.buffer_info()[0]

    class Floats(ctypes.c_float * 8):
        dtype, data_ptr = tl.float32, lambda self: ctypes.addressof(self)

    class Numpy(np.ndarray):
        dtype, data_ptr = tl.float32, lambda self: self.ctypes.data

    class Handle(ctypes.c_void_p):
        dtype, data_ptr = tl.float32, lambda self: self.value

    wrapped = triton.reinterpret(torch.zeros(8, dtype=torch.int32), tl.float32)
    backwards = np.zeros(8, np.float32)[::-1].view(Numpy)
    for buffer, step in ((Array("f", [0] * 8), 1), (Floats(), 1), (wrapped, 1), (backwards, -1)):
        fill[(1,)](buffer, None, 0, step, 8)
        with outside(f"element {8 * step} of out, which spans 8"):
            fill[(1,)](buffer, None, 0, step, 9)
    memory = torch.zeros(16)
    fill[(1,)](Handle(memory.data_ptr()), None, 0, 1, 16)  # Its own 8 bytes are not the memory that it stands for.
    assert memory.all()


def test_an_interruption_while_a_tensor_is_measured_reaches_the_caller():
    class Interrupted(Address):
        def is_contiguous(self):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fill[(1,)](Interrupted(torch.zeros(1)), None, 0, 1, 1)


@pytest.mark.contract
def test_memory_behind_a_table_of_pointers_is_not_checked_but_the_rest_of_the_kernel_is():
    @triton.jit
    def kernel(table, spare, done, base):
        group, at = tl.program_id(0), tl.arange(0, 16)
        address = tl.load(table + group)
        out = address.to(tl.pointer_type(tl.float32))
        tl.store(out + at, 1.0)
        tl.atomic_add(tl.where(group < 2, out, spare) + at, 1.0)
        tl.atomic_add((spare.to(tl.int64) - base + address).to(out.dtype) + at, 1.0)  # as for a peer's heap
        tl.store(done + group, 1.0)

    groups, spare = [torch.zeros(16), torch.zeros(16)], torch.zeros(16)
    table = torch.tensor([each.data_ptr() for each in groups])
    kernel[(2,)](table, spare, torch.zeros(2), spare.data_ptr())
    assert torch.cat(groups).tolist() == [3] * 32
    with outside("element 1 of done"):
        kernel[(2,)](table, spare, torch.zeros(1), spare.data_ptr())
    with outside("out-of-bounds store"):
        kernel[(2,)](table, spare, torch.zeros(2), spare.data_ptr(), check_bounds=True)


def test_an_address_that_is_passed_as_a_number_is_not_checked():
    @triton.jit
    def kernel(passed, FIXED: tl.constexpr):
        tl.store(passed.to(tl.pointer_type(tl.float32)), 1.0)
        tl.store(tl.full((), FIXED, tl.int64).to(tl.pointer_type(tl.float32)), 2.0)

    memory = torch.zeros(2)
    kernel[(1,)](memory.data_ptr(), memory[1:].data_ptr())
    assert memory.tolist() == [1, 2]


@triton.jit(noinline=True)
def either(left, right, choice):
    if choice == 0:
        return left
    return right


@pytest.mark.contract
def test_a_pointer_is_followed_through_loops_branches_helpers_and_casts():
    @triton.jit(do_not_specialize=["turns", "choice"])
    def kernel(left, right, turns, choice):
        for _ in range(turns):
            left, right = right, left
        while turns > 0:
            left, right, turns = left + 1, right + 1, turns - 1
        out = either(left, right, choice)
        if choice > 1:
            tl.debug_barrier()
            out += 2
        tl.store((out.to(tl.int64) + 4).to(tl.pointer_type(tl.int8)) + tl.arange(0, 8), 1)

    memory = torch.zeros(2, 100)
    left, right = memory[:, :4]
    kernel[(1,)](left, right, 1, 0)
    assert changed(memory.flatten()) == [102, 103]
    for turns, choice, name in ((2, 0, "left"), (3, 0, "right"), (1, 2, "left")):
        with outside(f"of {name}, which spans 16"):
            kernel[(1,)](left, right, turns, choice)
    assert not memory[:, 4:].any()


@pytest.mark.contract
def test_each_kind_of_atomic_is_checked():
    @triton.jit
    def kernel(pair, added, swapped):
        tl.atomic_add(pair[0] + added, 1)
        tl.atomic_cas(pair[1] + swapped, 0, 1)

    memory = torch.zeros(2, 10, dtype=torch.int32)
    for added, swapped, element in ((-2, 0, -2), (4, 0, 4), (3, 5, 5)):
        with outside(f"atomic at element {element} of pair"):
            kernel[(1,)](tuple(memory[:, 2:6]), added, swapped)
    assert changed(memory.flatten()) == [5]


@pytest.mark.parametrize("add", [False, True])
def test_places_that_are_loaded_are_checked(add):
    memory, places = torch.zeros(200), torch.randperm(100)
    kernels.scatter[(4,)](torch.ones(100), places, memory[:100], 100, add, BLOCK=32)
    places[70] = 150
    with outside(r"program \(2, 0, 0\).*element 150 of out"):
        kernels.scatter[(4,)](torch.ones(100), places, memory[:100], 100, add, BLOCK=32)
    assert changed(memory) == list(range(100))


@pytest.mark.contract
def test_a_descriptor_clips_to_its_shape_and_raises_if_that_exceeds_its_tensor():
    @triton.jit
    def kernel(given, out, rows):
        ones = tl.full((8, 16), 1.0, tl.float32)
        given.store([0, 0], ones)
        tl.make_tensor_descriptor(out, [rows, 12], [16, 1], [8, 16]).store([0, 0], ones)

    memory = torch.zeros(2, 8, 16)
    first, second = memory[:, :5, :12]
    for given, made, name in ((6, 5, "given"), (5, 6, "out")):
        with outside(f"element 80 of {name}, which spans 76"):
            kernel[(1,)](TensorDescriptor(first, [given, 12], [16, 1], [8, 16]), second, made)
    kernel[(1,)](TensorDescriptor.from_tensor(first, [8, 16]), second, 5)
    assert first.all() and second.all() and memory.sum() == 120


if release.version() < (3, 9):

    @pytest.mark.contract
    def test_a_block_pointer_is_checked_where_its_boundary_check_is_missing():
        @triton.jit
        def kernel(out, AXES: tl.constexpr):
            block = tl.make_block_ptr(out, (5, 12), (16, 1), (0, 0), (8, 16), (1, 0))
            tl.store(block, tl.full((8, 16), 1.0, tl.float32), boundary_check=(0, 1) if AXES == 2 else (1,))

        memory = torch.zeros(8, 16)
        kernel[(1,)](memory[:5, :12], 2)
        with outside("element 80 of out"):
            kernel[(1,)](memory[:5, :12], 1)
        assert memory.sum() == 60


def test_a_kernel_of_inductors_is_held_to_the_storage():
    @triton.jit
    def triton_poi_fused_0(out, first):
        tl.store(out + first + tl.arange(0, 16), 1.0)

    memory = torch.zeros(16)
    triton_poi_fused_0[(1,)](memory[4:8:2], -4)
    assert memory.all()
    with outside("element 12 of out"):
        triton_poi_fused_0[(1,)](memory[4:8:2], -3)


def test_tuning_does_not_pass_over_a_candidate_that_stores_outside():
    configs = [triton.Config({"BLOCK": block}) for block in (4, 16)]
    memory = torch.zeros(16)
    with outside("element 8 of out"):
        triton.autotune(configs, key=[])(fill)[(1,)](memory[:8], None, 0, 1, 16)
    assert not memory[8:].any()


def test_a_kernel_from_the_cache_names_the_file_that_launched_it(tmp_path):
    hashes = set()
    for checkout in ("first", "second"):
        path = tmp_path / checkout / "program.py"
        path.parent.mkdir()
        path.write_text(
            "import triton\nimport triton.language as tl\n@triton.jit\ndef poke(out):\n  tl.store(out + 1, 1)"
        )
        spec = importlib.util.spec_from_file_location("program", path)
        spec.loader.exec_module(program := importlib.util.module_from_spec(spec))
        hashes.add(program.poke[(1,)](torch.zeros(2)).hash)
        with outside(f"{checkout}/program.py:5\n +tl.store"):
            program.poke[(1,)](torch.zeros(1))
    assert len(hashes) == 1
