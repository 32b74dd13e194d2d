import json

from click.testing import CliRunner

import knobs
from knobs.cli.main import cli
from tests.backends.why.support import SOURCE, launch


def why(*arguments, status=0):
    result = CliRunner().invoke(cli, ["why", *arguments], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if "--json" in arguments else result.output


def test_an_empty_history_says_how_to_get_one():
    assert "knobs run" in why() and "knobs run" in why("add")
    assert why("--json") == {"version": 1, "total": 0, "compiles": [], "tunings": [], "recompiles": [], "churn": []}


def test_text_and_json_give_the_same_reasons_and_churn(tmp_path, absent_gpu):
    knobs.install()
    source = SOURCE.replace("extra,", "extra: tl.constexpr,")
    for length in range(100, 108):
        launch(tmp_path, source, extra=length)
    header, *rows, more, _, finding, advice = why("-n", "2").splitlines()
    assert header.split() == ["when", "kernel", "target", "took", "why"]
    assert [row.split("  ")[-1] for row in rows] == ["extra 105 → 106", "extra 106 → 107"]
    assert more.startswith("The last 2 of 8 compiles")
    assert finding.startswith("churn: step compiled 8 times") and "extra is a constexpr and took 8 values" in finding

    report = why("st*", "--json")
    assert [each["changes"][0]["text"] for each in report["compiles"][:2]] == ["first compile", "extra 100 → 101"]
    assert report["compiles"][1]["against"] == report["compiles"][0]["key"]
    assert report["churn"][0]["advice"] == advice.strip()
    assert "Did you mean 'step'?" in why("stpe", status=1)


def test_it_shows_the_compiles_of_processes_with_a_folder_each(tmp_path, absent_gpu):
    knobs.install()
    launch(tmp_path)
    with knobs.cache.scope(per_process=True):
        launch(tmp_path, BLOCK=128)
    launch(tmp_path, BLOCK=32)
    assert [each["ingredients"]["constants"]["BLOCK"] for each in why("--json")["compiles"]] == ["64", "128", "32"]
