"""The recipe "In an image" for a `torch.compile` job, and all else that a second machine can meet. See job.py."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from knobs.backends.why import nearest
from tests.support import ROOT

JOB = Path(__file__).with_name("job.py")
KINDS = {"graph", "autograd", "config", "timings"}


def kinds_in(folder):
    return {path.name.removeprefix("__grp__inductor-") for path in folder.glob("*/__grp__inductor-*")}


def copy_without(source, target, *kinds):
    shutil.copytree(source, target)
    for kind in kinds:
        for record in list(target.glob(f"*/__grp__inductor-{kind}")):
            shutil.rmtree(record.parent)
    return target


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def seen(request, tmp_path_factory):
    top, device = tmp_path_factory.mktemp("machines"), request.param

    def command(machine, *arguments, status=0, **variables):
        (home := top / machine).mkdir(exist_ok=True)
        variables |= {
            "TRITON_HOME": home,
            "KNOBS_CACHE_SIGNING_KEY": "secret",
            "TORCHINDUCTOR_CACHE_DIR": home / "torch",
        }
        env = {**os.environ, **{name: str(text) for name, text in variables.items()}}
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [env.get("PYTHONPATH"), str(ROOT)]))
        line = [sys.executable, "-m", "knobs", *arguments]
        done = subprocess.run(line, cwd=home, env=env, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return done.stdout

    def job(machine, **variables):
        return json.loads(command(machine, "run", "--", sys.executable, JOB, device, machine, **variables))

    remote = {"KNOBS_CACHE_REMOTE": (top / "bucket").as_uri()}
    (top / "bucket").mkdir()
    first = job("first", **remote)
    (top / "first/inductor").rename(top / "first/moved")  # A stored graph names the folder that it was made in.
    listed = json.loads(command("first", "cache", "ls", "--json"))
    (target,) = {row["target"] for row in listed if row["kind"] == "kernel"}
    command("first", "cache", "export", top / "kernels.tar.gz", "--target", target, "--binary-only")
    command("second", "cache", "import", top / "kernels.tar.gz", "--set", f"cache.dir={top}/layer")
    for path in copy_without(top / "layer", top / "damaged").glob("*/graph.pickle"):
        path.write_bytes(path.read_bytes().replace(b"AsyncCompile", b"AsyncCompilf"))
    second = job(
        "second",
        KNOBS_CACHE_LAYERS=top / "layer",
        KNOBS_CACHE_ON_MISS="error",
        KNOBS_AUTOTUNING_ON_MISS="error",
        REMOTE=json.dumps(remote),
        DAMAGED=top / "damaged",
        UNTUNED=copy_without(top / "layer", top / "untuned", "config", "timings"),
        TIMED=copy_without(top / "layer", top / "timed", "config"),
        GRAPH=next(top.glob("first/moved/fxgraph/*/*")).name,
    )
    return {
        **first,
        **second,
        "top": top,
        "device": device,
        "why": command("first", "why"),
        "listed": listed,
        "command": command,
    }


def work(scene):
    assert scene["error"] is None
    return scene["graphs compiled"], scene["traced"], scene["benchmarks"], scene["misses"]


NOTHING = (0, 0, 0, {})


def test_everything_lands_in_our_cache_with_no_setting(seen):
    cold, ours = seen["cold"], seen["top"] / "first/.triton/cache"
    assert cold["graphs compiled"] == 3 and cold["benchmarks"] >= 2 and not cold["warnings"]
    assert kinds_in(ours) == KINDS and list(ours.glob("*/__grp__triton_*.json"))
    assert seen["variable"] is None and not (seen["top"] / "first/moved/triton").exists()


def test_why_and_the_counters_tell_of_graphs_and_tuning(seen):
    assert all(name in seen["why"] for name in ("graph:cube", "backward:cube", "autograd:cube", "tuning:triton_poi"))
    assert ["backward:cube", "first compile"] in seen["cold"]["why"]
    assert seen["cold"]["misses"]["not tuned"] >= 1 and sum(seen["cold"]["misses"].values()) == len(seen["cold"]["why"])


def test_ls_verify_and_prune_know_the_entries(seen):
    names = {row["name"] for row in seen["listed"] if row["target"] == "cpu" or row["target"].startswith("sm")}
    assert {"graph:cube", "backward:cube", "autograd:cube"} <= names and any("tuning:triton_" in n for n in names)
    folder = shutil.copytree(seen["top"] / "damaged", seen["top"] / "pruned")
    verdicts = seen["command"]("third", "cache", "verify", "--json", status=1, TRITON_CACHE_DIR=folder)
    assert json.loads(verdicts)["counts"]["damaged"] >= 3
    seen["command"]("third", "cache", "prune", "--older-than", "0s", TRITON_CACHE_DIR=folder)
    assert not kinds_in(folder)


@pytest.mark.parametrize(("scene", "tier"), [("image", "layer"), ("remote", "remote")])
def test_a_machine_with_empty_folders_compiles_and_tunes_nothing(seen, scene, tier):
    assert work(seen[scene]) == NOTHING and not seen[scene]["warnings"]
    assert seen[scene]["hits"][tier] >= 4
    assert (seen[scene]["static"] >= 2) == (seen["device"] == "cuda")


def test_what_inductors_own_folder_has_is_used_and_can_then_be_exported(seen):
    assert work(seen["adopted"]) == NOTHING
    assert kinds_in(folder := seen["top"] / "first/adopted") == KINDS - {"timings"}
    assert list(folder.glob("*/__grp__triton_*.json"))


def test_the_knob_leaves_inductor_to_itself(seen):
    assert seen["turned off"]["graphs compiled"] == 0 and not kinds_in(seen["top"] / "first/turned off")


@pytest.mark.parametrize(
    ("scene", "warning"),
    [
        ("damaged", "does not match its digest"),
        ("damaged in Inductor's folder", "damaged graph"),
        ("other signing key", "signature"),
    ],
)
def test_a_graph_that_fails_its_check_is_not_run(seen, scene, warning):
    assert "graph:cube is not in the cache" in seen[scene]["error"]
    assert any(warning in text for text in seen[scene]["warnings"])


def test_a_refused_graph_says_what_changed(seen):
    assert "argument 0: float32[16] on " in seen["other size"]["error"] and "float32[17]" in seen["other size"]["error"]
    assert "traced code" not in seen["other size"]["error"]
    assert "language.default_fp_fusion changed, set at " in seen["other knob"]["error"]
    assert seen["other knob"]["misses"] == {"knob": 1}


def test_a_refused_trace_names_the_option_of_aotautograd(seen):
    assert "autograd:cube is not in the cache: max_dist_from_bw None → 7." in seen["other autograd option"]["error"]


@pytest.mark.torch213
def test_a_trace_that_misses_on_the_other_side_of_ci_says_so(seen):
    (warning,) = seen["other side of CI"]["warnings"]
    assert "autograd:cube is not in the cache: error_on_custom_op_aliasing (which the variable CI turns on)" in warning


@pytest.mark.torch213
def test_a_trace_under_default_settings_lists_no_option_that_its_graph_lacks(seen):
    notes = [json.loads(path.read_text()) for path in seen["top"].glob(f"first/.triton/cache/*/*{nearest.NOTE}*")]
    options = {note["kernel"]: {name for name in note["options"] if "variable CI" not in name} for note in notes}
    assert options["autograd:cube"] <= options["graph:cube"]


def test_a_refused_benchmark_names_the_kernel_and_the_knob(seen):
    error = seen["not tuned"]["error"]
    assert "tuning:triton_poi" in error and "KNOBS_AUTOTUNING_ON_MISS" in error and not seen["not tuned"]["benchmarks"]


def test_timings_stand_in_where_inductor_has_kept_no_best_configuration(seen):
    assert work(seen["timed"]) == NOTHING


def test_a_fresh_cache_sees_no_tier_and_writes_to_none(seen):
    fresh = seen["fresh"]
    assert fresh["graphs compiled"] == 1 and not fresh["hits"] and not kinds_in(seen["top"] / "second/fresh")
    assert any("graph:cube is not in the cache: first compile" in text for text in fresh["warnings"])
    assert any(text.startswith("Compiling kernel triton_poi") for text in fresh["warnings"]) or seen["device"] == "cuda"


def test_a_graph_is_not_served_to_one_who_ignores_guards(seen):
    assert seen["served without guards"] == [True, False, False]


def test_a_backward_under_other_knobs_is_not_saved_under_the_forwards_key(seen):
    assert seen["cold"]["saved"] == 2
    assert seen["late backward"]["graphs compiled"] == 2 and seen["late backward"]["saved"] == 0
