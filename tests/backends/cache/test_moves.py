"""The recipes for an image and for serving, with programs that change `TRITON_CACHE_DIR`."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import knobs
from knobs.backends import start_dir
from knobs.backends.cache.local import cache_folders, counters, moves
from knobs.backends.cache.local.store import Store
from tests.backends.cache.real import compile_fill
from tests.support import ROOT

ENGINE = ("--", sys.executable, Path(__file__).with_name("engine.py"))
STRICT = ("--set", "cache.on_miss=error", "--set", "autotuning.on_miss=error")


@pytest.fixture
def on(tmp_path):
    """Runs a `knobs` command on the machine of that name, and returns its output."""

    def run(machine, *arguments, **variables):
        (home := tmp_path / machine).mkdir(exist_ok=True)
        path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
        variables |= {"HOME": home, "TRITON_HOME": home, "PYTHONPATH": path, "KNOBS_RUNTIME_BACKEND": "cpu"}
        env = os.environ | {name: str(text) for name, text in variables.items()}
        line = [sys.executable, "-m", "knobs", *arguments]
        done = subprocess.run(line, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0 and "KnobWarning" not in done.stderr, done.stderr
        return done.stdout

    return run


@pytest.mark.parametrize("way", ["default", "overwrite", "late default"])
def test_the_recipes_work_as_written(on, way, tmp_path):
    on("build", "run", "--record", "kernels.jsonl", *ENGINE, way)
    assert list(tmp_path.glob("build/engine/**/__grp__late.json")), "The engine's choice of a folder is obeyed."
    said = on("build", "cache", "export", "kernels.tar.gz")
    assert "and 1 other file(s)" in said and f"That includes {tmp_path}/build/engine/" in said

    serving = (*STRICT, "--set", "cache.preload=kernels.jsonl", "--set", "runtime.on_load=error")
    on("build", "run", *serving, *ENGINE, way)

    on("imported", "cache", "import", "kernels.tar.gz")
    on("imported", "run", *STRICT, *ENGINE, way, RANK=1)
    on("image", "run", *serving, *ENGINE, way, KNOBS_CACHE_LAYERS=tmp_path / "imported/.triton/cache")


def test_the_commands_follow_a_move_from_a_folder_that_the_user_has_named(on, tmp_path):
    def command(*arguments, machine="first"):
        bucket = (tmp_path / "bucket").as_uri()
        return on(machine, *arguments, TRITON_CACHE_DIR=tmp_path / machine / "named", KNOBS_CACHE_REMOTE=bucket)

    on("first", "run", "--set", "cache.dir=first/named", *ENGINE, "overwrite")
    moved = str(tmp_path / "first/engine/hash/rank_0/triton")
    assert {row["dir"] for row in json.loads(command("cache", "ls", "late", "--json"))} == {moved}
    assert json.loads(command("cache", "stats", "--json"))["moved_to"] == [moved]
    assert "late" in command("why") and "late" in command("tune", "ls") and moved in command("cache", "verify")
    command("cache", "push")
    command("cache", "prune", "--older-than", "0s")
    assert list(Path(moved).glob("*/__grp__late.json"))
    command("cache", "pull", machine="second")
    on("second", "run", *STRICT, "--set", "cache.dir=second/named", *ENGINE, "overwrite")


def hits():
    return sum(counters.of_folder(cache_folders.own_store()).hits.values())


@pytest.fixture
def start(monkeypatch, tmp_path):
    """The start folder of this process, with one kernel."""
    monkeypatch.setattr(moves, "_reads_all", False)
    monkeypatch.chdir(tmp_path)
    knobs.install()
    compile_fill()
    return cache_folders.shared_store()


def test_a_program_that_names_an_empty_folder_starts_cold_unless_a_command_filled_the_cache(start):
    os.environ["TRITON_CACHE_DIR"] = "cold"
    compile_fill()
    assert hits() == 0
    moves.mark_as_filled(start)
    os.environ["TRITON_CACHE_DIR"] = "warm"
    compile_fill()
    assert hits() == 1 and list(Path("warm").glob("*/fill.cubin"))


def test_an_assignment_is_no_move_here_or_for_a_child(start, tmp_path):
    moves.mark_as_filled(start)
    with knobs.cache.scope(dir="assigned"):
        compile_fill()
        assert hits() == 0 and os.environ[start_dir.VARIABLE] == str(tmp_path / "assigned")
    assert not moves.destinations(start) and os.environ[start_dir.VARIABLE] == start.root
    knobs.uninstall()
    assert start_dir.VARIABLE not in os.environ


def test_install_sees_a_move_that_came_before_it(tmp_path):
    start = cache_folders.shared_store()
    os.environ["TRITON_CACHE_DIR"] = str(tmp_path)
    knobs.install()
    compile_fill()
    assert [each.root for each in moves.destinations(start)] == [str(tmp_path)]


def move_to(name):
    os.environ["TRITON_CACHE_DIR"] = name
    cache_folders.config()


def test_notes_are_bounded_and_those_of_deleted_folders_go_first(start, monkeypatch):
    monkeypatch.setattr(moves, "_KEPT", 3)
    move_to("lasting")
    for number in range(9):
        move_to(f"temporary{number}")
        shutil.rmtree(f"temporary{number}")
    assert [Path(each.root).name for each in moves.destinations(start)] == ["lasting"]
    assert len(os.listdir(start.state("moved-v1"))) <= 3


@pytest.mark.parametrize("note", [b"", b"\0\xff", b"0 \0", b"%d /" % (os.stat("/").st_uid + 1)])
def test_a_damaged_note_or_a_folder_with_a_new_owner_is_passed_over(tmp_path, note):
    (store := Store(str(tmp_path))).write_state("moved-v1/note", note)
    assert moves.destinations(store) == []


def test_a_start_folder_that_cannot_be_written_costs_the_job_nothing(start, recwarn):
    shutil.rmtree(start.root)
    Path(start.root).touch()
    move_to("elsewhere")
    compile_fill()
    assert list(Path("elsewhere").glob("*/fill.cubin")) and not recwarn
