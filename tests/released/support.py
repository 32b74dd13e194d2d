"""Runs the programs in `app/` and the command, on today's code or on the released commit's."""

import json
import os
import subprocess
import sys
from pathlib import Path

from tests.support import ROOT

RELEASED, RELEASED_0_2 = "b01b753", "014ced8"
HERE = Path(__file__).resolve().parent
SIGNING_KEY = "the key that signed the stored files"
STORED_JOB = ("--fixed-digest", "sm80", "gfx942", "tuned")
STORED_JOB_0_2 = (*STORED_JOB, "objects")


def history_is_here():
    return subprocess.run(["git", "cat-file", "-e", RELEASED], cwd=ROOT, capture_output=True).returncode == 0


def unpack_released_code(folder, commit=RELEASED):
    folder.mkdir()
    archive = subprocess.check_output(["git", "archive", commit, "knobs", "backends"], cwd=ROOT)
    subprocess.run(["tar", "x"], input=archive, cwd=folder, check=True)
    return folder


class Machine:
    """A working folder with `cache` in it. `path` goes first on PYTHONPATH, so it selects the code and the Triton."""

    def __init__(self, folder, *path, app=HERE / "app"):
        self.folder, self.app = folder, app
        self.variables = {
            "PYTHONPATH": os.pathsep.join(map(str, filter(None, [*path, os.environ.get("PYTHONPATH"), app]))),
            "TRITON_HOME": folder,
            "TRITON_CACHE_DIR": folder / "cache",
            "PYTHONWARNINGS": "ignore:TRITON_DEFAULT_FP_FUSION is unset",
        }

    def python(self, *words, **variables):
        """What the process prints. It may not warn: that is how damage and unknown formats are reported."""
        variables = {name: str(text) for name, text in {**os.environ, **self.variables, **variables}.items()}
        done = subprocess.run([sys.executable, *words], cwd=self.folder, env=variables, capture_output=True, text=True)
        assert done.returncode == 0 and "KnobWarning" not in done.stderr, done.stdout + done.stderr
        return done.stdout

    def run(self, program, *words, **variables):
        return json.loads(self.python(self.app / program, *words, **variables))

    def knobs(self, *words, **variables):
        return json.loads(self.python("-m", "knobs", *words, "--json", "--no-file", **variables))


def cut_to(today, released):
    """Return today's report without the members that later versions may add."""
    if isinstance(today, dict) and isinstance(released, dict):
        return {name: cut_to(today[name], value) for name, value in released.items() if name in today}
    if isinstance(today, list) and isinstance(released, list) and len(today) == len(released):
        return list(map(cut_to, today, released))
    return today


def assert_warm(report, cold):
    """The job did nothing, and got all that the cold run had made."""
    assert cold["compiled"] and cold["benchmarks"]
    assert (report["compiled"], report["benchmarks"]) == ([], 0)
    assert (report["binaries"], report["winners"]) == (cold["binaries"], cold["winners"])
