import os
import socket
import sys
import threading
import time
from pathlib import Path

import pytest

import knobs
from knobs.backends.cache import FileCacheManager, remote, stats
from knobs.backends.cache.local import cache_folders, counters
from knobs.backends.cache.local.cache_folders import read_note
from knobs.backends.cache.remote import uploads
from knobs.backends.cache.remote.bucket import BucketTransport
from knobs.backends.disk import files
from knobs.backends.doctor.storage import check_remote
from knobs.core.errors import KnobWarning
from tests.backends.cache.s3 import SECRET
from tests.backends.cache.servers import redis_server
from tests.backends.cache.support import (
    FORK,
    contents,
    fetch,
    finish,
    finished,
    key,
    miss_listeners,
    one_warning,
    read,
    start,
    store,
    tallied,
    wait_until,
)
from tests.backends.cache.test_locks import get_or_make, holder
from tests.support import run_python

LEASE = f"leases/{key()}.__lease____grp__k.json"


def path(number=0):
    return f"entries/{key(number)}/__entry____grp__k.json"


def objects(bucket):
    uploads.finish()
    return sorted(each["path"] for each in bucket.list().collect())


@pytest.fixture(params=["s3", "file"])
def either(request, tmp_path):
    if request.param == "s3":
        return request.getfixturevalue("bucket")
    from obstore.store import LocalStore

    knobs.redis.timeout = knobs.cache.lock_timeout = 30
    knobs.cache.remote = (tmp_path / "a bucket" / "not there yet").as_uri()
    return LocalStore(tmp_path / "a bucket", mkdir=True)


def test_an_entry_is_one_object_and_a_hit_is_one_request(bucket, relay, new_machine):
    miss_listeners.append(lambda miss: miss.notes.update(why=b"note"))
    store()
    assert objects(bucket) == [path()]
    new_machine()
    relay.seen.clear()
    assert fetch() == fetch() == contents()
    assert [method for method, _ in relay.seen] == ["GET"]
    assert read_note(key(), "why") == b"note"
    assert counters.of_folder(cache_folders.own_store()).hits == {"remote": 1, "local": 1}


def test_any_name_travels(either, new_machine):
    names = ["x.so", "a b%2F+?#1", "größe\\*\n"]
    for name in names:
        FileCacheManager(key()).put(name.encode(), name)
    new_machine()
    assert [Path(FileCacheManager(key()).get_file(name)).read_text() for name in names] == names
    assert {each.name for each in remote.servers()[0].listing()} == {f"__entry____sum-{name}" for name in names}


def test_forked_machines_make_each_entry_once(either, new_machine, tmp_path):
    store(9)  # Had this process loaded obstore for that, its children would hang.
    barrier = FORK.Barrier(4)

    def machine(name):
        new_machine(name)
        barrier.wait()
        for number in range(5):
            get_or_make(number, tmp_path / "log")

    assert finished(*[start(machine, name) for name in "abcd"]) == [0] * 4
    assert sorted(tallied(tmp_path / "log")) == list("01234")
    assert [name.count("__entry__") for name in objects(either)] == [1] * 6


def test_a_lease_is_renewed_while_its_holder_lives_and_taken_over_when_it_dies(either, new_machine, monkeypatch):
    knobs.redis.lease = 0.6
    process = holder()
    monkeypatch.setattr(files, "_pid_space", lambda: "0" * 12)  # another machine cannot tell whether it lives
    try:
        first = either.head(*objects(either))["last_modified"]
        wait_until(lambda: time.sleep(0.05) or either.head(*objects(either))["last_modified"] > first)
        new_machine()
        with knobs.cache.scope(lock_timeout=0.05), pytest.warns(KnobWarning, match="another machine compiling"):
            assert fetch() is None
    finally:
        process.kill()
    with FileCacheManager(key()) as manager:
        assert manager.get_group("k.json") is None
        assert bytes(either.get(*objects(either)).bytes()).decode().startswith(files.owner())
    assert objects(either) == []


@pytest.mark.parametrize("lease", [b"", b"ended", b"\xff 1", b"token nan", b"token 1e9", b"x" * 1000])
def test_a_lease_that_is_junk_blocks_nobody(bucket, lease):
    bucket.put(LEASE, lease)
    store()  # waiting would end in a warning
    assert objects(bucket) == [path()]


def test_a_folder_holds_what_obstore_put_there(tmp_path):
    """Earlier releases wrote to folders through obstore."""
    from obstore.store import LocalStore

    transport, folder = BucketTransport(tmp_path.as_uri()), LocalStore(tmp_path)
    folder.put("entries/KEY/größe%20a%23", b"earlier")
    (tmp_path / "entries/KEY/unfinished#1").touch()
    transport.put("KEY", "b c", b"now")
    assert transport.get("KEY", ["größe a#", "absent"]) == {"größe a#": b"earlier"}
    assert sorted(each.name for each in transport.listing()) == ["b c", "größe a#"]
    assert bytes(folder.get("entries/KEY/b%20c").bytes()) == b"now"


def test_a_thread_does_not_wait_for_its_own_lease(bucket):
    with FileCacheManager(key()) as outer:
        assert outer.get_group("k.json") is None and fetch() is None


@pytest.mark.parametrize("status", [200, 400, 501])
def test_a_store_that_ignores_or_refuses_conditions_only_repeats_compiles(bucket, relay, new_machine, status):
    relay.rule = lambda method, path: method == "PUT" and "/leases/" in path and status
    process = holder()
    try:
        new_machine()
        assert read(store()) == contents()
    finally:
        process.kill()
    new_machine()
    assert fetch() == contents()


def test_a_job_that_may_not_delete_still_ends_its_lease(bucket, relay, new_machine):
    relay.rule = lambda method, _: method in ("DELETE", "POST") and 403
    assert fetch() is None
    new_machine()
    store()
    assert objects(bucket) == [path(), LEASE]


def test_read_only_by_the_knob_or_by_the_credentials(s3, bucket, relay, new_machine):
    store(0)
    new_machine()
    relay.seen.clear()
    with knobs.redis.scope(read_only=True):
        store(1)
        assert fetch(0) == contents(0)
    new_machine()
    assert {method for method, _ in relay.seen} == {"GET"}
    os.environ.update(s3.variables("reader"))
    with one_warning("refuses writes: 403 Forbidden, AccessDenied.* set redis.read_only"):
        store(2)
        uploads.finish()
        store(3)
    assert fetch(0) == contents(0) and objects(bucket) == [path(0)]


def test_an_upload_holds_nobody_up_and_keeps_the_knobs_of_its_compile(bucket, relay, new_machine):
    may_pass = threading.Event()
    relay.rule = lambda method, path: method == "PUT" and "/entries/" in path and not may_pass.wait(60)
    with knobs.cache.scope(signing_key="key"):
        for number in range(20):  # more than there are threads
            store(number)
    assert not bucket.list("entries").collect() and len(bucket.list("leases").collect()) == 20
    may_pass.set()
    new_machine()
    knobs.cache.signing_key = "key"
    assert [fetch(number) for number in range(20)] == [contents(number) for number in range(20)]


JOB = """
import atexit, sys
from knobs.backends.cache.entry import key_of
from knobs.backends.cache import FileCacheManager

def put(name):
    FileCacheManager("A" * 52).put(b"data", name)

atexit.register(put, "at-exit")
put("in-time")
assert "obstore" not in sys.modules
"""


def test_a_process_waits_for_its_uploads_at_exit_but_not_for_ever(bucket, relay):
    relay.rule = lambda *_: time.sleep(0.2)
    assert run_python(JOB).stderr == "" and len(objects(bucket)) == 2
    over = threading.Event()
    relay.rule = lambda *_: over.wait(600) and 500
    try:
        said = run_python(JOB, env={"KNOBS_CACHE_TRANSFER_TIMEOUT": 0.3}, timeout=60).stderr
    finally:
        over.set()
    assert said.count("KnobWarning") == 1 and "within 0.3 s (cache.transfer_timeout)" in said


@pytest.mark.parametrize("fault", ["stall", "503", "hang-up"])
def test_an_outage_costs_one_warning_and_ends(s3, bucket, relay, fault, monkeypatch):
    over, before = threading.Event(), stats().remote_faults
    if fault == "stall":
        knobs.redis.timeout = 0.2
    relay.rule = lambda *_: not over.is_set() and (fault != "stall" or over.wait(60)) and 503
    if fault == "hang-up":
        relay.behind = None
    try:
        with one_warning(rf"at {knobs.cache.remote} \(cache.remote\) failed: .* Going on with the local cache"):
            assert [read(store(number)) for number in range(3)] == [contents(number) for number in range(3)]
    finally:
        over.set()
    assert stats().remote_faults == before + 1
    relay.behind, knobs.redis.timeout, (server,) = s3.port, 30, remote.servers()
    monkeypatch.setattr(server, "_retry_at", 0)
    wait_until(lambda: fetch(8) is None and not server.is_down())
    store(9)
    assert objects(bucket) == [path(9)]


@pytest.mark.parametrize(
    ("variable", "text", "cause"),
    [
        ("AWS_SECRET_ACCESS_KEY", "hunter2", "403 Forbidden, SignatureDoesNotMatch"),
        ("KNOBS_CACHE_REMOTE", "s3://no-such/x", "404 Not Found, NoSuchBucket"),
        ("AWS_SESSION_TOKEN", "hunter2\n", "a key be one line"),
        ("AWS_ENDPOINT_URL", "127.0.0.1:{port}", "must start with http://"),
        ("AWS_ENDPOINT_URL", "https://127.0.0.1:{port}", ": InvalidMessage, InvalidContentType"),
    ],
)
def test_a_wrong_secret_bucket_or_endpoint_is_named(s3, bucket, variable, text, cause):
    assert [check.status for check in check_remote()] == ["ok"]
    url = knobs.cache.remote
    del knobs.cache.remote
    os.environ.update({"KNOBS_CACHE_REMOTE": url, variable: text.format(port=s3.port)})
    with one_warning(cause) as caught:
        store()
    (check,) = check_remote()
    assert check.status == "fail" and cause in str(check)
    assert not any(secret in f"{caught[0].message}{check}" for secret in ("hunter2", SECRET))


def test_the_process_that_talks_to_it_is_started_again(bucket, new_machine):
    store()
    new_machine()
    remote.servers()[0].transport._client.start().shutdown(socket.SHUT_RDWR)  # which ends it
    assert fetch() == contents()


def test_without_obstore_only_a_folder_works(bucket, tmp_path, monkeypatch, new_machine):
    (tmp_path / "obstore.py").write_text("raise ImportError")
    monkeypatch.syspath_prepend(tmp_path)  # for the process that makes the requests
    monkeypatch.setitem(sys.modules, "obstore", None)
    with one_warning("pip install obstore"):
        assert read(store()) == contents()
    knobs.cache.remote = (tmp_path / "bucket").as_uri()
    store(1)
    new_machine()
    assert fetch(1) == contents(1)


@pytest.mark.parametrize("junk", ["cut", "unsigned", "moved"])
def test_what_fails_its_checks_is_ignored_and_replaced(bucket, new_machine, junk):
    knobs.cache.signing_key = None if junk == "unsigned" else "key"
    store(0), store(1)
    new_machine()
    knobs.cache.signing_key = "key"
    blob = bytes(bucket.get(path(1 if junk == "moved" else 0)).bytes())
    bucket.put(path(), blob[:-1] if junk == "cut" else blob)
    with one_warning("is ignored"), FileCacheManager(key()) as manager:
        assert manager.get_group("k.json") is None
        finish(manager, contents())
    new_machine()
    assert fetch() == contents()


def test_redis_stands_in_front(bucket, relay, new_machine):
    with redis_server() as server:
        knobs.redis.url = server.url
        store()
        assert objects(bucket) == [path()] and server.client.dbsize() == 1
        server.client.flushall()
        for requests in (1, 0):  # The first hit fills Redis again.
            new_machine()
            relay.seen.clear()
            assert fetch() == contents() and len(relay.seen) == requests
        server.stop()
        new_machine()
        with one_warning("redis.url"):
            assert fetch() == contents()


@pytest.mark.parametrize(
    "url",
    ["bucket", "/folder", "s3://", "s3://b/../x", "file://relative", "https://b/x", "s3://id:hunter2@b", "s3://b?x=1"],
)
def test_a_bad_url_is_refused_at_once(url):
    with pytest.raises(knobs.KnobError, match=r"cache\.remote.*is not the URL of a bucket.*s3://BUCKET") as caught:
        knobs.cache.remote = url
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("variable", ["KNOBS_CACHE_REMOTE", "KNOBS_REDIS_URL"])
def test_a_bad_url_in_a_variable_does_not_wait_for_the_first_miss(variable):
    store()
    os.environ[variable] = "s3:/kernels"
    with pytest.raises(knobs.KnobError, match=variable):
        fetch()
