"""A job's start on a real card, after `knobs run --pretend --skip-launches` has filled the cache without it.

First the job runs under pretence into an empty cache. Then, unless `--no-gpu` is given, it runs on the card with that
cache: once with `autotuning.on_miss=first`, and once tuning as usual. Times leave out the imports and making the model.
"""

import argparse
import ctypes
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TUNING = Path(__file__).resolve().parent / "tuning"
PR_SET_CHILD_SUBREAPER = 36

JOB = """
import gc, json, sys, time
import jobs, torch

call, is_right = getattr(jobs, sys.argv[1])()
gc.collect()
torch.cuda.synchronize()
report = {"began": time.monotonic(), "cpu before": time.process_time()}
result = call()
torch.cuda.synchronize()
report["seconds"] = time.monotonic() - report["began"]
report["is right"] = sys.argv[3] == "real" and bool(is_right(result))
with open(sys.argv[2], "w") as file:
    json.dump(report, file)
"""


def run(folder, job, side, knobs_options):
    """Run the job in a new process, under knobs unless `knobs_options` is `None`. Return what it reports."""
    script, report = folder / "job.py", folder / "report.json"
    script.write_text(JOB)
    variables = {name: text for name, text in os.environ.items() if not name.startswith(("KNOBS_", "TRITON_CACHE_"))}
    variables["TRITON_CACHE_DIR"] = str(folder / ("stock" if knobs_options is None else "cache"))
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(TUNING), variables.get("PYTHONPATH")]))
    knobs = [] if knobs_options is None else [sys.executable, "-m", "knobs", "run", "--no-file", *knobs_options, "--"]
    subprocess.run([*knobs, sys.executable, script, job, report, side], env=variables, stdout=sys.stderr, check=True)
    return json.loads(report.read_text())


def binaries(folder):
    """Return the paths of the cache's kernels, and of its C modules."""
    return [set((folder / "cache").rglob(pattern)) for pattern in ("*.cubin", "*.so")]


def pretended(folder, options):
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)  # so that the time of workers which outlive the job counts
    started = time.monotonic()
    report = run(folder, options.job, "pretended", ["--pretend", options.card, "--skip-launches"])
    ended = time.monotonic()
    while time.monotonic() < ended + 5:
        try:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                time.sleep(0.05)
        except ChildProcessError:
            break
    used, cores = resource.getrusage(resource.RUSAGE_CHILDREN), options.cores or len(os.sched_getaffinity(0))
    cpu, seconds = used.ru_utime + used.ru_stime - report["cpu before"], ended - report["began"]
    variants, modules = map(len, binaries(folder))
    return {
        "variants": variants,
        "C modules": modules,
        "seconds with the imports": ended - started,
        "seconds": seconds,
        "seconds until the job's own end": report["seconds"],
        "CPU seconds": cpu,
        "cores": cores,
        "share of the cores that was busy (target 0.85)": cpu / seconds / cores,
    }


def real(folder, options, on_miss):
    before = binaries(folder)
    report = run(folder, options.job, "real", ["--set", f"autotuning.on_miss={on_miss}"])
    kernels, modules = (
        sorted(path.name for path in now - then) for now, then in zip(binaries(folder), before, strict=True)
    )
    figures = {"compiles": len(kernels), "C builds": len(modules), "which": kernels + modules}
    return figures | {"seconds to the first result": report["seconds"], "is right": report["is right"]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--job", default="model", help="a job of tuning/jobs.py")
    parser.add_argument("--card", default="h100")
    parser.add_argument("--cores", type=int, help="how many there are, if a quota allows fewer than it seems")
    parser.add_argument("--no-gpu", action="store_true")
    parser.add_argument("--stock", action="store_true", help="also time stock's cold start, which takes minutes")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    parts = {}

    def done(name, figures):
        parts[name] = figures
        lines = [f"  {label}: {round(value, 3) if type(value) is float else value}" for label, value in figures.items()]
        print(name, *lines, sep="\n", file=sys.stderr if options.json else sys.stdout, flush=True)

    with tempfile.TemporaryDirectory() as name:
        done("pretended", pretended(Path(name), options))
        for on_miss in () if options.no_gpu else ("first", "tune"):
            done(on_miss, real(Path(name), options, on_miss))
        if options.stock and not options.no_gpu:
            stock = run(Path(name), options.job, "real", None)["seconds"]
            ratio = parts["tune"]["seconds to the first result"] / stock
            done("stock", {"seconds to the first result": stock, "ours, as a share of that (target 0.025)": ratio})
    if options.json:
        print(json.dumps(parts, indent=2))


if __name__ == "__main__":
    main()
