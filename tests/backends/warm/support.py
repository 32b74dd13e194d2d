"""Records small programs, warms from the record, and runs them again where a miss is an error."""

import json
import os
import subprocess
import sys
import textwrap

import triton
import triton.language as tl
from click.testing import CliRunner

from knobs.backends.warm.record import record_file
from knobs.cli.main import cli
from tests.support import ROOT

# The program's first argument is its device. `warmup` takes a launch's own path, up to the loading of the binary.
PRELUDE = """\
import collections, enum, sys
import triton
import triton.language as tl
import knobs
from tests.backends.why.support import Tensor
from tests.kernels import AbsentGPU

if sys.argv[1] == "cpu":
    knobs.runtime.backend = "cpu"
else:
    triton.runtime.driver.set_active(AbsentGPU(sys.argv[1]))
print("working", file=open("work.log", "a"))
"""


@triton.jit
def zero(out, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK < 64, "too wide")
    tl.store(out + tl.arange(0, BLOCK), 0)


def write(folder, body, name="train.py", prelude=PRELUDE):
    (folder / name).write_text(prelude + textwrap.dedent(body))


def knobs_run(folder, *arguments, check=True, **variables):
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    done = subprocess.run(
        [sys.executable, "-m", "knobs", "run", *map(str, arguments)],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": path, **variables},
        capture_output=True,
        text=True,
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def take_record(folder, device="sm80", **variables):
    """The program has a cache of its own, so that the test's stays cold."""
    command = ["--record", "record.jsonl", "--", sys.executable, "train.py", device]
    knobs_run(folder, *command, TRITON_CACHE_DIR=str(folder / "recorded"), **variables)
    return folder / "record.jsonl"


def run_strictly(folder, device, **variables):
    return knobs_run(folder, "--set", "cache.on_miss=error", "--", sys.executable, "train.py", device, **variables)


def warm(path, *arguments, status=0, as_json=True, modules=False):
    command = ["warm", str(path), "-j1", *arguments, *["--json"] * as_json, *["--no-modules"] * (not modules)]
    result = CliRunner().invoke(cli, command, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if as_json and result.stdout else result.output


def counts(report):
    return {target: {status: n for status, n in row.items() if n} for target, row in report["targets"].items()}


def variants(path):
    return [line for _, line in record_file.read(str(path)) if "variant" in line]
