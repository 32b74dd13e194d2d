import json
import os
import shutil
import signal
import warnings
from pathlib import Path

import pytest

import knobs
from knobs.backends.cache import FileCacheManager
from knobs.backends.cache.local import cache_folders, counters
from knobs.backends.cache.local.cache_folders import read_note
from knobs.core.errors import KnobWarning
from tests.backends.cache.support import (
    contents,
    fetch,
    finish,
    finished,
    key,
    key_folders,
    miss_listeners,
    one_warning,
    read,
    root,
    start,
    store,
    tree,
)

GROUP = "__grp__k.json"


def test_a_group_is_served_from_the_paths_that_put_returned():
    group = store()
    assert group == {name: str(root() / key() / name) for name in contents()}
    assert FileCacheManager(key()).get_group("k.json") == group
    assert read(group) == contents()


def test_a_miss_leaves_no_key_folder_and_no_lock():
    assert fetch() is None
    assert FileCacheManager(key(1)).get_file("absent.so") is None
    assert key_folders() == set()
    assert list((root() / ".knobs/locks").iterdir()) == []


def test_a_single_file_can_be_replaced_and_anything_but_bytes_is_stored_as_text():
    class Module:
        def __str__(self):
            return "ir é"

    for data, expected in ((b"\0\xff", b"\0\xff"), ("text", b"text"), (Module(), "ir é".encode()), (b"", b"")):
        path = FileCacheManager(key()).put(data, "file")
        assert FileCacheManager(key()).get_file("file") == path
        assert Path(path).read_bytes() == expected


def test_a_group_can_be_made_of_files_put_by_other_managers():
    group = {name: FileCacheManager(key()).put(data, name) for name, data in contents().items()}
    FileCacheManager(key()).put_group("k.json", group)
    assert fetch() == contents()
    assert sorted(os.listdir(root() / key())) == [GROUP, "k.cubin", "k.json"]


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "empty": lambda path: path.write_bytes(b""),
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "longer": lambda path: path.write_bytes(path.read_bytes() + b"x"),
    "flipped": flip,
    "missing": Path.unlink,
    "pipe": lambda path: (path.unlink(), os.mkfifo(path)),
    "folder": lambda path: (path.unlink(), path.mkdir()),
}


@pytest.mark.parametrize("name", ["k.cubin", "k.json"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_set_aside_with_one_warning_and_rebuilt(name, damage, missed):
    store()
    DAMAGE[damage](root() / key() / name)
    with one_warning(f"is damaged: {name}"):
        assert fetch() is None
        store()
    assert fetch() == contents()
    assert missed == ["absent", "damaged", "damaged"]
    assert len(os.listdir(root() / ".knobs/damaged")) == 1


@pytest.mark.parametrize("group_member", [False, True])
def test_get_file_checks_too(group_member):
    store() if group_member else FileCacheManager(key()).put(b"launcher", "k.cubin")
    assert FileCacheManager(key()).has_file("k.cubin")
    flip(root() / key() / "k.cubin")
    with pytest.warns(KnobWarning, match="does not match its digest"):
        assert FileCacheManager(key()).get_file("k.cubin") is None


def test_files_and_whole_entries_of_another_compile_are_refused():
    store(0), store(1), store(2)
    shutil.copy(root() / key(2) / "k.cubin", root() / key(0))
    shutil.copytree(root() / key(2), root() / key(1), dirs_exist_ok=True)
    for number, cause in enumerate(["does not match its digest", "belongs to another key"]):
        with pytest.warns(KnobWarning, match=cause):
            assert fetch(number) is None


def test_no_change_to_a_record_serves_other_bytes_or_raises():
    store()
    warnings.simplefilter("ignore", KnobWarning)
    good = (root() / key() / GROUP).read_bytes()
    changed = [good[:at] + bytes([good[at] ^ 1 << at % 7]) + good[at + 1 :] for at in range(0, len(good), 3)]
    shapes = [b"", b"[]", b"null", b"{}", b'{"knobs": 1}', b'{"knobs": {"version": 1}}', b"[" * 100_000]
    for manifest in changed + shapes:
        shutil.rmtree(root() / key(), ignore_errors=True)
        (root() / key()).mkdir()
        for name, data in {**contents(), GROUP: manifest}.items():
            (root() / key() / name).write_bytes(data)
        with pytest.warns(KnobWarning) if manifest in shapes else knobs.scope():
            assert fetch() in (None, contents())
    assert len(os.listdir(root() / ".knobs/damaged")) == 16


def test_a_record_that_lists_too_much_and_a_file_longer_than_listed_are_refused_unread():
    store(0), store(1)
    manifest = json.loads((root() / key(0) / GROUP).read_text())
    manifest["knobs"]["files"] |= {f"more{number}": [200 << 20, ""] for number in range(3)}
    (root() / key(0) / GROUP).write_text(json.dumps(manifest))
    os.truncate(root() / key(1) / "k.cubin", 200 << 20)
    for number, cause in enumerate(["lists more than 512 MiB", "k.cubin is longer than 160 bytes"]):
        with one_warning(cause):
            assert fetch(number) is None


def test_an_entry_in_a_newer_format_is_neither_served_nor_overwritten():
    store()
    manifest = root() / key() / GROUP
    manifest.write_text(manifest.read_text().replace('"version": 1', '"version": 2'))
    before = tree(root() / key())
    with pytest.warns(KnobWarning, match="has format version 2.*Upgrade"):
        assert read(store(binary=b"new")) == contents(binary=b"new")
    assert tree(root() / key()) == before


@pytest.mark.parametrize("name", ["../x", "/tmp/x", "a/b", "..", ".", "", "a\0b", "x" * 300, "\udc80", None])
def test_no_key_or_name_leaves_the_folder(name):
    manager, dump = FileCacheManager(key()), FileCacheManager(key(), dump=True)
    for call in (
        lambda: FileCacheManager(name),
        lambda: manager.put(b"x", name),
        lambda: manager.get_file(name),
        lambda: manager.get_group(name),
        lambda: manager.put_group("k.json", {name: __file__}),
        lambda: dump.put(b"x", name),
    ):
        with pytest.raises(knobs.KnobError, match="cannot be"):
            call()
    assert key_folders() == set()


def test_a_record_cannot_point_outside(tmp_path):
    store()
    (root() / "secret").write_text("x")
    (root() / key() / GROUP).write_text(json.dumps({"child_paths": {"../secret": str(root() / "secret")}}))
    with pytest.warns(KnobWarning, match="outside the entry"):
        assert fetch() is None


def test_a_link_in_place_of_a_key_folder_is_not_written_through(tmp_path):
    (tmp_path / "outside").mkdir()
    root().mkdir(parents=True, exist_ok=True)
    (root() / key()).symlink_to(tmp_path / "outside")
    store()
    assert fetch() == contents()
    assert os.listdir(tmp_path / "outside") == []


def test_a_moved_cache_is_warm_and_a_copy_does_not_read_the_original(tmp_path):
    store()
    shutil.copytree(root(), tmp_path / "copy")
    root().rename(tmp_path / "moved")
    for place in ("copy", "moved"):
        knobs.cache.dir = tmp_path / place
        assert FileCacheManager(key()).get_group("k.json")["k.cubin"] == str(tmp_path / place / key() / "k.cubin")


@pytest.mark.parametrize("over_an_entry", [False, True])
def test_a_kill_at_any_step_leaves_a_whole_entry_or_none_and_is_cleaned_up(tmp_path, over_an_entry):
    def die_at(step):
        left = [step]

        def fatal(call):
            def wrapper(*args, **kwargs):
                left[0] -= 1
                if left[0] < 0:
                    os.kill(os.getpid(), signal.SIGKILL)
                return call(*args, **kwargs)

            return wrapper

        for name in ("replace", "unlink", "mkdir"):
            setattr(os, name, fatal(getattr(os, name)))
        store(binary=b"new")

    for step in range(100):
        knobs.cache.dir = tmp_path / str(step)
        if over_an_entry:
            store()
        [code] = finished(start(die_at, step))
        assert finished(start(store, 1)) == [0]
        assert os.listdir(root() / ".knobs/tmp") == os.listdir(root() / ".knobs/locks") == []
        assert (key() in key_folders()) == (fetch() is not None)
        assert fetch() in (None, contents(), contents(binary=b"new"))
        if code == 0:
            break
    assert step > 3 and fetch() == contents(binary=b"new")


def test_a_file_rewritten_after_get_file_is_published_as_it_then_is():
    with FileCacheManager(key()) as manager:
        manager.get_group("k.json")
        group = {name: manager.put(data, name) for name, data in contents().items()}
        Path(manager.get_file("k.cubin")).write_bytes(b"with locations")
        manager.put_group("k.json", group)
    assert fetch() == contents(binary=b"with locations")


def test_abort_removes_an_unfinished_entry_and_spares_a_whole_one():
    store(1)
    for number in (0, 1):
        with pytest.raises(ZeroDivisionError), FileCacheManager(key(number)) as manager:
            manager.get_group("k.json")
            manager.put(contents(number)["k.cubin"], "k.cubin")
            raise ZeroDivisionError
    assert key_folders() == {key(1)}
    assert fetch(1) == contents(1)


def test_dump_and_override_folders_are_plain_and_shared_between_processes(tmp_path):
    knobs.cache.dump_dir = knobs.cache.override_dir = tmp_path / "ir"
    knobs.cache.per_process = True
    assert FileCacheManager(key(), override=True).get_file("k.ttir") is None
    assert not (tmp_path / "ir").exists()
    dump = FileCacheManager(key(), dump=True)
    path = Path(dump.put("dumped", "k.ttir"))
    assert list((tmp_path / "ir").rglob("*")) == [tmp_path / "ir" / key(), path]
    path.write_text("edited")
    assert FileCacheManager(key(), override=True).get_file("k.ttir") == str(path)
    dump.put_group("k", {"k.ttir": str(path)})
    assert dump.get_group("k") == {"k.ttir": str(path)}


def test_layers_are_searched_in_order_and_never_written(tmp_path):
    for layer, numbers in (("a", [0, 2]), ("b", [0, 1, 2])):
        with knobs.cache.scope(dir=tmp_path / layer):
            [store(number) for number in numbers]
    flip(tmp_path / "a" / key(2) / "k.cubin")
    knobs.cache.layers = [tmp_path / "a", tmp_path / "b"]
    before = tree(tmp_path / "a"), tree(tmp_path / "b")

    def source(number):
        return Path(FileCacheManager(key(number)).get_group("k.json")["k.cubin"]).parent.parent.name

    assert [source(0), source(1)] == ["a", "b"]
    with pytest.warns(KnobWarning, match="Passing over the damaged"):
        assert source(2) == "b"
    assert key_folders() == set()
    store(0, binary=b"recompiled")
    assert fetch(0) == contents(binary=b"recompiled")
    assert (tree(tmp_path / "a"), tree(tmp_path / "b")) == before


def test_notes_stay_with_the_entry_and_a_hit_does_not_need_them():
    miss_listeners.append(lambda miss: miss.notes.update(why=b"ingredients"))
    assert set(store()) == set(contents())
    store(binary=b"forced recompile")
    assert read_note(key(), "why") == b"ingredients"
    flip(root() / key() / "__note-why")
    assert fetch() == contents(binary=b"forced recompile")
    assert read_note(key(), "why") is None


def test_a_listener_can_relabel_and_refuse_a_miss():
    def refuse(miss):
        miss.reason = "new constant"
        raise knobs.KnobError("no")

    miss_listeners.append(refuse)
    manager = FileCacheManager(key())
    with pytest.raises(knobs.KnobError):
        manager.get_group("k.json")
    assert os.listdir(root() / ".knobs/locks") == []
    assert manager.get_group("module.inputs") is None
    assert counters.of_folder(cache_folders.own_store()).misses == {"new constant": 1}


def test_counters_add_up_across_processes_and_stay_small(monkeypatch):
    monkeypatch.setattr(counters, "FOLD_AT", 500)
    manager = FileCacheManager(key())
    manager.get_group("k.json")
    manager._group_since -= 2
    finish(manager, contents())
    for _ in range(3):
        assert finished(start(lambda: [fetch() for _ in range(50)])) == [0]
    counts = counters.of_folder(cache_folders.own_store())
    assert (counts.hits, counts.misses) == ({"local": 150}, {"absent": 1})
    assert counts.seconds_saved >= 300
    assert sum(path.stat().st_size for path in (root() / ".knobs").glob("counts*")) < 700


def test_a_layer_that_is_not_there_costs_one_warning(tmp_path):
    with knobs.cache.scope(dir=tmp_path / "real"):
        store(0)
    knobs.cache.layers = [tmp_path / "typo", tmp_path / "real"]
    with one_warning(r"typo \(cache.layers\): No such file"):
        assert (fetch(0), fetch(1)) == (contents(0), None)
