import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import knobs
from knobs.backends.cache import FileCacheManager
from knobs.backends.disk.locks import Lock
from knobs.core.errors import KnobWarning
from tests.backends.cache.support import (
    FORK,
    contents,
    fetch,
    finish,
    finished,
    key,
    read,
    root,
    start,
    store,
    tallied,
    tally,
)


@pytest.fixture(autouse=True)
def short_wait():
    """A wait that should not happen ends in a warning, which fails the test."""
    knobs.cache.lock_timeout = 20


def get_or_make(number, log):
    with FileCacheManager(key(number)) as manager:
        group = manager.get_group("k.json")
        if group is None:
            tally(log, str(number))
            time.sleep(0.02)
            group = finish(manager, contents(number))
        assert read(group) == contents(number)


def test_processes_and_their_threads_make_each_entry_once(tmp_path):
    barrier = FORK.Barrier(4)

    def rank():
        barrier.wait()
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(lambda call: get_or_make(call // 3, tmp_path / "log"), range(18)))

    assert finished(*[start(rank) for _ in range(4)]) == [0] * 4
    assert sorted(tallied(tmp_path / "log")) == list("012345")
    assert os.listdir(root() / ".knobs/locks") == []


def holder(also=lambda: None):
    holding = FORK.Event()

    def hold():
        manager = FileCacheManager(key())
        manager.get_group("k.json")
        manager.put(b"half", "k.cubin")
        also()
        holding.set()
        time.sleep(120)

    process = start(hold)
    assert holding.wait(60)
    return process


def test_a_holder_that_dies_blocks_nobody_even_if_its_forked_child_lives():
    reader, writer = os.pipe()

    def fork():
        if os.fork() == 0:
            os.close(writer)
            os.read(reader, 1)
            os._exit(0)

    process = holder(fork)
    threading.Timer(0.05, os.kill, (process.pid, signal.SIGKILL)).start()
    try:
        store()
    finally:
        os.close(writer), os.close(reader)
    assert fetch() == contents()


def test_a_holder_that_hangs_costs_one_timeout():
    process = holder()
    knobs.cache.lock_timeout = 0.05
    try:
        with pytest.warns(KnobWarning, match=r"Waited 0.05 s \(cache.lock_timeout\)"):
            store()
        assert fetch() == contents()
        store(1)
    finally:
        process.kill()


def test_a_stopped_holder_holds_up_no_write_and_no_reader_of_another_tier(tmp_path):
    knobs.cache.lock_timeout = 3600
    with knobs.cache.scope(dir=tmp_path / "layer"):
        store()
    process = holder()
    try:
        FileCacheManager(key()).put(b"launcher", "x.so")
        knobs.cache.layers = [tmp_path / "layer"]
        store(binary=b"forced recompile")
        assert fetch() == contents(binary=b"forced recompile")
        (root() / key() / "k.cubin").write_bytes(b"damaged")
        assert fetch() == contents()
    finally:
        process.kill()


def test_a_lock_that_a_wait_ran_out_on_is_not_waited_for_again():
    process, lock = holder(), Lock(f"{root()}/.knobs/locks/{key()}")
    try:
        for seconds in (0.02, 3600):
            with lock.held(seconds) as ours:
                assert not ours
    finally:
        process.kill()


def test_a_child_that_drops_an_inherited_manager_leaves_the_lock_with_the_parent():
    manager = FileCacheManager(key())
    manager.get_group("k.json")

    def child():
        manager.abort()
        knobs.cache.lock_timeout = 0.01
        with pytest.warns(KnobWarning, match="Waited"):
            fetch()

    assert finished(start(child)) == [0]


def test_a_thread_may_ask_twice_and_a_dropped_manager_lets_go():
    first, second = FileCacheManager(key()), FileCacheManager(key())
    assert first.get_group("k.json") is first.get_group("k.json") is second.get_group("k.json") is None
    del first, second
    assert finished(start(store)) == [0]


def test_a_single_file_miss_makes_nobody_wait():
    manager = FileCacheManager(key())
    assert manager.get_file("k.autotune.json") is None
    assert finished(start(lambda: FileCacheManager(key()).put("{}", "k.autotune.json"))) == [0]
    assert manager.get_file("k.autotune.json")


def test_readers_never_see_a_rewrite_as_damage():
    store()

    def rewrite():
        for turn in range(150):
            store(binary=b"version %d" % (turn % 2))

    def look():
        for _ in range(300):
            with FileCacheManager(key()) as manager:
                assert manager.get_group("k.json")

    assert finished(start(rewrite), start(look), start(look)) == [0] * 3
