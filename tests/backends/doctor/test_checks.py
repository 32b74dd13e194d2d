"""Each fault, made for real where the machine allows, and its diagnosis."""

import errno
import json
import os
import socket
import subprocess
import sys
import time

import pytest

import knobs
from knobs.backends.build import python
from knobs.backends.doctor import gpu, report, stack, storage, tools, trials
from tests.backends.build.cuda import described_libcuda
from tests.backends.build.mounts import run_with_mount
from tests.backends.build.sources import script

TRITON = {"version": "3.6.0", "path": "/site/triton/__init__.py", "backends": ["amd", "nvidia"]}


def only(checks, status):
    """The text of the one check that has this status."""
    (check,) = [check for check in checks if check.status == status]
    assert check.fix or status in ("ok", "note")
    return f"{check.summary} | {check.fix} | {check.output}"


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A folder in front of the real packages."""
    (tmp_path / "site").mkdir()
    monkeypatch.syspath_prepend(tmp_path / "site")
    return tmp_path / "site"


def install(site, name, version, *requirements):
    folder = site / f"{name.replace('-', '_')}-{version}.dist-info"
    folder.mkdir()
    lines = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {line}" for line in requirements)]
    (folder / "METADATA").write_text("\n".join(lines))


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("raise ModuleNotFoundError(name='triton')", "is not installed"),
        ("raise ImportError('version GLIBCXX_3.4.30 not found')", "libstdcxx-ng"),
        ("import os; os.kill(os.getpid(), 9)", "killed by signal 9"),
        ("print('mine')", "triton.py, which is not Triton"),
    ],
)
def test_a_triton_that_does_not_import(site, code, said):
    (site / "triton.py").write_text(code)
    assert said in only(stack.check_triton(trials.run("triton")), "fail")


def test_an_import_that_hangs(site, monkeypatch):
    (site / "triton.py").write_text("import time; time.sleep(500)")
    monkeypatch.setattr(trials, "TIMEOUT", 0.3)
    assert "no answer in 0.3 s" in only(stack.check_triton(trials.run("triton")), "fail")


@pytest.mark.parametrize(("version", "status"), [("3.3.1", "fail"), ("3.10.0", "warn"), ("3.4.0+git1", "ok")])
def test_tritons_release(version, status):
    assert version in only(stack.check_triton({**TRITON, "version": version}), status)


def test_two_distributions_of_triton(site):
    install(site, "pytorch-triton", "3.5.0")
    assert "triton and pytorch-triton are both" in only(stack.check_triton(TRITON), "warn")


@pytest.mark.parametrize(
    ("code", "status", "said"),
    [
        ("raise ModuleNotFoundError(name='torch')", "note", "not installed"),
        ("raise OSError('libcudnn')", "fail", "cudnn"),
    ],
)
def test_a_torch_that_does_not_import(site, code, status, said):
    (site / "torch.py").write_text(code)
    assert said in only(stack.check_torch(trials.run("torch"), TRITON, {}), status)


@pytest.mark.parametrize(("pin", "status"), [("3.4.0", "fail"), ("3.6.1", "ok")])
def test_whether_torch_and_triton_fit(site, pin, status):
    install(site, "torch", "2.8.0", "filelock", f'triton=={pin}; platform_system == "Linux"')
    facts = {"version": "2.8.0", "cuda": "12.8", "hip": None}
    assert f"made for Triton {pin}" in only(stack.check_torch(facts, TRITON, {}), status)


@pytest.mark.parametrize(
    ("built_for", "said"), [(None, "built for CPU only"), ("13.0", "needs a driver for CUDA 13.0")]
)
def test_a_torch_that_does_not_see_the_gpu(site, built_for, said):
    install(site, "torch", "2.11.0")
    facts, cuda = {"version": "2.11.0", "cuda": built_for, "hip": None}, {"devices": [["A", 90]], "cuda": [12, 4]}
    assert said in only(stack.check_torch(facts, TRITON, cuda), "fail")


def test_a_slow_torch_is_judged_by_its_version_file(site, monkeypatch):
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    install(site, "torch", "2.11.0")
    (site / "torch").mkdir()
    (site / "torch/version.py").write_text("__version__ = '2.11.0'\ncuda: Optional[str] = '12.8'\nhip = None")
    (site / "torch/__init__.py").write_text("import time; time.sleep(500)")
    facts = trials.run("torch", patience=0.3)
    checks = stack.check_torch(facts, TRITON, {"devices": [["A", 90]], "cuda": [12, 4]})
    assert [check[:3] for check in checks] == [("torch", "ok", "2.11.0 (CUDA 12.8)")]


def test_the_trial_kernel():
    assert "not possible" in only(stack.check_kernel({"sees_gpu": False}, TRITON), "note")
    assert "right result" in only(stack.check_kernel({"sees_gpu": True, "launched": True}, TRITON), "ok")
    assert "wrong result" in only(stack.check_kernel({"sees_gpu": True, "launched": False}, TRITON), "fail")


@pytest.mark.parametrize(
    ("description", "status", "said"),
    [
        ({"init": 803}, "fail", "does not match the kernel module"),
        ({"init": 34}, "fail", "stub"),
        ({"init": 999}, "fail", "CUDA error 999"),
        ({"init": 100}, "note", "none found"),
        ({"capability": 61}, "fail", "sm_61"),
        ({"capability": 75, "devices": 2}, "warn", "2 x Described GPU (sm_75)"),
    ],
)
def test_a_described_driver(tmp_path, monkeypatch, description, status, said):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    knobs.nvidia.libcuda_path = described_libcuda(tmp_path, **description).parent
    assert said in only(gpu.check_gpus(trials.run("cuda")), status)


def test_a_device_without_libcuda(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu, "NVIDIA_DEVICE", tmp_path)
    knobs.nvidia.libcuda_path = tmp_path
    assert "holds no libcuda.so.1" in only(gpu.check_gpus(trials.run("cuda")), "fail")


def test_amd_gpus(tmp_path, monkeypatch):
    for node, version in enumerate([0, 90010, 90010]):
        (tmp_path / f"nodes/{node}").mkdir(parents=True)
        (tmp_path / f"nodes/{node}/properties").write_text(f"simd_count 4\ngfx_target_version {version}\n")
    monkeypatch.setattr(gpu, "AMD_NODES", str(tmp_path / "nodes"))
    monkeypatch.setattr(gpu, "AMD_DEVICE", str(tmp_path / "kfd"))
    monkeypatch.setattr(gpu, "NVIDIA_DEVICE", str(tmp_path / "nvidiactl"))
    assert "2 x AMD gfx90a" in only(gpu.check_gpus({}), "ok")
    assert "render" in only(gpu.check_gpus({}), "fail")


def test_whether_ptxas_fits_the_gpu_and_the_driver(tmp_path):
    def checks(capability, driver):
        return list(tools.check_nvidia_tools(TRITON, {"devices": [["A", capability]], "cuda": [driver, 0]}))

    assert "(bundled), supports sm_80" in checks(80, 13)[0].summary
    assert "newer than the driver" in only(checks(80, 11), "fail")
    knobs.nvidia.ptxas = script(tmp_path / "ptxas", "echo 'ptxas: Cuda compilation tools, release 12.4, V12.4.99'")
    assert "ptxas 12.4" in only(checks(100, 13), "fail")
    assert "TRITON_PTXAS_PATH" in only(checks(100, 13), "fail")


def test_the_compilers_path_version_and_origin(monkeypatch):
    assert tools.check_compiler("c").summary.endswith("gcc (found on PATH)")
    monkeypatch.setenv("CC", "clang -O1")
    said = only([tools.check_compiler("c")], "warn")
    assert "clang version" in said
    assert "clang -O1 (from CC); Triton alone" in said


def test_no_python_h(tmp_path, monkeypatch):
    monkeypatch.setattr(python, "header_folders", lambda: [str(tmp_path)])
    assert "| Install Python's headers with" in only([tools.check_headers({})], "fail")


def test_a_trial_build_that_fails():
    knobs.build.cflags = "-fno-such-option"
    assert "unrecognized" in only([tools.check_trial_build(trials.run("build"), False)], "fail")


def test_a_trial_module_that_kills_its_process(tmp_path):
    (tmp_path / "die.h").write_text("int raise(int); __attribute__((constructor)) static void die(void) { raise(9); }")
    knobs.build.cflags = f"-include {tmp_path}/die.h"
    assert "loading failed: the process was killed" in only(
        [tools.check_trial_build(trials.run("build"), False)], "fail"
    )


def test_a_good_cache_is_left_untouched(tmp_path):
    (tmp_path / "empty").mkdir()
    knobs.cache.dir = tmp_path / "empty/new/cache"
    assert "locks work" in only(storage.check_cache(), "ok")
    assert not os.listdir(tmp_path / "empty")


@pytest.mark.parametrize(
    ("options", "status", "said"),
    [
        ("noexec", "fail", "a b is mounted noexec"),
        ("ro", "fail", "Read-only file system"),
        ("nr_inodes=1", "fail", "No space left"),
        ("size=1m", "warn", "a b is nearly full"),
        ("size=1g", "ok", "writable, tmpfs, 1.1 GB free"),
    ],
)
def test_the_caches_file_system(tmp_path, options, status, said):
    knobs.cache.dir = tmp_path / "a b/cache"
    code = "import json; from knobs.backends.doctor import storage; print(json.dumps(list(storage.check_cache())))"
    printed = run_with_mount(tmp_path / "a b", options, sys.executable, "-c", code).stdout
    assert said in only([report.Check(*fields) for fields in json.loads(printed)], status)


@pytest.mark.parametrize("fault", ["refused", "ignored"])
def test_a_cache_without_locks(monkeypatch, fault):
    def flock(*_):
        if fault == "refused":
            raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.flock", flock)
    assert "locks do not work" in only(storage.check_cache(), "warn")


def test_each_layer_is_reported(tmp_path):
    (tmp_path / "full" / ("A" * 52)).mkdir(parents=True)
    knobs.cache.layers = [tmp_path / "full", tmp_path, tmp_path / "typo"]
    full, empty, missing = storage.check_layers()
    assert (full.status, empty.status, missing.status) == ("ok", "warn", "warn")
    assert "has 1 entry" in full.summary and "has no entries" in empty.summary and "typo" in missing.summary


def test_redis_is_asked_only_if_configured(tmp_path_factory):
    assert not list(storage.check_remote())
    path = tmp_path_factory.mktemp("redis") / "s"
    knobs.redis.url = f"unix://{path}?password=open-sesame"
    knobs.cache.signing_key = "key"
    assert "Start the server" in only(storage.check_remote(), "fail")
    command = ["redis-server", "--port", "0", "--unixsocket", path, "--save", "", "--requirepass", "open-sesame"]
    with (
        subprocess.Popen(command, stdout=subprocess.DEVNULL, cwd=path.parent) as server,
        socket.socket(socket.AF_UNIX) as client,
    ):
        try:
            while client.connect_ex(str(path)) and server.poll() is None:
                time.sleep(0.01)
            said = only(storage.check_remote(), "ok")
        finally:
            server.kill()
    assert "answers" in said
    assert "sesame" not in said


def test_what_is_redacted(monkeypatch):
    monkeypatch.setenv("HOME", "/home/ada")
    monkeypatch.setenv("HF_TOKEN", "hf_abcdefgh")
    knobs.cache.signing_key = "a key that is long enough"
    text = (
        "hf_abcdefgh a key that is long enough redis://u:p@ss@host MY_PASSWORD=x -I/home/ada/inc /home/adam /home/ada"
    )
    clean = "*** *** redis://u:********@host MY_PASSWORD=*** -I~/inc /home/adam ~"
    assert report.redact([report.Check("x", "ok", text, text, text)]) == [("x", "ok", clean, clean, clean)]
