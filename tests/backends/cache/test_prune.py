import os
import threading
import time
from pathlib import Path

import pytest

import knobs
from knobs.backends.cache import FileCacheManager
from knobs.backends.cache.local import cache_folders, inventory, limits, prune
from tests.backends.cache.support import (
    FORK,
    contents,
    fetch,
    finished,
    key,
    key_folders,
    make_old,
    one_warning,
    read,
    root,
    start,
    store,
    tree,
    wait_until,
)


def evict(**goals):
    folder = cache_folders.shared_store()
    return [item.key for item in prune.evict(folder, inventory.scan(folder.root), **goals)]


def fill(count):
    for number in range(count):
        store(number)
        make_old(root() / key(number), 1000 - number)


def test_nothing_is_evicted_by_default():
    fill(20)
    assert evict() == [] and len(key_folders()) == 20


def test_the_least_recently_used_goes_and_its_next_miss_says_so(missed):
    knobs.cache.max_entries = 3
    fill(3)
    fetch(0)
    store(3)
    assert key_folders() == {key(0), key(2), key(3)}
    assert fetch(1) is None and missed[-1] == "evicted"


def test_max_size_holds_after_every_store_and_counts_what_was_there_before():
    fill(30)
    knobs.cache.max_size = "10kB"
    for number in range(30, 60):
        store(number)
        assert 7_000 < sum(item.size for item in inventory.scan(str(root()))) <= 10_000


def test_an_entry_larger_than_the_limit_still_serves_its_maker():
    knobs.cache.max_size = "10B"
    assert read(store(0)) == contents(0)
    store(1)
    assert key_folders() == {key(1)}


def test_a_full_cache_is_listed_once_for_every_tenth_of_its_limit(monkeypatch):
    scans, scan = [], inventory.scan
    monkeypatch.setattr(inventory, "scan", lambda folder: scans.append(folder) or scan(folder))
    knobs.cache.max_entries = 100
    for number in range(150):
        store(number)
    assert len(scans) == 1 + 5
    assert 90 <= len(key_folders()) <= 100


@pytest.mark.parametrize("can_start_python", [True, False])
def test_a_large_folder_is_trimmed_apart_from_the_compile(monkeypatch, can_start_python):
    scanners, scan = [], inventory.scan
    monkeypatch.setattr(inventory, "scan", lambda folder: scanners.append(threading.current_thread()) or scan(folder))
    monkeypatch.setattr(limits, "_LISTED_IN_PROCESS", 10)
    if not can_start_python:
        monkeypatch.setattr("sys.executable", "")
    fill(30)
    knobs.cache.max_entries = 10
    store(30)
    wait_until(lambda: not (root() / ".knobs/evicting").exists())
    assert key_folders() == set(map(key, range(22, 31)))
    assert len(scanners) == (not can_start_python) and threading.current_thread() not in scanners


def test_stores_without_a_limit_are_counted_and_cause_no_listing(monkeypatch):
    scans, scan = [], inventory.scan
    monkeypatch.setattr(inventory, "scan", lambda folder: scans.append(folder) or scan(folder))
    for number in range(21):
        with knobs.cache.scope(max_entries=None if number % 2 else 20):
            store(number)
    assert len(scans) == 2 and len(key_folders()) == 18


def test_the_tally_is_dropped_once_nobody_has_a_limit(monkeypatch):
    monkeypatch.setattr(limits, "_MAX_ADDED", 10)
    with knobs.cache.scope(max_entries=100):
        store(0)
    fill(10)
    assert not list(root().glob(".knobs/tally*"))


def test_entries_in_use_or_being_written_are_passed_over():
    fill(2)
    reading, writing = FileCacheManager(key(0)), FileCacheManager(key(2))
    group = reading.get_group("k.json")
    writing.get_group("k.json")
    path = writing.put(b"ir", "k.ttir")
    make_old(root() / key(2), 10_000)
    assert evict(max_entries=0) == [key(1)]
    prune.sweep_everything(cache_folders.own_store())
    assert read(group) == contents(0) and os.path.exists(path)


def test_a_dry_run_changes_nothing_and_age_is_a_limit_too():
    fill(4)
    before = tree(root())
    assert evict(older_than=998.5, dry_run=True) == [key(0), key(1)]
    assert tree(root()) == before


def test_only_cache_entries_are_deleted_from_a_home_folder(tmp_path):
    store(0)
    mine = ["notes.txt", "src/k.cubin", "autotune/abc/autotune_configs.json", "tmp.pid_1/x", f"{key(1)}/thesis.tex"]
    mine += [f"{key(2)}/data.json", f"{key(3)}/sub/k.cubin", key(4), f"{key(5).lower()}/__grp__k.json"]
    for name in mine:
        (root() / name).parent.mkdir(parents=True, exist_ok=True)
        (root() / name).write_text("mine")
        make_old((root() / name).parent, 10**6)
    with knobs.cache.scope(dir=tmp_path / "other"):
        store(6)
    (root() / key(6)).symlink_to(tmp_path / "other" / key(6))
    assert evict(max_size=0) == [key(0)]
    prune.sweep_everything(cache_folders.own_store())
    assert all((root() / name).read_text() == "mine" for name in mine)
    assert fetch(6) == contents(6)


@pytest.mark.parametrize("action", ["abort", "damage"])
def test_a_key_that_names_someones_folder_does_not_cost_them_the_folder(action):
    (root() / "Documents").mkdir(parents=True)
    (root() / "Documents/notes.json").write_text("mine")
    with FileCacheManager("Documents") as manager:
        if action == "abort":
            manager.get_group("k.json")
            manager.put(b"half", "k.cubin")
            manager.abort()
        else:
            with one_warning("not valid JSON"):
                assert manager.get_file("notes.json") is None
    assert (root() / "Documents/notes.json").read_text() == "mine"


def test_what_stock_triton_abandoned_goes_once_it_is_old():
    for number, names in enumerate([[], ["k.source", "k.ttir"], ["k.source"], ["cuda_utils.so", "tmp.pid_1_a/x"]]):
        (root() / key(number)).mkdir(parents=True)
        for name in names:
            (root() / key(number) / name).parent.mkdir(exist_ok=True)
            (root() / key(number) / name).write_text("x")
    for path in (key(0), key(1), f"{key(3)}/tmp.pid_1_a", key(3)):
        make_old(root() / path, 7200)
    evict()
    prune.sweep_everything(cache_folders.own_store())
    assert key_folders() == {key(2), key(3)}
    assert os.listdir(root() / key(3)) == ["cuda_utils.so"]


def test_per_process_folders_are_separate_and_those_of_the_dead_are_collected():
    knobs.cache.per_process = True
    stored = FORK.Event()
    dead, living = start(store), start(lambda: (store(), stored.set(), time.sleep(120)))
    try:
        assert finished(dead) == [0] and stored.wait(60)
        assert fetch() is None
        assert key_folders(f"{root()}_{dead.pid}") == key_folders(f"{root()}_{living.pid}") == {key()}
        backup = Path(f"{root()}_20240101")
        with knobs.cache.scope(dir=backup, per_process=False):
            store()
        [found] = prune.dead_process_stores(cache_folders.shared_store())
        prune.remove_store(found)
        assert found.root == f"{root()}_{dead.pid}" and not os.path.exists(found.root)
    finally:
        living.kill()


def test_a_per_process_folder_of_another_machine_goes_after_a_day_unused():
    other = Path(f"{root()}_7")
    with knobs.cache.scope(dir=other):
        store()
    (other / ".knobs/owner").write_text("0123456789ab-7")
    make_old(other, 90_000)
    assert prune.dead_process_stores(cache_folders.shared_store()) == []
    make_old(other / ".knobs/counts-v1.log", 90_000)
    assert [each.root for each in prune.dead_process_stores(cache_folders.shared_store())] == [str(other)]


def test_a_per_process_folder_is_collected_even_if_nothing_was_stored():
    knobs.cache.per_process = True
    assert finished(start(fetch)) == [0]
    assert len(prune.dead_process_stores(cache_folders.shared_store())) == 1


def test_a_store_during_anothers_eviction_does_not_wait_and_is_still_counted():
    knobs.cache.max_entries = 3
    fill(1)
    with cache_folders.own_store().lock(".tally").held():
        assert finished(start(lambda: (store(1), store(2)))) == [0]
    store(3)
    assert key_folders() == {key(1), key(2), key(3)}
