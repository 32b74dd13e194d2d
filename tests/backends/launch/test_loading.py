"""A new process, in which the C half is not loaded yet."""

import shutil

from tests.support import executable, run_python

PROGRAM = """
    import os, pathlib, sys, triton, knobs
    import triton.language as tl
    from knobs.backends.bridge.fast_launch import path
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


def test_no_launch_waits_for_the_compiler_and_a_fork_does(tmp_path):
    gate = tmp_path / "gate"
    held = compiler(tmp_path / "cc", f"for _ in $(seq 600); do [ -e {gate} ] || sleep 0.1; done")
    rest = f"""
    launch(500)
    assert path.run is None and not path.settled.is_set()
    pathlib.Path({str(gate)!r}).touch()
    sys.modules[type(path).__module__]._FORK_WAITS = 200
    if os.fork() == 0:
        os._exit(path.run is None)
    assert os.wait()[1] == 0
    launch(5)
    assert total.values[0] == 505
    """
    done = run_python(PROGRAM + rest, env={"CC": held, "KNOBS_LOG": "info"})
    assert "launches take the short path from here on" in done.stderr


def test_a_failed_build_costs_only_the_speed(tmp_path):
    rest = """
    launch(100)
    assert path.settled.wait(200)
    launch(5)
    assert total.values[0] == 105 and not hasattr(triton.runtime.JITFunction.run, "__wrapped__")
    """
    done = run_python(PROGRAM + rest, env={"CC": compiler(tmp_path / "cc", "exit 1"), "KNOBS_LOG": "info"})
    assert "the short one cannot be built" in done.stderr and "Warning" not in done.stderr
