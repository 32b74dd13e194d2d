import json
import os
import subprocess

import pytest
from click.testing import CliRunner
from prometheus_client.parser import text_string_to_metric_families

import knobs
from knobs.backends.cache import FileCacheManager
from knobs.cli.main import cli
from tests.backends.cache.support import contents, fetch, finished, key, key_folders, make_old, root, start, store, tree


def run(*arguments, status=0):
    result = CliRunner().invoke(cli, ["cache", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if "--json" in arguments else result.output


@pytest.fixture
def filled():
    store(0)
    store(1, name="matmul", arch=80, binary=b"x" * 5000)
    FileCacheManager(key(2)).put(b"launcher", "launcher.so")
    for number, age in enumerate([60, 7200, 3 * 86400]):
        make_old(root() / key(number), age)


def test_every_command_copes_with_no_cache(tmp_path):
    knobs.cache.dir = tmp_path / "none"
    assert run("ls", "--json") == [] and "No entries" in run("ls")
    assert run("stats", "--json")["entries"] == 0
    assert "0 entries" in run("verify") and "0 entries" in run("prune")
    assert not root().exists()


def test_ls(filled):
    header, *rows = run("ls").splitlines()
    assert header.split() == ["name", "target", "size", "last", "use", "key"]
    assert rows[1].split()[:2] + rows[1].split()[4:] == ["matmul", "sm80", "2.0", "h", "ago", key(1)]
    listed = run("ls", "--json")
    assert [(row["name"], row["kind"]) for row in listed] == [
        ("k", "kernel"),
        ("matmul", "kernel"),
        ("launcher.so", "file"),
    ]
    assert listed[1]["size"] == sum(path.stat().st_size for path in (root() / key(1)).iterdir())
    for arguments in (["mat*"], ["--target", "sm80"], ["--sort", "size"]):
        assert run("ls", *arguments, "--json")[0]["key"] == key(1)


def test_stats(filled):
    fetch(0), fetch(0), fetch(0)
    assert "3 (60%)" in run("stats")
    stats = run("stats", "--zero", "--json")
    assert (stats["entries"], stats["hits_by_tier"], stats["misses_by_reason"]) == (3, {"local": 3}, {"absent": 2})
    assert stats["seconds_saved"] > 0
    assert run("stats", "--json")["hits"] == 0


def test_verify_fails_on_damage_until_it_is_repaired(filled):
    assert "3 ok" in run("verify")
    (root() / key(0) / "k.cubin").write_bytes(b"cut")
    (root() / key(3)).mkdir()
    (root() / key(3) / "k.autotune.json").write_text("{}")
    before = tree(root())
    assert "k.cubin does not match its digest" in run("verify", status=1)
    assert run("verify", "--json", status=1)["counts"] == {"ok": 2, "damaged": 1, "not adopted": 1}
    assert tree(root()) == before
    assert run("verify", "--repair", "--json")["counts"] == {"ok": 2, "set aside": 1, "adopted": 1}
    assert run("verify", "--json") == {"ok": True, "counts": {"ok": 3}, "problems": []}


@pytest.mark.parametrize(
    ("arguments", "gone"),
    [
        ([], []),
        (["--max-entries", "2"], [2]),
        (["--max-size", "2kB"], [2, 1]),
        (["--older-than", "1d"], [2]),
        (["--set", "cache.max_entries=1"], [2, 1]),
        (["--max-size", "0B"], [2, 1, 0]),
        (["--max-size", "1000000", "--older-than", "10m"], [2, 1]),
    ],
)
def test_prune(filled, arguments, gone):
    before = tree(root())
    assert run("prune", *arguments, "--dry-run", "--json")["evicted"] == [key(number) for number in gone]
    assert tree(root()) == before
    assert f"Removed {len(gone)} entr" in run("prune", *arguments)
    assert key_folders() == {key(number) for number in range(3) if number not in gone}


@pytest.mark.parametrize("option", ["--max-size", "--older-than", "--max-entries"])
@pytest.mark.parametrize("value", ["lots", "-1", ""])
def test_prune_refuses_a_bad_limit(filled, option, value):
    assert option in run("prune", option, value, status=2)
    assert len(key_folders()) == 3


@pytest.mark.parametrize(
    ("arguments", "spelling"),
    [
        ("--older-than 30", "30d"),
        ("--older-than 1M", "a month is 30d"),
        ("--max-size 10", "10GB"),
        ("--max-size 0", "0B"),
    ],
)
def test_prune_refuses_what_may_have_lost_its_unit(filled, arguments, spelling):
    assert spelling in run("prune", *arguments.split(), status=2)
    assert len(key_folders()) == 3


def test_prune_says_when_it_cannot_reach_the_limit(filled):
    with FileCacheManager(key(0)) as in_use:
        assert in_use.get_group("k.json")
        assert "still over the limit" in run("prune", "--max-entries", 0)
    assert "still over" not in run("prune", "--max-entries", 0)


def test_prune_collects_the_folder_of_a_dead_process():
    knobs.cache.per_process = True
    process = start(store)
    assert finished(process) == [0]
    folder = f"{root()}_{process.pid}"
    assert f"Would remove {folder}" in run("prune", "--dry-run") and os.path.exists(folder)
    assert f"Removed {folder}" in run("prune") and not os.path.exists(folder)


def test_export_and_import(filled, tmp_path):
    assert "Exported 3 entries" in run("export", tmp_path / "all.tar.gz")
    assert run("export", tmp_path / "sm90.tar", "--target", "sm90", "--json")["entries"] == 1
    knobs.cache.dir = tmp_path / "other"
    assert run("import", tmp_path / "sm90.tar", "--json")["entries"] == 1
    assert "Imported 2 entries" in run("import", tmp_path / "all.tar.gz")
    assert fetch(0) == contents(0)
    assert "not a tar archive" in run("import", __file__, status=1)
    assert "No such file or directory" in run("export", tmp_path / "missing/b.tar", status=1)
    assert "not a regular file" in run("export", tmp_path, status=1)


def test_export_replaces_only_a_bundle_and_never_by_an_empty_one(filled, tmp_path):
    (folder := tmp_path / "out").mkdir()
    (folder / "train.py").write_text("work")
    subprocess.run(["tar", "czf", "code.tar.gz", "train.py"], cwd=folder, check=True)
    (folder / "link").symlink_to("train.py")
    run("export", folder / "good.tar")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    for name in ("train.py", "code.tar.gz", "link"):
        assert f"{name}: it is not a bundle" in run("export", folder / name, status=1)
    assert "by an empty one" in run("export", folder / "good.tar", "--name", "typo", status=1)
    assert "by an empty one" in run("export", folder / "good.tar", "--set", f"cache.dir={tmp_path}/typo", status=1)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before

    os.truncate(folder / "good.tar", 2000)
    (folder / "made-by-mktemp").touch()
    for name in ("good.tar", "made-by-mktemp"):
        assert "Exported 3 entries" in run("export", folder / name)


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666])
def test_export_keeps_who_may_read_the_bundle(filled, tmp_path, mode):
    run("export", bundle := tmp_path / "b.tgz", "--target", "sm90")
    bundle.chmod(mode)
    assert "Exported 3 entries" in run("export", bundle)
    assert bundle.stat().st_mode & 0o777 == mode


def test_layers_are_listed_and_verified_and_never_written(filled, tmp_path):
    layer, knobs.cache.dir = root(), tmp_path / "own"
    store(5)
    (layer / key(0) / "k.cubin").write_bytes(b"cut")
    knobs.cache.layers, before = [layer, tmp_path / "typo"], tree(layer)
    assert len(run("ls", "--json")) == 1 and run("verify", "--json")["ok"]
    assert [row["dir"] for row in run("ls", "--layers", "--json")] == [str(root()), *[str(layer)] * 3]
    assert "typo (cache.layers) is not a folder" in run("ls", "--layers") and str(layer) in run("ls", "--layers")
    said = run("verify", "--layers", "--repair", status=1)
    assert f"{layer}/{key(0)}" in said and "3 ok, 1 damaged" in said and "never repaired" in said
    assert tree(layer) == before


def test_an_export_of_nothing_warns_and_a_target_is_spelt_as_for_warm(filled, tmp_path):
    assert run("export", tmp_path / "b.tar", "--target", "SM_90a", "--json")["entries"] == 1
    assert [row["name"] for row in run("ls", "--target", "sm_80", "--json")] == ["matmul"]
    assert "no whole entries" not in run("export", tmp_path / "b.tar")
    assert f"{root()} (cache.dir) has no whole entries that match" in run("export", tmp_path / "c.tar", "--name", "x")
    assert "No matching entries" in run("ls", "--target", "tracer")


def test_stats_for_prometheus(filled, tmp_path):
    os.rename(root(), odd := tmp_path / 'a"b\\c')
    knobs.cache.dir, knobs.cache.max_entries = odd, 9
    fetch(0)
    families = text_string_to_metric_families(run("stats", "--format", "Prometheus"))
    samples = {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}
    assert samples["knobs_cache_hits_total", str(odd), "local"] == 1
    assert samples["knobs_cache_misses_total", str(odd), "absent"] == 2
    assert samples["knobs_cache_entries", str(odd)] == 3 and samples["knobs_cache_max_entries", str(odd)] == 9
    assert samples["knobs_cache_compiling_seconds_total", str(odd)] > 0
    assert ("knobs_cache_max_size_bytes", str(odd)) not in samples
