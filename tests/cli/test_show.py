import json
import subprocess

import pytest

from tests.cli.installed import KNOBS, knobs_command, knobs_json

SETUP = {
    "TRITON_DEBUG": "yes",
    "TRITON_CACHE_DIR": '/tmp/it\'s "$HOME" `id` \\ é #1',
    "KNOBS_CACHE_LAYERS": '["/a,b", "/c"]',
    "KNOBS_CACHE_MAX_SIZE": "10GB",
    "KNOBS_CACHE_LOCK_TIMEOUT": "250ms",
    "TRITON_F32_DEFAULT": "IEEE",
    "CC": "ccache gcc -O2",
}
SECRETS = {"KNOBS_CACHE_SIGNING_KEY": "hunter2", "KNOBS_REDIS_URL": "redis://:hunter2@host.invalid"}


def values(report):
    return {name: entry["value"] for name, entry in report.items()}


def test_value_origin_and_variable_without_heavy_imports(tmp_path):
    done = knobs_command("show", cwd=tmp_path, env={**SETUP, "PYTHONPROFILEIMPORTTIME": 1})
    rows = [line.split() for line in done.stdout.splitlines()]
    assert ["runtime.debug", "true", "env", "TRITON_DEBUG"] in rows
    assert ["cache.max_size", "10GB", "env", "KNOBS_CACHE_MAX_SIZE"] in rows
    assert ["redis.port", "6379", "default", "TRITON_REDIS_PORT"] in rows
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "click" in imported and not imported & {"triton", "torch", "pydantic", "rich"}


def test_changed_in_one_namespace(tmp_path):
    assert values(knobs_json("show", "runtime", "--changed", cwd=tmp_path, env=SETUP)) == {"runtime.debug": True}


def test_an_invalid_variable_hides_nothing(tmp_path):
    done = knobs_command("show", cwd=tmp_path, env={"TRITON_DEBUG": "ture", "TRITON_PTXAS_PATH": "/absent"})
    assert "runtime.interpret" in done.stdout and done.stdout.count(" invalid ") == 2
    assert "Did you mean 'true'?" in done.stderr and "/absent" in done.stderr


@pytest.mark.parametrize("form", ["env", "toml", "json"])
def test_a_colleague_replays_the_set_up(tmp_path, form):
    written = knobs_command("show", "--format", form, cwd=tmp_path, env=SETUP | SECRETS).stdout
    assert "hunter2" not in written and "********" in written
    (tmp_path / f"replay.{form}").write_text(written)
    expected = values(knobs_json("show", cwd=tmp_path, env=SETUP))
    assert values(knobs_json("show", "--file", f"replay.{form}", cwd=tmp_path)) == expected
    if form == "env":
        shell = subprocess.check_output(["sh", "-c", '. ./replay.env; "$0" show --json', KNOBS], cwd=tmp_path)
        assert values(json.loads(shell)) == expected


@pytest.mark.parametrize(
    "args", [["show"], ["show", "--json"], ["explain", "redis.url"], ["explain", "--json", "redis.url"]]
)
def test_secrets_are_masked(tmp_path, args):
    done = knobs_command(*args, cwd=tmp_path, env=SECRETS)
    assert "hunter2" not in done.stdout + done.stderr and "********" in done.stdout


@pytest.mark.parametrize("form", ["toml", "json"])
def test_rules_and_locks_are_shown_and_replayed(tmp_path, form):
    (tmp_path / "mine.toml").write_text('locked = ["cache.on_miss"]\n[kernels."a.*".runtime]\ndebug = true\n')
    given = ["--file", "mine.toml", "--set", "*:nvidia.ptxas_options=-O1", "--set", "a*:PTXAS_OPTIONS=-O2"]
    (tmp_path / f"replay.{form}").write_text(knobs_command("show", "--format", form, *given, cwd=tmp_path).stdout)
    replayed = knobs_json("show", "--changed", "--file", f"replay.{form}", cwd=tmp_path)
    assert "locked at" in replayed.pop("cache.on_miss")["where"]
    assert [each for each in values(replayed).items() if ":" in each[0]] == [
        ("a.*:runtime.debug", True),
        ("*:nvidia.ptxas_options", "-O1"),
        ("a*:nvidia.ptxas_options", "-O2"),
    ]


def test_below_knobs_run_a_file_of_rules_is_not_read_again_without_its_profile(tmp_path):
    (tmp_path / "knobs.toml").write_text("profiles.p.kernels.a.runtime.debug = true")
    done = knobs_command("run", "--profile", "p", "--", KNOBS, "show", "runtime", "--changed", "--json", cwd=tmp_path)
    assert values(json.loads(done.stdout))["a:runtime.debug"] is True
