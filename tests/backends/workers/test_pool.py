import contextlib
import itertools
import json
import os
import resource
import signal
import socket
import subprocess
import sys
import time

import pytest

import knobs
from knobs.backends import python_child
from knobs.backends.workers import cores, pool, width
from tests.backends.workers.support import is_alive, until
from tests.support import ROOT

RANK = """
import json, os, sys
import knobs; knobs.install()
import triton, triton.language as tl
from knobs.backends.workers import pool
from knobs.testing import count_compiles
from tests.backends.workers.support import finish, tuned
from tests.kernels import AbsentGPU

triton.runtime.driver.set_active(AbsentGPU("sm80"))

@triton.jit
def fill(out, BLOCK: tl.constexpr):
    tl.store(out + tl.arange(0, BLOCK), 1)

workers = pool.shared(os.environ)
pids = [workers.call(each, timeout=60).result for each in (os.getpid, os.getppid)]
if not (child := os.fork()):
    os.close(1)
    sys.stdin.read(), os._exit(0)
print("started", flush=True)
os.kill(os.getpid(), 19)
with count_compiles() as compiled:
    kernels = finish(tuned(fill, [2**power for power in range(8)]))
loaded = workers.call(eval, "sorted({'torch', 'tests'} & set(__import__('sys').modules))", timeout=60).result
print(json.dumps([len(kernels), compiled.count, loaded, pids]), flush=True)
os.kill(os.getpid(), 9)
"""


def test_ranks_divide_the_compiles_and_their_workers_die_with_them(tmp_path):
    path = os.pathsep.join([os.environ["PYTHONPATH"], str(ROOT)])
    variables = {**os.environ, "PYTHONPATH": path, "LOCAL_WORLD_SIZE": "512", "KNOBS_COMPILATION_JOBS": ""}
    ranks = []
    for name in "ab":
        (folder := tmp_path / name).mkdir()
        (folder / "train.py").write_text(RANK)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        ranks.append(subprocess.Popen([sys.executable, "train.py"], cwd=folder, env=variables, text=True, **pipes))
    try:
        for rank in ranks:
            assert rank.stdout.readline() == "started\n"
            os.waitpid(rank.pid, os.WUNTRACED)
        for rank in ranks:
            rank.send_signal(signal.SIGCONT)
        kernels, compiled, loaded, pids = zip(*(json.loads(rank.stdout.readline()) for rank in ranks), strict=True)
        assert (kernels, sum(compiled), loaded) == ((8, 8), 8, ([], []))
        assert min(compiled) > 0
        until(lambda: not any(is_alive(pid) for each in pids for pid in each))  # though a forked child lives on
    finally:
        for rank in ranks:
            rank.kill()
            rank.communicate()


def test_workers_end_when_idle_and_start_again(monkeypatch):
    monkeypatch.setattr(pool, "IDLE_SECONDS", 0.3)
    workers = pool.Pool(os.environ)
    first = workers.call(os.getpid, timeout=60).result
    workers.call(time.sleep, 0.4, timeout=60)
    assert is_alive(first)
    until(lambda: not workers.running and not is_alive(first))
    with pytest.raises(pool.Lost, match="exit status 3"):
        workers.call(os._exit, 3, timeout=60)
    os.kill(workers.call(os.getppid, timeout=60).result, signal.SIGKILL)
    with pytest.raises(pool.Unavailable):
        workers.call(os.getpid, timeout=60, kind="another")
    workers.close()


def test_a_local_module_hides_none_of_pythons_and_no_wait_is_endless(monkeypatch, tmp_path):
    for name in ("random", "socket", "json"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('a local module')")
    (tmp_path / "local_kernels.py").write_text("")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    socket.setdefaulttimeout(0.01)
    workers = pool.Pool(os.environ)
    try:
        with pytest.raises(ZeroDivisionError):  # while Triton is still being imported
            workers.call(os.getpid, timeout=60, check=lambda: 1 / 0)
        workers.call(exec, "import random, local_kernels; random.random()", timeout=60)
        assert len(workers.call(bytes, bytes(20 << 20), timeout=60).result) == 20 << 20

        os.kill(stopped := workers.call(os.getpid, timeout=60).result, signal.SIGSTOP)
        with pytest.raises(pool.Hung):  # The request does not fit the socket.
            workers.call(len, bytes(20 << 20), timeout=0.1)
        half_an_answer = (
            "import gc, socket, time; "
            "[s.send(b'1' * 9) for s in gc.get_objects() if type(s) is socket.socket]; time.sleep(600)"
        )
        with pytest.raises(pool.Hung):
            workers.call(exec, half_an_answer, {}, timeout=0.5)

        orphan, server = (workers.call(each, timeout=60).result for each in (os.getpid, os.getppid))
        os.kill(server, signal.SIGKILL)
        with pytest.raises(pool.Hung):
            workers.call(time.sleep, 600, timeout=0.1)
        until(lambda: not is_alive(stopped) and not is_alive(orphan))
    finally:
        socket.setdefaulttimeout(None)
        workers.close()


GIB = 1 << 30


@pytest.mark.parametrize(
    ("allowed", "variables", "files", "expected"),
    [
        (64, {}, {}, 64),
        (64, {"LOCAL_WORLD_SIZE": "8"}, {}, 8),
        (8, {"SLURM_STEP_TASKS_PER_NODE": "8(x2)"}, {}, 8),
        (8, {"LOCAL_WORLD_SIZE": "8"}, {"job/cpuset.cpus.effective": "0-3,8-11"}, 1),
        (
            8,
            {"LOCAL_WORLD_SIZE": "8"},
            {"job/cpuset.cpus.effective": "0-63", "job/step/cpuset.cpus.effective": "0-7"},
            8,
        ),
        (16, {"OMPI_COMM_WORLD_LOCAL_SIZE": "8"}, {}, 2),
        (64, {"LOCAL_WORLD_SIZE": "0"}, {"job/step/cpu.max": "max 100000", "job/cpu.max": "450000 100000"}, 5),
        (64, {}, {"cpu,cpuacct/cpu.cfs_quota_us": "300000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, 3),
        (64, {}, {"cpu,cpuacct/cpu.cfs_quota_us": "-1", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, 64),
        (64, {"LOCAL_WORLD_SIZE": "2"}, {"memory.max": 8 * GIB, "memory.stat": f"anon {2 * GIB}\nfile {GIB}"}, 6),
        (64, {}, {"meminfo": "MemTotal: 99999999 kB\nMemAvailable:     100 kB"}, 1),
    ],
)
def test_the_default_width(allowed, variables, files, expected, monkeypatch, tmp_path):
    for name, text in {"self/cgroup": "0::/job/step\n3:cpu,cpuacct:/docker/1\n2:pids:/", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(width, "_PROC", tmp_path)
    monkeypatch.setattr(width, "_CGROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(allowed))
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    os.environ.update(variables)
    assert width.jobs() == 2
    knobs.compilation.jobs = None
    assert width.jobs() == expected


def test_the_default_width_fits_the_limit_of_open_files(monkeypatch):
    knobs.compilation.jobs, usual = None, resource.getrlimit(resource.RLIMIT_NOFILE)
    monkeypatch.setattr(width, "_limits", lambda: [256])
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(256))
    monkeypatch.setattr(os, "cpu_count", lambda: 256)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 100, usual[1]))
    try:
        assert 5 < width.jobs() < 15
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, usual)


def test_processes_that_know_nothing_of_each_other_share_the_cores(monkeypatch):
    own = [os.getpid() * 10 + number for number in range(3)]  # Other tests use the real ones.
    code = f"""
import os, sys
from knobs.backends.workers import cores, width
os.sched_getaffinity, width.of_the_host = lambda _: {own}, lambda: 3
with cores.hold_a_core(print), cores.hold_a_core(print):
    print(flush=True), sys.stdin.read()
"""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: own)
    monkeypatch.setattr(width, "of_the_host", lambda: 3)

    def free():
        with contextlib.ExitStack() as stack, contextlib.suppress(ZeroDivisionError):
            for count in itertools.count():  # noqa: B007
                stack.enter_context(cores.hold_a_core(lambda: 1 / 0))
        return count

    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        assert free() == 1 + 1  # and the spare one
        other.kill()
    assert free() == 3 + 1


@pytest.mark.parametrize(
    "odd", [None, 3, b"/bytes", ROOT, "a\0b", "\ud800", "x" * 200_000], ids=lambda odd: repr(odd)[:9]
)
def test_no_odd_entry_of_the_search_path_stops_a_child(odd, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, odd])
    with python_child.scratch_file() as output:
        assert python_child.start("import knobs", variables=os.environ, output=output).wait() == 0
