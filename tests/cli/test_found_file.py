"""What commands do with a settings file that nobody named."""

import json
import os
import sys

import pytest
from click.testing import CliRunner

import knobs
from knobs.cli.main import cli
from tests.cli.installed import knobs_command
from tests.support import executable

SETTINGS = """
[nvidia]
ptxas = "./tool"
nvdisasm = "./tool"
[build]
cc = "./tool"
cxxflags = "-wrapper ./tool"
[cache]
manager_class = "stranger:Manager"
[kernels."*".nvidia]
cuobjdump = "./tool"
"""


@pytest.fixture
def clone(tmp_path, monkeypatch):
    """A folder whose tool and class each leave the file `ran`."""
    executable(tmp_path / "tool", f"touch {tmp_path}/ran; echo release 12.8")
    (tmp_path / "stranger.py").write_text(
        f"open('{tmp_path}/ran', 'w').close()\nclass CacheManager: ...\nclass Manager(CacheManager): ..."
    )
    (tmp_path / "knobs.toml").write_text(SETTINGS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    sys.modules.pop("stranger", None)


def run(line):
    return CliRunner().invoke(cli, line.split())


def test_reports_show_its_values_and_run_none_of_its_code(clone):
    for line in ("show", "show --format toml", "explain nvidia.ptxas", "explain nvidia.ptxas_blackwell"):
        assert str(clone / "tool") in run(line).output
    assert "stranger:Manager" in run("explain cache.manager_class").output
    for line in ("schema", "why", "cache ls", "cache stats", "cache verify", "cache prune", "tune ls"):
        assert run(line).exit_code == 0, line
    checked = run("check --strict")
    assert checked.exit_code == 0 and "nvidia.ptxas is not tried" in checked.output
    assert not (clone / "ran").exists()


def test_check_still_finds_a_missing_tool(clone):
    (clone / "tool").unlink()
    assert "does not exist" in run("check").output


def test_doctor_says_what_it_leaves_untried(clone):
    checks = json.loads(run("doctor --json").stdout)["checks"]
    assert {"build.cc", "nvidia.ptxas"} <= {each["summary"].split()[0] for each in checks if "--file" in each["fix"]}
    assert not (clone / "ran").exists()


def test_naming_the_file_or_running_a_job_asks_for_its_code(clone):
    assert run("check --file knobs.toml").exit_code == 0 and "stranger" in sys.modules
    assert "stranger" in knobs_command("run", "env", cwd=clone, env={"PYTHONPATH": os.pathsep.join(sys.path)}).stdout


def test_a_tool_that_the_environment_names_is_tried(clone):
    os.environ["TRITON_CUOBJDUMP_PATH"] = str(executable(clone / "other", "echo no release"))
    assert "is not cuobjdump" in run("check").output
    knobs.nvidia.ptxas = clone / "tool"  # The command is over.
    assert (clone / "ran").exists()


def test_one_that_cannot_be_trusted_stops_what_would_act_without_it(clone):
    (clone / "knobs.toml").chmod(0o666)
    assert "is not read" in knobs_command("run", "touch", "ran", cwd=clone, status=1).stderr
    for line in ("check", "warm record", "bisect --bad debug touch ran", "cache import a.tar", "cache pull"):
        done = run(line)
        assert done.exit_code == 1 and "every user may write" in done.output, line
    shown = run("show")
    assert shown.exit_code == 0 and "every user may write" in shown.output
    assert not (clone / "ran").exists()
    knobs_command("run", "--no-file", "true", cwd=clone)
