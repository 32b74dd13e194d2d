"""Whole programs and test suites under `knobs run --pretend` and `pytest --knobs-pretend`."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.backends.build.cuda import described_libcuda
from tests.cli.installed import knobs_command
from tests.support import ROOT, run_python

JOB = """
from tests.backends.pretend.kernels import *
kernel = tuned((32, 1), TOO_WIDE, (64, 2))
for count in (64, 63):
    launch(kernel, count=count)
"""

ON_THE_CARD = """
import knobs
knobs.install()
import triton, triton.backends.nvidia.driver as nvidia
from knobs.backends.launch import building
from tests.backends.pretend.kernels import *
from tests.kernels import AbsentGPU
triton.runtime.driver.set_active(driver := AbsentGPU("sm90"))
driver.utils = nvidia.CudaUtils()
for count in (64, 63):
    for kernel in tuned((32, 1), TOO_WIDE, (64, 2)).warmup(MockTensor(tl.float32), count, grid=(1,)):
        nvidia.CudaLauncher(kernel.src, kernel.metadata)
assert building.cached()
"""

SUITE = """
import pytest, torch
from tests.backends.pretend.kernels import only_for_a_gpu
from tests.backends.pretend.on_a_card import *

def test_needs_the_card():
    only_for_a_gpu[(1,)](torch.zeros(1, device="cuda", dtype=torch.int32))

def test_would_pass_for_the_wrong_reason():
    with pytest.raises(RuntimeError):
        test_needs_the_card()

def test_compiled_functions_run_eagerly():
    function = torch.compile(lambda x: (doubled(x), torch.compiler.is_compiling()), fullgraph=True)
    out, was_compiled = function(torch.ones(2, device="cuda"))
    assert out.is_cuda and out.tolist() == [2, 2] and not was_compiled
    from torch.nn.attention.flex_attention import flex_attention
    values = torch.ones(1, 1, 4, 16, device="cuda", requires_grad=True)
    torch.compile(flex_attention)(values, values, values).sum().backward()
    assert values.grad.is_cuda
"""


def run(folder, code, *options, status=0):
    (folder / "job.py").write_text(code)
    command = ["run", "--pretend", "h100", "--skip-launches", *options, "--", sys.executable, "job.py"]
    return knobs_command(*command, cwd=folder, env={"PYTHONPATH": ROOT_AND_TRITON}, status=status).stderr


ROOT_AND_TRITON = ":".join([str(ROOT), *(path for path in sys.path if Path(path, "triton").is_dir())])


@pytest.mark.contract
@pytest.mark.slow
def test_the_card_then_compiles_and_builds_nothing(tmp_path):
    flags = {"KNOBS_BUILD_CFLAGS": "-O0"}
    said = run(tmp_path, JOB, "--set", "build.cflags=-O0")
    assert said.count("pretending to have one NVIDIA H100") == 1 and "knobs: warning" not in said
    assert "has 6 variants of 1 kernel" in said and "2 of 6  needs 2,048 threads, and the card has 1,024" in said
    libcuda = described_libcuda(tmp_path / "driver").parent
    run_python(
        ON_THE_CARD, env={"PATH": tmp_path, "TRITON_LIBCUDA_PATH": libcuda, "KNOBS_CACHE_ON_MISS": "error"} | flags
    )


def test_the_status_is_1_for_what_the_program_could_not_notice(tmp_path):
    job = """
from tests.backends.pretend.kernels import *
launch(tuned(TOO_WIDE, (32, 64)))
crowded[(1,)](MockTensor(tl.float32), 2048, num_warps=1, maxnreg=24)
triton.jit(fill)[(1,)](MockTensor(tl.float32), 16, 16)
"""
    said = run(tmp_path, job, "--max-spills", "0", "--set", "build.cc=/bin/false", status=1)
    errors = sorted(line.removeprefix("knobs: error: ") for line in said.splitlines() if "error: " in line[:14])
    assert len(errors) == 2 and errors[0].startswith("crowded spills at least") and "--max-spills is 0" in errors[0]
    assert errors[1] == "no candidate of fill fits: the first needs 2,048 threads, and the card has 1,024"
    assert "warning: The machine that launches needs a C compiler" in said


def test_a_record_lists_every_candidate(tmp_path):
    run(tmp_path, JOB, "--record", "record.jsonl", "--set", "build.cc=/bin/false", "--set", "compilation.jobs=1")
    lines = [line for line in map(json.loads, (tmp_path / "record.jsonl").open()) if "variant" in line]
    assert sorted(line["autotune"] for line in lines) == ["candidate"] * 6 + ["winner"] * 2
    assert {line["target"] for line in lines} == {"sm90"}


def test_wrong_options_are_refused(tmp_path):
    def refusal(*options, status):
        return knobs_command("run", *options, "--", "true", cwd=tmp_path, status=status).stderr

    assert "--skip-launches needs a card" in refusal("--skip-launches", status=2)
    assert "Name one of a100, b200" in refusal("--pretend", "sm90", status=1)
    assert (
        "'h10' is not a card"
        in knobs_command("check", cwd=tmp_path, env={"KNOBS_RUNTIME_PRETEND": "h10"}, status=1).stdout
    )


def test_a_suite_passes_as_on_the_card_and_skips_what_needs_it(tmp_path):
    (tmp_path / "test_suite.py").write_text(SUITE)
    command = [sys.executable, "-m", "pytest", "-qs", "-rs", "--knobs-pretend", "h100", "-o", f"pythonpath={ROOT}"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and " passed, 2 skipped" in done.stdout, done.stdout + done.stderr
    assert "only_for_a_gpu compiles and fits" in done.stdout and "1 of 2  needs 2,048 threads" in done.stdout
    assert done.stderr.count("run eagerly") == 1
