"""Autotuning beside stock Triton: a warm start, the cost to a launch, and how loading grows with the store.

A warm start is the time to a matmul's first result in a new process whose caches are full. It counts `import knobs`
and `install()`, and not the imports of torch and Triton or the device's start. Without a GPU the kernel runs on our
CPU backend, under Triton's own autotuner and cache for the stock sides.
"""

import argparse
import compileall
import gc
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SIDES = {"stock": {}, "stock, cached": {"TRITON_CACHE_AUTOTUNING": "1"}, "ours": {"TRITON_CACHE_AUTOTUNING": "1"}}
TARGETS = {"stock": 0.1, "stock, cached": 0.5}


def make_matmul():
    import triton

    global tl
    import triton.language as tl

    configs = [
        triton.Config({"ROWS": rows, "COLUMNS": columns, "DEPTH": depth})
        for rows, columns, depth in itertools.product((32, 64, 128), (32, 64, 128), (32, 64))
    ]

    @triton.autotune(configs, key=["size"])
    @triton.jit
    def matmul(left, right, out, size, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr):
        row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None] * size
        column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for start in range(0, size, DEPTH):
            inner = start + tl.arange(0, DEPTH)
            total += tl.dot(tl.load(left + row + inner[None, :]), tl.load(right + inner[:, None] * size + column))
        tl.store(out + row + column, total)

    return matmul


def start(side):
    """One process's first result."""
    import torch

    matmul, on_gpu = make_matmul(), torch.cuda.is_available()
    size, device, dtype = (2048, "cuda", torch.float16) if on_gpu else (256, "cpu", torch.float32)
    left, right = torch.randn(2, size, size, dtype=dtype).to(device)
    out = torch.empty(size, size, device=device)
    wait = torch.cuda.synchronize if on_gpu else lambda: None
    wait()

    print(flush=True)
    input()  # its turn
    began = time.perf_counter()
    if side == "ours":
        import knobs

        knobs.install()
    if not on_gpu:
        from knobs.backends import cpu
        from knobs.backends.bridge import parts

        if side != "ours":
            del parts.ATTACHED["autotune"]
        cpu.activate()
    matmul[lambda meta: (size // meta["ROWS"], size // meta["COLUMNS"])](left, right, out, size)
    wait()
    seconds = time.perf_counter() - began
    assert torch.allclose(out, left.float() @ right.float(), atol=0.1, rtol=0.01)
    found = {"seconds": seconds, "tuned": hasattr(matmul, "bench_time")}
    found["device"] = torch.cuda.get_device_name() if on_gpu else "the CPU backend"
    rounds = timeit.repeat(lambda: matmul[0, 0](left, right, out, size), number=200, repeat=25)  # the host's share
    print(json.dumps(found | {"launch_us": min(rounds) / 200 * 1e6}))


def spawn(sides, folder):
    """Processes that have done their imports and wait for their turn."""
    clean = {name: text for name, text in os.environ.items() if not name.startswith(("KNOBS_", "TRITON_CACHE_"))}
    processes = []
    for side in sides:
        env = clean | SIDES[side] | {"TRITON_CACHE_DIR": os.path.join(folder, "ours" if side == "ours" else "stock")}
        command = [sys.executable, __file__, "--side", side]
        processes.append(subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0))
    for process in processes:
        process.stdout.readline()
    return processes


def finish(process):
    said, _ = process.communicate(b"\n")
    if process.returncode:
        sys.exit(f"{process.args} failed")
    return json.loads(said)


def verdict(ratio, target):
    return f"{ratio:.3g} x (target {target:g} x: {'met' if ratio <= target else 'MISSED'})"


def warm_start(folder, rounds):
    import knobs.backends

    for package in (knobs, knobs.backends):  # as installed packages are, Triton among them
        compileall.compile_dir(package.__path__[0], quiet=2)
    order = list(SIDES) * rounds
    processes = spawn(["stock, cached", "ours", *order], folder)
    with ThreadPoolExecutor() as pool:
        list(pool.map(finish, processes[:2]))  # these fill the caches
    runs = {side: [] for side in SIDES}
    for side, process in zip(order, processes[2:], strict=True):
        runs[side].append(run := finish(process))
        assert run["tuned"] == (side == "stock"), f"{side}: tuned is {run['tuned']}"
    seconds = {side: statistics.median(run["seconds"] for run in runs[side]) for side in SIDES}
    print(f"Warm start of a matmul with 18 candidates on {run['device']}, median of {rounds}")
    print(f"  {'ours':14} {seconds['ours']:6.3f} s")
    for side, target in TARGETS.items():
        print(f"  {side:14} {seconds[side]:6.3f} s   ours is {verdict(seconds['ours'] / seconds[side], target)}")
    ours, stock = (min(run["launch_us"] for run in runs[side]) for side in ("ours", "stock, cached"))
    print(f"A later launch of an empty grid: {ours:.1f} us, stock {stock:.1f} us; {ours / stock:.2f} x")


def loading(folder):
    from knobs.backends import autotune, cpu
    from knobs.backends.autotune import configuration, document, merging, session
    from knobs.backends.autotune.results import Address, Kernel, Result, Timings, timing_of

    cpu.activate()
    present, candidates = configuration.current(), tuple(f"BLOCK={100 + number}" for number in range(18))
    best = dict.fromkeys((1000, 10000), float("inf"))
    for count in best:
        results = {}
        for number in range(count):
            kernel = Kernel(f"kernel{number // 50}", "0" * 64, ("size",), candidates)
            timings = tuple(timing_of([(number + place + step) / 7 for step in (2, 1, 3)]) for place in range(18))
            results[Address(present, kernel, str(number))] = Result(0, Timings(timings))
        Path(folder, f"{count}.json").write_text(document.dumps(results))
    del results
    for _, count in itertools.product(range(7), best):
        session.forget()
        merging._parsed.clear()
        gc.collect()
        began = time.process_time()
        assert autotune.load(Path(folder, f"{count}.json")) == count
        best[count] = min(best[count], time.process_time() - began)
    print(
        f"Loading 1,000 results: {best[1000] * 1000:.1f} ms; 10,000: {best[10000] * 1000:.1f} ms; "
        f"{verdict(best[10000] / best[1000], 12)}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="starts a side; 0 measures only the loading")
    parser.add_argument("--side", choices=SIDES, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.side:
        start(arguments.side)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            if arguments.rounds:
                warm_start(scratch, arguments.rounds)
            os.environ["TRITON_CACHE_DIR"] = os.path.join(scratch, "ours")
            loading(scratch)
