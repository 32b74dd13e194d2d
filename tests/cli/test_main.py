import os
import pty
import subprocess
import sys

import pytest

from knobs.cli import output
from knobs.cli.main import COMMANDS
from tests.cli.installed import KNOBS, knobs_command, knobs_json


def test_help_lists_every_command_and_loads_nothing_heavy(tmp_path):
    done = knobs_command("--help", cwd=tmp_path, env={"PYTHONPROFILEIMPORTTIME": 1})
    assert all(f"\n  {name} " in done.stdout for name in COMMANDS)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "click" in imported and not imported & {"triton", "torch", "pydantic", "rich"}


def test_python_m_is_the_same_command(tmp_path):
    done = subprocess.run([sys.executable, "-m", "knobs", "--version"], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.startswith("knobs, version ")


@pytest.mark.parametrize(
    ("args", "status", "message"),
    [
        (["shwo"], 2, "Did you mean 'show'?"),
        (["show", "cahce"], 1, "Did you mean 'cache'?"),
        (["show", "--set", "runtime.debug"], 2, "NAME=VALUE"),
        (["show", "--set", "runtime.debug=ture"], 1, "from --set). Did you mean 'true'?"),
        (["show", "--file", "absent.toml"], 1, "absent.toml: cannot be read"),
        (["show", "--file", "a", "--no-file"], 2, "contradict"),
        (["run", "--record", "s3://a/b", "true"], 1, "is a URL, not a path"),
        (["show", "--profile", "degub"], 1, "Did you mean 'debug'?"),
    ],
)
def test_mistakes(tmp_path, args, status, message):
    done = knobs_command(*args, cwd=tmp_path, status=status)
    assert message in done.stderr and not done.stdout


def test_shared_options_stand_before_or_after_the_command(tmp_path):
    args = ["--set", "redis.port=1", "--profile", "debug", "show", "--changed", "--set", "TRITON_REDIS_HOST=h"]
    shown = knobs_command(*args, cwd=tmp_path).stdout
    assert all(name in shown for name in ("redis.port", "redis.host", "runtime.debug"))


def on_terminal(command, **env):
    screen, terminal = pty.openpty()
    variables = {**os.environ, "TERM": "xterm", "NO_COLOR": "", **env}
    with subprocess.Popen(command, stdout=terminal, stderr=terminal, env=variables), open(screen, "rb", 0) as stream:
        os.close(terminal)
        seen = b""
        try:
            while chunk := stream.read(4096):
                seen += chunk
        except OSError:  # the other end has closed
            pass
    return seen


def test_colour_only_on_a_terminal(tmp_path):
    assert b"\x1b[36mredis.port" in on_terminal([KNOBS, "show", "--no-file", "redis"])
    assert b"\x1b" not in on_terminal([KNOBS, "show", "--no-file", "redis"], NO_COLOR="1")
    piped = knobs_command("show", "redis", cwd=tmp_path, env={"TRITON_REDIS_HOST": "a\x1b[2J\nb"}).stdout
    assert "\x1b" not in piped and r"a\x1b[2J\nb" in piped


def test_progress_only_on_a_terminal(capsys):
    code = "from knobs.cli.output import progress\nwith progress('Working [a]', 2) as advance: advance(2)"
    assert b"Working [a]" in on_terminal([sys.executable, "-c", code])
    with output.progress("Working", 2) as advance:
        advance()
    assert capsys.readouterr() == ("", "")


def test_table(capsys):
    output.table(["name", "size", "note"], [["a", 5, None], ["long", 12345, "x"]], right=["size"])
    assert capsys.readouterr().out == "name   size  note\na         5\nlong  12345  x\n"
    assert [output.size(n) for n in (0, 999, 999_999, 1.5e9)] == ["0 B", "999 B", "1.0 MB", "1.5 GB"]
    assert [output.duration(s) for s in (0.012, 90)] == ["12 ms", "1.5 min"]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("knobs explain cache.du", "cache.dump_dir"),
        ("knobs explain TRITON_INTERP", "TRITON_INTERPRET"),
        ("knobs run --set runtime.deb", "runtime.debug"),
        ("knobs show nv", "nvidia"),
        ("knobs run --profile ni", "nightly"),
    ],
)
def test_completion(tmp_path, line, expected):
    (tmp_path / "knobs.toml").write_text("[profiles.nightly]\n")
    env = {"_KNOBS_COMPLETE": "bash_complete", "COMP_WORDS": line, "COMP_CWORD": line.count(" ")}
    assert knobs_command(cwd=tmp_path, env=env).stdout.split() == [f"plain,{expected}"]


def test_each_file_lies_over_the_one_before_and_the_profile_over_all(tmp_path):
    profile = "[profiles.debug]\nautotuning.print = false\nredis.lease = 3\n"
    (tmp_path / "a.toml").write_text("[redis]\nhost = 'a'\nport = 1\n" + profile)
    (tmp_path / "b.env").write_text("TRITON_REDIS_PORT=2\nKNOBS_REDIS_LEASE=2")
    shown = knobs_json("show", "--changed", "--file", "a.toml", "--file", "b.env", "--profile", "debug", cwd=tmp_path)
    names = ("redis.host", "redis.port", "redis.lease", "autotuning.print", "runtime.debug")
    assert [shown[name]["value"] for name in names] == ["a", 2, 3, False, True]


def test_a_request_without_effect_gets_a_warning(tmp_path):
    (tmp_path / "a.env").write_text("ANOTHER_PROGRAMS=1")
    (tmp_path / "b.env").write_text("TRITON_CACHE_DIRR=x\nTRITON_REDIS_PORT=1")
    options = ["--file", "a.env", "--file", "b.env", "--profile", "debug", "--profile", "dump-ir"]
    said = knobs_command("run", *options, "true", cwd=tmp_path, env={"TRITON_REDIS_PORT": 2}).stderr
    for words in ("a.env sets no knob", "'TRITON_CACHE_DIR'?", "--profile debug has no", "while TRITON_REDIS_PORT is"):
        assert words in said
    assert "--file has no effect" in knobs_command("schema", "--file", "b.env", cwd=tmp_path).stderr


def test_the_nearest_file_is_read_unless_told_otherwise(tmp_path):
    (tmp_path / "knobs.toml").write_text("[redis]\nport = 1\n")
    (below := tmp_path / "a" / "b").mkdir(parents=True)
    port = knobs_json("show", "redis", cwd=below)["redis.port"]
    assert (port["value"], port["where"]) == (1, f"{tmp_path}/knobs.toml:2")
    assert knobs_json("show", "redis", "--no-file", cwd=below)["redis.port"]["origin"] == "default"
