import knobs
from tests.cli.installed import knobs_command, knobs_json


def test_every_layer(tmp_path):
    (tmp_path / "knobs.toml").write_text("\n[redis]\nport = 3\n")
    told = knobs_json(
        "explain", "TRITON_REDIS_PORT", "--set", "redis.port=1", cwd=tmp_path, env={"TRITON_REDIS_PORT": 2}
    )
    assert [(layer["origin"], layer["value"], layer["where"]) for layer in told["layers"]] == [
        ("assigned", 1, "--set"),
        ("env", 2, "TRITON_REDIS_PORT"),
        ("file", 3, f"{tmp_path}/knobs.toml:3"),
        ("default", 6379, None),
    ]
    assert (told["name"], told["value"], told["default"], told["in_key"]) == ("redis.port", 1, 6379, False)
    assert told["type"] == "integer, 0 to 65535" and told["overwritten"] is None


def test_text(tmp_path):
    done = knobs_command("explain", "runtime.debug", cwd=tmp_path, env={"TRITON_DEBUG": "ture"})
    assert "device_assert" in done.stdout and "in cache key  yes" in done.stdout
    assert "Did you mean 'true'?" in done.stderr


def test_a_variable_overwritten_since_start_up(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import os\nos.environ['TRITON_CACHE_DIR'] = '/framework'\n")
    done = knobs_command(
        "explain", "cache.dir", cwd=tmp_path, env={"TRITON_CACHE_DIR": "/mine", "PYTHONPATH": tmp_path}
    )
    assert done.stdout.startswith("cache.dir = /framework") and "was '/mine' at start-up" in done.stderr


def test_an_unknown_name(tmp_path):
    assert "Did you mean 'dir'?" in knobs_command("explain", "cache.dri", cwd=tmp_path, status=1).stderr


def test_the_function_reports_a_bad_tool_as_the_command_does(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_PTXAS_PATH", "/absent/ptxas")
    told = knobs.explain("nvidia.ptxas")
    assert told.value is None and "does not exist" in told.error
    assert told.error == knobs_json("explain", "nvidia.ptxas", cwd=tmp_path)["error"]
