"""Our cache beside stock Triton's: starts, hits, ranks that compile together, and large caches. Needs no GPU.

python benchmarks/cache.py [start] [ranks] [scale] [--variants N]
"""

import argparse
import functools
import hashlib
import itertools
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

# The knobs.py in this folder would step aside, but loading it would count towards the time of `import knobs`.
sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(os.path.realpath(__file__))]

RANKS = 8
VARIANTS = list(itertools.product((64, 128, 32), (64, 128, 32), (32, 64)))


@triton.jit
def matmul(a, b, c, n, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    rows = tl.program_id(0) * M + tl.arange(0, M)[:, None]
    columns = tl.program_id(1) * N + tl.arange(0, N)[None, :]
    total = tl.zeros((M, N), tl.float32)
    for start in range(0, n, K):
        inner = start + tl.arange(0, K)
        total += tl.dot(tl.load(a + rows * n + inner[None, :]), tl.load(b + inner[:, None] * n + columns))
    tl.store(c + rows * n + columns, total.to(tl.float16))


def compile_matmul(variant):
    constants = dict(zip("MNK", variant, strict=True))
    signature = {"a": "*fp16", "b": "*fp16", "c": "*fp16", "n": "i32", **dict.fromkeys(constants, "constexpr")}
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(4)}
    return triton.compile(ASTSource(matmul, signature, constants, aligned), target=GPUTarget("cuda", 90, 32))


def timed(function, *args):
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start


def take_side(side):
    if side == "ours":
        import knobs

        knobs.install()


def child_start(side):
    first = timed(lambda: (take_side(side), compile_matmul(VARIANTS[0])))
    return first, statistics.median(timed(compile_matmul, VARIANTS[0]) for _ in range(100))


def child_rank(side, variants):
    def cpu():
        return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))

    hits = []
    triton.knobs.compilation.listener = lambda *, cache_hit, **_: hits.append(cache_hit)
    print("ready", flush=True)
    input()
    before = cpu()
    wall = timed(lambda: (take_side(side), [compile_matmul(variant) for variant in VARIANTS[: int(variants)]]))
    return hits.count(False), cpu() - before, wall


@functools.cache
def byte_code():
    return tempfile.TemporaryDirectory()


def environment(folder):
    clean = {name: value for name, value in os.environ.items() if not name.startswith(("TRITON_", "KNOBS_"))}
    clean.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its byte code
    clean["PYTHONPYCACHEPREFIX"] = byte_code().name
    return {**clean, "TRITON_CACHE_DIR": folder, "PYTHONWARNINGS": "ignore"}


def spawn(folder, *arguments):
    command = [sys.executable, __file__, "--child", *map(str, arguments)]
    return subprocess.Popen(command, env=environment(folder), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def result(process):
    return json.loads(process.communicate()[0])


def report(what, ours, other, unit, target, other_name="stock"):
    ratio = ours / other
    verdict = "" if target is None else f"target <= {target:<5} {'met' if ratio <= target else 'MISSED'}"
    print(
        f"{what:34}{ours:9.3f} {unit:3}  {other_name} {other:9.3f} {unit:3}  ratio {ratio:6.3f}  {verdict}", flush=True
    )


def start(folder, _):
    result(spawn(folder, "start", "ours"))
    rounds = [[result(spawn(folder, "start", side)) for side in ("ours", "stock")] for _ in range(5)]
    for index, (what, target) in enumerate([("first warm result", 0.3), ("a later hit", 1.5)]):
        ours, stock = (min(each[side][index] for each in rounds) * 1e3 for side in (0, 1))
        report(what, ours, stock, "ms", target)


def ranks(folder, variants):
    totals = []
    result(spawn(folder, "start", "ours"))  # neither side should pay for byte code
    for side in ("ours", "stock"):
        processes = [spawn(os.path.join(folder, side), "rank", side, variants) for _ in range(RANKS)]
        for process in processes:
            process.stdout.readline()
        for process in processes:
            print(file=process.stdin, flush=True)
        compiles, cpu, wall = zip(*map(result, processes), strict=True)
        totals.append((sum(compiles), sum(cpu), max(wall)))
    (ours, stock), label = totals, f"{RANKS} ranks x {variants} variants"
    print(f"{label + ', compiles':34}{ours[0]:9}      stock {stock[0]:9}      target {variants}")
    report(f"{label}, CPU", ours[1], stock[1], "s", 0.3)
    report(f"{label}, wall", ours[2], stock[2], "s", 1.1)


def scale(folder, _):
    import knobs
    from knobs.backends.cache import FileCacheManager
    from knobs.backends.cache.entry import key_of

    numbers = itertools.count()
    metadata = json.dumps({"target": {"backend": "cuda", "arch": 90}})

    def new_key():
        return key_of(hashlib.sha256(b"%d" % next(numbers)).hexdigest())

    def store(key):
        with FileCacheManager(key) as manager:
            manager.get_group("k.json")
            group = {"k.cubin": manager.put(bytes(5000), "k.cubin"), "k.json": manager.put(metadata, "k.json")}
            manager.put_group("k.json", group)

    def fill(root, size):
        """Most entries are links to another's files: listing them costs the same, and making them far less."""
        for index in range(size):
            if index % 10_000 == 0:
                model = new_key()
                store(model)
                continue
            copy = os.path.join(root, new_key())
            os.mkdir(copy)
            for name in ("k.json", "__grp__k.json"):
                os.link(os.path.join(root, model, name), os.path.join(copy, name))

    def command(root, *arguments):
        """Seconds and peak megabytes. A small go-between keeps this process's own memory out of the figure."""
        measure = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], stdout=s.DEVNULL, check=True);"
        measure += "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
        began = time.perf_counter()
        line = [sys.executable, "-c", measure, sys.executable, "-m", "knobs", "cache", *arguments]
        peak = subprocess.check_output(line, env=environment(root))
        return time.perf_counter() - began, int(peak) / 1000

    roots = {size: os.path.join(folder, str(size)) for size in (100_000, 10_000)}
    for size, root in roots.items():
        with knobs.cache.scope(dir=root):
            fill(root, size)
    stores, hits = {size: [] for size in roots}, {size: [] for size in roots}
    for _, size in itertools.product(range(200), roots):
        with knobs.cache.scope(dir=roots[size], max_entries=2 * size):
            key = new_key()
            stores[size].append(timed(store, key))
            hits[size].append(timed(lambda key=key: FileCacheManager(key).get_group("k.json")))
    for what, times in (("look-up", hits), ("store", stores)):
        large, small = (statistics.median(times[size]) * 1e3 for size in roots)
        report(f"{what}, 100,000 entries", large, small, "ms", 1.25, "10,000")
    for name in ("ls", "prune"):
        options = {size: ["--max-entries", str(size * 9 // 10)] if name == "prune" else [] for size in roots}
        (large, peak), (small, _) = (command(root, name, *options[size]) for size, root in roots.items())
        report(f"{name}, 100,000 entries", large, small, "s", 12, "10,000")
        print(f"{name + ', peak memory':34}{peak:9.0f} MB   target < 200 {'met' if peak < 200 else 'MISSED'}")


def main():
    if sys.argv[1:2] == ["--child"]:
        print(json.dumps({"start": child_start, "rank": child_rank}[sys.argv[2]](*sys.argv[3:])))
        return
    parts = {"start": start, "ranks": ranks, "scale": scale}
    cores = len(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)}; all by default")
    parser.add_argument(
        "--variants",
        type=int,
        choices=range(1, len(VARIANTS) + 1),
        metavar="N",
        default=len(VARIANTS) if cores >= RANKS else 4,
        help="kernels for each rank; 18, or 4 on a machine with fewer cores than ranks",
    )
    arguments = parser.parse_args()
    unknown = set(arguments.parts) - set(parts)
    if unknown:
        parser.error(f"no such part: {', '.join(unknown)}")
    print(f"Triton {triton.__version__}, Python {sys.version.split()[0]}, {cores} cores")
    for name in arguments.parts or parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](folder, arguments.variants)


if __name__ == "__main__":
    main()
