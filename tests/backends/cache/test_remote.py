import contextlib
import itertools
import socket
import subprocess
import sys
import threading
import time
import zlib
from pathlib import Path

import pytest
import redis

import knobs
from knobs.backends.cache import FileCacheManager, RedisBackend, remote, signing
from knobs.backends.cache.entry import Damaged, Entry
from knobs.backends.cache.local import cache_folders, counters
from knobs.backends.cache.local.cache_folders import read_note
from knobs.backends.cache.local.items import EntryItem
from knobs.backends.cache.redis_backend import RemoteCacheBackend
from knobs.backends.disk import files
from knobs.core.errors import KnobWarning
from tests.backends.cache.servers import free_port, redis_server
from tests.backends.cache.support import (
    FORK,
    contents,
    fetch,
    finish,
    finished,
    key,
    key_folders,
    miss_listeners,
    one_warning,
    read,
    start,
    store,
    tallied,
    wait_until,
)
from tests.backends.cache.test_locks import get_or_make, holder

NAME = "__entry____grp__k.json"


def address(number=0):
    return f"triton:{key(number)}:{NAME}"


@pytest.fixture(autouse=True)
def patient():
    knobs.redis.timeout = 30  # a busy test machine is no stalled server
    knobs.cache.lock_timeout = 30


@pytest.fixture
def server():
    with redis_server() as server:
        knobs.redis.url = server.url
        yield server


def test_an_entry_travels_as_one_value_and_a_hit_is_one_command(server, new_machine):
    miss_listeners.append(lambda miss: miss.notes.update(why=b"note"))
    store()
    assert server.client.keys() == [address().encode()] and server.client.ttl(address()) == -1
    new_machine()
    server.commands()
    assert fetch() == fetch() == contents()
    assert server.commands() == {"mget": 1}
    assert read_note(key(), "why") == b"note"
    assert counters.of_folder(cache_folders.own_store()).hits == {"remote": 1, "local": 1}


def test_single_files_and_blobs_travel_too(server, new_machine):
    FileCacheManager(key()).put(b"launcher", "x.so")
    remote.redis_server().put_blob(key(), "results", b"{}")
    new_machine()
    assert Path(FileCacheManager(key()).get_file("x.so")).read_bytes() == b"launcher"
    assert remote.redis_server().get_blobs(key(), ["results", "absent"]) == {"results": b"{}"}


def test_ttl_key_format_and_read_only(server, new_machine):
    knobs.redis.ttl, knobs.redis.key_format = "1h", "team/{filename}/{key}"
    store(0)
    assert 3000 < server.client.ttl(f"team/{NAME}/{key()}") <= 3600
    new_machine()
    knobs.redis.read_only = True
    server.commands()
    store(1)
    assert fetch(0) == contents(0)
    assert set(server.commands()) == {"mget"}


@pytest.mark.parametrize("key_format", ["{key}", "{key}:{file}", "{key}:{filename}:{", "{0}"])
def test_a_key_format_that_cannot_work_is_named(server, key_format):
    knobs.redis.key_format = key_format
    with pytest.warns(KnobWarning, match="redis.key_format=.* must hold"):
        assert read(store()) == contents()


def test_one_connection_serves_a_process_and_a_forked_child_makes_its_own(server, new_machine):
    for number in range(5):
        store(number)
    assert len(server.client.client_list()) == 2

    def child(name):
        new_machine(name)
        assert [fetch(number) for number in range(5)] == [contents(number) for number in range(5)]

    children = [start(child, name) for name in "ab"]
    child("parent")
    assert finished(*children) == [0, 0]
    assert server.client.info("stats")["total_connections_received"] == 4


def test_tls_a_password_and_a_database(tmp_path, new_machine, monkeypatch):
    def as_in_redis_py_5(self, ssl_check_hostname=False, **options):
        initialise(self, ssl_check_hostname=ssl_check_hostname, **options)

    initialise = redis.SSLConnection.__init__
    monkeypatch.setattr(redis.SSLConnection, "__init__", as_in_redis_py_5)
    certificate, secret, port = tmp_path / "cert.pem", tmp_path / "key.pem", free_port()
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test"
    request += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", secret, "-out", certificate], check=True, capture_output=True)
    tls = ["--tls-port", port, "--tls-cert-file", certificate, "--tls-key-file", secret, "--tls-auth-clients", "no"]
    with redis_server(*tls, password="p@ss") as server:
        knobs.redis.url = f"rediss://:p%40ss@127.0.0.1:{port}/3?ssl_ca_certs={certificate}"
        store()
        assert list(server.client.info("keyspace")) == ["db3"]
        new_machine()
        assert fetch() == contents()
        remote.redis_server().ping()
        assert remote.redis_server().transport.name == f"at 127.0.0.1:{port} (redis.url)"
        knobs.redis.url = f"rediss://:p%40ss@127.0.0.1:{port}/3"
        with pytest.raises(knobs.KnobError, match="certificate verify failed"):
            remote.redis_server().ping()
        knobs.redis.url = by_name = f"rediss://:p%40ss@localhost:{port}/3?ssl_ca_certs={certificate}"
        with pytest.raises(knobs.KnobError, match="Hostname mismatch"):
            remote.redis_server().ping()
        for waiver in ("ssl_check_hostname=false", "ssl_cert_reqs=none"):
            knobs.redis.url = f"{by_name}&{waiver}"
            remote.redis_server().ping()


def test_a_wrong_password_is_reported_and_not_shown():
    with redis_server(password="right") as server:
        knobs.redis.url = f"{server.url}?password=hunter2"
        with one_warning("AuthenticationError") as caught:
            store()
    assert not any("hunter2" in str(each.message) for each in caught)


@pytest.mark.parametrize("url", ["http://:hunter2@host", "host:6379", "redis://:hunter2/x@host", "redis://h/hunter2"])
def test_a_bad_url_is_refused_at_once_and_not_shown(url):
    with pytest.raises(knobs.KnobError, match=r"redis\.url") as caught:
        knobs.redis.url = url
    assert "hunter2" not in str(caught.value)


def test_a_cluster_is_found_through_any_of_its_nodes(new_machine, tmp_path):
    ports = [(free_port(), free_port()) for _ in range(2)]
    with contextlib.ExitStack() as stack:
        nodes = [
            stack.enter_context(redis_server("--port", port, "--cluster-port", bus, "--cluster-enabled", "yes"))
            for port, bus in ports
        ]
        for index, node in enumerate(nodes):
            node.client.execute_command("CLUSTER", "ADDSLOTS", *range(index * 8192, (index + 1) * 8192))
        nodes[0].client.execute_command("CLUSTER", "MEET", "127.0.0.1", *ports[1])
        wait_until(lambda: all("state:ok" in str(node.client.execute_command("CLUSTER", "INFO")) for node in nodes))
        knobs.redis.url = f"redis://127.0.0.1:{ports[0][0]}"
        for number in range(12):
            store(number)
        sizes = [node.client.dbsize() for node in nodes]
        assert sum(sizes) == 12 and min(sizes) > 0
        new_machine()
        knobs.redis.url = f"redis://127.0.0.1:{ports[1][0]}"
        assert len(remote.redis_server().get_blobs(key(), [NAME, *"abcdef"])) == 1
        assert [fetch(number) for number in range(12)] == [contents(number) for number in range(12)]
        assert {each.key for each in remote.redis_server().listing()} == set(map(key, range(12)))
        nodes[0].stop()
        with one_warning("failed"):
            assert [read(store(number)) for number in range(12, 20)] == [contents(number) for number in range(12, 20)]


def test_machines_make_each_entry_once(server, new_machine, tmp_path):
    barrier = FORK.Barrier(4)

    def machine(name):
        new_machine(name)
        barrier.wait()
        for number in range(5):
            get_or_make(number, tmp_path / "log")

    assert finished(*[start(machine, name) for name in "abcd"]) == [0] * 4
    assert sorted(tallied(tmp_path / "log")) == list("01234")
    assert server.client.keys("*lease*") == []


def test_a_lease_is_renewed_while_its_holder_lives_and_expires_when_it_dies(server, new_machine, monkeypatch):
    knobs.redis.lease = 1
    process = holder()
    monkeypatch.setattr(files, "_pid_space", lambda: "0" * 12)  # another machine cannot tell whether it lives
    try:
        wait_until(lambda: "pexpire" in server.commands())
        new_machine()
        with knobs.cache.scope(lock_timeout=0.05), pytest.warns(KnobWarning, match="another machine compiling"):
            assert fetch() is None
    finally:
        process.kill()
    manager = FileCacheManager(key())
    assert manager.get_group("k.json") is None
    assert server.client.keys("*lease*")
    manager.abort()
    assert server.client.keys() == []


def test_the_lease_of_a_holder_that_died_on_this_machine_blocks_nobody(server):
    knobs.redis.lease = "1h"
    process = holder()
    process.kill()
    finished(process)
    with FileCacheManager(key()) as manager:  # waiting for the lease would end in a warning
        assert manager.get_group("k.json") is None and server.client.keys("*lease*")


@pytest.mark.parametrize("fault", ["stop", "stall"])
def test_a_server_that_fails_is_asked_once(server, fault, monkeypatch):
    knobs.redis.timeout = 0.1
    getattr(server, fault)()
    requests, within = [], remote.server.within
    monkeypatch.setattr(remote.server, "within", lambda *call: requests.append(1) or within(*call))
    with one_warning("remote cache at .*redis.sock .* failed"):
        assert [read(store(number)) for number in range(5)] == [contents(number) for number in range(5)]
    assert len(requests) == 1


def test_a_server_that_comes_back_is_used_again(server, monkeypatch):
    monkeypatch.setattr(remote.server, "RETRY_AFTER", 0.01)
    server.stop()
    with pytest.warns(KnobWarning, match="failed"):
        store()
    server.start()
    numbers = itertools.count(1)
    wait_until(lambda: store(next(numbers)) and server.client.keys("*entry*"))


def test_a_full_server_is_still_read(server, new_machine):
    store(0)
    server.client.config_set("maxmemory", 1)
    new_machine()
    with one_warning("refuses writes.*maxmemory"):
        store(1), store(2)
    assert fetch(0) == contents(0)


def test_a_listener_that_does_not_speak_redis(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def babble():
            with contextlib.suppress(OSError), listener.accept()[0] as connection:
                connection.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")
                connection.recv(1000)

        threading.Thread(target=babble, daemon=True).start()
        knobs.redis.url, knobs.redis.timeout = f"redis://127.0.0.1:{listener.getsockname()[1]}", 0.5
        with pytest.warns(KnobWarning, match="failed"):
            assert read(store()) == contents()


def test_without_the_redis_package(server, monkeypatch):
    monkeypatch.setitem(sys.modules, "redis", None)
    with pytest.warns(KnobWarning, match="pip install redis"):
        assert read(store()) == contents()


JUNK = {
    "empty": lambda good: b"",
    "text": lambda good: b"junk" * 100,
    "cut": lambda good: good[:-5],
    "flipped": lambda good: good[:-9] + bytes([good[-9] ^ 1]) + good[-8:],
    "of another key": lambda good: signing.seal(key(1), NAME, zlib.decompress(good[70:])),
    "no entry": lambda good: signing.seal(key(), NAME, b'{"k.cubin": "x"}\n'),
    "escaping": lambda good: signing.seal(
        key(), NAME, EntryItem(key(), NAME[9:]).pack(Entry(key(), NAME[9:], {"../x": b"x"}))
    ),
}


@pytest.mark.parametrize("junk", JUNK)
def test_junk_is_ignored_and_replaced_and_never_touches_a_local_entry(server, new_machine, junk):
    store()
    server.client.set(address(), JUNK[junk](server.client.get(address())))
    assert fetch() == contents()
    new_machine()
    with one_warning("that is ignored"):
        assert fetch() is None and key_folders() == set()
        store()
    new_machine()
    assert fetch() == contents()


def test_a_value_of_another_type_is_a_miss_and_a_newer_format_is_kept(server):
    server.client.rpush(address(0), "x")
    store(0)
    assert server.client.type(address(0)) == b"string"
    server.client.set(address(1), b"KNOBS\x02" + bytes(100))
    with pytest.warns(KnobWarning, match="format version 2"):
        store(1)
    assert server.client.get(address(1)) == b"KNOBS\x02" + bytes(100)


def test_a_value_past_its_limit_is_refused():
    for blob in (signing.seal("key", "name", bytes(2 << 20)), b"KNOBS\1" + bytes(2 << 20)):
        with pytest.raises(Damaged, match="more than 1 MiB"):
            signing.unseal("key", "name", blob, 1 << 20)
    with pytest.raises(Damaged, match="table of contents is longer than"):
        EntryItem(key(), NAME[9:]).unpack(b"[" + b"[]," * 1_000_000 + b"[]]\n")


@pytest.mark.parametrize("leave", ["set", "rpush"])
def test_a_lease_that_never_expires_is_replaced(server, leave):
    lease = f"triton:{key()}:__lease____grp__k.json"
    getattr(server.client, leave)(lease, "someone")
    with FileCacheManager(key()) as manager:  # waiting for the lease would end in a warning
        assert manager.get_group("k.json") is None and server.client.pttl(lease) > 0


def test_a_stopped_holder_delays_nobody_once_the_server_has_the_entry(server):
    with knobs.redis.scope(url=None):
        process = holder()
    try:
        with knobs.cache.scope(dir=f"{knobs.cache.dir}-elsewhere"):
            store()
        assert fetch() == contents()  # waiting for the lock would end in a warning
    finally:
        process.kill()


def test_after_a_failover_writes_go_to_the_new_primary():
    with redis_server() as old, redis_server() as new:
        address_of_primary = Path(old.socket).with_name("primary")
        address_of_primary.symlink_to(old.socket)
        knobs.redis.url = f"unix://{address_of_primary}"
        store(0)
        with socket.create_server(("127.0.0.1", 0)) as silent:
            old.client.execute_command("REPLICAOF", *silent.getsockname())
            address_of_primary.unlink(), address_of_primary.symlink_to(new.socket)
            store(1)
        assert new.client.keys() == [address(1).encode()]


@pytest.mark.parametrize(
    ("writer", "reader", "refusal"),
    [("a", "a", None), ("a", None, None), (None, "a", "not signed"), ("b", "a", "signature was not made")],
)
def test_signatures(server, new_machine, writer, reader, refusal):
    knobs.cache.signing_key = writer and writer * 32
    store()
    new_machine()
    knobs.cache.signing_key = reader and reader * 32
    with pytest.warns(KnobWarning, match=refusal) if refusal else contextlib.nullcontext():
        assert fetch() == (None if refusal else contents())


def backend_with(**methods):
    values = {}

    class Backend(RemoteCacheBackend):
        def __init__(self, key):
            self.key = key

        def get(self, filenames):
            return {name: values[self.key, name] for name in filenames if (self.key, name) in values}

        def put(self, filename, data):
            values[self.key, filename] = data

    return type("Backend", (Backend,), methods)


def test_a_third_party_backend_is_the_tier(new_machine):
    knobs.cache.remote_manager_class = backend_with()
    store()
    new_machine()
    assert fetch() == contents()


@pytest.mark.parametrize(
    "methods",
    [
        {"__init__": lambda self, key: 1 / 0},
        {"get": lambda self, names: time.sleep(5)},
        {"get": lambda self, names: None},
        {"get": lambda self, names: dict.fromkeys(names, 7)},
        {"put": lambda self, name, data: 1 / 0},
    ],
)
def test_a_broken_third_party_backend_costs_one_warning(methods):
    knobs.cache.remote_manager_class, knobs.redis.timeout = backend_with(**methods), 0.5
    with one_warning("remote_manager_class"):
        assert [read(store(number)) for number in range(3)] == [contents(number) for number in range(3)]


@pytest.mark.contract
def test_redis_backend_behind_tritons_own_remote_manager(new_machine):
    from triton.runtime.cache import RemoteCacheManager

    port = free_port()
    with redis_server("--port", port) as server:
        knobs.redis.host, knobs.redis.port, knobs.cache.remote_manager_class = "127.0.0.1", port, RedisBackend
        finish(RemoteCacheManager(key()), contents())
        new_machine()
        assert read(RemoteCacheManager(key()).get_group("k.json")) == contents()
        server.client.delete(f"triton:{key()}:k.cubin")
        assert not RemoteCacheManager(key()).get_group("k.json")


@pytest.mark.contract
def test_tritons_own_remote_manager_outlasts_its_backend(installed, new_machine):
    from triton.runtime.cache import RemoteCacheManager

    def served():
        new_machine()
        return read(RemoteCacheManager(key()).get_group("k.json"))

    knobs.cache.remote_manager_class = working = backend_with()
    finish(RemoteCacheManager(key()), contents())
    assert served() == contents() and working(key()).get(["k.cubin"]) == {"k.cubin": contents()["k.cubin"]}
    working(key()).put("__grp__k.json", b"junk")
    assert served() is None
    knobs.redis.timeout = 0.2
    for methods in ({"__init__": lambda *_: 1 / 0}, {"get": lambda *_: time.sleep(5)}, {"put": lambda *_: 1 / 0}):
        knobs.cache.remote_manager_class = backend_with(**methods)
        knobs.cache.remote_manager_class.__qualname__ = f"Without{next(iter(methods))}"
        with one_warning("remote_manager_class"):
            assert served() is None and read(finish(RemoteCacheManager(key()), contents())) == contents()


def test_beside_a_url_host_and_port_are_not_read(server, new_machine, monkeypatch):
    monkeypatch.setenv("TRITON_REDIS_PORT", "tcp://service")
    store(0)
    new_machine()
    assert fetch(0) == contents(0)


@pytest.mark.parametrize("host", ["name:1", "redis://:sesame@name", "[name"])
def test_a_host_that_is_more_than_a_host_costs_one_warning(host):
    knobs.redis.host = host
    knobs.cache.remote_manager_class = RedisBackend
    with one_warning("redis.host must be a bare host name") as caught:
        assert read(store(0)) == contents(0)
    assert "sesame" not in str(caught[0].message)
