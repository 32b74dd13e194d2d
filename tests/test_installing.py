"""Each way of installing the package gives all of it, and it runs the tour."""

import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile

import pytest

from tests.support import ROOT

PIP = (sys.executable, "-m", "pip", "--disable-pip-version-check")
OFFLINE = ("--no-deps", "--no-index", "--no-build-isolation")
STARTUP = ("knobs-startup.pth", "sitecustomize.py")


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def checkout(tmp_path):
    """A repository with the working tree's files, committed or not."""
    folder = tmp_path / "checkout"
    for name in ("knobs", "backends"):
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, folder)
    for words in (["init"], ["add", "."], ["commit", "-m", "All"]):
        run("git", "-c", "user.name=test", "-c", "user.email=test@localhost", *words, cwd=folder)
    return folder


def new_environment(folder):
    """Its Python borrows our dependencies, but not our editable install: .pth files are not read twice over."""
    venv.create(folder)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return folder / "bin/python"


def wheel_from(source, folder):
    run(*PIP, "wheel", *OFFLINE, "--no-cache-dir", "--wheel-dir", folder, source, cwd=folder.parent)
    (wheel,) = folder.glob("*.whl")
    return wheel


def files_in(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist() if ".dist-info/" not in name}


def place_of_the_backends(python, cwd):
    return run(python, "-c", "import knobs.backends.cache as cache; print(cache.__file__)", cwd=cwd)


def assert_run_survives_a_new_pythonpath(python, cwd):
    """Also when a .pth file, read before or after ours, imports Triton. Other programs load nothing of ours."""
    code = "import triton; print(type(triton.runtime.cache.get_cache_manager('00' * 32)).__module__)"
    wrapped = (python, "-m", "knobs", "run", "--", "env", "PYTHONPATH=.", python, "-c", code)
    (packages,) = python.parent.parent.glob("lib/*/site-packages")
    assert run(*wrapped, cwd=cwd).startswith("knobs.")
    for name in ("early.pth", "late.pth"):
        (packages / name).write_text("import os; 'KNOBS_INSTALL' in os.environ and __import__('triton')")
        assert run(*wrapped, cwd=cwd).startswith("knobs.")
        (packages / name).unlink()
    assert "_knobs_startup" not in run(python, "-c", "import sys; print(*sys.modules)", cwd=cwd)


def assert_is_a_cold_tour(output):
    assert (output.count(" agrees"), "triple(14) is 42" in output) == (3, True)
    assert output.rstrip().endswith("15 compiled, 2 hits")


def test_a_git_url_an_sdist_and_a_zip_give_one_wheel_and_it_runs_the_tour(checkout, tmp_path):
    tracked = run("git", "ls-files", "knobs", "backends", ":!knobs/backends", cwd=checkout).splitlines()
    whole = {"knobs/" + name.removeprefix("knobs/"): (checkout / name).read_bytes() for name in tracked}
    assert {"knobs/py.typed", "knobs/namespaces/__init__.pyi", "knobs/backends/cpu/runtime/module.c"} <= whole.keys()
    startup = "knobs/backends/bridge/startup/"
    whole["knobs-startup.pth"], whole["_knobs_startup.py"] = (whole[startup + name] for name in STARTUP)

    run("git", "archive", "--prefix=triton-knobs-main/", "--output", tmp_path / "main.zip", "HEAD", cwd=checkout)
    run(sys.executable, "-m", "build", "--sdist", "--no-isolation", "--outdir", tmp_path, cwd=checkout)
    (sdist,) = tmp_path.glob("*.tar.gz")
    for way, source in {"git": f"git+file://{checkout}", "sdist": sdist, "zip": tmp_path / "main.zip"}.items():
        wheel = wheel_from(source, tmp_path / way)
        files = files_in(wheel)
        assert files.keys() == whole.keys() and files == whole, way

    python = new_environment(tmp_path / "venv")
    run(*PIP, "--python", python, "install", *OFFLINE, wheel, cwd=tmp_path)
    assert place_of_the_backends(python, tmp_path).startswith(str(tmp_path / "venv"))
    assert place_of_the_backends(python, checkout).startswith(str(checkout))
    assert_run_survives_a_new_pythonpath(python, tmp_path)
    _, first, second, tuning, pretended = run(python, ROOT / "examples/tour.py", cwd=tmp_path).split("\n== ")
    assert_is_a_cold_tour(first)
    assert second.rstrip().endswith("0 compiled, 17 hits")
    assert tuning.count(" s   12 candidates") == 2
    assert "The product is right, on cuda:0: NVIDIA H100" in pretended


@pytest.mark.parametrize("linked", [True, False], ids=["a clone", "an unpacked zip"])
def test_an_editable_install_has_the_backends_under_their_name_alone(checkout, tmp_path, linked):
    if not linked:
        (checkout / "knobs/backends").unlink()
        (checkout / "knobs/backends").write_text("../backends")
    python = new_environment(tmp_path / "venv")
    run(*PIP, "--python", python, "install", *OFFLINE, "--editable", checkout, cwd=tmp_path)
    assert place_of_the_backends(python, tmp_path).startswith(str(checkout))
    run(python, "-c", "import importlib.util; assert not importlib.util.find_spec('backends')", cwd=tmp_path)
    if linked:
        assert_run_survives_a_new_pythonpath(python, tmp_path)
    else:  # The whole suite runs on the other.
        assert_is_a_cold_tour(run(python, ROOT / "examples/tour.py", tmp_path / "tour", cwd=tmp_path))
