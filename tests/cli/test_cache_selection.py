"""What `export` and `prune` select, and what `import` says of another Triton."""

import json
import os
import subprocess

import pytest

import knobs
from knobs.backends.cache import FileCacheManager
from knobs.backends.cache.entry import key_of
from knobs.backends.kernels.identity import triton_build
from knobs.backends.variants.builds import Build
from tests import kernels
from tests.backends.cache.support import key, key_folders, root
from tests.backends.warm.conftest import known_triton as known_triton
from tests.backends.warm.support import warm
from tests.cli.installed import KNOBS
from tests.cli.test_cache import run

pytestmark = pytest.mark.usefixtures("known_triton")

OLD = "3.1.0 (build 0123456789ab)"


def keys_of(*compiled):
    return {key_of(kernel.hash) for kernel in compiled}


def listed():
    return {row["key"] for row in run("ls", "--json")}


def exported(tmp_path, *options):
    run("export", tmp_path / "bundle.tar", *options)
    with knobs.cache.scope(dir=tmp_path / f"imported{len(os.listdir(tmp_path))}"):
        run("import", tmp_path / "bundle.tar")
        return listed()


@pytest.fixture
def mixed(absent_gpu, monkeypatch):
    """The keys of a kernel of this Triton, of one noted as another's, and of a built module."""
    knobs.install()
    absent_gpu()
    ours = kernels.warm_up(block=16)
    with monkeypatch.context() as patch:
        patch.setattr("knobs.backends.why.ingredients.triton_build", lambda: OLD)
        old = kernels.warm_up(block=32)
    FileCacheManager(key(2)).put(b"launcher", "launcher.so")
    return key_of(ours.hash), key_of(old.hash), key(2)


def test_export_selects_by_build(mixed, tmp_path):
    ours, old, module = mixed
    installed = Build.parse(triton_build())
    for name in ("installed", "Installed", installed.version, installed.digest[:6]):
        assert exported(tmp_path, "--triton", name) == {ours, module}
    for name in ("3.1", "v3.1.0", "0123456789AB"):
        assert exported(tmp_path, "--triton", name) == {old, module}
    assert exported(tmp_path, "--triton", "3.1", "--triton", "installed") == set(mixed)


def test_prune_keeps_a_build_and_refuses_a_mistyped_one(mixed):
    ours, old, module = mixed
    for typo in ("3.10", "instaled", ""):
        assert OLD in run("prune", "--keep-triton", typo, status=1)
    assert run("prune", "--keep-triton", "installed", "--dry-run", "--json")["evicted"] == [old]
    assert listed() == set(mixed)
    run("prune", "--keep-triton", "installed", "--max-entries", 2)
    assert listed() == {ours, module}


def test_import_warns_of_another_triton_only(mixed, tmp_path):
    run("export", tmp_path / "all.tar")
    run("export", tmp_path / "ours.tar", "--triton", "installed")
    knobs.cache.dir = tmp_path / "new"
    assert "warning" not in run("import", tmp_path / "ours.tar")
    said = run("import", tmp_path / "all.tar")
    assert f"1 kernel(s) and 0 tuning result(s) are of Triton {OLD}" in said and triton_build() in said
    assert listed() == set(mixed)


def test_an_entry_of_stock_triton_is_selected_by_its_version(absent_gpu, tmp_path):
    del knobs.cache.layers  # Stock Triton has none.
    absent_gpu()
    wanted = keys_of(kernels.warm_up())
    assert exported(tmp_path, "--triton", "installed") == wanted
    metadata = root() / min(wanted) / "add.json"
    metadata.write_text(json.dumps(json.loads(metadata.read_text()) | {"triton_version": "3.1.0"}))
    assert set(run("prune", "--keep-triton", "installed", "--json")["evicted"]) == wanted


def test_a_record_selects_what_was_recorded_and_what_was_warmed_from_it(absent_gpu, tmp_path):
    knobs.install()
    absent_gpu()
    with knobs.cache.scope(record=(record := tmp_path / "record.jsonl")):
        kernels.warm_up(block=16)
    warm(record, "-t", "sm90")
    wanted = listed()
    other = keys_of(kernels.warm_up(block=32))
    counts = run("stats", "--json")
    assert len(wanted) == 2 and exported(tmp_path, "--record", record) == wanted
    assert run("stats", "--json") == counts, "working out the keys is no hit and no miss"
    assert set(run("prune", "--keep-record", record, "--json")["evicted"]) == other
    record.write_text("")
    assert "not a record" in run("prune", "--keep-record", record, status=1) and listed() == wanted


@pytest.mark.contract
@pytest.mark.parametrize("target", ["sm80", "gfx942"])
def test_a_binary_only_bundle_still_hits(target, absent_gpu, tmp_path):
    knobs.install()
    absent_gpu(target)
    whole = kernels.warm_up()
    run("export", tmp_path / "bundle.tar", "--binary-only")
    knobs.cache.dir, knobs.cache.on_miss = tmp_path / "new", "error"
    run("import", tmp_path / "bundle.tar")
    kernels.add.device_caches.clear()
    lean = kernels.warm_up()
    assert lean.kernel == whole.kernel and list(lean.asm) == ["cubin" if target == "sm80" else "hsaco"]
    assert run("verify", "--json")["counts"] == {"ok": 1}
    assert run("show", "--json")[0]["registers"] > 0


def test_a_bundle_goes_through_a_pipe(mixed, tmp_path):
    made = subprocess.run([KNOBS, "cache", "export", "-", "--name", "*.so"], capture_output=True, check=True)
    assert made.stderr.startswith(b"Exported 1 entry to standard output")
    knobs.cache.dir = tmp_path / "new"

    def load(data, *options):
        return subprocess.run([KNOBS, "cache", "import", "-", *options], input=data, capture_output=True)

    assert b"cache.max_bundle_size" in load(made.stdout, "--set", "cache.max_bundle_size=100").stderr
    assert load(made.stdout[:-60]).returncode == load(b"").returncode == 1 and not key_folders()
    assert load(made.stdout).returncode == 0 and listed() == {mixed[2]}
