import json
from pathlib import Path

from click.testing import CliRunner

import knobs
from knobs.backends.cache.entry import key_of
from knobs.cli.main import cli
from tests.backends.why.support import SOURCE, Tensor, launch
from tests.kernels import compile_for, softmax


def run(*arguments, status=0):
    result = CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if "--json" in arguments and result.stdout else result.output


def show(*arguments, **more):
    return run("cache", "show", *arguments, **more)


def short(kernel):
    return key_of(kernel.hash)[:8]


def test_variants_are_told_apart_by_what_differs(tmp_path, absent_gpu):
    assert show().startswith("No kernels in") and show("--json") == []
    knobs.install()
    expected = {
        short(launch(tmp_path)): "BLOCK=64 num_warps=4 x:*fp32 n%16",
        short(launch(tmp_path, BLOCK=128, num_warps=2, n=3)): "BLOCK=128 num_warps=2 x:*fp32",
    }
    with knobs.nvidia.scope(disable_ptxas_opt=True):
        tuned = launch(tmp_path, x=Tensor("float16"))
    expected[short(tuned)] = "BLOCK=64 num_warps=4 nvidia.disable_ptxas_opt=true x:*fp16 n%16"
    title, common, header, *rows = show("st*").splitlines()
    assert title.startswith("step  ") and "model.py:" in title and common == "all with THEN=None"
    assert header.split() == ["key", "target", "registers", "spills", "shared", "compile", "variant"]
    assert {row[:8]: row.split("  ")[-1] for row in rows} == expected and "BLOCK=128" in rows[-1]

    launch(tmp_path, SOURCE.replace("+ 3", "+ 4"))  # only a helper differs
    rows = show().splitlines()[3:]
    assert len({row.split("  ")[-1] for row in rows}) == 4
    assert "x:*fp16%16 n:i32%16 extra=None" in show(short(tuned))


def test_json_stages_and_short_keys():
    knobs.install()
    tight, amd = compile_for("sm90", softmax, 4096, maxnreg=24), compile_for("gfx942", softmax)
    (found,) = show("softmax", "--target", "sm_90", "--json")
    assert (found["kernel"], found["key"], found["target"]) == ("softmax", key_of(tight.hash), "sm90")
    assert found["constants"] == {"BLOCK": 4096} and found["options"]["maxnreg"] == found["registers"] == 24
    assert found["spills"] > 0 and found["shared"] == tight.metadata.shared > 0 and found["seconds"] > 0

    for key in (short(tight), short(tight).lower(), tight.hash):
        assert show(key, "--stage", "ptx") == tight.asm["ptx"]
    assert show("softmax", "--target", "gfx942", "--stage", "amdgcn") == amd.asm["amdgcn"]
    assert "STL" in show(short(tight), "--stage", "sass")
    assert "fits 2 variants" in show("softmax", "--stage", "ttir", status=1)
    assert "has no stage 'ptx', only source, ttir" in show(short(amd), "--stage", "ptx", status=1)
    assert "Did you mean 'softmax'?" in show("sofmax", status=1)
    assert "needs a variant's key" in show("--stage", "ptx", status=2)


def test_stock_entries_are_shown_and_damaged_ones_passed_over():
    whole, other, broken = (compile_for(num_warps=warps) for warps in (1, 2, 4))
    Path(knobs.cache.dir, key_of(broken.hash), "add.cubin").write_bytes(b"cut")
    text = show()
    rows = {line[:8]: line for line in text.splitlines()}
    assert rows[short(whole)].endswith("num_warps=1") and rows[short(other)].endswith("num_warps=2")
    assert short(broken) not in rows and "add.cubin is not a whole ELF file" in text and "their constants" in text
    assert [(each["noted"], each["registers"] > 0) for each in show("--json")] == [(False, True)] * 2
