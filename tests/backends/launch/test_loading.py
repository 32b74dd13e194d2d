"""A new process, in which the C half is not loaded yet."""

import shutil

from knobs.backends.launch import building
from tests.backends.workers.support import until
from tests.support import executable, run_python

PROGRAM = """
    import os, pathlib, threading, time, triton, knobs
    import triton.language as tl
    from knobs.backends.bridge.triton.run import path
    from tests.backends.autotune.kernels import Vector

    @triton.jit
    def count(total):
        tl.store(total, tl.load(total) + 1)

    def launch(times):
        for _ in range(times):
            count[(1,)](total)

    knobs.install()
    knobs.runtime.backend, total = "cpu", Vector([0])
"""


def compiler(path, for_the_short_path):
    test = 'case "$*" in *knobs_launch*)'
    return executable(path, f'{test} {for_the_short_path};; esac\nexec {shutil.which("cc")} "$@"')


def test_no_launch_waits_for_the_compiler_and_a_fork_gets_its_work_too(tmp_path):
    gate = tmp_path / "gate"
    held = compiler(tmp_path / "cc", f"for _ in $(seq 600); do [ -e {gate} ] || sleep 0.1; done")
    rest = f"""
    launch(500)
    assert path.run is None and threading.active_count() == 1
    pathlib.Path({str(gate)!r}).touch()
    child, launches = os.fork(), 500
    while path.run is None:
        launch(1), time.sleep(0.001)
        launches += 1
    launch(5)
    assert total.values[0] == launches + 5
    assert child == 0 or os.waitpid(child, 0)[1] == 0
    """
    done = run_python(PROGRAM + rest, env={"CC": held, "KNOBS_LOG": "info"})
    assert done.stderr.count("launches take the short path from here on") == 2


def test_a_job_that_ends_first_leaves_it_to_the_next_which_has_it_at_once():
    run_python(PROGRAM + "    launch(20); assert path.run is None")
    until(building.cached)
    run_python(PROGRAM + "    launch(3); assert path.run is not None")


def test_it_arrives_though_the_cache_cannot_keep_it(tmp_path):
    (tmp_path / "file").touch()
    rest = """
    while path.run is None:
        launch(1), time.sleep(0.001)
    """
    run_python(PROGRAM + rest, env={"TRITON_CACHE_DIR": tmp_path / "file" / "cache"}, timeout=100)


def test_a_failed_build_costs_only_the_speed(tmp_path):
    rest = """
    launches = 0
    while launches < 2 or hasattr(triton.runtime.JITFunction.run, "__wrapped__"):
        launch(1), time.sleep(0.001)
        launches += 1
    launch(5)
    assert total.values[0] == launches + 5
    """
    done = run_python(PROGRAM + rest, env={"CC": compiler(tmp_path / "cc", "exit 1"), "KNOBS_LOG": "info"})
    assert "the short one cannot be built" in done.stderr and "Warning" not in done.stderr
