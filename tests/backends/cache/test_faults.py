import errno
import fcntl
import json
import os
import shutil
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import pytest

import knobs
from knobs.backends.cache import FileCacheManager
from knobs.backends.cache.local import cache_folders
from knobs.backends.disk import files
from knobs.backends.doctor import storage
from knobs.core.errors import KnobWarning
from tests.backends.cache.support import (
    contents,
    fetch,
    finish,
    finished,
    key,
    key_folders,
    one_warning,
    read,
    root,
    start,
    store,
)

ON_A_MOUNT = """
import json, os, subprocess, sys, warnings
import knobs
from tests.backends.cache.support import one_warning, contents, fetch, key_folders, read, store

folder, options = sys.argv[1:]
subprocess.run(["mount", "-t", "tmpfs", "tmpfs", folder], check=True)
knobs.cache.dir = folder
store(0)
subprocess.run(["mount", "-o", f"remount,{options}", folder], check=True)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for number in range(1, 6):
        big = bytes([number]) * 300_000
        group = store(number, binary=big)
        assert read(group) == fetch(number) == contents(number, big)
    assert fetch(0) == contents(0)
print(json.dumps([[str(each.message) for each in caught], group["k.cubin"], len(key_folders())]))
"""


@pytest.mark.parametrize(
    ("options", "cause", "temp_is_there_too"),
    [
        ("size=100k", "No space left", False),
        ("size=100k", "No space left", True),
        ("nr_inodes=12", "No space left", False),
        ("ro", "Read-only file system", False),
    ],
)
def test_a_real_full_or_read_only_disk_costs_one_warning(tmp_path, options, cause, temp_is_there_too):
    mount = tmp_path / "mount"
    mount.mkdir()
    result = subprocess.run(
        ["unshare", "--map-root-user", "--mount", sys.executable, "-c", ON_A_MOUNT, str(mount), options],
        env={**os.environ, "TMPDIR": str(mount if temp_is_there_too else tmp_path)},
        cwd=Path(__file__).parents[3],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    [warning], path, folders = json.loads(result.stdout)
    assert cause in warning and str(mount) in warning and "cache.dir" in warning
    assert not path.startswith(str(mount)) and not Path(path).parent.parent.exists()
    assert folders == 1


def test_a_home_that_cannot_exist_and_its_dump_folder(tmp_path):
    (tmp_path / "file").touch()
    knobs.cache.dir, knobs.cache.dump_dir = tmp_path / "file/cache", tmp_path / "file/dump"
    with one_warning("cache.dir.*Not a directory"):
        store(0), store(1)
        path = FileCacheManager(key(2)).put(b"single", "x.so")
    assert fetch(0) == contents(0) and FileCacheManager(key(2)).get_file("x.so") == path
    assert Path(path).parent.parent.stat().st_mode & 0o777 == 0o700
    with pytest.warns(KnobWarning, match="cache.dump_dir"):
        assert Path(FileCacheManager(key(), dump=True).put("ir", "k.ttir")).read_text() == "ir"


def fail_under(monkeypatch, folder, function, code, after=0):
    original, left = getattr(os, function), [after]

    def failing(path, *args, **kwargs):
        if str(path).startswith(str(folder)):
            left[0] -= 1
            if left[0] < 0:
                raise OSError(code, os.strerror(code), path)
        return original(path, *args, **kwargs)

    monkeypatch.setattr(os, function, failing)


@pytest.mark.parametrize("code", [errno.ESTALE, errno.EDQUOT, errno.EIO, errno.EACCES])
@pytest.mark.parametrize("function", ["open", "replace", "mkdir"])
def test_a_fault_at_any_step_of_a_store_still_gives_the_files(tmp_path, function, code):
    warnings.simplefilter("ignore", KnobWarning)
    for after in range(28 if function == "open" else 6):
        knobs.cache.dir = tmp_path / f"{after}.d"
        knobs.cache.max_entries = 5
        with pytest.MonkeyPatch.context() as monkeypatch:
            fail_under(monkeypatch, root(), function, code, after)
            group = store(after)
        assert read(group) == fetch(after) == contents(after)


def test_a_stale_handle_is_not_taken_for_damage(monkeypatch, missed):
    store()
    with monkeypatch.context() as patch, one_warning("Stale file handle"):
        fail_under(patch, root() / key(), "open", errno.ESTALE, after=2)
        assert read(store()) == contents()
    assert missed == ["absent", "unreadable"]
    assert FileCacheManager(key()).get_group("k.json")["k.cubin"] == str(root() / key() / "k.cubin")


def test_files_that_are_busy_wait_for_the_next_sweep(monkeypatch):
    knobs.cache.max_entries = 1
    store(0)

    def busy_store():
        def busy(*args, **kwargs):
            raise OSError(errno.EBUSY, os.strerror(errno.EBUSY))

        os.unlink = os.rmdir = busy
        assert read(store(1)) == contents(1)

    assert finished(start(busy_store)) == [0]
    assert key_folders() == {key(1)} and os.listdir(root() / ".knobs/tmp")
    cache_folders.own_store().sweep()
    assert os.listdir(root() / ".knobs/tmp") == os.listdir(root() / ".knobs/locks") == []


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_without_flock_the_cache_still_persists_and_evicts(monkeypatch, code):
    def refuse(*args):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", refuse)
    knobs.cache.max_entries = 2
    with one_warning("refuses flock"):
        store(0), store(1), store(2)
    assert len(key_folders()) == 2 and fetch(2) == contents(2)
    assert os.listdir(root() / ".knobs/locks") == []


def test_the_cache_may_be_deleted_in_the_middle_of_a_compile():
    manager = FileCacheManager(key())
    manager.get_group("k.json")
    manager.put(contents()["k.cubin"], "k.cubin")
    shutil.rmtree(root())
    assert read(finish(manager, contents())) == fetch() == contents()


def test_with_no_writable_folder_the_error_says_what_to_do(monkeypatch):
    fail_under(monkeypatch, "/", "mkdir", errno.EROFS)
    with pytest.raises(knobs.KnobError, match=r"Read-only file system.*TMPDIR"):
        store()


def test_the_private_folder_of_a_dead_process_is_collected(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert finished(start(lambda: (next(cache_folders.spare_stores()), os._exit(0)))) == [0]  # without cleaning up
    [left] = tmp_path.glob("triton-knobs-private-*")
    ours = next(cache_folders.spare_stores())
    assert not left.exists() and files.owner() in ours.root


def test_a_compile_that_moves_to_the_private_folder_keeps_nobody_waiting(monkeypatch):
    fail_under(monkeypatch, root(), "replace", errno.ENOSPC)
    with FileCacheManager(key()) as manager, pytest.warns(KnobWarning, match="No space left"):
        manager.get_group("k.json")
        manager.put(b"ir", "k.ttir"), manager.put(b"ir", "k.ttgir")
        assert os.listdir(root() / ".knobs/locks") == []


def test_a_second_user_of_an_open_folder_keeps_entries_as_with_stock():
    def second_user():
        if os.getuid() == 0:
            os.setuid(65534)
        with one_warning("cannot write to .*/.knobs"):
            store(1)
        assert not cache_folders.private_stores()
        assert [check.status for check in storage.check_cache() if ".knobs" in check.summary] == ["warn"]

    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # one that the second user can reach
        os.chmod(folder, 0o1777)
        knobs.cache.dir = folder
        store(0)
        for path, _, _ in os.walk(root() / ".knobs"):
            os.chmod(path, 0o555)
        assert finished(start(second_user)) == [0]
        assert fetch(1) == contents(1)
        assert sorted(os.listdir(root() / key(1))) == ["__grp__k.json", "k.cubin", "k.json"]
