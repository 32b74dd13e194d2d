"""The CPU backend beside torch eager, unchecked kernels, the interpreter, an empty launcher and a compile for sm90."""

import argparse
import json
import math
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch
import torch.nn.functional as F
import triton
from triton.backends.compiler import GPUTarget

import knobs
from knobs.backends import cpu

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from tests.backends.cpu import kernels

# Each case returns a launch, torch's way to the same result, and the tensor that the launch fills. `share` divides
# the grid: the interpreter runs only a part of it. torch writes to a given tensor too where it can.


def add():
    x, y, out, theirs = (torch.randn(2**22) for _ in range(4))
    return (
        lambda share=1: kernels.add[(1024 // share,)](x, y, out, x.numel(), BLOCK=4096),
        lambda: torch.add(x, y, out=theirs),
        out,
    )


def softmax():
    x, out, theirs = (torch.randn(1823, 781) for _ in range(3))
    return (
        lambda share=1: kernels.softmax[(1823 // share,)](x, out, 781, *x.stride(), BLOCK=1024),
        lambda: torch.softmax(x, 1, out=theirs),
        out,
    )


def matmul():
    a, b, out, theirs = (torch.randn(512, 512) for _ in range(4))
    strides = (*a.stride(), *b.stride())
    return (
        lambda share=1: kernels.matmul[(4, 8 // share)](a, b, out, 512, 512, 512, *strides, M=128, N=64, K=64),
        lambda: torch.mm(a, b, out=theirs),
        out,
    )


def layer_norm():
    x, out = torch.randn(2, 2048, 1024)
    (weight, bias), (means, scales) = torch.randn(2, 1024), torch.empty(2, 2048)
    args = (x, weight, bias, out, means, scales, 1024, 1024, 1e-5)
    return (
        lambda share=1: kernels.norm[(2048 // share,)](*args, CENTRED=True, BLOCK=1024),
        lambda: F.layer_norm(x, (1024,), weight, bias),
        out,
    )


def attention():
    q, k, v, out = torch.randn(4, 1, 8, 512, 64)
    return (
        lambda share=1: kernels.attention[(4, 8 // share)](q, k, v, out, 512, 0.125, CAUSAL=False, D=64, M=128, N=64),
        lambda: F.scaled_dot_product_attention(q, k, v),
        out,
    )


CASES = {case.__name__: case for case in (add, softmax, matmul, layer_norm, attention)}
INTERPRETED_SHARE = 8


def hard_to_check():
    """Launches that do little but store, within the processor's cache: by single elements, or in short rows."""
    count = 2**16
    x, out, places = torch.randn(count), torch.zeros(count), torch.randperm(count)
    columns, one = torch.zeros(count // 64, 128)[:, :64], torch.zeros(10)
    return {
        "scatter": lambda: kernels.scatter[(64,)](x, places, out, count, ADD=False, BLOCK=1024),
        "atomics": lambda: kernels.scatter[(64,)](x, places, out, count, ADD=True, BLOCK=1024),
        "rows of 16": lambda: kernels.copy_rows[(64,)](x, out, 16, 1, ROWS=64, WIDTH=16),
        "with gaps": lambda: kernels.copy_rows[(64,)](x, columns, 128, 1, ROWS=16, WIDTH=64),
        "one launch": lambda: kernels.copy[(1,)](x, one, 10, BLOCK=16),
    }


def seconds(function, calls=1):
    start = time.perf_counter()
    for _ in range(calls):
        function()
    return (time.perf_counter() - start) / calls


def side_by_side(ours, theirs, rounds=7, calls=10):
    """The best round of each. Both keep threads spinning after a call, so the other side's are let go to sleep."""
    times = ([], [])
    for _ in range(rounds):
        for side, function in zip(times, (ours, theirs), strict=True):
            time.sleep(0.03)
            function()
            side.append(statistics.median(seconds(function) for _ in range(calls)))
    return min(times[0]), min(times[1])


def interpret():
    """Runs in a child process, where TRITON_INTERPRET is set."""
    times = {}
    for name, case in CASES.items():
        launch = case()[0]
        times[name] = (
            min(seconds(lambda launch=launch: launch(INTERPRETED_SHARE)) for _ in range(2)) * INTERPRETED_SHARE
        )
    print(json.dumps(times))


def verdict(value, limit, at_least=False):
    met = value >= limit if at_least else value <= limit
    return f"{value:7.2f} x  (target {'>=' if at_least else '<='} {limit}: {'met' if met else 'MISSED'})"


def against_torch():
    times, ratios = {}, []
    for name, case in CASES.items():
        launch, eager, out = case()
        launch()
        torch.testing.assert_close(out, eager(), atol=1e-3, rtol=1e-3)
        times[name], theirs = side_by_side(launch, eager)
        ratios.append(times[name] / theirs)
        print(f"  {name:11}{times[name] * 1e3:8.3f} ms, torch {theirs * 1e3:8.3f} ms {verdict(ratios[-1], 2)}")
    print(f"  {'geometric mean':41}{verdict(statistics.geometric_mean(ratios), 1.2)}")
    return times


def checking_cost(rounds=40):
    """The three settings take turns, and each counts by its fastest launch, which other processes disturb least."""
    for name, launch in ({name: case()[0] for name, case in CASES.items()} | hard_to_check()).items():
        times = dict.fromkeys((False, None, True), math.inf)
        for _ in range(rounds):
            for setting, best in times.items():
                with knobs.cpu.scope(check_bounds=setting):
                    launch()
                    times[setting] = min(best, *(seconds(launch) for _ in range(10)))
        unchecked, default, everything = times.values()
        print(
            f"  {name:11}{default * 1e6:8.1f} us, unchecked {unchecked * 1e6:8.1f} us "
            f"{verdict(default / unchecked, 1.5)}, with loads {everything / unchecked:.2f} x"
        )


def against_interpreter(times):
    command = [sys.executable, __file__, "--interpret"]
    child = subprocess.run(command, env={**os.environ, "TRITON_INTERPRET": "1"}, stdout=subprocess.PIPE, check=True)
    for name, theirs in json.loads(child.stdout).items():
        print(f"  {name:11}{theirs * 1e3:8.0f} ms {verdict(theirs / times[name], 100, at_least=True)}")


def launch_cost():
    x, out = torch.randn(2, 10)

    def launch():
        return kernels.copy[(10,)](x, out, 10, BLOCK=16)

    kernel = launch()
    attribute = "_run" if hasattr(kernel, "_run") else "run"
    times = {kernel.run: math.inf, lambda *args: None: math.inf}
    for _ in range(30):
        for launcher in times:
            setattr(kernel, attribute, launcher)
            times[launcher] = min(times[launcher], seconds(launch, 500))
    setattr(kernel, attribute, next(iter(times)))
    ours, empty = times.values()
    print(f"  {ours * 1e6:.2f} us, an empty launcher {empty * 1e6:.2f} us {verdict(ours / empty, 1.25)}")


def compile_cost():
    """Each compile has an empty cache."""
    for name, case in CASES.items():
        source, times = case()[0]().src, []
        for target in (cpu.target(), GPUTarget("cuda", 90, 32)):
            rounds = []
            while len(rounds) < 3 and sum(rounds) < 2:
                with tempfile.TemporaryDirectory() as folder, knobs.cache.scope(dir=folder):
                    rounds.append(seconds(lambda source=source, target=target: triton.compile(source, target=target)))
            times.append(min(rounds))
        print(f"  {name:11}{times[0] * 1e3:8.0f} ms, sm90 {times[1] * 1e3:8.0f} ms {verdict(times[0] / times[1], 3)}")


def memory():
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() // 1024

    x, out = torch.randn(2, 1000)
    kernels.copy[(100,)](x, out, 1000, BLOCK=256)
    before = resident()
    kernels.copy[(4_000_000,)](x, out, 1000, BLOCK=256)
    print(f"  {resident() - before} KiB more for 4,000,000 programs than for 100 (target: none)")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--quick", action="store_true", help="only the comparisons with torch and with no checks")
    parser.add_argument("--interpret", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    torch.manual_seed(0)
    warnings.filterwarnings("ignore", "TRITON_DEFAULT_FP_FUSION")
    if options.interpret:
        return interpret()
    torch.set_num_threads(options.threads)
    with knobs.scope({"runtime.backend": "cpu", "cpu.threads": options.threads}):
        print(f"Against torch {torch.__version__}, {options.threads} threads, Triton {triton.__version__}")
        times = against_torch()
        print("Checking bounds")
        checking_cost()
        if options.quick:
            return None
        print("A launch")
        launch_cost()
        print("A cold compile")
        compile_cost()
        print("Memory")
        memory()
    print(f"Times faster than the interpreter, which runs 1/{INTERPRETED_SHARE} of each grid")
    return against_interpreter(times)


if __name__ == "__main__":
    main()
