"""The first launches of a process whose cache is full: after `preload`, beside stock Triton.

Without a GPU the kernels run on our CPU backend, under Triton's own cache for the stock side.
"""

import json
import os
import subprocess
import sys
import tempfile
import time

if sys.path[0] == os.path.dirname(os.path.realpath(__file__)):
    del sys.path[0]  # The scripts here would hide packages of the same names.

VARIANTS = 12


def serve(side, record):
    import torch
    import triton

    global tl
    import triton.language as tl

    import knobs
    from knobs.backends.warm import preload

    @triton.jit
    def norm(rows, out, WIDTH: tl.constexpr):
        at = tl.program_id(0) * WIDTH + tl.arange(0, 256)
        row = tl.load(rows + at)
        tl.store(out + at, row / tl.sqrt(tl.sum(row * row, 0) / WIDTH))

    on_gpu = torch.cuda.is_available()
    if not on_gpu:
        knobs.runtime.backend = "cpu"
    if side != "stock":
        knobs.install()
    if side == "recording":
        knobs.cache.record = record
    began = time.perf_counter()
    future = preload(record) if side == "preloaded" else None
    rows, out = torch.ones(2, 512, device="cuda" if on_gpu else "cpu")
    assert future is None or future.result().loaded == VARIANTS
    times = [time.perf_counter()]
    for width in range(256, 256 + VARIANTS):
        norm[(1,)](rows, out, WIDTH=width)
        times.append(time.perf_counter())
    later = (times[-1] - times[1]) / (VARIANTS - 1)
    print(json.dumps({"start": times[0] - began, "first": times[1] - times[0], "later": later}))


def main():
    with tempfile.TemporaryDirectory() as folder:

        def start(side):
            variables = os.environ | {"TRITON_CACHE_DIR": f"{folder}/{'stock' if side == 'stock' else 'ours'}"}
            command = [sys.executable, __file__, side, f"{folder}/record.jsonl"]
            return subprocess.Popen(command, env=variables, stdout=subprocess.PIPE)

        for filling in [start("stock"), start("recording")]:
            filling.communicate()
        stock, ours = (json.loads(start(side).communicate()[0]) for side in ("stock", "preloaded"))
    for name, label in (("first", "the first launch"), ("later", "each further variant's")):
        ratio = ours[name] / stock[name]
        print(f"{label}: {ours[name] * 1e3:.2f} ms, stock {stock[name] * 1e3:.2f} ms, ratio {ratio:.3f}")
    print(f"preloading {VARIANTS} variants took {ours['start']:.1f} s")


if __name__ == "__main__":
    serve(*sys.argv[1:]) if sys.argv[1:] else main()
