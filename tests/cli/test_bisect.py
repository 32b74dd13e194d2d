import json
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from knobs.core import rules
from tests.cli.test_cache_show import run

BAD = """
[runtime]
debug = true
[language]
default_fp_fusion = false
[compilation]
disable_line_info = true
[cache]
max_entries = 500
[autotuning]
print = true
"""

# `second` runs in a child process, and fails if its assertion is compiled in.
JOB = """
import array, os, sys
import triton, triton.language as tl

class Buffer(array.array):
    dtype = tl.float32
    def data_ptr(self):
        return self.buffer_info()[0]

@triton.jit
def first(x):
    tl.store(x, 1.0)

@triton.jit
def second(x):
    tl.device_assert(tl.load(x) < 0, "not negative")

@triton.jit
def third(x):
    tl.store(x, 3.0)

x = Buffer("f", [0])
first[(1,)](x)
if os.fork():
    third[(1,)](x)
    sys.exit(os.wait()[1] != 0)
second[(1,)](x)
"""


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(rules, "_patterns", {})  # or pytest, which has imported Triton, warns of them at its exit
    Path("good.toml").write_text("[runtime]\nbackend = 'cpu'\n")
    Path("bad.toml").write_text(BAD.replace("[runtime]\n", "[runtime]\nbackend = 'cpu'\n"))


def bisect(script, *more, sides=("--good", "good.toml", "--bad", "bad.toml"), status=0):
    return run("bisect", *sides, *more, *["--json"] * (not status), "--", "sh", "-c", script, status=status)


def reproduce(line):
    path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    return subprocess.run(line, shell=True, env=os.environ | {"PATH": path}, capture_output=True, text=True)


def test_it_names_the_knob_and_the_kernel_whether_compiled_or_cached():
    Path("job.py").write_text(JOB)
    Path("bad.toml").write_text("[runtime]\nbackend = 'cpu'\ndebug = true\n[cache]\nmax_entries = 500\n")
    job = shlex.join([sys.executable, "job.py"])
    for side in ("good", "bad"):
        reproduce(f"knobs run --file {side}.toml -- {job}")
    found = bisect(f"exec {job}")
    assert (found["knobs"], found["kernels"], found["notes"]) == (["runtime.debug"], ["second"], [])
    assert found["set"] == ["second:runtime.debug=1"] and "not negative" in found["output"]
    again = reproduce(found["command"])
    assert again.returncode == 1 and "not negative" in again.stderr


def test_two_knobs_together_and_the_line_that_reproduces_them():
    text = run(
        *("bisect", "--good", "good.toml", "--bad", "bad.toml", "--", "sh", "-c"),
        'test "$TRITON_DEBUG$KNOBS_CACHE_MAX_ENTRIES" != 1500',
    )
    assert "knobs: cache.max_entries and runtime.debug" in text and "the command compiled none" in text
    assert text.startswith("  1  passes       --good") and "  2  fails        --bad  (exit 1" in text
    (line,) = (line for line in text.splitlines() if line.startswith("  knobs run --file good.toml --set"))
    assert reproduce(line).returncode == 1


def test_each_kernel_gets_only_the_knobs_that_it_needs():
    script = """printf 'a\\nb\\nc\\n' >> "$KNOBS_BISECT_KERNELS"
    has() { case "$KNOBS_KERNELS" in *"\\"$1\\", \\"$2\\""*) ;; *) test "$3" = 1;; esac; }
    ! { has a runtime.debug "$TRITON_DEBUG" && has c compilation.disable_line_info "$TRITON_DISABLE_LINE_INFO"; }"""
    found = bisect(script)
    assert found["kernels"] == ["a", "c"] and found["set"] == ["a:runtime.debug=1", "c:compilation.disable_line_info=1"]


def test_profiles_rules_and_a_value_that_only_the_good_side_has():
    Path("knobs.toml").write_text(
        "[profiles.safe]\nnvidia.disable_ptxas_opt = true\nkernels.'x*'.runtime.debug = true\n"
        "[profiles.fast]\nautotuning.print = true\n"
    )
    Path("fast").mkdir()
    sides = ("--good", "safe", "--bad", "fast")
    found = bisect('test "$DISABLE_PTXAS_OPT" = 1', sides=sides)
    assert found["set"] == ["nvidia.disable_ptxas_opt="] and reproduce(found["command"]).returncode == 1
    assert bisect('test -n "$KNOBS_KERNELS"', sides=sides)["set"] == ["x*:runtime.debug="]
    assert bisect('test -z "$TRITON_PRINT_AUTOTUNING"', sides=sides[2:])["knobs"] == ["autotuning.print"]


def test_a_second_cause_is_mentioned_and_a_secret_is_not_shown():
    Path("bad.toml").write_text("[cache]\nsigning_key = 'hunter2'\n[runtime]\ndebug = true\n")
    found = bisect(
        'test -z "$KNOBS_SECRET_KNOBS_CACHE_SIGNING_KEY$TRITON_DEBUG"', "--set", "redis.url=unix://:hunter3@/unused"
    )
    assert found["knobs"] == ["cache.signing_key"] and "hunter" not in json.dumps(found)
    assert "not the only cause" in found["notes"][0] and "the whole process" in found["notes"][1]


def test_a_lock_of_the_good_side_is_tried_without_and_mentioned():
    Path("good.toml").write_text("locked = ['runtime.debug']\n[runtime]\ndebug = false\n")
    found = bisect('test "$TRITON_DEBUG" != 1')
    assert found["knobs"] == ["runtime.debug"] and "Remove that lock" in found["notes"][0]
    assert "a locked knob cannot be set for one kernel" in found["notes"][1]


def test_125_is_neither_a_pass_nor_a_failure():
    culprit = 'test "$TRITON_DEBUG" != 1'
    odd = 'test "${KNOBS_CACHE_MAX_ENTRIES+x}" = "${TRITON_DEFAULT_FP_FUSION+x}" || exit 125'
    assert bisect(f"{odd}; {culprit}")["knobs"] == ["runtime.debug"]
    found = bisect(f'test "$TRITON_DEBUG$TRITON_PRINT_AUTOTUNING" != 1 || exit 125; {culprit}')
    assert found["knobs"] == ["autotuning.print", "runtime.debug"] and "may be innocent" in found["notes"][0]


def test_repeat_catches_a_failure_of_every_third_run():
    script = 'echo >> runs; test "$TRITON_DEBUG" != 1 || test $(($(wc -l < runs) % 3)) != 0'
    assert "With --bad the command passes" in bisect(script, status=1)
    assert bisect(script, "--repeat", "3")["knobs"] == ["runtime.debug"]


def ended(pid):
    deadline = time.monotonic() + 60
    while (path := Path(f"/proc/{pid}/cmdline")).exists() and time.monotonic() < deadline:
        if not path.read_bytes():  # a zombie
            break
        time.sleep(0.01)
    return time.monotonic() < deadline


HANG = 'test "$TRITON_DEBUG" != 1 || { sleep 600 & echo $! > pid.new; mv pid.new pid; wait; }'


def test_a_run_that_times_out_fails_and_is_ended_with_its_children():
    Path("bad.toml").write_text("[runtime]\nbackend = 'cpu'\ndebug = true\n")
    assert bisect(HANG, "--timeout", "3s")["knobs"] == ["runtime.debug"] and ended(int(Path("pid").read_text()))


def test_ending_the_bisection_ends_the_command():
    with subprocess.Popen([sys.executable, "-m", "knobs", "bisect", "--bad", "debug", "--", "sh", "-c", HANG]) as hunt:
        while not Path("pid").exists() and hunt.poll() is None:
            time.sleep(0.02)
        hunt.terminate()
    assert hunt.returncode == 128 + signal.SIGTERM and ended(int(Path("pid").read_text()))


def test_wrong_ends_and_wrong_input_are_refused(monkeypatch):
    text = bisect("echo broken; exit 3", status=1)
    assert "With --good the command fails (exit 3)" in text and "broken" in text
    assert "With --good the command cannot tell" in bisect("exit 125", status=1)
    assert "Did you mean 'debug'?" in bisect("true", sides=("--bad", "debgu"), status=1)
    assert "gone.toml" in bisect("true", sides=("--bad", "gone.toml"), status=1)
    assert "Give --good" in bisect("true", sides=(), status=2)
    assert "no time to wait" in bisect("true", "--timeout", "0", status=2)
    assert "two profiles" in bisect("true", "--profile", "debug", sides=("--bad", "dump-ir"), status=2)
    assert "cannot be run" in run("bisect", "--bad", "debug", "--", "./gone", status=1)
    monkeypatch.setenv("TRITON_KERNEL_DUMP", "0")
    text = bisect("true", sides=("--bad", "dump-ir"), status=1)
    assert "no effect while TRITON_KERNEL_DUMP is set" in text and "every knob the same value" in text
