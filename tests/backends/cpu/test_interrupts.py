"""What a signal's handler raises ends a launch and reaches the caller as it is."""

import threading

import pytest
import torch
import triton
import triton.language as tl

import knobs
from tests.support import handler_after

HOURS = 2**30  # so many programs of `count` take that long
RAISED = [KeyboardInterrupt, TimeoutError]


@triton.jit(do_not_specialize=["first_slow", "steps"])
def count(done, first_slow, steps, BLOCK: tl.constexpr = 16):
    tile = tl.zeros((BLOCK,), tl.float32)
    for _ in range(tl.where(tl.program_id(0) < first_slow, 0, steps)):
        tile = tl.sin(tile) + tl.arange(0, BLOCK)
    tl.atomic_add(done, (tl.sum(tile) != -1e9).to(tl.int64))


@triton.jit
def wait_for_the_flag(flag):
    if tl.program_id(0) > 0:
        while tl.atomic_add(flag, 0) == 0:
            pass


def counted(programs, first_slow=0, steps=1000, **options):
    done = torch.zeros(1, dtype=torch.int64)
    count[(programs,)](done, first_slow, steps, **options)
    return done.item()


def raising(error):
    def handler():
        raise error

    return handler


def test_a_handler_that_raises_ends_a_long_launch_and_the_next_one_is_whole():
    assert counted(10) == 10
    for error, threads, first_slow in [(KeyboardInterrupt, 1, 0), (TimeoutError, 3, 0), (SystemExit, 1, 10**5)]:
        knobs.cpu.threads = threads
        with pytest.raises(error), handler_after(0.05, raising(error)):
            counted(HOURS, first_slow)
        assert counted(1000) == 1000


def test_it_ends_a_launch_whose_other_threads_wait_for_ever():
    wait_for_the_flag[(3,)](torch.ones(1, dtype=torch.int32))
    flag = torch.zeros(1, dtype=torch.int32)
    with pytest.raises(KeyboardInterrupt):
        for _ in range(100):  # The launching thread may take a waiting program itself, and then needs the flag.
            rescue = threading.Timer(0.5, flag.fill_, [1])
            try:
                rescue.start()
                with handler_after(0.1, lambda: flag.item() or raising(KeyboardInterrupt)()):
                    wait_for_the_flag[(2,)](flag.zero_())
            finally:
                rescue.cancel()


@pytest.mark.parametrize("threads", [1, 3])
def test_a_handler_that_returns_may_launch_and_the_launch_goes_on(threads):
    knobs.cpu.threads = threads
    assert counted(1) == counted(1, BLOCK=4096) == 1
    done, seen = torch.zeros(1, dtype=torch.int64), []

    def handler():
        seen.append((done.item(), counted(5, steps=1, BLOCK=4096)))

    programs = 2000
    while not (seen and 0 < seen[-1][0] < programs):  # until the launch is long enough for the handler to fall in it
        programs *= 2
        assert programs < 10**6
        with handler_after(0.02, handler):
            count[(programs,)](done.zero_(), 0, 1000)
        assert done.item() == programs
    assert seen[-1][1] == 5


@pytest.mark.parametrize("error", RAISED)
def test_it_is_not_taken_for_a_bad_argument(error):
    def interrupt(*_):
        raise error

    tensor = torch.zeros(1, dtype=torch.int64)
    kernel = count[(1,)](tensor, 0, 1)
    pointer = {"data_ptr": lambda self: tensor.data_ptr()}
    for where in ({"data_ptr": interrupt}, {"is_cpu": property(interrupt)}, {"base": property(interrupt)}):
        with pytest.raises(error):
            kernel[(1, 1, 1)](type("Pointer", (), pointer | where)(), 0, 1, 16)
    number = type("Number", (), {"__index__": interrupt})()
    with pytest.raises(error):
        kernel[(1, 1, 1)](tensor, number, 1, 16)
    with pytest.raises(error):
        kernel[(number, 1, 1)](tensor, 0, 1, 16)
