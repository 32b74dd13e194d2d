import json
import os
import re
import signal
import subprocess
import sys
import textwrap

import pytest

from tests.backends.cache.support import store
from tests.cli.installed import KNOBS, knobs_command
from tests.support import ROOT

UNMODIFIED = """
import json, os, sys
import torch.distributed as dist
import triton
from tests import kernels

dist.init_process_group("gloo", init_method="file://" + os.path.abspath("meeting"),
                        rank=int(os.environ["RANK"]), world_size=2)
triton.runtime.driver.set_active(kernels.AbsentGPU("sm80"))
kernel = kernels.warm_up()
manager = type(triton.runtime.cache.get_cache_manager("00" * 32)).__module__
with open(f"rank{dist.get_rank()}.json", "w") as file:
    json.dump(["__assertfail" in kernel.asm["ptx"], manager, "pydantic" in sys.modules], file)
dist.barrier()
dist.destroy_process_group()
"""


def script(folder, code, name="script.py"):
    (folder / name).write_text(textwrap.dedent(code))
    return [sys.executable, name]


def test_both_ranks_of_torchrun_obey_the_profile(tmp_path):
    script(tmp_path, UNMODIFIED)
    (tmp_path / "knobs.toml").write_text("[profiles.debug.cache]\ndir = 'debug-cache'\n")
    torchrun = [os.path.join(os.path.dirname(sys.executable), "torchrun"), "--nproc-per-node=2", "--nnodes=1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    env = {"PYTHONPATH": ROOT, "GLOO_SOCKET_IFNAME": "lo"}
    knobs_command("run", "--profile", "debug", "--", *torchrun, "script.py", cwd=tmp_path, env=env)
    for rank in (0, 1):
        asserts, manager, pydantic = json.loads((tmp_path / f"rank{rank}.json").read_text())
        assert asserts and manager.startswith("knobs.backends.") and not pydantic
    assert len(list(tmp_path.glob("debug-cache/*/add.cubin"))) == 1


def test_a_spawned_grandchild_knows_file_and_line_and_has_our_cache(tmp_path):
    (tmp_path / "knobs.toml").write_text("[redis]\nport = 7\n")
    code = """
        import multiprocessing, sys

        def work():
            import triton
            assert (triton.knobs.redis.port, triton.knobs.redis.host) == (7, "there")
            import knobs, knobs.backends.bridge
            told = knobs.explain("redis.port")
            print(told.origin, told.where, knobs.backends.bridge.installed(), "pydantic" in sys.modules)

        if __name__ == "__main__":
            child = multiprocessing.get_context("spawn").Process(target=work)
            child.start()
            child.join()
            sys.exit(child.exitcode)
    """
    command = ["run", "--set", "redis.host=there", *script(tmp_path, code)]
    done = knobs_command(*command, cwd=tmp_path, env={"TRITON_REDIS_HOST": "here"})
    assert done.stdout == f"file {tmp_path}/knobs.toml:2 True False\n"


def test_a_nested_command_keeps_the_profile(tmp_path):
    (tmp_path / "knobs.toml").write_text("redis.port = 1\nprofiles.ci.redis.port = 2\n")
    done = knobs_command("run", "--profile", "ci", KNOBS, "explain", "redis.port", cwd=tmp_path)
    assert done.stdout.startswith("redis.port = 2")


either_way = pytest.mark.parametrize("options", [(), ("--summary",)])


def test_the_summary_adds_up_the_job_s_processes_and_nothing_else(tmp_path):
    code = """
        import os, triton
        from tests import kernels

        triton.runtime.driver.set_active(kernels.AbsentGPU("sm80"))
        kernels.warm_up()

        from knobs.backends.inductor import entries

        entries.count("miss", "not tuned")  # which is no compile
    """
    program, env = " ".join(script(tmp_path, code)), {"PYTHONPATH": ROOT}
    store(0)  # another job's miss in the same folder
    done = knobs_command(
        "run", "--summary", "sh", "-c", f"{program}; {program}; exit 3", cwd=tmp_path, env=env, status=3
    )
    compiled, reused, tuned = done.stderr.splitlines()[-3:]
    assert re.fullmatch(r"knobs: compiled 1 in .+s \(first compile: 1\)", compiled) and not done.stdout
    assert re.fullmatch(r"knobs: reused 1 and saved .+s \(local: 1\)", reused) and tuned == "knobs: tuned nothing"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_with_a_summary_signals_reach_the_program_and_its_death_is_ours(number):
    command = [KNOBS, "run", "--summary", "--", "sh", "-c", "echo $$; exec sleep 60"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        program = int(process.stdout.readline())
        os.kill(program if number == signal.SIGKILL else process.pid, number)
        assert b"compiled nothing" in process.stderr.read()
    assert process.returncode == -number


def test_status_streams_and_arguments_pass_through(tmp_path):
    command = ["sh", "-c", 'cat; echo "$@" >&2; exit 7', "sh", "--profile", "--", "$x *", "--help"]
    done = knobs_command("run", *command, cwd=tmp_path, input="in", status=7)
    assert (done.stdout, done.stderr) == ("in", "--profile -- $x * --help\n")


def test_signals_reach_the_program(tmp_path):
    with subprocess.Popen(
        [KNOBS, "run", "--", "sh", "-c", "echo $$; exec sleep 60"], stdout=subprocess.PIPE
    ) as process:
        assert int(process.stdout.readline()) == process.pid
        process.terminate()
    assert process.returncode == -signal.SIGTERM


@either_way
def test_python_s_own_start_up_leaves_no_trace(tmp_path, options):
    command = ["sh", "-c", "echo ${LC_CTYPE-unset}; exec grep -E 'SigIgn|SigBlk' /proc/self/status"]
    env = {"PATH": os.environ["PATH"], "LANG": "C"}
    direct = subprocess.check_output(command, env=env)
    assert subprocess.check_output([KNOBS, "run", *options, "--", *command], env=env, cwd=tmp_path) == direct


@pytest.mark.parametrize(("program", "status"), [("absent-program", 127), ("", 127), ("./plain", 126)])
@either_way
def test_a_program_that_cannot_start(tmp_path, program, status, options):
    (tmp_path / "plain").touch()
    assert repr(program) in knobs_command("run", *options, "--", program, cwd=tmp_path, status=status).stderr


def test_a_bad_setting_starts_nothing(tmp_path):
    knobs_command("run", "--set", "redis.port=x", "--", "touch", "started", cwd=tmp_path, status=1)
    assert not (tmp_path / "started").exists()


def test_a_table_that_the_program_registers_itself_does_not_stop_it(tmp_path):
    (tmp_path / "knobs.toml").write_text("[shop]\nworkers = 2\n[redis]\nport = 7\n")
    done = knobs_command("run", "printenv", "TRITON_REDIS_PORT", cwd=tmp_path)
    assert done.stdout == "7\n" and done.stderr.count("[shop] is passed over") == 1
    assert "no namespace 'shop'" in knobs_command("check", cwd=tmp_path, status=1).stdout


def test_it_says_when_the_environment_overrules_the_profile(tmp_path):
    done = knobs_command("run", "--profile", "debug", "true", cwd=tmp_path, env={"TRITON_DEBUG": "0"})
    assert "no effect while TRITON_DEBUG is set" in done.stderr


def test_the_user_s_sitecustomize_runs_and_nothing_of_ours_loads_without_triton(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("mine = True\n")
    code = "import sitecustomize, sys; print(sitecustomize.mine, 'knobs' in sys.modules)"
    done = knobs_command("run", sys.executable, "-c", code, cwd=tmp_path, env={"PYTHONPATH": tmp_path})
    assert (done.stdout, done.stderr) == ("True False\n", "")


def test_a_python_without_knobs_is_not_disturbed(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    (tmp_path / "triton.py").write_text("name = 'theirs'\n")
    code = "import triton, sys; print(triton.name, 'knobs' in sys.modules)"
    done = knobs_command("run", "bare/bin/python", "-c", code, cwd=tmp_path, env={"PYTHONPATH": None})
    assert (done.stdout, done.stderr) == ("theirs False\n", "")


def test_a_relative_path_in_set_holds_wherever_the_program_goes(tmp_path):
    done = knobs_command("run", "--set", "cache.dir=here", "--", "printenv", "TRITON_CACHE_DIR", cwd=tmp_path)
    assert done.stdout == f"{tmp_path}/here\n"
