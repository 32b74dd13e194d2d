"""How much of a library's own test suite passes on a pretended card, and whether it still catches faults there.

    pip download --no-deps --no-binary :all: liger-kernel==0.8.7 && tar xf liger_kernel-0.8.7.tar.gz
    python benchmarks/pretended_suite.py liger_kernel-0.8.7 test/transformers --count 60

It runs a seeded sample of the tests, unmodified. Then it spoils every floating-point store in a copy of the
library, and runs again the tests that passed and launched a kernel: each should now fail, unless it
compares a kernel only with itself. With `--gpu` the sample also
runs on the real card, and only the tests that pass there count.
"""

import argparse
import ast
import hashlib
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

SPOIL = """
import triton as _triton
import triton.language as _tl

@_triton.jit
def _spoil(value):
    value = _tl.where(True, value, value)
    if value.dtype.is_floating():
        value = (value.to(_tl.float32) * -2 + 1).to(value.dtype)
    return value
"""

# This file is also a plugin of the pytest that it starts.


def _note(**fields):
    with open(os.environ["SUITE_LOG"], "a") as log:
        log.write(json.dumps(fields) + "\n")


def pytest_collection_modifyitems(items):
    request = json.loads(os.environ["SUITE_REQUEST"])
    if request["tests"] is None:
        items.sort(key=lambda item: hashlib.sha256(f"{request['seed']} {item.nodeid}".encode()).digest())
        items[:] = [item for item in items if not _is_marked_to_skip(item)][: request["count"]]
    else:
        items[:] = [item for item in items if item.nodeid in request["tests"]]
    items.sort(key=lambda item: item.nodeid)
    _note(chosen=[item.nodeid for item in items])


def _is_marked_to_skip(item):
    conditions = [mark.args[0] if mark.args else mark.kwargs.get("condition") for mark in item.iter_markers("skipif")]
    return item.get_closest_marker("skip") or any(each and not isinstance(each, str) for each in conditions)


def pytest_runtest_logstart(nodeid):
    import triton

    _launched.clear()
    triton.knobs.runtime.launch_enter_hook = _note_launch
    _note(began=nodeid)


_launched = set()


def _note_launch(description):
    _launched.add(description.get()["name"])


def pytest_runtest_logreport(report):
    if report.when == "call" or (report.when == "setup" and not report.passed):
        why = report.longrepr[2] if isinstance(report.longrepr, tuple) else getattr(report.longrepr, "reprcrash", "")
        why = " ".join(str(getattr(why, "message", why)).split())[:300]
        _note(test=report.nodeid, outcome=report.outcome, why=why, seconds=report.duration, kernels=sorted(_launched))


# The benchmark


def run(options, source, tests, *, pretend):
    """Return each test's result by its id. A test that crashes or takes too long ends its pytest; another goes on."""
    results = {}
    while tests is None or tests:
        lines, fate = run_pytest(options, source, tests, pretend)
        chosen = next((line["chosen"] for line in lines if "chosen" in line), None)
        begun = [line["began"] for line in lines if "began" in line]
        if not (chosen and begun):
            sys.exit(f"pytest ran no test: {fate}")
        results |= {line["test"]: line for line in lines if "test" in line}
        results.setdefault(begun[-1], {"outcome": "failed", "why": fate, "kernels": []})
        tests = [test for test in chosen if test not in results]
    return results


def run_pytest(options, source, tests, pretend):
    def limit_memory():
        if pretend:
            resource.setrlimit(resource.RLIMIT_DATA, (options.memory << 30,) * 2)

    with tempfile.TemporaryDirectory() as folder:
        log, output = Path(folder, "log"), Path(folder, "output")
        log.touch()
        shutil.copy(__file__, folder)  # Its own folder has a knobs.py.
        variables = os.environ | {
            "SUITE_LOG": str(log),
            "SUITE_REQUEST": json.dumps({"tests": tests, "seed": options.seed, "count": options.count}),
            "PYTHONPATH": os.pathsep.join(filter(None, [str(source), folder, os.environ.get("PYTHONPATH")])),
            "KNOBS_AUTOTUNING_ON_MISS": "first",
        }
        files = sorted({test.partition("::")[0] for test in tests}) if tests else options.tests
        command = [sys.executable, "-m", "knobs", "run", "--no-file", *(["--pretend", options.card] if pretend else [])]
        command += ["--", sys.executable, "-m", "pytest", "-q", "-p", Path(__file__).stem, "-p", "no:cacheprovider"]
        command += ["-o", f"pythonpath={source} ."]  # The suite's own setting would hide the copy with the faults.
        command += ["-o", "addopts=", "--tb=line", "--continue-on-collection-errors", *files]
        with open(output, "w") as file:
            streams = {"stdout": file, "stderr": file}
            job = subprocess.Popen(command, cwd=options.root, env=variables, preexec_fn=limit_memory, **streams)
        fate = ""
        while job.poll() is None:
            time.sleep(0.2)
            if log.stat().st_size and time.time() - log.stat().st_mtime > options.timeout and not fate:
                fate = f"it took more than {options.timeout} s"
                job.terminate()
        fate = fate or f"pytest ended with status {job.returncode}: {output.read_text()[-300:]}"
        return [json.loads(line) for line in log.read_text().splitlines()], fate


def plant_faults(folder):
    """Spoil the value of every `store`, also a descriptor's, and `tl.atomic_add` in the Python files under `folder`."""
    for path in folder.rglob("*.py"):
        tree = ast.parse(path.read_text())
        calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call) and len(node.args) > 1]
        stores = [call for call in calls if ast.unparse(call.func).endswith((".store", "tl.atomic_add"))]
        for call in stores:
            call.args[1] = ast.Call(ast.Name("_spoil"), [call.args[1]], [])
        if stores:
            first = next(
                place for place, node in enumerate(tree.body) if isinstance(node, ast.FunctionDef | ast.ClassDef)
            )
            tree.body[first:first] = ast.parse(SPOIL).body
            path.write_text(ast.unparse(tree))


def passed(results):
    return [test for test, result in results.items() if result["outcome"] == "passed"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("root", type=Path, help="the unpacked sdist")
    parser.add_argument("tests", nargs="+", help="its files or folders of tests")
    parser.add_argument("--source", default="src", help="its folder that holds the package")
    parser.add_argument("--card", default="h100")
    parser.add_argument("--count", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--timeout", type=int, default=120, help="seconds for one test")
    parser.add_argument("--memory", type=int, default=16, help="GiB for the pretended tests")
    parser.add_argument("--gpu", action="store_true", help="also run the sample on the real card")
    parser.add_argument("--no-faults", action="store_true")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    source = (options.root / options.source).resolve()

    sample = passed(run(options, source, None, pretend=False)) if options.gpu else None
    results = run(options, source, sample, pretend=True)
    others = {
        test: f"{each['outcome']}: {each['why']}" for test, each in results.items() if each["outcome"] != "passed"
    }
    report = {"tests": len(results), **Counter(each["outcome"] for each in results.values()), "not passed": others}
    if not options.no_faults:
        with tempfile.TemporaryDirectory() as folder:
            spoilt = shutil.copytree(source, Path(folder, "source"))
            plant_faults(spoilt)
            launching = [test for test in passed(results) if results[test]["kernels"]]
            with_faults = run(options, spoilt, launching, pretend=True)
            unnoticed = passed(with_faults)
            if options.gpu:  # Some tests compare a kernel only with itself.
                unnoticed = sorted(set(unnoticed) - set(passed(run(options, spoilt, unnoticed, pretend=False))))
        causes = Counter(each["why"].partition(":")[0][:40] for each in with_faults.values() if each["why"])
        report |= {"with faults": len(launching), "failed with": causes, "pass with faults": unnoticed}
    if options.json:
        return print(json.dumps(report, indent=2))
    print(f"{report.get('passed', 0)} of {len(results)} tests pass on a pretended {options.card}")
    for test, why in others.items():
        print(f"  {test}\n    {why}")
    if not options.no_faults:
        print(f"{len(unnoticed)} of {len(launching)} still pass with faults in the kernels", *unnoticed, sep="\n  ")


if __name__ == "__main__":
    main()
