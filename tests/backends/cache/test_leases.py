"""One machine at a time holds a lease, whatever the server answers."""

import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import redis

import knobs
from knobs.backends.cache import FileCacheManager
from knobs.backends.cache.remote.bucket import BucketTransport
from tests.backends.cache.servers import redis_server
from tests.backends.cache.support import contents, fetch, key, one_warning, read, store
from tests.backends.cache.test_bucket import LEASE, objects


class _OneGoogleObject(BaseHTTPRequestHandler):
    """A lease that ran out long ago. As in Google's store, the only condition of a put is the object's generation."""

    def do_GET(self):
        self._send(200, self.server.versions[-1])

    def do_PUT(self):
        data, versions = self.rfile.read(int(self.headers["Content-Length"])), self.server.versions
        is_met = self.headers["x-goog-if-generation-match"] == str(len(versions))
        versions += [data] * is_met
        self._send(200 if is_met else 412, b"")

    def _send(self, status, body):
        generation = len(self.server.versions)
        self.send_response(status)
        self.send_header("x-goog-generation", generation)
        self.send_header("ETag", '"any"')
        self.send_header("Last-Modified", self.date_time_string(0 if generation == 1 else None))
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture
def google():
    with HTTPServer(("127.0.0.1", 0), _OneGoogleObject) as server:
        server.versions = [b"dead 15"]
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        account = dict.fromkeys(("client_email", "private_key", "private_key_id"), "none")
        account |= {"gcs_base_url": f"http://127.0.0.1:{server.server_port}", "disable_oauth": True}
        os.environ["GOOGLE_SERVICE_ACCOUNT_KEY"] = json.dumps(account)
        yield "gs://bucket"
        server.shutdown()


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "leases").mkdir()
    (tmp_path / "leases/KEY.name").write_text("ended")
    return tmp_path.as_uri()


@pytest.mark.parametrize("kind", ["google", "folder"])
def test_one_of_many_takes_over_a_lease_that_has_run_out(request, kind):
    transport = BucketTransport(request.getfixturevalue(kind))
    with ThreadPoolExecutor(4) as machines:
        taken = machines.map(lambda number: transport.lease("KEY", "name", b"%d" % number, 600), range(4))
    assert sorted(taken) == [False, False, False, True]


@pytest.mark.parametrize("status", [408, 429, 503])
def test_a_busy_store_is_asked_again(bucket, relay, status):
    answers = iter([status] * 3)  # obstore tries that often by itself
    relay.rule = lambda method, _: method == "PUT" and next(answers, None)
    with FileCacheManager(key()) as manager:
        assert manager.get_group("k.json") is None and objects(bucket) == [LEASE]


def test_a_store_that_stays_busy_gives_nobody_the_lease_and_holds_up_no_job(bucket, relay):
    transport = BucketTransport(knobs.cache.remote)
    assert transport.lease("KEY", "name", b"first", 600)
    relay.rule = lambda method, _: method == "PUT" and 429
    assert not transport.lease("KEY", "name", b"second", 600)
    knobs.redis.timeout = 1
    with one_warning("failed: (429|no answer)"):
        assert read(store()) == contents()


def test_a_job_knows_its_lease_when_redis_py_has_asked_twice(monkeypatch):
    once = redis.Redis.set
    monkeypatch.setattr(redis.Redis, "set", lambda *args, **options: [once(*args, **options) for _ in "12"][-1])
    with redis_server() as server:
        knobs.redis.url, knobs.redis.lease, knobs.redis.timeout, knobs.cache.lock_timeout = server.url, 600, 30, 5
        assert fetch() is None  # Waiting would end in a warning.
        assert not server.client.keys()
