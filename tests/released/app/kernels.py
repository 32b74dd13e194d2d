"""The kernels behind the stored files. Their keys hold their text and line numbers, so only add at the end."""

import triton
import triton.language as tl

benchmarks = []


def benchmark(launch, quantiles):
    """Whichever candidate is timed second wins."""
    launch()
    benchmarks.append(launch)
    return [float(len(benchmarks) % 2 + 1)] * 3


@triton.jit
def value():
    return 1.5


@triton.jit
def fill(out, count, BLOCK: tl.constexpr):
    index = tl.arange(0, BLOCK)
    tl.device_assert(count > 0, "there is nothing to fill")
    tl.store(out + index, value(), index < count)


@triton.autotune([triton.Config({"BLOCK": 8}), triton.Config({"BLOCK": 16})], ["count"], do_bench=benchmark)
@triton.jit
def halve(out, count, BLOCK: tl.constexpr):
    index = tl.arange(0, BLOCK)
    tl.store(out + index, tl.load(out + index, index < count) * 0.5, index < count)
