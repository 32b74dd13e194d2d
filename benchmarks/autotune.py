"""Autotuning beside stock Triton. Name the parts to run; without any, all run that need no GPU.

A figure is the time to a job's first result in a new process. It counts `import knobs` and `install()`, and not the
imports of torch, Triton and fla or the device's start. Without a GPU the kernels run on our CPU backend, under
Triton's own autotuner and cache for the stock side.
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
from pathlib import Path

SIDE = Path(__file__).parent / "tuning" / "side.py"
RANKS = 8


class Side:
    """A process that does its imports and waits for its turn. Its cache is empty unless it is given one."""

    def __init__(self, folder, *words, cache=None, **variables):
        env = {name: text for name, text in os.environ.items() if not name.startswith(("KNOBS_", "TRITON_CACHE_"))}
        env |= variables | {"TRITON_CACHE_DIR": os.path.join(folder, cache) if cache else tempfile.mkdtemp(dir=folder)}
        command = [sys.executable, SIDE, *words]
        self.process = subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def read(self):
        return self.process.stdout.readline() or sys.exit(f"{self.process.args} failed")

    def send(self, request):
        print(json.dumps(request), file=self.process.stdin, flush=True)

    def ask(self, request):
        self.send(request)
        return json.loads(self.read())

    def close(self):
        self.process.communicate()


def ready(*sides):
    """No import may run beside a measurement."""
    for side in sides:
        side.read()
    return sides


def run(*sides):
    """Start these at once, and end them. Returns the report of the slowest."""
    for side in sides:
        side.send("start")
    reports = [json.loads(side.read()) for side in sides]
    for side in sides:
        side.process.stdin.close()
    for side in sides:
        side.process.wait()
    return max(reports, key=lambda report: report["seconds"])


def verdict(ratio, target):
    return f"{ratio:.3g} x (target {target:g} x: {'met' if ratio <= target else 'MISSED'})"


def show(label, ours, stock, target, unit="s"):
    print(f"  {label:44} {ours:7.3f} {unit}, stock {stock:7.3f} {unit}: {verdict(ours / stock, target)}", flush=True)


def show_picks(pairs, target):
    show("the picks together", sum(ours for ours, _ in pairs), sum(stock for _, stock in pairs), target, "ms")


def cold_start(folder, job, tuned_target=0.25, guessed_target=0.08, picks_target=1.03):
    guessing = Side(folder, job, "ours", KNOBS_AUTOTUNING_ON_MISS="background")
    tuning, guessing, stock = ready(Side(folder, job, "ours"), guessing, Side(folder, job))
    tuned, guessed, peer = run(tuning), run(guessing), stock.ask("start")
    print(f"Cold start of {job} on {peer['device']}")
    show("the tuned first result", tuned["seconds"], peer["seconds"], tuned_target)
    show("the first result with on_miss = background", guessed["seconds"], peer["seconds"], guessed_target)
    show_picks(stock.ask(tuned["picks"]), picks_target)
    stock.close()


def matmul(folder):
    """A cold start of a matmul with 24 candidates."""
    cold_start(folder, "matmul")


def gla(folder):
    """A cold start of fla's chunk_gla. It needs a GPU and fla-core, and stock takes minutes."""
    cold_start(folder, "gla", 0.09)


def model(folder):
    """A cold start of a KDA model. It needs a GPU, flash-linear-attention and transformers; stock takes 7 minutes."""
    cold_start(folder, "model", 0.12, 0.06, 1.01)


def picks(folder):
    """Our picks against an exhaustive search's, for matmuls of 16 to 8,192 rows and attention. It needs a GPU."""
    for job in ("matmuls", "attention"):
        exhaustive = Side(folder, job, "ours", KNOBS_AUTOTUNING_SEARCH="exhaustive")
        racing, exhaustive = ready(Side(folder, job, "ours"), exhaustive)
        raced, peer = run(racing), exhaustive.ask("start")
        print(f"{job} on {peer['device']}: {raced['seconds']:.1f} s, and {peer['seconds']:.1f} s if exhaustive")
        for ours, best in exhaustive.ask(raced["picks"]):
            print(f"  our pick {ours:.4f} ms, the exhaustive one {best:.4f} ms: {verdict(ours / best, 1.03)}")
        exhaustive.close()


def ranks(folder, job="matmul"):
    """Eight ranks on one cache. They share one device, so each candidate is launched once and not timed."""
    sides = [
        Side(folder, job, "untimed", side, cache=f"{side}-{job}", LOCAL_WORLD_SIZE=str(RANKS))
        for side in ["ours"] * RANKS + ["stock"] * RANKS
    ]
    ready(*sides)
    ours, stock = run(*sides[:RANKS]), run(*sides[RANKS:])
    print(f"{RANKS} ranks of {job} on {ours['device']}")
    show("the compiles, until the last rank's result", ours["seconds"], stock["seconds"], 0.3)


def gla_ranks(folder):
    """The same for chunk_gla."""
    ranks(folder, "gla")


def in_turns(folder, rounds, *words):
    """The median seconds of our side and of stock's."""
    sides = ready(*[Side(folder, *words, *more) for _ in range(rounds) for more in (["ours"], [])])
    seconds = [run(side)["seconds"] for side in sides]
    return statistics.median(seconds[::2]), statistics.median(seconds[1::2])


def sm80(folder):
    """The matmul's compiles for a GPU that need not be here, on two cores."""
    print("24 candidates for sm80 on 2 cores")
    show("the compiles", *in_turns(folder, 1, "sm80", "untimed"), 0.7)


def quick(folder):
    """A kernel for which workers do not pay."""
    print("Cold start of an add with 2 candidates, median of 3")
    show("the tuned first result", *in_turns(folder, 3, "quick"), 1)


def warm(folder):
    """The matmul with full caches."""

    def side(name, cached):
        return Side(folder, "matmul", name, cache=name, TRITON_CACHE_AUTOTUNING=cached)

    kinds = [("ours", "1"), ("stock", "1"), ("stock", "0")]
    filling, rounds = [side(*kind) for kind in kinds[:2]], [[side(*kind) for kind in kinds] for _ in range(3)]
    ready(*filling, *itertools.chain(*rounds))
    run(*filling)
    seconds = [[], [], []]
    for place, each in itertools.chain(*map(enumerate, rounds)):
        report = run(each)
        assert report["tuned"] == (place == 2)
        seconds[place].append(report["seconds"])
    ours, cached, default = map(statistics.median, seconds)
    print(f"Warm start of the matmul on {report['device']}, median of 3")
    show("against stock's default", ours, default, 0.1)
    show("against stock's own store", ours, cached, 0.5)


def loading(folder):
    """How loading grows with the store."""
    os.environ["TRITON_CACHE_DIR"] = os.path.join(folder, "loading")
    from knobs.backends import autotune, cpu
    from knobs.backends.autotune.results import configuration, document, merging, session
    from knobs.backends.autotune.results.model import Address, Kernel, Result, Timings, timing_of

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


PARTS = {part.__name__: part for part in (matmul, ranks, sm80, quick, warm, loading, picks, gla, gla_ranks, model)}
NEED_A_GPU = ("picks", "gla", "gla_ranks", "model")

if __name__ == "__main__":
    listing = "\n".join(f"  {name:10} {part.__doc__}" for name, part in PARTS.items())
    parser = argparse.ArgumentParser(description=__doc__, epilog=listing, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART")
    names = parser.parse_args().parts or [name for name in PARTS if name not in NEED_A_GPU]
    unknown = set(names) - set(PARTS)
    if unknown:
        parser.error(f"there is no part {min(unknown)!r}; choose from {', '.join(PARTS)}")
    import knobs.backends

    for package in (knobs, knobs.backends):  # as installed packages are, Triton among them
        compileall.compile_dir(package.__path__[0], quiet=2)
    with tempfile.TemporaryDirectory() as scratch:
        for name in names:
            PARTS[name](scratch)
