"""Autotuned kernels for the tests. They run for real; only the clock can be rigged, so that the winner is known."""

import numpy as np
import triton
import triton.language as tl

from knobs.backends.autotune.results.model import Address, Configuration, Kernel, Result, Timings

BLOCKS = (16, 32, 64, 128)


class Vector:
    """Enough of a tensor for a launch, in processes that have no other use for torch."""

    dtype = tl.float32

    def __init__(self, values):
        self.values = np.array(values, np.float32)

    def data_ptr(self):
        return self.values.ctypes.data


@triton.jit
def double(source, out, block, count, KIND: tl.constexpr, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK < 1000, "this block is too large")
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + index, 2 * tl.load(source + index, index < count), index < count)
    tl.store(block, BLOCK)


@triton.jit
def double_by_adding(source, out, block, count, KIND: tl.constexpr, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(source + index, index < count)
    tl.store(out + index, value + value, index < count)
    tl.store(block, BLOCK)


class Tuned:
    """A kernel under `@triton.autotune`, as a new process would make it. By its clock, `favourite` is the fastest."""

    def __init__(self, favourite=32, blocks=BLOCKS, function=double, hook=None, key=("count", "KIND"), **options):
        self.favourite, self.timed, self._block = favourite, [], Vector([0])
        configs = [triton.Config({"BLOCK": block}, pre_hook=hook) for block in blocks]
        self.kernel = triton.autotune(configs, list(key), **{"do_bench": self.bench, **options})(function)

    def bench(self, launch, quantiles):
        launch()
        self.timed.append(block := self.last_block())
        time = 1.0 if block == self.favourite else round(1.25 + block / 1000, 3)
        return [time, time - 0.5, time + 0.5]

    def last_block(self):
        return int(self._block.values[0])

    def __call__(self, count=96, kind=0):
        """Launch, check the output, and return the block size that the launch had."""
        source, out = Vector(range(count)), Vector([0] * count)
        self.kernel[lambda meta: (triton.cdiv(count, meta["BLOCK"]),)](source, out, self._block, count, KIND=kind)
        assert (out.values == 2 * source.values).all()
        return self.last_block()


class Paced(Tuned):
    """On Triton's own benchmark. With the `rigged_clock`, each block takes the ms that `times` gives it."""

    now = 0.0

    def __init__(self, times, **options):
        super().__init__(blocks=times, do_bench=None, post_hook=self.ran, **options)
        self.times, self.launched = times, []

    def ran(self, arguments, exception):
        Paced.now += self.times[arguments["BLOCK"]] / 1000
        self.launched.append(arguments["BLOCK"])


def made_up(key, winner=0, name="matmul", device="NVIDIA H100 (cuda 90)", tag=""):
    """A result from another machine."""
    kernel = Kernel(name, "0" * 64, ("n",), ("BLOCK=16", "BLOCK=32", "BLOCK=64"))
    timings = ((2.0,), (2.5,), None) if winner == 0 else ((2.5,), (2.0,), None)
    return {
        Address(Configuration(device, "3.6.0 0123", "f" * 32, tag), kernel, str(key)): Result(winner, Timings(timings))
    }
