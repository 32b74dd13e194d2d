"""A file as people save it gives the same result as a clean one."""

import contextlib
import json
import shlex
import subprocess

import pytest
import tomli
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import knobs
from knobs.sources import dotenv, toml

quick = settings(max_examples=120, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))

CLEAN = {
    "knobs.toml": "# café\n[runtime]\ndebug = true\n\n[cache]\ndir = '/café'\n",
    "a.env": "# café\n\nTRITON_DEBUG=true\n\n\nTRITON_CACHE_DIR=/café\n",
}
SAVED = {
    **{name: (lambda text, name=name: text.encode(name)) for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-32")},
    "utf-16-be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "no final newline": str.rstrip,
    "spaces": lambda text: text.replace("=", " \t=  ").replace("\n", "  \n\t"),
    "no-break spaces": lambda text: text.replace("=", "\xa0=\xa0").replace("\n", "\xa0\n"),
    "comments": lambda text: text.replace("\n", ' # it\'s "so" = [x\n'),
    "legacy comment": lambda text: b"# caf\xe9" + text.encode(),
}


@pytest.mark.parametrize("name", CLEAN)
@pytest.mark.parametrize("way", SAVED)
def test_ways_to_save(load, name, way):
    path = load(SAVED[way](CLEAN[name]), name)
    assert (knobs.runtime.debug, knobs.cache.dir, knobs.explain("cache.dir").where) == (True, "/café", f"{path}:6")


class own_knobs(knobs.base_knobs):
    warps = knobs.env_choice("OWN_WARPS", 4, (2, 4, 8))
    names = knobs.env_list("OWN_NAMES")


@pytest.mark.parametrize(
    ("text", "name", "value"),
    [
        ("[Runtime]\nDEBUG = True", "runtime.debug", True),
        ('runtime = {debug = "true"}', "runtime.debug", True),
        ("runtime = {debug = TRUE}", "runtime.debug", True),
        ('"runtime.debug" = 1', "runtime.debug", True),
        ("```toml\nruntime.debug = on\n```", "runtime.debug", True),
        ("[cache]\nmax-size = 10GB # plenty", "cache.max_size", 10**10),
        ("[cache]\nmax_size = 1e9", "cache.max_size", 10**9),
        ("[cache]\nmax_entries = 1_000", "cache.max_entries", 1000),
        ('[cache]\nmax_entries = ""', "cache.max_entries", None),
        ("[cache]\nmax_entries =\n[redis]\n[cache]", "cache.max_entries", None),
        ("[cache]\ndir = \u201c/a b\u201d", "cache.dir", "/a b"),
        ("[cache]\ndir = /a#b", "cache.dir", "/a#b"),
        ("redis.port = 0b101", "redis.port", 5),
        ("redis.port = 0x0_5", "redis.port", 5),
        ("redis.host = 2024-01-01T10:00:00Z", "redis.host", "2024-01-01T10:00:00Z"),
        ('redis."\\u0070ort" = 5', "redis.port", 5),
        ("tool = {other = 1, knobs = {redis = {port = 5}}}", "redis.port", 5),
        ('redis.port = "80"', "redis.port", 80),
        ("nvidia.mock_ptx_version = 8.10", "nvidia.mock_ptx_version", "8.10"),
        ("own.warps = 2", "own.warps", 2),
        ("own.warps = '2'", "own.warps", 2),
        ("own.names = 'a, b'", "own.names", ["a", "b"]),
        ("own.names = [\n 'a', # ]\n 2,\n]", "own.names", ["a", "2"]),
    ],
)
def test_toml_spellings(load, text, name, value):
    knobs.register("own", own_knobs())
    load(text, "KNOBS.TOML")
    assert knobs.explain(name).value == value


@pytest.mark.parametrize(
    ("text", "name", "value"),
    [
        ("export TRITON_DEBUG='TRUE'", "runtime.debug", True),
        ('declare -x TRITON_DEBUG="1";', "runtime.debug", True),
        ("triton-debug = on\nexport TRITON_DEBUG", "runtime.debug", True),
        ("runtime.debug=1", "runtime.debug", True),
        ("TRITON_DEBUG=0\nTRITON_DEBUG=1", "runtime.debug", True),
        ('KEY="one\nTRITON_DEBUG=1\n"', "runtime.debug", False),
        ('A="open\nB=$(date)\nnot a statement\nTRITON_DEBUG="1"', "runtime.debug", True),
        ("KNOBS_CACHE_MAX_ENTRIES= # none", "cache.max_entries", None),
        ("BASE=/b\nTRITON_CACHE_DIR=$BASE/${UNSET_HERE:-c}", "cache.dir", "/b/c"),
        ("TRITON_CACHE_DIR='/$BASE/${X}'", "cache.dir", "/$BASE/${X}"),
        (r'TRITON_CACHE_DIR=/a\b"c\$d#e', "cache.dir", r'/a\b"c$d#e'),
        (r"TRITON_CACHE_DIR='/it'\''s'", "cache.dir", "/it's"),
        ("OWN_WARPS=2", "own.warps", 2),
        ("OWN_NAMES=a,b", "own.names", ["a", "b"]),
    ],
)
def test_dotenv_spellings(load, text, name, value):
    knobs.register("own", own_knobs())
    load(text, "settings")
    assert knobs.explain(name).value == value


def test_json_with_a_comment_is_not_taken_for_dotenv(load):
    path = load('// ours\n{"version": 1.0, "redis": {\n"port": 80.0, "ttl": null}}', "a.json")
    assert (knobs.redis.port, knobs.explain("redis.port").where) == (80, f"{path}:3")


def test_other_variables_are_left_alone(load):
    load("SOMEONE_ELSES=1\nTRITON_DEBUG=1\n", ".env")
    assert knobs.runtime.debug and knobs.getenv("SOMEONE_ELSES") is None


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.toml", b"cache.dir = '/caf\xe9'", "not UTF-8"),
        ("a.env", b"TRITON_CACHE_DIR=/caf\xe9", "not UTF-8"),
        ("a.toml", "[cache]\nmax_size = 1\nmax-size = 2", ":3: cache.max_size already has another value, from line 2"),
        ("a.toml", "TRITON_DEBUG = 1", "`debug` under [runtime]"),
        ("a.toml", "cache.dir = true", "not of its type"),
        ("a.toml", "cache.max_entries = 1,000", "not an integer"),
        ("a.toml", "cache.layers = ['a',\nredis.port = 1", ":1: the value of cache.layers is not valid TOML"),
        ("a.env", "TRITON_DEBUG: 1", "lacks an equals sign"),
        ("a.env", "CC='gcc", "not closed"),
        ("a.env", "CC=$(which gcc)", "no command is run"),
        ("a.env", "A=gcc\nCC=${A:-${B}}", "inside another"),
        ("a.env", "TRITON_CACHE_DIR=$UNSET_HERE/x", "not set"),
        ("a.cfg", "[cache]\ndir = 'x'", "ending in .toml"),
        ("a.toml", "cache.max_size = nan", "not a size"),
        ("a.json", '{"cache": {"max_size": NaN}}', "a.json:1: KNOBS_CACHE_MAX_SIZE='nan' is not a size"),
        ("a.json", '{\n"cache": {,}}', ":2: not valid JSON"),
    ],
)
def test_an_ambiguous_file_names_the_cause(refused, name, content, cause):
    assert cause in refused(content, name)


texts = st.text(st.sampled_from("a1 \t\n\\\"'$`#={}[]()!é\u201c\u201d\x7f\x85"), max_size=12)


def read(module, text, *more):
    problems = []
    statements = module.read("file", text, problems, *more)
    assert problems == []
    return statements


@quick
@given(st.lists(texts, min_size=1, max_size=4), st.sampled_from([dotenv.quote, shlex.quote]))
def test_a_quoted_value_is_read_back_by_us_and_by_a_shell(values, quote):
    text = "".join(f"V{n}={quote(value)}\n" for n, value in enumerate(values))
    assert [statement.value for statement in read(dotenv, text, bool)] == values
    script = text + "printf '%s\\0' " + " ".join(f'"$V{n}"' for n in range(len(values)))
    assert subprocess.check_output(["sh", "-c", script]).decode().split("\0")[:-1] == values


@quick
@given(st.lists(st.tuples(texts, st.sampled_from(["{}", "[{}, # c\n{{a = {}}}]", '"""\n{1}"""']))))
def test_valid_toml_reads_as_a_toml_parser_reads_it(items):
    quoted = [(json.dumps(value), form) for value, form in items]
    text = "".join(
        f"k{n} = " + (form.replace("{1}", q[1:-1]) if "{1}" in form else form.format(q, q)) + "\n"
        for n, (q, form) in enumerate(quoted)
    )
    assert {statement.path[0]: statement.value for statement in read(toml, text)} == tomli.loads(text)


PIECES = ["[", "]", "[[", "]]", "{", "}", "=", " = ", ".", "\n", '"', "'", "#", ",", "1", "$", "\\", ":", "true", "{}"]
PIECES += ["cache", "dir", "layers", "profiles", "extends", "version", "tool.knobs", "CC", "cache.dir = ", "[cache]\n"]


@settings(quick, max_examples=300)
@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join), st.sampled_from(["a.toml", "a.env"]))
def test_any_text_loads_or_is_refused_cleanly(load, text, name):
    with knobs.scope():
        with contextlib.suppress(knobs.KnobError):
            load(text, name)
        assert isinstance(knobs.cache.dir, str) and isinstance(knobs.cache.layers, list)
