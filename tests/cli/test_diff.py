import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

import knobs
from knobs.backends.cache.entry import key_of
from knobs.cli.main import cli
from tests import kernels
from tests.backends.why.support import SOURCE, Tensor, launch
from tests.cli.test_cache_show import run, short
from tests.kernels import compile_for, softmax
from tests.support import ROOT
from tests.test_docs import DOCS, blocks

RELEASES = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "triton-knobs/releases")


def diff(*arguments, **more):
    return run("diff", *arguments, **more)


def changed(result):
    return [line for line in result["diff"] if line[0] in "+-"]


def test_two_keys_show_the_cause_and_only_the_lines_that_differ(tmp_path, absent_gpu):
    knobs.install()
    first = launch(tmp_path)
    # It has moved, and its variables have other names.
    edited = launch(tmp_path, "\n\n" + SOURCE.replace("index", "at").replace("+ OFFSET", "- OFFSET"))
    found = diff(short(first), short(edited).lower(), "--json")
    assert [change["text"] for change in found["changes"]] == ["the kernel was edited"]
    assert found["stage"] == "ttir" and found["stages"] == ["ttir", "ttgir", "llir", "ptx", "sass"]
    removed, added = changed(found)
    assert "arith.addf" in removed and "arith.subf" in added and not any("loc(" in line for line in found["diff"])
    assert len(changed(diff(short(first), short(edited), "--stage", "ptx", "--json"))) == 2

    coloured = CliRunner().invoke(cli, ["diff", short(first), short(edited)], env={"FORCE_COLOR": "1"}).stdout
    assert f"\x1b[32m{added}" in coloured and "registers" in coloured
    wider = diff(short(first), short(launch(tmp_path, num_warps=2)))
    assert "num_warps 4 → 2" in wider and "ttgir, without locations" in wider and "\x1b" not in wider


def test_swapped_operands_are_a_difference(tmp_path, absent_gpu):
    knobs.install()
    one, other = (
        short(launch(tmp_path, SOURCE.replace("value + 3", text)))
        for text in ("value * value - value", "value - value * value")
    )
    assert ["arith.subf" in line for line in changed(diff(one, other, "--json"))] == [True, True]


@pytest.mark.contract
@pytest.mark.parametrize("target", ["sm90", "gfx942"])
def test_locations_are_no_difference(target):
    knobs.install()
    located = compile_for(target, softmax)
    with knobs.compilation.scope(disable_line_info=True):
        bare = compile_for(target, softmax)
    assert located.asm["llir"] != bare.asm["llir"]
    found = diff(short(located), short(bare), "--json")
    assert (found["stages"], found["diff"]) == ([], [])
    assert [change["name"] for change in found["changes"]] == ["compilation.disable_line_info"]


def test_a_change_of_the_assembler_shows_in_the_sass():
    knobs.install()
    usual = compile_for()
    with knobs.nvidia.scope(disable_ptxas_opt=True):
        found = diff(short(usual), short(compile_for()), "--json")
    assert found["stages"] == ["sass"] and any("MOV" in line for line in changed(found))


def test_caches_and_bundles_are_matched_by_call_with_the_worst_first(tmp_path, absent_gpu, monkeypatch):
    monkeypatch.chdir(tmp_path)
    knobs.install()
    source = SOURCE.replace("value + 3", "value / tl.sum(value, 0)")
    calls = [{"BLOCK": 64}, {"BLOCK": 4096}, {"BLOCK": 4096, "num_warps": 8}, {"x": Tensor(address=4)}]
    with knobs.cache.scope(dir="a"):
        before = [launch(tmp_path, source, **call) for call in calls]
        launch(tmp_path, BLOCK=16)
    with knobs.scope({"cache.dir": "b", "nvidia.ptxas_options": "--maxrregcount=24 --override-directive-values"}):
        after = [launch(tmp_path, source, **call) for call in calls]
        launch(tmp_path, x=Tensor("float16"))
    run("cache", "export", "b.tar.gz", "--set", "cache.dir=b")

    found = diff("a", "b.tar.gz", "--json", "--set", "cache.max_entries=1")
    keys = [(pair["before"]["key"], pair["after"]["key"]) for pair in found["pairs"]]
    expected = [(key_of(old.hash), key_of(new.hash)) for old, new in zip(before, after, strict=True)]
    assert sorted(keys) == sorted(expected) and keys[0] == expected[1] and found["pairs"][0]["rises"] == ["spills"]
    assert [each["constants"]["BLOCK"] for each in found["only_before"]] == [16]
    assert [each["signature"]["x"] for each in found["only_after"]] == ["*fp16"]

    text = diff("a", "b.tar.gz", "--fail-on", "spills", status=1)
    assert "nvidia.ptxas_options changed" in text and "error: spills rose in" in text and "Only in a:" in text
    hint = text.partition("To see the IR: knobs diff ")[2].split("\n")[0].split()
    assert hint == [f"a/{short(before[1])}", f"b.tar.gz/{short(after[1])}"]
    assert "spills     0 → " in diff(*hint, "--fail-on", "spills", status=1)
    diff("a", "b", "--fail-on", "registers", "--fail-on", "shared")
    diff("b", "a", "--fail-on", "spills")
    assert "registers rose" in diff("b", "a", "--fail-on", "registers", status=1)

    shutil.copytree("b", "a", dirs_exist_ok=True)  # each call twice, under other knobs
    assert "10 variants in both: 0 with a rise, 0 with only a fall, 0 with other code" in diff("a", "a")
    Path("b", expected[1][1], "step.cubin").write_bytes(b"cut")
    assert "cannot judge 1 variant" in diff("a", "b", "--fail-on", "spills", status=1)


def test_a_new_variant_is_judged_against_its_kernels_old_ones(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    knobs.install()
    for folder, block, options in (("a", 64, {}), ("b", 2048, {"maxnreg": 24, "num_warps": 2})):
        with knobs.cache.scope(dir=folder):
            compile_for("sm80", softmax, block, **options)
    text = diff("a", "b", "--fail-on", "spills", "--target", "a100", status=1)
    assert "spills 0 → " in text.partition("Only in b:")[2] and "spills rose in 1 variant" in text
    found = diff("a", "b", "--json")
    assert not found["pairs"] and "spills" in found["only_after"][0]["rises"]
    diff("b", "a", "--fail-on", "spills")


def test_stock_entries_are_matched_by_their_ir(tmp_path):
    with knobs.cache.scope(dir=tmp_path / "stock"):
        before = [compile_for(block=block) for block in (32, 256, 1024)]
    knobs.install()
    with knobs.scope({"cache.dir": tmp_path / "ours", "runtime.debug": True}):
        after = [compile_for(block=block) for block in (32, 256, 512)]
    found = diff(tmp_path / "stock", tmp_path / "ours", "--json")
    pairs = {pair["before"]["key"][:8]: pair["after"]["key"][:8] for pair in found["pairs"]}
    assert pairs == dict(zip(map(short, before[:2]), map(short, after), strict=False))


def test_what_cannot_be_compared_is_an_error(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder, kernel in (("a", softmax), ("b", kernels.add)):
        with knobs.cache.scope(dir=folder):
            key = short(compile_for("gfx942", kernel))
    Path("empty").mkdir()
    Path("notes.txt").write_text("no bundle")
    assert "no kernel is in both" in diff("a", "b", "--fail-on", "spills", status=1)
    assert "empty holds no compiled kernel" in diff("a", "empty", status=1)
    assert "'c' is no folder, no bundle, and no key" in diff("a", "c", status=1)
    assert "not a tar archive" in diff("a", "notes.txt", status=1)
    assert "Only one of" in diff("a", f"b/{key}", status=2)
    assert "--stage needs two keys" in diff("a", "b", "--stage", "ttir", status=2)
    assert "has no stage 'ptx'" in diff(f"b/{key}", f"b/{key}", "--stage", "ptx", status=1)


@pytest.mark.triton39
def test_the_guides_recipe_stops_a_real_upgrade(tmp_path, absent_gpu):
    absent_gpu("sm90")
    with knobs.cache.scope(record=tmp_path / "kernels.jsonl"):
        kernels.warm_up(kernels.add)
        kernels.warm_up(kernels.softmax, 2048, maxnreg=24)
    (recipe,) = (block.code for block in blocks(DOCS / "slower-or-wrong.md") if "--target tritons/" in block.code)
    # In place of pip's download, the releases that scripts/test keeps.
    kept = f'pip() {{ mkdir -p tritons; ln -s "$KEPT/${{5#*==}}-{sys.implementation.cache_tag}" "$4"; test -e "$4"; }}'
    path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    variables = os.environ | {"KEPT": str(RELEASES), "PATH": path}
    (tmp_path / "tests").symlink_to(ROOT / "tests")
    done = subprocess.run(
        ["bash", "-ec", f"{kept}\n{recipe}"], cwd=tmp_path, env=variables, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (1, "error: spills rose in 1 variant.\n"), done.stdout

    found = diff(tmp_path / "caches/3.6.0", tmp_path / "caches/3.9.0", "--json")
    assert [pair["kernel"] for pair in found["pairs"]] == ["softmax", "add"]
    assert [found["pairs"][0][side]["triton"][:5] for side in ("before", "after")] == ["3.6.0", "3.9.0"]
    diff(tmp_path / "caches/3.9.0", tmp_path / "caches/3.6.0", "--fail-on", "spills")
