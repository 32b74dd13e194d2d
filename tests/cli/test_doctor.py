import importlib.metadata
import json
import re
import subprocess
import sys

import pytest

from knobs.namespaces import release
from tests.backends.build.cuda import described_libcuda

# A torch for CUDA names one Triton. Where the tests run on another, the doctor rightly finds fault with torch.
PINS = re.findall(r"(?m)^\S*triton\S*==(\d+)\.(\d+)", "\n".join(importlib.metadata.requires("torch")))
MISFITS = ["torch"] if PINS and tuple(map(int, PINS[0])) != release.version() else []


def doctor(*arguments):
    done = subprocess.run([sys.executable, "-m", "knobs", "doctor", *arguments], capture_output=True, text=True)
    assert "Traceback" not in done.stderr
    return done


def statuses(done):
    return {check["name"]: check["status"] for check in json.loads(done.stdout)["checks"]}


@pytest.fixture
def hide(tmp_path, monkeypatch):
    (tmp_path / "site").mkdir()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=":")
    return lambda name: (tmp_path / "site" / f"{name}.py").write_text(f"raise ModuleNotFoundError(name={name!r})")


def test_a_sound_machine_without_a_gpu_fits_one_screen(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    done = doctor()
    lines = [line.split()[:2] for line in done.stdout.splitlines()]
    assert done.returncode == len(MISFITS), done.stdout
    assert len(lines) <= 24
    assert ["note", "gpu"] in lines
    for name in ("python", "triton", "torch", "ptxas", "C", "Python.h", "trial", "cache", "settings"):
        assert ["fail" if name in MISFITS else "ok", name] in lines


def test_many_faults_at_once_are_each_diagnosed_and_safe_to_paste(tmp_path, monkeypatch, hide):
    hide("triton")
    hide("torch")
    (tmp_path / "knobs.toml").write_text("[cache\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path / "site"))
    monkeypatch.setenv("TRITON_DEBUG", "ture")
    monkeypatch.setenv("TRITON_CACHE_DRI", "/x")
    monkeypatch.setenv("KNOBS_REDIS_URL", f"unix://{tmp_path}/none?password=open-sesame")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "knobs.toml/cache"))
    done = doctor("--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["ok"], report["format"]) == (1, False, 1)
    failed = [check for check in report["checks"] if check["status"] == "fail"]
    assert {check["name"] for check in failed} == {"triton", "C compiler", "cache", "redis", "settings"}
    assert all(check["fix"] for check in failed)
    for text in ("knobs.toml", "Did you mean 'true'?", "TRITON_CACHE_DRI"):
        assert any(text in str(list(check.values())) or text in check["fix"] for check in report["checks"][-4:])
    assert "sesame" not in done.stdout + done.stderr


def test_invalid_values_of_the_knobs_that_it_reads(monkeypatch, hide):
    hide("torch")
    for name in ("KNOBS_BUILD_TIMEOUT", "KNOBS_REDIS_URL", "TRITON_PTXAS_PATH", "TRITON_REMOTE_CACHE_BACKEND"):
        monkeypatch.setenv(name, "what?")
    done = doctor()
    assert done.returncode == 1
    assert "KNOBS_BUILD_TIMEOUT='what?'" in done.stdout
    assert "'what?' does not exist" in done.stdout


def test_a_described_gpu_reaches_the_ptxas_check(tmp_path, monkeypatch, hide):
    hide("torch")
    monkeypatch.setenv("TRITON_LIBCUDA_PATH", str(described_libcuda(tmp_path, capability=80).parent))
    done = doctor()
    assert done.returncode == 0, done.stdout
    assert "1 x Described GPU (sm_80)" in done.stdout
    assert "supports sm_80" in done.stdout
    assert "--launch" in done.stdout


def test_launch_reports_a_kernel_that_fails(tmp_path, hide):
    (tmp_path / "site/torch.py").write_text(
        "from types import SimpleNamespace as S\n"
        "__version__, version, cuda = '2.11.0', S(cuda='13.0', hip=None), S(is_available=lambda: True)\n"
        "def empty(*args, **kwargs): raise RuntimeError('out of memory')\n"
        "int32 = None\n"
    )
    done = doctor("--launch", "--json")
    assert [name for name, status in statuses(done).items() if status == "fail"] == [*MISFITS, "trial kernel"]
    assert "out of memory" in done.stdout


@pytest.mark.gpu
def test_a_real_gpu():
    done = doctor("--json", "--launch")
    assert done.returncode == 0, done.stdout
    assert {statuses(done)[name] for name in ("gpu", "driver", "torch", "ptxas", "trial kernel")} == {"ok"}
