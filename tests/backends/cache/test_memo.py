import os

import pytest

import knobs
from knobs.backends.cache import memo
from knobs.backends.cache.triton_key import remembered_triton_key
from tests.backends.cache.support import root, wait_until

MODULES = ["runtime/cache.py", "_C/libtriton.so", "compiler/compiler.py", "language/extra/__init__.py"]


@pytest.fixture
def triton(tmp_path, monkeypatch):
    """The files of a Triton whose backend is a link, as in an editable install. Calling it counts computations."""
    monkeypatch.setattr(memo, "SETTLED_AFTER", 0)
    folder = tmp_path / "triton"
    for name in [*MODULES, "backends/__init__.py", "../third_party/__init__.py"]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("old")
    (folder / "backends/nvidia").symlink_to(tmp_path / "third_party")
    calls = []

    def key(version="3.9.0"):
        return remembered_triton_key(str(folder), version, lambda: calls.append(1) or f"key {len(calls)}")

    key.folder = folder
    return key


@pytest.mark.parametrize("name", [*MODULES, "backends/nvidia/__init__.py"])
def test_an_edit_is_noticed_even_with_the_same_size_and_time(triton, name):
    assert triton() == triton() == "key 1"
    path = triton.folder / name
    before = path.stat()

    def edited():
        path.write_text("new")
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        return path.stat().st_ctime_ns != before.st_ctime_ns

    wait_until(edited)
    assert triton() == triton() == "key 2"


def test_a_new_module_a_removed_one_and_a_new_version_are_noticed(triton):
    triton()
    (triton.folder / "language/extra/new.py").touch()
    assert triton() == "key 2"
    (triton.folder / "compiler/compiler.py").unlink()
    assert triton() == "key 3"
    assert triton("3.9.1") == "key 4"


def test_files_that_have_only_just_changed_are_not_trusted(triton, monkeypatch):
    monkeypatch.setattr(memo, "SETTLED_AFTER", 1000)
    assert [triton(), triton()] == ["key 1", "key 2"]


def test_a_damaged_memo_or_an_unusable_folder_only_costs_the_computation(triton, tmp_path):
    triton()
    [path] = (root() / ".knobs/memo-v1").iterdir()
    path.write_bytes(path.read_bytes()[:-1] + b"7")
    assert triton() == triton() == "key 2"
    knobs.cache.dir = path / "impossible"
    assert triton() == "key 3"
