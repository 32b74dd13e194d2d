import logging
import os
import threading

import knobs
from knobs.backends.cache import FileCacheManager
from knobs.backends.cache.copying import copy_entry
from knobs.backends.cache.entry import Entry
from knobs.backends.cache.local import cache_folders, counters
from knobs.backends.cache.local.cache_folders import read_note
from knobs.backends.cache.local.home import Home
from knobs.backends.cache.local.items import EntryItem
from knobs.backends.cache.storage import Storage
from tests.backends.cache.servers import redis_server
from tests.backends.cache.support import (
    contents,
    fetch,
    finish,
    key,
    key_folders,
    miss_listeners,
    one_warning,
    root,
    store,
    tree,
)


def test_get_and_put_span_the_tiers(tmp_path):
    def storage(folder, *layers):
        with knobs.cache.scope(dir=tmp_path / folder, layers=[tmp_path / layer for layer in layers]):
            config = cache_folders.config()
        return Storage(Home(key(), config), config)

    def tier_of(storage):
        return storage.get(item) and storage.found_in.label

    item = EntryItem(key(), "__grp__k.json")
    with redis_server() as server, knobs.redis.scope(url=server.url, timeout=30):
        storage("a").put(item, Entry(key(), item.manifest_name, contents()))
        found = [tier_of(each) for each in (storage("a"), storage("b", "a"), storage("b"), storage("b", "a"))]
        assert found == ["local", "layer", "remote", "local"]


def test_an_entry_is_copied_whole_or_not_at_all_and_is_not_counted(tmp_path):
    miss_listeners.append(lambda miss: miss.notes.update(why=b"note"))
    store(0), store(1)
    source, knobs.cache.dir = root(), tmp_path / "new"
    (source / key(1) / "k.cubin").write_bytes(b"cut")
    before = tree(source)
    assert [copy_entry(key(number), str(source)) for number in (0, 0, 1, 2)] == [True, True, False, False]
    assert key_folders() == {key(0)} and tree(source) == before
    assert not any(counters.of_folder(cache_folders.own_store()).values())
    assert fetch(0) == contents(0) and read_note(key(0), "why") == b"note"
    knobs.cache.dir = os.devnull
    assert not copy_entry(key(0), str(source))


def test_hits_misses_waits_and_faults_are_logged_without_secrets(caplog):
    def logged(level):
        return "\n".join(record.getMessage() for record in caplog.records if record.levelno == level)

    caplog.set_level(logging.DEBUG, "knobs")
    first = FileCacheManager(key())
    first.get_group("k.json")
    threading.Timer(0.2, finish, (first, contents())).start()
    waiter = threading.Thread(target=fetch)
    waiter.start(), waiter.join()
    with redis_server(password="right") as server, one_warning("failed"):
        knobs.redis.url, knobs.redis.timeout = f"{server.url}?password=hunter2", 30
        store(1)
    assert f"hit (local): {key()}" in logged(logging.DEBUG) and "hit" not in logged(logging.INFO)
    for text in (
        f"miss: {key()}",
        "k is not in the cache: absent",
        f" s for another process or thread to finish {root()}",
    ):
        assert text in logged(logging.INFO)
    assert "AuthenticationError" in logged(logging.INFO) and "hunter2" not in caplog.text
