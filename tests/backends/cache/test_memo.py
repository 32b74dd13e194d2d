import os

import pytest

import knobs
from knobs.backends.cache.triton_key import remembered_triton_key
from knobs.core import digests
from tests.backends.cache.support import root, wait_until
from tests.support import run_python

MODULES = ["runtime/cache.py", "_C/libtriton.so", "compiler/compiler.py", "language/extra/__init__.py"]


@pytest.fixture
def triton(tmp_path, monkeypatch):
    """The files of a Triton whose backend is a link, as in an editable install. Calling it counts computations."""
    monkeypatch.setattr(digests, "SETTLED_AFTER", 0)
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
    monkeypatch.setattr(digests, "SETTLED_AFTER", 1000)
    assert [triton(), triton()] == ["key 1", "key 2"]


def test_a_damaged_memo_or_an_unusable_folder_only_costs_the_computation(triton, tmp_path):
    triton()
    [path] = (root() / ".knobs/memo-v1").iterdir()
    path.write_bytes(path.read_bytes()[:-1] + b"7")
    assert triton() == triton() == "key 2"
    knobs.cache.dir = path / "impossible"
    assert triton() == "key 3"


def test_after_install_a_large_file_is_hashed_once_for_all_processes(tmp_path):
    code = """
        import triton
        import knobs
        from knobs.core import digests

        digests.SETTLED_AFTER, stock = 0, digests.hash_file
        digests.hash_file = digests.hash_large_file = lambda path: print("hashed") or stock(path)
        knobs.install()
        print(knobs.fingerprint())
    """
    path, printed = tmp_path / "libdevice.bc", []
    for data in (bytes(1 << 20), None, bytes(2 << 20)):
        if data:
            path.write_bytes(data)
        printed.append(run_python(code, env={"TRITON_LIBDEVICE_PATH": path}).stdout.split())
    first, again, changed = printed
    assert first == ["hashed", *again] and changed[0] == "hashed" and changed[1:] != again


def test_a_plain_store_loads_nothing_for_limits_or_a_remote_tier():
    code = """
        import sys
        from knobs.backends.cache import FileCacheManager
        FileCacheManager("A" * 52).put(b"data", "file")
        print(*(name.rpartition(".")[2] for name in sys.modules if name.startswith("knobs.backends.cache")))
    """
    loaded = set(run_python(code).stdout.split())
    assert "manager" in loaded and not loaded & {"remote", "transports", "signing", "inventory", "prune"}
