"""`knobs cache push` and `pull`, and `ls` and `verify` with `--remote`."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner

import knobs
from knobs.backends.autotune.results import store as tunings
from knobs.backends.cache import FileCacheManager, signing
from knobs.backends.cache.entry import INDUCTOR, Entry
from knobs.backends.cache.redis_backend import RemoteCacheBackend
from knobs.backends.inductor import entries
from knobs.backends.inductor.misses import ingredients, notes
from knobs.cli.main import cli
from tests.backends.autotune.kernels import made_up
from tests.backends.cache.servers import redis_server
from tests.backends.cache.support import contents, fetch, key, key_folders, root, store, tree
from tests.backends.cache.test_bucket import objects, path

RESULTS = made_up(512) | made_up(1024, winner=1)
NOWHERE = {"cache.remote": None, "redis.url": None, "cache.remote_manager_class": None}


def run(*arguments, status=0):
    result = CliRunner().invoke(cli, ["cache", *map(str, arguments)])
    assert result.exit_code == status, (result.output, result.exception)
    return json.loads(result.stdout) if "--json" in arguments else result.output or str(result.exception)


def moved(*arguments):
    return [(row["entries"], row["results"], row["present"]) for row in run(*arguments, "--json")]


@pytest.fixture
def filled():
    """Two kernels, a launcher, a graph of Inductor's and two results, none of which a server has."""
    with knobs.scope(NOWHERE):
        store(0)
        store(1, name="matmul", arch=80, binary=bytes(range(256)))
        FileCacheManager(key(2)).put(b"launcher", "launcher.so")
        made_of = ingredients("graph:step", "", system={"target": "sm80 (A100)"})
        entries.put(Entry(key(3), f"{INDUCTOR}graph", {"value": b"graph"}, notes(made_of)))
        tunings.write(RESULTS)


@pytest.fixture(params=["s3", "file", "redis"])
def anywhere(request, tmp_path):
    knobs.redis.timeout = 30
    if request.param == "redis":
        with redis_server() as server:
            knobs.redis.url, knobs.redis.key_format = server.url, "team[1]/{filename}/{key}"
            server.client.set("other", "data")
            yield
        return
    if request.param == "s3":
        request.getfixturevalue("bucket")
    else:
        knobs.cache.remote = (tmp_path / "bucket").as_uri()
    yield


def files_in(folder):
    return {each.relative_to(folder): each.read_bytes() for each in folder.glob("[A-Z2-7]*/[!_]*")}


def test_there_and_back(anywhere, filled, new_machine):
    assert "No entries" in run("ls", "--remote") and ": none." in run("verify", "--remote")
    knobs.cache.signing_key, first = "key", root()
    assert run("push").startswith("Pushed 4 entries and 2 tuning results to ")
    assert moved("push") == [(0, 0, 6)]
    assert [(row["name"], row["kind"]) for row in run("ls", "--remote", "--sort", "name", "--json")] == [
        ("inductor-graph", "file"),
        ("k", "kernel"),
        ("launcher.so", "file"),
        ("matmul", "kernel"),
    ]
    header, row = run("ls", "--remote", "mat*").splitlines()
    assert header.split() == ["name", "size", "stored", "key"] and row.startswith("matmul") and row.endswith(key(1))
    assert [row["key"] for row in run("ls", "--remote", "--target", "sm_90", "--json")] == [key(0)]
    assert run("verify", "--remote", "--json") == {"ok": True, "counts": {"ok": 6}, "problems": []}
    new_machine()  # A job finds what was pushed.
    assert fetch(0) == contents(0) and all(tunings.find(address) == RESULTS[address] for address in RESULTS)
    new_machine()
    assert moved("pull") == [(4, 2, 0)]
    assert files_in(root()) == files_in(first) and len(files_in(root())) == 6 and tunings.everything() == RESULTS
    assert run("verify", "--json")["counts"] == {"ok": 4}
    before = tree(root())
    assert run("pull").endswith("; 6 already there.\n") and tree(root()) == before


@pytest.mark.parametrize(
    ("options", "numbers"),
    [
        (["--target", "sm_80"], [1, 3]),
        (["--target", "sm90"], [0]),
        (["--name", "graph:*"], [3]),
        (["--name", "k"], [0]),
    ],
)
def test_every_command_selects_alike(filled, new_machine, tmp_path, options, numbers):
    def listed(*arguments):
        return {row["key"] for row in run("ls", *arguments, "--json")}

    selected, as_for_ls = set(map(key, numbers)), options[options[0] == "--name" :]
    assert run("export", tmp_path / "bundle.tar", *options, "--json")["entries"] == len(selected)
    knobs.cache.remote = (tmp_path / "some").as_uri()
    run("push", *options)
    assert listed("--remote") == listed(*as_for_ls) == selected
    knobs.cache.remote = (tmp_path / "all").as_uri()
    run("push")
    new_machine()
    assert moved("pull", *options) == [(len(selected), 2, 0)]
    assert listed() == listed("--remote", *as_for_ls) == selected


def test_a_mistyped_target_or_prefix_is_not_passed_over(filled, tmp_path):
    with FileCacheManager(key(4)) as manager:  # It serves any target, so something is always selected.
        manager.get_group("driver.module")
        manager.put_group("driver.module", {"driver.so": manager.put(b"module", "driver.so")})
    knobs.cache.remote = (tmp_path / "bucket").as_uri()
    assert "warning: no entries in file://" in run("pull")
    for command in (["export", tmp_path / "bundle.tar"], ["push"], ["pull"]):
        said = run(*command, "--target", "tpu", "--target", "sm90")
        assert said.count("warning") == 1 and "for the target 'tpu'" in said


def test_layers_are_pushed_on_request_and_a_pull_keeps_the_limits(bucket, filled, new_machine):
    layer = root()
    new_machine()
    assert "no entries in" in run("push")
    knobs.cache.layers = [layer]
    assert moved("push", "--layers") == [(4, 2, 0)]
    run("pull", "--set", "cache.max_entries=2")
    assert len(key_folders()) == 2


def test_a_pull_leaves_our_own_results_and_mends_our_damage(bucket, filled, new_machine):
    run("push")
    tunings.write(ours := made_up(512, winner=1))
    (root() / key(0) / "k.cubin").write_bytes(b"damage")
    assert f"skipped {key(0)}: k.cubin" in run("push")
    assert moved("pull") == [(1, 0, 5)]
    assert tunings.everything() == RESULTS | ours and run("verify", "--json")["ok"]


def test_damage_on_the_server_is_found_passed_over_and_replaced_but_never_deleted(bucket, filled, new_machine):
    run("push")
    result, other = (f"entries/{each}/autotune.json" for each in tunings.values())
    newer, data = b"KNOBS\x02" + bytes(100), tunings.values()[other.split("/")[1]]
    bucket.put(path(0), b"junk")
    bucket.put(result, signing.seal(*result.split("/")[1:], data))
    bucket.put(later := f"entries/{key(2)}/__entry____sum-launcher.so", newer)
    for stray in ("entries/readme", "entries/not-a-key/__entry____sum-x", f"entries/{key(7)}/__entry____sum-..%2Fx"):
        bucket.put(stray, b"x")
    before, first = objects(bucket), root()
    assert run("verify", "--remote", "--json", status=1)["counts"] == {"ok": 3, "damaged": 2, "unreadable": 1}
    assert "push --repair" in run("verify", "--remote", status=1)
    assert "nothing is deleted" in run("verify", "--remote", "--repair", status=2)
    new_machine()
    (report,) = run("pull", "--json")
    assert (report["entries"], report["results"], len(report["skipped"])) == (2, 1, 3)
    new_machine()
    assert " and 3 more: it is not signed" in run("pull", "--set", "cache.signing_key=key") and not key_folders()
    assert "Check first" in run("verify", "--remote", "--set", "cache.signing_key=key", status=1)
    knobs.cache.dir = first
    assert moved("push") == [(0, 0, 6)] and moved("push", "--repair") == [(1, 1, 4)]
    assert run("verify", "--remote", "--json", status=1)["counts"] == {"ok": 5, "unreadable": 1}
    assert objects(bucket) == before and bytes(bucket.get(later).bytes()) == newer


def test_a_listing_follows_its_pages(bucket, relay):
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda number: bucket.put(path(number), b""), range(1003)))
    assert {row["key"] for row in run("ls", "--remote", "--json")} == set(map(key, range(1003)))
    assert any("continuation-token" in path for _, path in relay.seen)


def test_requests_overlap(bucket, relay, filled, new_machine):
    all_six, is_a_value = threading.Barrier(6), re.compile(r"/__entry__|/autotune\.json").search
    relay.rule = lambda _, path: is_a_value(path) and "A" * 52 not in path and all_six.wait(20) is None
    assert moved("push") == [(4, 2, 0)]
    new_machine()
    assert moved("pull") == [(4, 2, 0)] and not all_six.broken


def test_both_servers_are_filled_and_read(bucket, filled, new_machine):
    with redis_server() as server:
        knobs.redis.url = server.url
        assert moved("push") == [(4, 2, 0)] * 2
        server.client.delete(f"triton:{key(0)}:__entry____grp__k.json")
        assert run("ls", "--remote").count("(cache.remote)") == 4
        new_machine()
        assert moved("pull") == [(3, 2, 0), (1, 0, 5)]


def test_a_dead_redis_keeps_no_command_from_the_bucket(bucket, filled, new_machine, tmp_path):
    knobs.redis.url = f"unix://{tmp_path}/no-redis"
    assert "(redis.url) failed" in run("push", status=1) and objects(bucket)
    new_machine()
    said = run("pull")
    assert "Going on without it" in said and "Pulled 4 entries" in said and fetch() == contents()
    assert "(redis.url) failed" in run("pull", "--set", "cache.remote=", status=1)


def test_a_class_takes_a_push_and_cannot_be_listed(filled, new_machine):
    values = {}

    class Backend(RemoteCacheBackend):
        def __init__(self, key):
            self.values = values.setdefault(key, {})
            self.put = self.values.__setitem__

        def get(self, names):
            return {name: self.values[name] for name in names if name in self.values}

    knobs.cache.remote_manager_class = Backend
    assert moved("push") == [(4, 2, 0)]
    new_machine()
    assert fetch() == contents() and "cannot be listed" in run("pull", status=1)


@pytest.mark.parametrize("command", [["push"], ["pull"], ["ls", "--remote"], ["verify", "--remote"]])
def test_a_command_does_not_go_on_in_silence(bucket, filled, command):
    assert "No remote cache is set" in run(*command, "--set", "cache.remote=", status=1)
    assert "NoSuchBucket" in run(*command, "--set", "cache.remote=s3://no-such", status=1)


def test_a_command_does_not_wait_for_ever(relay):
    over = threading.Event()
    relay.rule = lambda *_: over.wait(60) and 500
    knobs.redis.timeout = knobs.cache.transfer_timeout = 0.2
    try:
        assert "failed: " in run("pull", status=1)
    finally:
        over.set()


def test_a_push_that_may_not_write_and_a_pull_that_cannot(s3, bucket, filled, monkeypatch, tmp_path):
    assert "redis.read_only" in run("push", "--set", "redis.read_only=1", status=1) and not objects(bucket)
    with monkeypatch.context() as patch:
        patch.setenv("AWS_ACCESS_KEY_ID", "reader")
        assert "AccessDenied" in run("push", status=1)
    run("push")
    (tmp_path / "file").touch()
    assert "Cannot pull into" in run("pull", "--set", f"cache.dir={tmp_path}/file/cache", status=1)
