"""A secret from code or a file reaches every descendant, and stands in the environment of none."""

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pydantic
import pytest
from pydantic_settings import BaseSettings

import knobs
from knobs.core import transfer
from knobs.core.transfer import environment_without_secrets
from tests.backends.cache.servers import free_port
from tests.cli.installed import KNOBS, knobs_json
from tests.support import run_python

KEY, KEY_FILE, HANDLE = (
    "KNOBS_CACHE_SIGNING_KEY",
    "KNOBS_CACHE_SIGNING_KEY_FILE",
    "KNOBS_SECRET_KNOBS_CACHE_SIGNING_KEY",
)
REPORT = """
import json, os, knobs
told = knobs.explain("cache.signing_key")
assert "sesame" not in open("/proc/self/environ").read() + str(os.environ)
os.write(1, json.dumps([told.error or knobs.cache.signing_key, told.origin]).encode() + b"\\n")
"""


def in_child(**variables):
    return json.loads(run_python(REPORT, env=variables).stdout)


@pytest.fixture
def script(tmp_path):
    (tmp_path / "report.py").write_text(REPORT)
    return str(tmp_path / "report.py")


@pytest.fixture
def key_file(tmp_path):
    (tmp_path / "key").write_text("open sesame\n")
    return tmp_path / "key"


def test_an_assignment_reaches_a_child_and_hides_the_environments_value(key_file):
    os.environ[KEY_FILE] = str(key_file)
    with knobs.cache.scope(signing_key="sesame 2\n"):
        assert in_child() == [knobs.cache.signing_key, "env"] == ["sesame 2", "env"]
        assert in_child(**{KEY: "its own"}) == ["its own", "env"]
        with knobs.cache.scope(signing_key=None):
            assert in_child() == [None, "default"]
    assert in_child() == ["open sesame", "env"] and HANDLE not in os.environ


def test_a_child_gets_the_value_that_it_was_started_with():
    with knobs.cache.scope(signing_key="sesame 1"):
        variables = dict(os.environ)
    knobs.cache.signing_key = "sesame 2"
    assert in_child(**variables) == ["sesame 1", "env"]


@pytest.mark.parametrize("locked", [False, True])
def test_a_files_secret_keeps_its_rank_and_its_lock(tmp_path, locked):
    (tmp_path / "a.toml").write_text('locked = ["cache.signing_key"]\n' * locked + 'cache.signing_key = "sesame"')
    knobs.load(tmp_path / "a.toml")
    assert in_child() == ["sesame", "file"]
    assert in_child(**{KEY: "its own"}) == (["sesame", "file"] if locked else ["its own", "env"])


def test_a_url_with_a_password_is_a_secret_in_any_knob_and_rule():
    url, flags = "redis://host/0?token=sesame", "-DURL=https://me:sesame@host"
    code = "import knobs; print(knobs.redis.host, knobs.explain('build.cflags', kernel='k').value)"
    with knobs.redis.scope(host=url), knobs.for_kernels("k", {"build.cflags": flags}):
        assert "sesame" not in str(os.environ) + str(transfer.variables())
        assert run_python(code).stdout == f"{url} -DURL=https://me:********@host\n"
        knobs.redis.host = "plain"
        assert os.environ["TRITON_REDIS_HOST"] == "plain" and "KNOBS_SECRET_TRITON_REDIS_HOST" not in os.environ


def test_through_knobs_run_a_shell_and_torchrun(tmp_path, script):
    (tmp_path / "knobs.toml").write_text('cache.signing_key = "sesame"')
    ranks = f"{sys.executable} -m torch.distributed.run --nproc-per-node=2 --master-addr=127.0.0.1"
    command = [KNOBS, "run", "--", "sh", "-c", f"! env | grep sesame && {ranks} --master-port={free_port()} {script}"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.splitlines() == ['["sesame", "file"]'] * 2, done.stderr


@pytest.mark.parametrize("without", ["", "del os.memfd_create"])
def test_an_orphan_gets_it_and_then_nothing_is_left(tmp_path, script, without):
    os.mkfifo(gate := tmp_path / "gate")
    (scratch := tmp_path / "scratch").mkdir()
    parent = f"""
        import os, subprocess, sys, knobs
        {without}
        knobs.cache.signing_key = "sesame"
        print(os.environ[{HANDLE!r}], flush=True)
        line = "read _ < {gate}; {sys.executable} {script} > {gate}"
        subprocess.Popen(["sh", "-c", line], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        os._exit(0)
    """
    handle = run_python(parent, env={"TMPDIR": scratch}).stdout.strip()
    gate.write_text("go\n")
    assert json.loads(gate.read_text()) == ["sesame", "env"]
    _, _, store, descriptor, _ = handle.split(":")

    def is_kept():
        for link in Path("/proc").glob(f"[0-9]*/fd/{descriptor}"):
            with contextlib.suppress(OSError):
                if store in os.readlink(link):
                    return True
        return False

    while is_kept():  # for ever, if the keeper stays
        time.sleep(0.05)
    assert not list(scratch.iterdir())
    assert "cannot reach it" in in_child(**{HANDLE: handle})[0]  # as on another host


def test_on_another_host_a_file_takes_the_place_of_a_locked_secret(key_file):
    locks = {"version": 1, "variables": {KEY: ["knobs-secret:1:knobs-0:10:0", "a.toml:2", "a.toml:1"]}}
    assert f"Set {KEY_FILE} here" in in_child(KNOBS_LOCKED=json.dumps(locks))[0]
    assert in_child(KNOBS_LOCKED=json.dumps(locks), **{KEY_FILE: key_file}) == ["open sesame", "env"]


def test_a_program_that_closes_every_descriptor_gets_no_secret_into_its_own_files(tmp_path, script):
    program = f"""
        import os, subprocess, sys, knobs
        knobs.cache.signing_key = "sesame 1"
        os.closerange(3, 100)
        files = [open({str(tmp_path / "own")!r}, "ab") for _ in range(20)]
        knobs.cache.signing_key = "sesame 2"
        subprocess.run([sys.executable, {script!r}])
    """
    assert json.loads(run_python(program).stdout)[0] == "sesame 2" and not (tmp_path / "own").read_bytes()


def test_a_worker_follows_its_parents_secret_from_job_to_job(key_file):
    jobs = []
    for key in ("sesame 1", None, "sesame 2"):
        with knobs.local({"cache.signing_key": key, "redis.host": f"redis://:{key}@host"}):
            jobs.append(transfer.variables())
    os.environ[KEY_FILE] = str(key_file)
    jobs.append(transfer.variables())
    worker = """
        import json, os, knobs
        from knobs.core import transfer

        knobs.cache.signing_key = "inherited by a fork"
        for texts in json.loads(os.environ["JOBS"]):
            transfer.take_over(texts, lambda slot: False)
            assert "sesame" not in str(os.environ)
            print(knobs.cache.signing_key, knobs.redis.host)
    """
    assert run_python(worker, env={"JOBS": json.dumps(jobs), KEY_FILE: None}).stdout.splitlines() == [
        *(f"{key} redis://:{key}@host" for key in ("sesame 1", None, "sesame 2")),
        "open sesame localhost",
    ]


def test_a_compiler_gets_no_way_to_a_secret(key_file):
    knobs.redis.url, os.environ[KEY_FILE] = "unix:///socket", str(key_file)
    assert not [name for name in environment_without_secrets() if "REDIS_URL" in name or KEY in name]


@pytest.mark.parametrize("saved", [b"open sesame", b"open sesame\n\n", b"\xef\xbb\xbfopen sesame\r\n"])
def test_a_file_holds_the_secret(app, tmp_path, saved):
    (tmp_path / "key").write_bytes(saved)
    assert knobs.cache.signing_key is None
    with knobs.scope():
        os.environ.update({KEY_FILE: str(tmp_path / "key"), "APP_TOKEN_FILE": str(tmp_path / "key"), KEY: ""})
        assert knobs.cache.signing_key == app.token == "open sesame"
        assert knobs.explain("cache.signing_key").where == KEY_FILE
        (tmp_path / "key").write_text("rotated")
        assert knobs.cache.signing_key == "rotated"
    assert knobs.cache.signing_key is app.token is None


def test_the_file_ranks_as_the_environment_and_is_no_slip(tmp_path, key_file):
    (tmp_path / "knobs.toml").write_text('cache.signing_key = "weaker"')
    os.environ[KEY_FILE] = str(key_file)
    assert knobs_json("check", cwd=tmp_path)["ok"]
    knobs.load(tmp_path / "knobs.toml")
    assert knobs.cache.signing_key == in_child()[0] == "open sesame"


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({KEY: " "}, f"{KEY} is set but blank"),
        ({KEY_FILE: ""}, f"{KEY_FILE} is set but blank"),
        ({KEY: "sesame", KEY_FILE: "key"}, "are both set"),
        ({KEY_FILE: "/missing"}, "'/missing' names a file that cannot be read"),
        ({KEY_FILE: "sesame"}, "names a file that cannot be read"),
        ({KEY_FILE: "."}, "Is a directory"),
        ({KEY_FILE: "empty"}, "names an empty file"),
        ({KEY_FILE: "wide"}, "holds no short text"),
        ({KEY_FILE: "pipe"}, "cannot be a pipe"),
    ],
)
def test_variables_that_give_no_key_are_an_error_also_in_a_dotenv_file(key_file, monkeypatch, variables, cause):
    monkeypatch.chdir(key_file.parent)
    Path("empty").write_text("\n")
    Path("wide").write_text("sesame", encoding="utf-16")
    os.mkfifo("pipe")
    Path(".env").write_text("".join(f"{name}='{text}'\n" for name, text in variables.items()))
    with pytest.raises(knobs.KnobError, match=cause) as in_file:
        knobs.load(".env")
    os.environ.update(variables)
    with pytest.raises(knobs.KnobError, match=cause) as in_environment:
        _ = knobs.cache.signing_key
    assert "sesame" not in f"{in_file.value}{in_environment.value}"


def test_a_blank_key_cannot_be_assigned():
    with pytest.raises(knobs.KnobError, match=r"is blank\. Give a key"):
        knobs.cache.signing_key = "\n"


def test_a_dotenv_file_names_the_file_from_its_own_folder(key_file):
    (key_file.parent / ".env").write_text(f"{KEY}=\n{KEY_FILE}=key\n")
    knobs.load(key_file.parent / ".env")
    assert in_child() == ["open sesame", "file"]


def test_a_variable_that_other_code_reads_or_another_knob_owns_keeps_its_meaning():
    class own_knobs(knobs.base_knobs):
        read_by_c = knobs.env_secret("OWN_C", native=True)
        token = knobs.env_secret("OWN_TOKEN")
        token_file = knobs.env_str("OWN_TOKEN_FILE")

    own = knobs.register("own", own_knobs())
    own.read_by_c, own.token_file = "sesame", "/missing"
    assert os.environ["OWN_C"] == "sesame" and own.token is None


def test_a_settings_class_still_follows(key_file):
    class Database(BaseSettings, env_prefix="DB_"):
        password: pydantic.SecretStr = pydantic.SecretStr("default")
        url: str = "db://host"

    database = knobs.from_settings("database", Database)
    with database.scope(password="sesame", url="db://me:sesame@host"):
        assert "sesame" not in str(os.environ)
        assert (Database().password.get_secret_value(), Database().url) == ("sesame", "db://me:sesame@host")
        as_a_child = knobs.from_settings("child", type("Child", (Database,), {}))
        assert as_a_child.password.get_secret_value() == "sesame"
    os.environ["DB_PASSWORD_FILE"] = str(key_file)
    assert database.password == Database().password == pydantic.SecretStr("open sesame")
    key_file.unlink()
    with pytest.raises(knobs.KnobError, match="cannot be read"):
        _ = database.password
    assert database.url == "db://host"
