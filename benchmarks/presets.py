"""What presets save at a cold start, and whether results outlast an edit. The default job needs a GPU and fla.

A time is that to the job's first result in a new process, as in `autotune.py`: it counts `import knobs` and
`install()`, and not the other imports or the device's start.
"""

import argparse
import compileall
import gc
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

if sys.path[0] == os.path.dirname(os.path.realpath(__file__)):
    del sys.path[0]  # The scripts here would hide packages of the same names.

JOBS = Path(__file__).resolve().parent / "tuning"
KNOBS = (sys.executable, "-m", "knobs")
PARTS = ("preset", "pretended", "edit", "reading")
TARGETS = {"preset": 0.06, "pretended": 0.005}  # as a share of stock's cold start


def be_the_job(name):
    """Do the imports, wait for a line of input, run the job, and print what that took."""
    import jobs
    import torch
    from triton.runtime.autotuner import Autotuner

    job, is_right = getattr(jobs, name)()
    wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    gc.collect()
    wait()
    print("ready", flush=True)
    if not sys.stdin.readline():
        return
    began = time.perf_counter()
    import knobs

    knobs.install()
    if not torch.cuda.is_available():
        knobs.runtime.backend = "cpu"
    timed, compiled = [], []
    bench = Autotuner._bench

    def counting(tuner, *args, config, **kwargs):
        timed.append(tuner.base_fn.__name__)
        return bench(tuner, *args, config=config, **kwargs)

    Autotuner._bench = counting
    knobs.compilation.listener = lambda src, cache_hit, **_: compiled.extend([] if cache_hit else [src.name])
    result = job()
    wait()
    report = {"seconds": time.perf_counter() - began, "benchmarks": len(timed), "compiles": len(compiled)}
    report |= {"tuned": sorted(set(timed)), "right": bool(is_right(result))}
    print("report", json.dumps(report | {"source": sys.modules.get("fla", jobs).__file__}), flush=True)


def environment(cache, path=JOBS, **variables):
    kept = {name: text for name, text in os.environ.items() if not name.startswith(("KNOBS_", "TRITON_CACHE_"))}
    search = os.pathsep.join(filter(None, [str(path), os.environ.get("PYTHONPATH")]))
    given = {"TRITON_CACHE_DIR": cache, "TRITON_CACHE_AUTOTUNING": 1, "PYTHONPATH": search, **variables}
    return kept | {name: str(value) for name, value in given.items()}


class Job:
    """A process that does its imports and waits for its turn."""

    def __init__(self, name, env, through=()):
        command = [*through, sys.executable, __file__, "--be-the-job", "--job", name]
        self.process = subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def read(self, word):
        """Return the rest of the next line that starts with `word`, or `None` if the job has failed."""
        return next((line.removeprefix(word) for line in self.process.stdout if line.startswith(word)), None)

    def run(self):
        print(file=self.process.stdin, flush=True)
        report = self.read("report")
        self.process.communicate()
        return json.loads(report) if report else {"failed": self.process.returncode}


def in_turns(jobs):
    """Run each job once all have done their imports. Return their reports."""
    ready = {part: job.read("ready") for part, job in jobs.items()}
    return {part: job.run() if ready[part] else {"failed": job.process.wait()} for part, job in jobs.items()}


def commented_copy(folder):
    """Copy the jobs and fla, and put a comment at the top of each file that names Triton."""
    shutil.copytree(JOBS, folder)
    for top in reversed(sys.path):  # fla is two distributions, which may lie in two folders.
        if Path(top, "fla").is_dir():
            shutil.copytree(
                Path(top, "fla"), folder / "fla", dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.pyc")
            )
    for file in folder.rglob("*.py"):
        if b"triton" in file.read_bytes():
            file.write_bytes(b"# A comment.\n" + file.read_bytes())
    return folder


def pretended_build(options, folder, env):
    """Run the job on a pretended card, with the real one hidden. Return its report, with the seconds of all of it."""
    card = options.card
    if card is None:
        card = folder / "card.json"
        described = subprocess.run(
            [*KNOBS, "doctor", "--card"], env=environment(folder / "doctor"), stdout=subprocess.PIPE
        )
        card.write_bytes(described.stdout)
        if described.returncode:
            card = "h100"
    began = time.perf_counter()
    through = [*KNOBS, "run", "--pretend", card, "--skip-launches", "--"]
    report = in_turns({"build": Job(options.job, env | {"CUDA_VISIBLE_DEVICES": ""}, through)})["build"]
    if "seconds" in report:
        report |= {"seconds": time.perf_counter() - began, "right": None, "card": Path(card).name}
    return report


def reading(folder):
    """Return the seconds to read 10,000 winners: of 200 kernels in one file, and of 700 with a file each."""
    from knobs.backends.autotune.presets import finding, preset_file
    from knobs.backends.autotune.results.model import Address, Configuration, Kernel, Result, Timings

    configuration = Configuration("NVIDIA H100 80GB HBM3, 132 SMs (cuda 90)", "3.6.0 0123", "", "")
    winner = ("BLOCK_M=128, BLOCK_N=64, BLOCK_K=32, num_warps=4, num_ctas=1, num_stages=3",)
    seconds = {}
    for label, kernels, files in (("one file", 200, 1), ("700 files", 700, 700)):
        shares = [{} for _ in range(files)]
        for number in range(10000):
            kernel = Kernel(f"kernel{number % kernels}", "0" * 32, ("size",), winner)
            key = f"{number}, 128, 'torch.bfloat16', 'torch.bfloat16', 'torch.float32'"
            shares[number % files][Address(configuration, kernel, key)] = Result(0, Timings([(1.0,)]))
        for number, share in enumerate(shares):
            preset_file.add(str(folder / label / f"{number}.json"), share)
        for _ in range(5):
            began = time.perf_counter()
            found = finding._read_all(str(folder / label), "")
            seconds[label] = min(seconds.get(label, 1e9), time.perf_counter() - began)
        assert sum(len(each.winners) for presets in found.values() for each in presets) == 10000
    return seconds


def measure(options, folder):
    report = {}
    if "reading" in options.parts:
        report["reading"] = reading(folder)
    if options.parts == ["reading"]:
        return report
    cache = options.cache or folder / "tuned"
    if not options.cache:
        report |= in_turns({"tuning": Job(options.job, environment(cache))})
    preset = folder / "preset.json"
    export = [*KNOBS, "tune", "export", "--preset", preset, "--json"]
    report["winners"] = json.loads(subprocess.check_output(export, env=environment(cache)))["results"]
    jobs = {}
    if "pretended" in options.parts:
        image = environment(folder / "image", KNOBS_AUTOTUNING_PRESETS=preset)
        report["build"] = pretended_build(options, folder, image)
        jobs["pretended"] = Job(options.job, image)
    if "preset" in options.parts:
        jobs["preset"] = Job(options.job, environment(folder / "empty", KNOBS_AUTOTUNING_PRESETS=preset))
    if "edit" in options.parts:
        copy = shutil.copytree(cache, folder / "copy", symlinks=True)
        jobs["edit"] = Job(options.job, environment(copy, commented_copy(folder / "edited")))
    report |= in_turns(jobs)
    if "source" in report.get("edit", ()):
        report["edit"]["ran_the_edited_copy"] = report["edit"]["source"].startswith(str(folder / "edited"))
    for part, target in TARGETS.items():
        if options.stock and "seconds" in report.get(part, ()):
            report[part] |= {"of_stock": report[part]["seconds"] / options.stock, "target": target}
    return report


def show(report):
    for label, seconds in report.get("reading", {}).items():
        print(f"Reading 10,000 winners from {label}: {seconds * 1000:.1f} ms (target 100 ms)")
    labels = {
        "tuning": "Tuned from an empty cache",
        "preset": "With presets and an empty cache",
        "build": "The build on a pretended card, with its imports",
        "pretended": "With presets and that build",
        "edit": "After a comment at the top of each kernel file",
    }
    for part, label in labels.items():
        found = report.get(part, {})
        if "seconds" in found:
            ratio = f"; {found['of_stock']:.3g} x stock (target {found['target']} x)" if "target" in found else ""
            wrong = "; WRONG RESULT" if found["right"] is False else ""
            counts = f"{found['benchmarks']} benchmarks, {found['compiles']} compiles"
            print(f"{label}: {found['seconds']:.3f} s, {counts}{ratio}{wrong}")
        elif found:
            print(f"{label}: FAILED")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}; by default all")
    parser.add_argument("--job", default="model", help="a job of tuning/jobs.py; matmul needs no GPU")
    parser.add_argument("--cache", type=Path, help="a cache in which knobs has tuned the job; else it is tuned first")
    parser.add_argument("--stock", type=float, metavar="SECONDS", help="stock's cold start on this machine")
    parser.add_argument("--card", help="the card to pretend; by default this machine's, or else h100")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--be-the-job", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.be_the_job:
        sys.exit(be_the_job(options.job))
    options.parts = options.parts or list(PARTS)
    if set(options.parts) - set(PARTS):
        parser.error(f"choose the parts from {', '.join(PARTS)}")
    import knobs.backends

    for package in (knobs, knobs.backends):  # as installed packages are, Triton among them
        compileall.compile_dir(package.__path__[0], quiet=2)
    with tempfile.TemporaryDirectory() as scratch:
        measured = measure(options, Path(scratch))
    if options.json:
        print(json.dumps(measured))
    else:
        show(measured)
