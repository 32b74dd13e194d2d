"""Results in a real Redis server."""

import itertools

import pytest

import knobs
from knobs.backends import autotune
from knobs.backends.autotune.results import store
from tests import process_state
from tests.backends.autotune.kernels import Tuned
from tests.backends.cache.servers import redis_server


@pytest.fixture
def server(caching):
    Tuned(key=())()  # compiled beforehand, so that the server sees only results
    process_state.forget_tuning()
    with redis_server() as server, knobs.scope({"redis.url": server.url, "cache.allow_unsigned": True}):
        yield server


@pytest.fixture
def on_a_new_machine(tmp_path):
    numbers = itertools.count()

    def launch(favourite):
        knobs.autotuning.dir = tmp_path / f"machine{next(numbers)}"
        return Tuned(favourite)()

    return launch


def test_a_result_reaches_another_machine_and_stays_there(server, on_a_new_machine):
    knobs.redis.ttl = "1h"
    assert on_a_new_machine(32) == 32
    server.commands()
    assert on_a_new_machine(64) == 32
    assert server.commands() == {"mget": 1}
    (name,) = server.client.keys()
    assert 0 < server.client.ttl(name) <= 3600
    server.client.flushall()
    assert Tuned(64)() == 32


def test_save_publishes_what_was_tuned_with_the_cache_off(server, on_a_new_machine):
    with knobs.autotuning.scope(cache=False):
        on_a_new_machine(32)
        assert server.client.keys() == []
        autotune.save()
    assert on_a_new_machine(64) == 32


def test_read_only(server, on_a_new_machine):
    knobs.redis.read_only = True
    assert (on_a_new_machine(32), on_a_new_machine(64), server.client.keys()) == (32, 64, [])


@pytest.mark.parametrize("writer", [None, "another key"])
def test_a_result_without_our_signature_is_ignored(server, on_a_new_machine, writer):
    knobs.cache.signing_key = writer
    on_a_new_machine(32)
    knobs.cache.signing_key = "our key"
    with pytest.warns(knobs.KnobWarning, match="sign"):
        assert on_a_new_machine(64) == 64
    assert on_a_new_machine(16) == 64


def test_a_changed_result_is_ignored(server, on_a_new_machine):
    on_a_new_machine(32)
    (name,) = server.client.keys()
    blob = bytearray(server.client.get(name))
    blob[-20] ^= 1
    server.client.set(name, bytes(blob))
    with pytest.warns(knobs.KnobWarning, match="ignored"):
        assert on_a_new_machine(64) == 64


def test_a_newer_result_is_not_overwritten(server, on_a_new_machine, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(store.document, "VERSION", 2)
        on_a_new_machine(32)
    (name,) = server.client.keys()
    before = server.client.get(name)
    with pytest.warns(knobs.KnobWarning, match="version 2"):
        assert on_a_new_machine(64) == 64
    assert server.client.get(name) == before


def test_a_server_that_is_down_does_not_stop_tuning(server):
    server.stop()
    with pytest.warns(knobs.KnobWarning, match="remote cache"):
        assert Tuned(32)() == Tuned(64)() == 32
