"""`knobs warm` with two jobs beside one, its memory on a record four times as long, and what `why` adds to a compile.

It needs two idle cores and no GPU.
"""

import json
import os
import subprocess
import sys
import tempfile
import time

if sys.path[0] == os.path.dirname(os.path.realpath(__file__)):
    del sys.path[0]  # The scripts here would hide packages of the same names.

VARIANTS, ROUNDS = 100, 2

KERNEL = """
import sys, time
import triton, triton.language as tl
import knobs
from knobs.backends.bridge import catalog, patching
from knobs.backends.workers.absent_device import AbsentDevice
from triton.runtime.jit import MockTensor

@triton.jit
def norm(rows, weights, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0) * WIDTH + column, column < WIDTH
    row = tl.load(rows + at, inside, 0.0)
    centred = tl.where(inside, row - tl.sum(row, 0) / WIDTH, 0.0)
    scale = tl.rsqrt(tl.sum(centred * centred, 0) / WIDTH + 1e-5)
    tl.store(out + at, centred * scale * tl.load(weights + column, inside), inside)

def variant(width):
    return norm.warmup(*[MockTensor(tl.float32)] * 3, width, 1024, grid=(1,))

triton.runtime.driver.set_active(AbsentDevice("sm90"))
"""

HITS = """
if sys.argv[1] == "without":
    patching.groups[:] = [each for each in catalog.all_groups() if each.name not in ("listeners", "recorder")]
knobs.install()
kernel, best = variant(1), 1.0
for _ in range(2000):
    start = time.perf_counter()
    triton.compile(kernel.src)
    best = min(best, time.perf_counter() - start)
print(best)
"""


def python(folder, code, *arguments, **variables):
    script = os.path.join(folder, "script.py")
    with open(script, "w") as file:
        file.write(KERNEL + code)
    environment = {**os.environ, "TRITON_CACHE_DIR": os.path.join(folder, "cache"), **variables}
    return subprocess.check_output([sys.executable, "-W", "ignore", script, *arguments], env=environment)


def make_record(folder, count):
    """One real line, repeated with other widths."""
    path = os.path.join(folder, f"{count}.jsonl")
    python(folder, "knobs.install(); variant(1)", KNOBS_CACHE_RECORD=path)
    with open(path) as file:
        *head, line = map(json.loads, file)
    del line["hash"], line["front_end"]  # These are of the one real width.
    lines = [line | {"arguments": line["arguments"] | {"WIDTH": 1024 - n}} for n in range(count)]
    with open(path, "w") as file:
        file.writelines(json.dumps(each) + "\n" for each in head + lines)
    return path


def warm(path, jobs):
    """Seconds, and the peak megabytes of the largest process, for a cold cache."""
    with tempfile.TemporaryDirectory() as cache:
        command = [
            sys.executable,
            "-m",
            "knobs",
            "warm",
            "--no-modules",
            path,
            "-j",
            str(jobs),
            "--set",
            f"cache.dir={cache}",
        ]
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = status
        if status:
            sys.exit("knobs warm failed")
        return time.perf_counter() - start, usage.ru_maxrss / 1024


def main():
    with tempfile.TemporaryDirectory() as folder:
        short = make_record(folder, VARIANTS)
        rounds = [[warm(short, jobs) for jobs in (1, 2)] for _ in range(ROUNDS)]
        (one, _), (two, memory) = map(min, zip(*rounds, strict=True))
        print(f"{VARIANTS} variants: -j 1 {one:.1f} s, -j 2 {two:.1f} s: {one / two:.2f} x as fast (target >= 1.7)")
        more = warm(make_record(folder, 4 * VARIANTS), 2)[1]
        print(
            f"peak memory: {memory:.0f} MB, {more:.0f} MB for {4 * VARIANTS}: {more / memory:.2f} x (target: bounded)"
        )
        rounds = [[float(python(folder, HITS, side)) for side in ("without", "with")] for _ in range(3)]
        bare, ours = (min(side) * 1e6 for side in zip(*rounds, strict=True))
        print(f"a hit on disk: {bare:.0f} us without `why`, {ours:.0f} us with: {ours / bare:.2f} x (target: about 1)")


if __name__ == "__main__":
    main()
