"""The files in `stored-0.2.tar.xz`, which knobs 0.2 wrote on Triton 3.9.0 and torch 2.13."""

import shutil
import tarfile

import pytest

from tests.released.support import HERE, SIGNING_KEY, STORED_JOB_0_2, Machine, assert_warm, cut_to


@pytest.fixture
def machine(tmp_path):
    with tarfile.open(HERE / "stored-0.2.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    machine = Machine(tmp_path)
    machine.variables["KNOBS_RUNTIME_FAST_LAUNCH"] = 0  # It stores nothing that these tests read, and is slow to build.
    return machine


@pytest.fixture
def moved(machine):
    """Moves the stored cache out of the way, so that `cache.dir` is empty."""
    return (machine.folder / "cache").rename(machine.folder / "moved")


def files_in(cache):
    """Return the files and notes of all entries. Manifests are left out, since a later version adds to them."""
    paths = cache.glob("[A-Z2-7]*/*")
    return {path.relative_to(cache): path.read_bytes() for path in paths if not path.name.startswith("__grp__")}


def test_the_commands_say_of_the_entries_counts_results_and_history_what_they_said(machine, said):
    said["cache stats"]["dir"] = str(machine.folder / "cache")
    for entry in said["cache ls --sort=name"]:
        entry["last_use"] = pytest.approx(entry["last_use"], abs=1)
    for command in ("cache ls --sort=name", "cache stats", "tune ls", "why"):
        assert cut_to(machine.knobs(*command.split()), said[command]) == said[command], command


@pytest.mark.triton39
def test_the_cache_is_warm_and_its_history_goes_on(machine, said):
    report = machine.run("job.py", *STORED_JOB_0_2, "another_variant")
    assert report["compiled"].pop() == "fill" and report["binaries"].pop()
    assert_warm(report, said["job"])
    *earlier, last = machine.knobs("why")["compiles"]
    assert len(earlier) == said["why"]["total"]
    assert [change["text"] for change in last["changes"]] == ["num_warps 4 → 2"]


@pytest.mark.triton39
@pytest.mark.torch213
def test_torch_compile_traces_compiles_and_benchmarks_no_graph(machine, said):
    cold, work = said["graphs"], ("graphs compiled", "traced", "benchmarks")
    assert all(cold[kind] for kind in work)
    report = machine.run("graphs.py", TORCHINDUCTOR_CACHE_DIR=machine.folder / "inductor")
    assert report == cold | dict.fromkeys(work, 0)


@pytest.mark.triton39
def test_an_unsigned_bucket_serves_the_job(machine, said, moved):
    report = machine.run("job.py", *STORED_JOB_0_2, KNOBS_CACHE_REMOTE=(machine.folder / "bucket").as_uri())
    assert_warm(report, said["job"])


def test_pull_brings_every_file_and_result_of_a_signed_bucket(machine, said, moved):
    bucket = (machine.folder / "signed-bucket").as_uri()
    machine.knobs("cache", "pull", KNOBS_CACHE_REMOTE=bucket, KNOBS_CACHE_SIGNING_KEY=SIGNING_KEY)
    assert files_in(machine.folder / "cache") == files_in(moved) != {}
    assert cut_to(machine.knobs("tune", "ls"), said["tune ls"]) == said["tune ls"]


@pytest.mark.triton39
def test_a_tuning_file_is_loaded_and_imported(machine, said):
    shutil.rmtree(machine.folder / "cache/autotune")
    report = machine.run("job.py", "--fixed-digest", "load", *STORED_JOB_0_2[1:])
    assert report["loaded"] == len(said["tune ls"])
    assert_warm(report, said["job"])
    machine.knobs("tune", "import", "tuned.json")
    assert cut_to(machine.knobs("tune", "ls"), said["tune ls"]) == said["tune ls"]


@pytest.mark.triton39
def test_a_record_with_objects_warms_the_keys_that_the_job_asks_for(machine, moved):
    machine.knobs("warm", "kernels.jsonl", "-j1")
    assert machine.run("job.py", "objects")["compiled"] == []
