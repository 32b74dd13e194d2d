"""What `knobs run --summary --trace` adds to a warm start, which is the shortest and so the hardest.

The job imports torch, and launches an autotuned kernel for 40 keys. The commands take turns, and each keeps its fastest
round. One percent is within the noise of that, so the cost is also added up from its parts: the time by which the
program begins later, and the time that its spans take to write.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROUNDS = 7
TARGET = 0.01
KNOBS = os.path.join(os.path.dirname(sys.executable), "knobs")
OPTIONS = {"plain": [], "timeline": ["--summary", "--trace", "trace.json"]}
JOB = """
import time, torch, triton, triton.language as tl

@triton.autotune([triton.Config({"BLOCK": block}) for block in (64, 128)], key=["n"])
@triton.jit
def clear(out, n, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + index, 0.0, index < n)

out = torch.empty(1024)
for n in range(16, 656, 16):
    clear[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](out, n)
print(time.monotonic())
"""
BEGINS = "import time; print(time.monotonic())"
ONE_SPAN = """
import timeit
from knobs.backends.timeline import spans

def write():
    with spans.span(spans.LOAD, "kernel"):
        pass

print(min(timeit.repeat(write, number=200, repeat=5)) / 200)
"""


def printed(folder: str, options: list[str], *arguments: str) -> float:
    """Return the number that a Python prints under `knobs run`."""
    settings = ["--set", "runtime.backend=cpu", "--set", f"cache.dir={folder}/cache", "--set", "autotuning.cache=true"]
    command = [KNOBS, "run", *settings, *options, "--", sys.executable, *arguments]
    return float(subprocess.run(command, cwd=folder, check=True, capture_output=True).stdout)


def fastest(folder: str, rounds: int, *arguments: str) -> dict[str, float]:
    """Return, for each set of options, the fewest seconds until the program prints the time."""
    best = dict.fromkeys(OPTIONS, float("inf"))
    for _ in range(rounds):
        for name, options in OPTIONS.items():
            began = time.monotonic()
            best[name] = min(best[name], printed(folder, options, *arguments) - began)
    return best


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "job.py").write_text(JOB)
        printed(folder, [], "job.py")
        start = fastest(folder, ROUNDS, "job.py")
        count = sum(each["ph"] == "X" for each in json.loads(Path(folder, "trace.json").read_text())["traceEvents"])
        begins = fastest(folder, 3 * ROUNDS, "-c", BEGINS)
        each = printed(folder, OPTIONS["timeline"], "-c", ONE_SPAN)
    later = max(begins["timeline"] - begins["plain"], 0)
    share = (later + count * each) / start["plain"]
    ratio = start["timeline"] / start["plain"]
    print(f"start: {start['plain']:.3f} s, with the timeline {start['timeline']:.3f} s ({ratio:.3f} x)")
    print(f"the program begins {later * 1000:.1f} ms later, and writes {count} spans of {each * 1e6:.0f} µs")
    print(f"that is {share:.2%} of the start; target {TARGET:.0%}: {'met' if share <= TARGET else 'MISSED'}")


if __name__ == "__main__":
    main()
