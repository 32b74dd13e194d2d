"""`knobs run --summary` and `--trace`, on real jobs."""

import itertools
import json
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from tests.cli.installed import KNOBS, knobs_command

ROOT = Path(__file__).parents[2]


def run(folder, code, *options, command=f"{sys.executable} job.py", **more):
    (folder / "job.py").write_text(textwrap.dedent(code))
    arguments = ("run", "--set", "runtime.backend=cpu", "--trace", "trace.json", *options, "sh", "-c", command)
    done = knobs_command(*arguments, cwd=folder, env={"PYTHONPATH": ROOT}, **more)
    return done, json.loads((folder / "trace.json").read_text())["traceEvents"]


def tracks(events):
    """Return each process's title and the names of its spans, in the order in which a viewer shows them."""
    titles = {each["pid"]: each["args"]["name"] for each in events if each["name"] == "process_name"}
    spans = [each for each in events if each["ph"] == "X"]
    return [(title, [each["name"] for each in spans if each["pid"] == pid]) for pid, title in titles.items()]


def test_the_summary_adds_up_each_rank_and_worker_has_a_track_and_launches_add_nothing(tmp_path):
    code = """
        import os, knobs
        from tests.backends.autotune.kernels import Tuned

        knobs.runtime.fast_launch = False  # Its module would be built after some launches.
        knobs.build.cflags = "-O0"
        tuned, path = Tuned(blocks=(16, 32, 64)), os.path.join(os.environ["KNOBS_JOB_FOLDER"], "timeline-v1")
        tuned()
        size = os.path.getsize(path)
        for _ in range(50):
            tuned()
        print(os.path.getsize(path) - size)
    """
    command = f"RANK=10 {sys.executable} job.py; RANK=2 {sys.executable} job.py; exit 3"
    done, events = run(tmp_path, code, "--summary", "--set", "compilation.jobs=2", command=command, status=3)
    assert done.stdout == "0\n0\n"
    total = re.search(r"knobs: ([\d.]+) s until the last compile or load", done.stderr)[1]
    parts = {part: float(time) for time, part in re.findall(r"([\d.]+) s +\d+%  ([a-z ]*[a-z])", done.stderr)}
    assert list(parts) == ["imports", "waiting for compiles", "tuning", "loading", "the rest"]
    assert f"{sum(parts.values()):.2f}" == total
    assert "%  imports (tests " in done.stderr
    assert "knobs: the costliest kernels: double " in done.stderr

    (first, warm), (second, cold), *others = tracks(events)
    assert (first, second) == ("rank 2", "rank 10")
    assert {"tune double", "compile double", "wait"} <= set(cold)
    assert {"tune double", "load double"} <= set(warm) and "compile double" not in warm
    assert sum(names.count("compile double") for title, names in others if title == "worker of rank 10") == 3

    spans = [each for each in events if each["ph"] == "X"]
    assert max(each["ts"] + each["dur"] for each in spans if each["cat"] == "pick") / 1e6 <= float(total) + 0.01
    for one, other in itertools.combinations(spans, 2):  # A viewer needs the spans of a thread to nest.
        if one["tid"] == other["tid"] and other["ts"] < one["ts"] + one["dur"]:
            assert other["ts"] + other["dur"] <= one["ts"] + one["dur"] + 0.01


def test_timed_imports_warn_and_fail_as_any_other(tmp_path):
    (tmp_path / "old.py").write_text("import warnings, decimal; warnings.warn('old', FutureWarning, stacklevel=2)")
    code = """
        import importlib, traceback
        import old
        importlib.import_module("old")
        try:
            import not_there
        except ImportError as error:
            print([frame.name for frame in traceback.extract_tb(error.__traceback__)])
    """
    done, events = run(tmp_path, code)
    assert done.stdout == "['<module>']\n" and "job.py:3: FutureWarning: old" in done.stderr
    assert "knobs:" not in done.stderr
    ((title, names),) = tracks(events)
    assert title == "job.py" and names.count("import old") == 1 and "import decimal" not in names


@pytest.mark.parametrize(("path", "fault"), [("train.py", "would overwrite"), ("no/t.json", "cannot be written")])
def test_a_trace_that_cannot_be_written_is_refused_before_the_job(tmp_path, path, fault):
    (tmp_path / "train.py").write_text("print(1)")
    done = knobs_command("run", "--trace", path, "echo", "ran", cwd=tmp_path, status=1)
    assert f"--trace {path} {fault}" in done.stderr and not done.stdout
    assert (tmp_path / "train.py").read_text() == "print(1)"


def test_a_trace_replaces_an_earlier_one_if_the_program_has_started(tmp_path):
    _, events = run(tmp_path, "import decimal")
    assert events and run(tmp_path, "", command="exit 127", status=127)[1] == events
    assert run(tmp_path, "", command="true")[1] == []


def test_a_file_that_the_program_wrote_is_not_replaced(tmp_path):
    done = knobs_command("run", "--trace", "t.json", "sh", "-c", "echo mine > t.json", cwd=tmp_path)
    assert "would overwrite" in done.stderr and (tmp_path / "t.json").read_text() == "mine\n"


@pytest.mark.parametrize("redirection", ["2>/dev/full", "2>&-"])
def test_a_summary_that_cannot_be_printed_costs_neither_the_status_nor_the_trace(tmp_path, redirection):
    line = f"'{KNOBS}' run --summary --trace t.json sh -c 'exit 7' {redirection}"
    assert subprocess.run(line, shell=True, cwd=tmp_path).returncode == 7
    assert json.loads((tmp_path / "t.json").read_text())["traceEvents"] == []
