import shutil
import subprocess

import pytest

import knobs
from knobs.backends.build import BuildError, libcuda, load_module
from knobs.core.errors import KnobWarning
from tests.backends.build.sources import module_source, shared_library


@pytest.fixture
def driver(tmp_path, monkeypatch):
    """A libcuda in a folder that nothing points to yet, on a machine that has no other."""
    monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)
    monkeypatch.setattr(libcuda, "_LOADER_CACHE", str(tmp_path / "ld.so.cache"))
    monkeypatch.setattr(libcuda, "_USUAL_DIRS", ())
    return shared_library(tmp_path / "driver/libcuda.so.1", "int cuInit;")


def test_none_names_the_packages(driver):
    with pytest.raises(BuildError, match=r"libcuda1.*--gpus all.*TRITON_LIBCUDA_PATH"):
        libcuda.find_libcuda()


def test_the_loaders_cache_is_read_without_ldconfig(driver, tmp_path):
    root = tmp_path / "root"
    shutil.copytree(driver.parent, f"{root}{driver.parent}")
    (root / "conf").write_text(str(driver.parent))
    subprocess.run(["/sbin/ldconfig", "-r", root, "-C", "/cache", "-f", "/conf"], check=True)
    shutil.copy(root / "cache", libcuda._LOADER_CACHE)
    assert libcuda.find_libcuda() == str(driver)


def test_files_that_cannot_be_loaded_are_passed_over(driver, tmp_path, monkeypatch):
    elf = driver.read_bytes()
    for name, data in [("empty", b""), ("32-bit", elf[:4] + b"\1" + elf[5:])]:
        (tmp_path / name).mkdir()
        (tmp_path / name / driver.name).write_bytes(data)
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{tmp_path}/empty::{tmp_path}/32-bit:{driver.parent}")
    assert libcuda.find_libcuda() == str(driver)


def test_the_knob_takes_a_folder_or_the_file(driver):
    for value in (driver.parent, driver):
        knobs.nvidia.libcuda_path = value
        assert libcuda.find_libcuda() == str(driver)


def test_a_wrong_knob_warns_if_there_is_another_libcuda(driver, tmp_path, monkeypatch):
    knobs.nvidia.libcuda_path = tmp_path
    with pytest.raises(BuildError, match="holds no libcuda"):
        libcuda.find_libcuda()
    monkeypatch.setattr(libcuda, "_USUAL_DIRS", [driver.parent])
    with pytest.warns(KnobWarning, match="holds no libcuda"):
        assert libcuda.find_libcuda() == str(driver)


def test_a_failed_link_names_the_packages():
    with pytest.raises(BuildError, match=r"did not find libcuda.*libcuda1"):
        load_module("probe", module_source(), libraries=["libcuda.so.0"])
