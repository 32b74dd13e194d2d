import json
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

import knobs
from knobs.backends.autotune.results import document, store
from knobs.backends.autotune.results.model import Timings
from knobs.cli.main import cli
from tests import process_state
from tests.backends.autotune.kernels import Tuned, made_up
from tests.support import run_python

RESULTS = made_up(512) | made_up(1024, winner=1) | made_up(64, name="softmax", device="MI300X (hip gfx942)", tag="v2")


def run(*arguments, status=0):
    result = CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if "--json" in arguments else result.output


@pytest.fixture
def filled():
    store.write(RESULTS)


def test_an_empty_store(tmp_path):
    assert run("tune", "ls", "--json") == [] and "autotuning.cache" in run("tune", "ls")
    assert "Nothing to export" in run("tune", "export", tmp_path / "out.json", status=1)
    assert not Path(store.root()).exists() and not (tmp_path / "out.json").exists()


def test_ls(filled):
    lines = [" ".join(line.split()) for line in run("tune", "ls").splitlines()]
    assert lines[0].startswith("MI300X (hip gfx942), Triton 3.6.0, tag 'v2' ")
    assert lines[-3:] == [
        "kernel key winner time lead",
        "matmul 1024 BLOCK=32 2 ms 25.0%",
        "matmul 512 BLOCK=16 2 ms 25.0%",
    ]
    (row,) = run("tune", "ls", "soft*", "--json")
    assert (row["kernel"], row["key"], row["winner"], row["lead"]) == ("softmax", "64", "BLOCK=16", 0.25)
    assert row["timings"] == {"BLOCK=16": [2.0], "BLOCK=32": [2.5], "BLOCK=64": None}
    assert (Path(store.root()) / row["configuration"] / "autotune_configs.json").is_file()


def test_the_lead_passes_over_a_candidate_that_shares_the_winners_timing():
    ((address, result),) = made_up(1).items()
    store.write({address: result._replace(timings=Timings(((2.0, 1.9, 2.1), (2.0, 1.9, 2.1), (3.0, 2.9, 3.1))))})
    assert run("tune", "ls", "--json")[0]["lead"] == 0.5


def test_a_winner_without_a_runner_up_has_no_lead():
    store.write(
        {address: result._replace(timings=Timings([(2.0,), None, None])) for address, result in made_up(1).items()}
    )
    assert run("tune", "ls").split()[-1] == "-"


def test_ls_goes_on_past_a_damaged_file(filled):
    Path(store.file_of(list(RESULTS)[-1].configuration)).write_text("{")
    listing = run("tune", "ls")
    assert "warning: Ignoring the autotune results" in listing and listing.count("matmul") == 2


def test_export_writes_what_ls_lists_from_a_layer(tmp_path):
    with knobs.autotuning.scope(dir=tmp_path / "layer/autotune"):
        store.write(RESULTS)
    knobs.cache.layers = [tmp_path / "layer"]
    assert run("tune", "export", tmp_path / "out.json", "--json")["results"] == len(run("tune", "ls", "--json")) == 3


@pytest.mark.parametrize("name", ["train.py", "autotune_configs.json"])
def test_export_spares_another_kind_of_file_and_keeps_a_private_one_private(filled, tmp_path, name):
    (file := tmp_path / "out" / name).parent.mkdir()
    file.write_text('{"other": "tool"}')
    assert "does not hold autotune results" in run("tune", "export", file, status=1)
    assert list(file.parent.iterdir()) == [file] and file.read_text() == '{"other": "tool"}'
    file.write_text("")
    file.chmod(0o600)
    assert "3 results" in run("tune", "export", file) and file.stat().st_mode & 0o777 == 0o600


def test_export_and_import(filled, tmp_path):
    file = tmp_path / "tuned.json"
    assert run("tune", "export", file, "--kernel", "softmax", "--json")["results"] == 1
    assert "Exported 2 results" in run("tune", "export", file, "--kernel", "mat*")
    shutil.rmtree(store.root())
    store.write(made_up(512, winner=1) | made_up(7))
    assert "Imported 3 results" in (said := run("tune", "import", file)) and "replacing 1" in said
    assert store.everything() == RESULTS | made_up(7)
    assert run("tune", "import", file, "--json")["replaced"] == 0


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "No such file"),
        ("", "it is empty"),
        (document.dumps(RESULTS)[:-40], "cut short"),
        (document.dumps(RESULTS).replace('"version": 1', '"version": 7'), "version 7"),
        (document.dumps(RESULTS).replace('"source"', '"sauce"'), '"source" is missing'),
    ],
    ids=lambda value: value if value and len(value) < 20 else "",
)
def test_a_bad_file_imports_nothing(tmp_path, text, cause):
    if text is not None:
        (tmp_path / "bad.json").write_text(text)
    said = run("tune", "import", tmp_path / "bad.json", status=1)
    assert "bad.json" in said and cause in said and store.everything() == {}


def test_the_commands_need_no_triton(filled, tmp_path):
    code = """
        import sys
        sys.modules["triton"] = None
        from knobs.cli.main import cli
        for arguments in (["export", "out.json"], ["import", "out.json"], ["ls"]):
            cli(["tune", *arguments], standalone_mode=False)
    """
    assert "softmax" in run_python(code).stdout


def test_a_cache_bundle_has_the_results_of_the_chosen_triton_and_import_warns_of_others(filled, tmp_path):
    run("cache", "export", tmp_path / "all.tar")
    assert run("cache", "export", tmp_path / "ours.tar", "--triton", "installed", "--json")["other_files"] == 0
    assert "0 kernel(s) and 3 tuning result(s) are of Triton" in run("cache", "import", tmp_path / "all.tar")


def test_a_binary_only_bundle_of_this_triton_launches_with_no_compile_and_no_tuning(tmp_path):
    knobs.install()
    knobs.runtime.backend, knobs.autotuning.cache = "cpu", True
    Tuned(32, blocks=(16, 32))()
    run("cache", "export", tmp_path / "bundle.tar", "--binary-only", "--triton", "installed")
    process_state.forget_tuning()
    knobs.cache.dir, knobs.cache.on_miss, knobs.autotuning.on_miss = tmp_path / "elsewhere", "error", "error"
    assert "warning" not in run("cache", "import", tmp_path / "bundle.tar")
    assert Tuned(16, blocks=(16, 32))() == 32 and not list(tmp_path.glob("elsewhere/*/*.ttir"))
    process_state.forget_tuning()


def test_a_cache_bundle_carries_the_results(tmp_path):
    knobs.install()
    knobs.runtime.backend, knobs.autotuning.cache = "cpu", True
    Tuned(32, blocks=(16, 32))()
    run("cache", "prune", "--max-entries", 0)
    run("cache", "export", tmp_path / "bundle.tar.gz")
    process_state.forget_tuning()
    knobs.cache.dir, knobs.autotuning.on_miss = tmp_path / "elsewhere", "error"
    run("cache", "import", tmp_path / "bundle.tar.gz")
    assert Tuned(16, blocks=(16, 32))() == 32
    process_state.forget_tuning()
