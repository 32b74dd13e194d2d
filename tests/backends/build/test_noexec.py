"""Real noexec mounts, each in a mount namespace of its own."""

import sys

import pytest

import knobs
from tests.backends.build.mounts import run_with_mount
from tests.backends.build.sources import module_source

LOAD = f"""
import ctypes, knobs
from knobs.backends.build import build_library, load_module
try:
    for _ in range(2):
        module = load_module("probe", {module_source("5")!r})
    print(module.value(), ctypes.CDLL(build_library("plain", "int six(void) {{ return 6; }}")).six(), module.__file__)
except ImportError as error:
    print(isinstance(error, knobs.KnobError), error)
"""


@pytest.fixture
def mount(tmp_path):
    knobs.cache.dir = tmp_path / "mount/cache"
    return tmp_path / "mount"


def test_a_module_loads_from_a_copy_that_is_removed_at_exit(mount, tmp_path, monkeypatch):
    (tmp_path / "run").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "run"))
    assert run_with_mount(mount, "noexec", sys.executable, "-c", LOAD).stdout.startswith(f"5 6 {tmp_path}/run/")
    assert not list((tmp_path / "run").iterdir())


def test_a_noexec_temporary_folder_is_passed_over(mount, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(mount))
    assert run_with_mount(mount, "noexec", sys.executable, "-c", LOAD).stdout.startswith("5 6 /tmp/knobs-")


def test_exec_dir_is_obeyed(mount, tmp_path):
    knobs.build.exec_dir = tmp_path / "new"
    assert run_with_mount(mount, "noexec", sys.executable, "-c", LOAD).stdout.startswith(f"5 6 {tmp_path}/new/")


def test_with_nowhere_to_load_from_the_error_names_the_folder_and_the_knob(mount):
    knobs.build.exec_dir = mount / "copies"
    said = run_with_mount(mount, "noexec", sys.executable, "-c", LOAD).stdout
    assert said.startswith(f"True probe: failed to map segment from shared object: the cache folder {mount}/cache is")
    assert "TRITON_CACHE_DIR" in said
