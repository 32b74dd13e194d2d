"""Several processes share one cache under faults, and every binary is compared with a clean compile. Needs no GPU.

python benchmarks/faults.py [--faults N] [--seed N] [--processes N] [--stock] [--json]

It exits with 1 if a binary was wrong or a job stopped. It needs redis-server, and `unshare` for a disk to fill.
The seed decides each job's faults; how the jobs interleave is up to the machine.
"""

import argparse
import contextlib
import functools
import gc
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

DISK_SIZE = "12m"
MAX_ENTRIES = 100  # of 128 variants, so that eviction goes on too


def in_private_mounts():
    """Run this script again where its mounts are seen by no one else, and end with it."""
    unshare = ["unshare", "--mount", *([] if os.geteuid() == 0 else ["--map-root-user"])]
    # A killed job's workers may still be starting, and write to the folder while it is removed.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        return subprocess.call([*unshare, sys.executable, __file__, *sys.argv[1:], "--folder", folder])


def mounted(folder, size):
    folder.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", folder], check=True)
    return folder


def use_our_cache(workload, server, scratch, patience):
    import knobs

    knobs.install()
    knobs.redis.url, knobs.cache.signing_key = server.url, "key"
    knobs.cache.max_entries = MAX_ENTRIES
    for name in ("compiled", "fetched", "fetched"):  # The jobs are forked with every module loaded.
        knobs.cache.dir = scratch / name
        workload.binaries(tuned=False)
    workload.binaries(tuned=True)
    knobs.compilation.jobs = 2  # From here on, each job starts workers when it tunes.
    knobs.cache.lock_timeout = knobs.redis.timeout = knobs.redis.lease = patience


def run(options):
    for name in [name for name in os.environ if name.startswith(("TRITON_", "KNOBS_"))]:
        del os.environ[name]  # They could name another cache or server.
    os.environ["MLIR_DISABLE_MULTITHREADING"] = "1"  # A forked job has none of its parent's threads.
    import triton
    from faulting.job import Job
    from faulting.server import Server
    from faulting.supervisor import FAILURES, FAULTS, PATIENCE, Supervisor
    from faulting.workload import Workload

    def show_progress(landed):
        if sys.stderr.isatty():
            print(f"{landed:,} of {options.faults:,} faults", end="\r", file=sys.stderr)

    start = time.monotonic()
    disk, scratch = mounted(options.folder / "disk", DISK_SIZE), mounted(options.folder / "scratch", "256m")
    workload = Workload(scratch)
    right = workload.clean_binaries(scratch / "clean")
    with contextlib.nullcontext() if options.stock else contextlib.closing(Server(scratch)) as server:
        if server:
            use_our_cache(workload, server, scratch, PATIENCE)
        triton.knobs.cache.dir = str(disk / "cache")
        gc.freeze()  # A collection in a job would copy all of the parent's pages.
        make_job = functools.partial(Job, workload, right, disk, server)
        supervisor = Supervisor(make_job, disk, scratch, server, options.seed)
        supervisor.run(options.faults, options.processes, show_progress)
        gc.unfreeze()
    counts = supervisor.counts
    return {
        "seconds": round(time.monotonic() - start, 1),
        "landed": {fault: counts[fault] for fault in FAULTS},
        **{name: counts[name] for name in ("compiled", "checked", "tuned", *FAILURES)},
        "first failures": supervisor.failures,
    }


def show(result):
    for fault, count in result["landed"].items():
        print(f"{count:10,}  {fault}")
    print(f"{sum(result['landed'].values()):10,}  faults landed in {result['seconds']} s")
    print(f"{result['checked']:10,}  binaries checked, {result['compiled']:,} of them just compiled")
    print(f"{result['tuned']:10,}  tunings of three candidates")
    print(f"{result['wrong binary']:10,}  wrong binaries (target: 0)")
    print(f"{result['stopped job']:10,}  stopped jobs (target: 0)")
    print(*result["first failures"], sep="\n", end="")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--faults", type=int, default=5000, help="go on until so many have landed")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--processes", type=int, default=4)
    parser.add_argument("--stock", action="store_true", help="use stock Triton's cache, which has no Redis")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.folder:
        return in_private_mounts()
    result = run(options)
    print(json.dumps(result)) if options.json else show(result)
    return bool(result["first failures"])


if __name__ == "__main__":
    sys.exit(main())
