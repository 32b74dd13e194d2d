"""Which arguments a kernel reads and writes, as its real IR tells."""

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from knobs.backends.kernels import access
from tests import kernels

pytestmark = pytest.mark.contract


@triton.jit
def copies(a, b, c, n):
    tl.store(b, tl.load(a))


@triton.jit
def adds_in_place(a, b, c, n):
    tl.store(a, tl.load(a) + tl.load(c))


@triton.jit
def scatters(a, b, c, n):
    tl.store(c + tl.load(a).to(tl.int32), tl.load(b), tl.load(a) > 0)


@triton.jit
def walks_two_pointers(a, b, c, n):
    for _ in range(n):
        tl.store(b, tl.load(a))
        a, b = a + 1, b + 1


@triton.jit
def swaps_pointers(a, b, c, n):
    for _ in range(n):
        tl.store(b, tl.load(a))
        a, b = b, a


@triton.jit
def walks_while(a, b, c, n):
    while tl.load(c) < n:
        a += 1
    tl.store(a, 1)


@triton.jit
def chooses(a, b, c, n):
    if tl.load(c) > 0:  # noqa: SIM108
        target = a + tl.load(c + 1).to(tl.int32)
    else:
        target = b
    tl.store(target, 1)


@triton.jit
def returns_early(a, b, c, n):
    if n == 7:
        return
    tl.store(b, tl.load(a))


@triton.jit
def sums_and_scans(a, b, c, n):
    values = tl.load(a + tl.arange(0, 32))
    tl.store(b, tl.sum(values))
    tl.store(c + tl.arange(0, 32), tl.cumsum(values))


@triton.jit
def counts(a, b, c, n):
    tl.atomic_add(b, tl.load(a))


@triton.jit(noinline=True)
def put(target):
    tl.store(target, 1)


@triton.jit
def calls(a, b, c, n):
    put(b)


@triton.jit
def goes_through_an_integer(a, b, c, n):
    tl.store((b.to(tl.int64) + 4).to(tl.pointer_type(tl.float32)), tl.load(a))


@triton.jit
def runs_assembly(a, b, c, n):
    address = b.to(tl.int64)
    tl.inline_asm_elementwise("mov.b32 $0, 1; st.global.b32 [$1], $0;", "=r,l", [address], tl.int32, False, 1)


def analysed(kernel, *arguments):
    return access.of(kernel.warmup(*arguments or (*torch.zeros(3, 64), 5), grid=(1,)))


def names(places):
    return " ".join(sorted(".".join(map(str, place)) for place in places))


@pytest.fixture(autouse=True)
def hopper(absent_gpu):
    absent_gpu("sm90")


@pytest.mark.parametrize(
    ("kernel", "reads", "writes"),
    [
        (copies, "a", "b"),
        (adds_in_place, "a c", "a"),
        (scatters, "a b", "c"),
        (walks_two_pointers, "a", "b"),
        (swaps_pointers, "a b", "a b"),
        (walks_while, "c", "a"),
        (chooses, "c", "a b"),
        (returns_early, "a", "b"),
        (sums_and_scans, "a", "b c"),
        (counts, "a b", "b"),
        (calls, "b", "b"),
        (goes_through_an_integer, "a", "b"),
        (runs_assembly, "b", "b"),
    ],
    ids=lambda each: getattr(each, "__name__", ""),
)
def test_reads_and_writes(kernel, reads, writes):
    found = analysed(kernel)
    assert (names(found.reads), names(found.writes)) == (reads, writes)
    assert not (found.writes_through or found.depends_on_order)


def test_the_inputs_of_a_matmul_are_only_read():
    found = access.of(kernels.compile_for("sm90", kernels.matmul))
    assert (names(found.reads), names(found.writes)) == ("left right", "out")


def test_members_of_tuples_are_told_apart():
    @triton.jit
    def kernel(n, pair, nothing, more):
        tl.store(pair[1][1], tl.load(pair[0]) + tl.load(more) + n + pair[1][0])

    one = torch.zeros(4)
    found = analysed(kernel, 1, (one, (5, one)), None, one)
    assert (names(found.reads), names(found.writes)) == ("more pair.0", "pair.1.1")


@pytest.mark.parametrize("target", ["sm80", "sm90"])
def test_descriptors(absent_gpu, target):
    @triton.jit
    def kernel(source, out, plain):
        made = tl.make_tensor_descriptor(plain, [64, 64], [64, 1], [16, 16])
        out.store([0, 0], source.load([0, 0]))
        made.store([0, 0], source.load([16, 0]))

    absent_gpu(target)
    descriptor = TensorDescriptor.from_tensor(torch.zeros(64, 64), [16, 16])
    found = analysed(kernel, descriptor, descriptor, descriptor.base)
    assert (names(found.reads), names(found.writes)) == ("source", "out plain")


def test_a_table_of_addresses():
    @triton.jit
    def kernel(sources, targets, IN_PLACE: tl.constexpr):
        source, target = tl.load(sources).to(tl.pointer_type(tl.float32)), tl.load(targets)
        target = target.to(tl.pointer_type(tl.float32))
        tl.store(target, tl.load(target if IN_PLACE else source) + 1)

    for in_place in (False, True):
        found = analysed(kernel, *torch.zeros(2, 2, dtype=torch.long), in_place)
        assert (names(found.writes), names(found.writes_through), found.updates_elsewhere) == ("", "targets", in_place)


def test_a_ticket_from_an_atomic_depends_on_the_order():
    @triton.jit
    def kernel(counter, out):
        tl.store(out + tl.atomic_add(counter, 1), tl.program_id(0))

    found = analysed(kernel, *torch.zeros(2, 4, dtype=torch.int32))
    assert found.depends_on_order and names(found.writes) == "counter out"


@pytest.mark.triton39
def test_gluon():
    from triton.experimental import gluon
    from triton.experimental.gluon import language as gl

    @gluon.jit
    def kernel(a, b, c, n):
        index = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
        gl.store(b + index, gl.load(a + index))

    found = analysed(kernel)
    assert (names(found.reads), names(found.writes)) == ("a", "b")
