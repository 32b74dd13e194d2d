"""The files in `stored.tar.xz`, which knobs 0.1 wrote on Triton 3.9.0."""

import shutil
import tarfile

import pytest

from tests.backends.cache.servers import redis_server
from tests.released.support import HERE, SIGNING_KEY, STORED_JOB, Machine, assert_warm, cut_to


@pytest.fixture
def machine(tmp_path):
    with tarfile.open(HERE / "stored.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return Machine(tmp_path)


@pytest.fixture
def layer(machine):
    """Moves the stored cache out of the way, so that `cache.dir` is empty."""
    return (machine.folder / "cache").rename(machine.folder / "layer")


def reasons_for_another_variant(machine):
    return [change["text"] for change in machine.knobs("why")["compiles"][-1]["changes"]]


def test_the_commands_say_of_the_cache_what_they_said(machine, said):
    said["cache stats"]["dir"] = str(machine.folder / "cache")
    for entry in said["cache ls --sort=name"]:
        entry["last_use"] = pytest.approx(entry["last_use"], abs=1)
    for command in ("cache ls --sort=name", "cache stats", "tune ls", "why"):
        assert cut_to(machine.knobs(*command.split()), said[command]) == said[command], command
    machine.knobs("cache", "verify")  # It fails on damage, also to the built module, whose key holds Python's prefix.


@pytest.mark.triton39
def test_the_cache_is_warm_and_its_counts_and_history_go_on(machine, said):
    assert_warm(machine.run("job.py", *STORED_JOB, KNOBS_CACHE_MAX_SIZE="1GB"), said["job"])
    assert machine.run("job.py", "--fixed-digest", "another_variant")["compiled"] == ["fill"]
    assert reasons_for_another_variant(machine) == ["num_warps 4 → 2"]
    counts = machine.knobs("cache", "stats")
    assert (counts["hits"], counts["misses"], counts["entries"]) == (5, 7, 8)


@pytest.mark.triton39
def test_the_cache_is_warm_as_a_layer(machine, said, layer):
    assert_warm(machine.run("job.py", *STORED_JOB, KNOBS_CACHE_LAYERS=layer), said["job"])


PLAIN, SIGNED = {"KNOBS_CACHE_ALLOW_UNSIGNED": "1"}, {"KNOBS_CACHE_SIGNING_KEY": SIGNING_KEY}


@pytest.mark.parametrize(("bundle", "key"), [("bundle.tar.gz", {}), ("signed.tar", SIGNED)], ids=["plain", "signed"])
@pytest.mark.triton39
def test_a_bundle_brings_kernels_with_their_notes_a_module_and_tuning_results(machine, said, layer, bundle, key):
    machine.knobs("cache", "import", bundle, **key)
    for entry in said["cache ls --sort=name"]:
        assert (machine.folder / "cache" / entry["key"]).is_dir()
    report = machine.run("job.py", *STORED_JOB, "another_variant")
    assert report["compiled"].pop() == "fill" and report["binaries"].pop()
    assert_warm(report, said["job"])
    assert reasons_for_another_variant(machine) == ["num_warps 4 → 2"]


@pytest.mark.parametrize(("name", "key"), [("redis", PLAIN), ("signed-redis", SIGNED)], ids=["plain", "signed"])
@pytest.mark.triton39
def test_remote_values_are_served(machine, said, layer, name, key):
    with redis_server() as server:
        server.client.mset({path.name: path.read_bytes() for path in (machine.folder / name).iterdir()})
        report = machine.run("job.py", "--fixed-digest", "tuned", KNOBS_REDIS_URL=server.url, **key)
    assert_warm(report, said[name])


@pytest.mark.triton39
def test_a_tuning_file_is_loaded_and_imported(machine, said):
    shutil.rmtree(machine.folder / "cache/autotune")
    report = machine.run("job.py", "--fixed-digest", "load", *STORED_JOB[1:])
    assert report["loaded"] == 1
    assert_warm(report, said["job"])
    machine.knobs("tune", "import", "tuned.json")
    assert cut_to(machine.knobs("tune", "ls"), said["tune ls"]) == said["tune ls"]


def test_a_record_warms_the_keys_that_the_job_asks_for(machine, layer):
    machine.knobs("warm", "kernels.jsonl", "-j1")
    assert machine.run("job.py", *STORED_JOB[1:])["compiled"] == []


def test_settings_files_give_the_values_and_lines_that_they_gave(machine, said):
    assert len(said["settings"]) == 8 and all(said["settings"].values())
    assert machine.run("settings.py") == said["settings"]
