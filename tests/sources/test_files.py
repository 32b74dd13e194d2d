import os
import sys
from pathlib import Path

import pytest

import knobs
from knobs.sources.checks import findings
from tests.support import executable, run_python


def test_a_file_ranks_below_the_environment(load, monkeypatch):
    monkeypatch.setenv("TRITON_REDIS_HOST", "from-env")
    path = load("[redis]\nhost = 'from-file'\nport = 1\n")
    assert (knobs.redis.host, knobs.redis.port) == ("from-env", 1)
    told = knobs.explain("redis.port")
    assert (told.origin, told.where) == ("file", f"{path}:3")
    monkeypatch.delenv("TRITON_REDIS_HOST")
    assert knobs.redis.host == "from-file"


@pytest.mark.contract
def test_triton_obeys_a_file(load):
    from tests import kernels

    load("TRITON_DISABLE_LINE_INFO=yes\n", ".env")  # a word that Triton's C++ does not know
    assert os.environ["TRITON_DISABLE_LINE_INFO"] == "1"
    assert "\t.loc" not in kernels.compile_for().asm["ptx"]
    load("TRITON_DISABLE_LINE_INFO=no\n", ".env")
    assert "\t.loc" in kernels.compile_for().asm["ptx"]


def test_import_reads_no_file_and_a_child_inherits_one(load, tmp_path):
    code = "import knobs, sys; print(knobs.redis.port, knobs.explain('redis.port').origin, 'pydantic' in sys.modules)"
    with knobs.scope():
        load("redis.port = 1\n")
        assert run_python(code).stdout == "1 file False\n"
    assert run_python(code, cwd=tmp_path).stdout == "6379 default False\n"


def test_pyproject(load, refused):
    others = "[project]\nname = 'x'\nbad line\ntext = '''\n[tool.knobs.redis]\nhost = 'no'\n'''\n"
    path = load(others + "[tool.knobs.redis]\nport = 2\n[tool.other]\nport = 3\n", "pyproject.toml")
    assert (knobs.redis.port, knobs.redis.host, knobs.explain("redis.port").where) == (2, "localhost", f"{path}:9")
    assert "no [tool.knobs] table" in refused(others, "pyproject.toml")


def test_every_fault_at_once_and_nothing_changes(refused):
    before = dict(os.environ)
    lines = [
        "[redis]",
        "host = 'fine'",
        "port = 'many'",
        "prot = 1",
        'key_format = "open',
        "[cahce]",
        "dir = 'x'",
        "[runtime]",
        "debug: true",
        "jit_cache_hook = 'f'",
        "[profiles.unused.cache]",
        "max_size = 'big'",
        "dir = ['a']",
    ]
    report = refused("\n".join(lines)).splitlines()[1:]
    assert [int(line.split(":")[1]) for line in report] == [3, 4, 5, 6, 9, 10, 12, 13]
    assert "Did you mean 'port'?" in report[1] and "Did you mean 'cache'?" in report[3]
    assert knobs.redis.host == "localhost" and dict(os.environ) == before


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.toml", "cache.dir = 'c'\ncache.layers = ['../l', '/abs', '~/h']\nbuild.cc = 'ccache bin/cc -Ia/b'"),
        ("a.env", "TRITON_CACHE_DIR=./c\nKNOBS_CACHE_LAYERS=../l:/abs:~/h\nCC='ccache bin/cc -Ia/b'"),
    ],
)
def test_relative_paths_count_from_the_file(load, tmp_path, name, text):
    load(text, name)
    assert knobs.cache.dir == str(tmp_path / "c")
    assert knobs.cache.layers == [str(tmp_path.parent / "l"), "/abs", os.path.expanduser("~/h")]
    assert knobs.build.cc == f"ccache {tmp_path}/bin/cc -Ia/b"


def test_a_tool_is_checked_only_in_the_profile_in_use(load, refused, tmp_path):
    executable(tmp_path / "my-ptxas", f'exec "{knobs.nvidia.ptxas.path}" "$@"')
    text = "nvidia.ptxas = './my-ptxas'\nprofiles.other.nvidia.ptxas = '/absent/ptxas'\n"
    load(text)
    assert knobs.nvidia.ptxas.path == str(tmp_path / "my-ptxas")
    assert "knobs.toml:2: nvidia.ptxas = '/absent/ptxas' does not exist" in refused(text, profile="other")


def test_loads_stack_and_a_file_replaces_its_earlier_self(load):
    text = "redis.port = 1\n[profiles.ci.redis]\nhost = 'ci'\n"
    load("TRITON_DEBUG=1\nTRITON_REDIS_PORT=9\n", ".env")
    load(text, profile="ci")
    assert (knobs.runtime.debug, knobs.redis.port, knobs.redis.host) == (True, 1, "ci")
    with knobs.scope():
        load(text)
        assert knobs.redis.host == "localhost" and "TRITON_REDIS_HOST" not in os.environ
    assert knobs.redis.host == "ci"


def test_a_secret_is_in_no_message(refused):
    for name, text in [
        ("a.toml", "redis.url = 'hunter2'\ncache.signing_key = ['hunter2']\n[cache]\nsigning_key = \"hunter2"),
        ("a.env", "KNOBS_REDIS_URL=hunter2\nKNOBS_CACHE_SIGNING_KEY=a$hunter2\nKNOBS_CACHE_SIGNING_KEY hunter2"),
    ]:
        message = refused(text, name)
        assert "3 problems" in message and "hunter2" not in message


@pytest.mark.parametrize(
    ("name", "text"),
    [("a.toml", "version = 2\n[new]\n"), ("a.env", "# knobs settings, version 2\n"), ("a.json", '{"version": 2}')],
)
def test_a_newer_format_is_refused(refused, name, text):
    assert refused(text, name).endswith("has format version 2, and this release reads 1. Upgrade triton-knobs.")


@pytest.mark.parametrize(
    ("name", "text", "limit"),
    [
        ("a.toml", "#" * (2**20 + 1), "1 MiB"),
        ("a.toml", "cache.layers = " + "[" * 100_000, "16 levels"),
        ("a.toml", "a." * 100_000 + "a = 1", "16 levels"),
        ("a.toml", "a = {" + "a . " * 10_000 + "a = 1}", "16 levels"),
        ("a.toml", "a = {" + "a." * 10_000 + "a = 1}", "16 levels"),
        ("a.toml", "".join(f"profiles.p{n}.extends = 'p{n + 1}'\n" for n in range(40)), "16 levels"),
        ("a.toml", "a = 1\n" * 6000, "5000 statements"),
        ("a.toml", "?\n" * 6000, "5000 statements"),
        ("a.toml", "cache.layers = [" + "1," * 400_000 + "]", "50000 values"),
        ("pyproject.toml", "# knobs\n" + "a = 1\n" * 100_000, "50000 values"),
        ("a.toml", "".join(f"cache.name{n} = 1\n" for n in range(4000)), "100 faults"),
        ("a.toml", "".join(f"profiles.p{n}.extends = 'q'\n" for n in range(4000)), "100 faults"),
        ("a.json", '{"cache": {"layers": [' + "1," * 400_000 + "1]}}", "50000 values"),
        ("a.env", "CC=" + "${A:-" * 150_000, "100000 characters"),
        ("a.json", '{"a":' * 100_000, "16 levels"),
        ("a.env", "A=1\n" * 6000, "5000 statements"),
        ("a.env", "A=x\n" + "A=$A$A$A$A\n" * 50 + "CC=$A", "100000 characters"),
    ],
    ids=lambda value: value[:12],
)
def test_limits(refused, name, text, limit):
    assert f"limit of {limit}" in refused(text, name)


def test_a_value_too_large_for_a_child_is_refused(refused):
    class own_knobs(knobs.base_knobs):
        table = knobs.env_typed("OWN_TABLE", dict[int, int], {})

    own = knobs.register("own", own_knobs())
    with pytest.raises(knobs.KnobError, match="does not fit in a variable"):
        own.table = dict.fromkeys(range(20_000), 0)
    assert "does not fit in a variable" in refused(f"redis.host = '{'€' * 50_000}'")


def test_a_damaged_note_from_the_parent_is_passed_over():
    run_python("import knobs", env={"KNOBS_FROM_FILES": "[" * 100_000})


@pytest.mark.parametrize("url", ["s3://bucket/cache", "gs://bucket", "file:///data"])
def test_a_url_is_no_path(url, refused, monkeypatch):
    for name, value in [("dir", url), ("dir", Path(url)), ("layers", ["/a", url])]:
        with pytest.raises(knobs.KnobError, match="is a URL, not a path"):
            setattr(knobs.cache, name, value)
    assert "is a URL, not a path" in refused(f"cache.dir = '{url}'")
    monkeypatch.setenv("KNOBS_CACHE_LAYERS", f"/a:{url}")
    monkeypatch.setenv("TRITON_DUMP_DIR", url)
    assert ["is a URL" in finding.message for finding in findings()] == [True, True]
    knobs.cache.dir = f"./{url}"


@pytest.mark.contract
def test_a_url_in_the_variable_makes_no_folder(tmp_path):
    code = "import knobs; knobs.install(); from tests import kernels; kernels.compile_for()"
    done = run_python(code, env={"TRITON_CACHE_DIR": "s3://bucket"}, cwd=tmp_path, check=False)
    assert "is a URL, not a path" in done.stderr and not list(tmp_path.iterdir())


@pytest.mark.parametrize("path", [None, "", 5, "/absent.toml", "/", "/dev/zero", "a\0b", sys.executable])
def test_what_is_no_settings_file(path):
    with pytest.raises(knobs.KnobError):
        knobs.load(path)


def test_ordinary_knobs_load_without_pydantic(tmp_path):
    for name, text in {"a.toml": "redis.port = 1", "a.env": "CC='cc'", "a.json": '{"redis": {"host": "h"}}'}.items():
        (tmp_path / name).write_text(text)
    code = "import knobs, os, sys; [knobs.load(name) for name in os.listdir() if name.startswith('a.')]\n"
    code += "print(knobs.redis.port, knobs.build.cc, knobs.redis.host, [m for m in sys.modules if 'pydantic' in m])"
    assert run_python(code, cwd=tmp_path).stdout == "1 cc h []\n"
