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
from knobs.core import registry
from knobs.sources import dotenv, export, toml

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
        ("runtime.debug = on", "runtime.debug", True),
        ("build.cflags = -O2 -DA=1", "build.cflags", "-O2 -DA=1"),
        (r'build.cflags = "-DA=$1 $ORIGIN \u0024HOME pa$s" # not $HOME', "build.cflags", "-DA=$1 $ORIGIN $HOME pa$s"),
        ("autotuning = {tag = 1.10}", "autotuning.tag", "1.10"),
        ("own.names = [1.10, 2]", "own.names", ["1.10", "2"]),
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
        ("A=it's\nB=$(date)\nC=a;b\nD\nE: 1\nunset F\nPATH+=:/x\nTRITON_DEBUG=1", "runtime.debug", True),
        ("#!/bin/sh\nset -euo pipefail\nset -a\nTRITON_DEBUG=1\nset +a", "runtime.debug", True),
        ("KNOBS_BUILD_CFLAGS=-O2 -DA=1 # fast", "build.cflags", "-O2 -DA=1"),
        ("KNOBS_AUTOTUNING_TAG=\u201ca b\u201d", "autotuning.tag", "a b"),
        ('OWN_NAMES=["a b", "c"]', "own.names", ["a b", "c"]),
        ("KNOBS_CACHE_MAX_ENTRIES= # none", "cache.max_entries", None),
        ("BASE=/b\nTRITON_CACHE_DIR=$BASE/${UNSET_HERE:-c}", "cache.dir", "/b/c"),
        ("TRITON_CACHE_DIR='/$BASE/${X}'", "cache.dir", "/$BASE/${X}"),
        (r"TRITON_CACHE_DIR=/a\ b\$d#e", "cache.dir", "/a b$d#e"),
        ('A=\nTRITON_CACHE_DIR="${UNSET_HERE-/a}"/b${A-c}', "cache.dir", "/a/b"),
        (r"TRITON_CACHE_DIR='/it'\''s'", "cache.dir", "/it's"),
        ("OWN_WARPS=2", "own.warps", 2),
        ("OWN_NAMES=a,b", "own.names", ["a", "b"]),
    ],
)
def test_dotenv_spellings(load, text, name, value):
    knobs.register("own", own_knobs())
    load(text, "settings")
    assert knobs.explain(name).value == value


def test_json_spellings(load):
    path = load('\n{"version": 1.0, "redis": {\n"port": 80.0, "ttl": null}, "autotuning": {"tag": 1.10}}', "settings")
    assert (knobs.redis.port, knobs.explain("redis.port").where, knobs.autotuning.tag) == (80, f"{path}:3", "1.10")


@pytest.mark.parametrize("form", ["env", "toml", "json"])
def test_text_that_looks_like_a_reference_survives_an_export(load, form):
    text = "`a` $ORIGIN \\${B} '`$(c)"
    with knobs.build.scope(cflags=text):
        exported = export.export([registry.find("build.cflags")], form)
    load(exported, f"a.{form}")
    assert knobs.build.cflags == text


def test_other_variables_are_left_alone(load):
    load("SOMEONE_ELSES=1\nTRITON_DEBUG=1\n", ".env")
    assert knobs.runtime.debug and knobs.getenv("SOMEONE_ELSES") is None


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.toml", b"cache.dir = '/caf\xe9'", "not UTF-8"),
        ("a.env", b"TRITON_CACHE_DIR=/caf\xe9", "not UTF-8"),
        (
            "a.toml",
            "[cache]\nmax_size = 1G\nmax-size = 2G",
            ":3: cache.max_size already has another value, from line 2",
        ),
        ("a.toml", "TRITON_DEBUG = 1", "`debug` under [runtime]"),
        ("a.toml", "cache.dir = true", "not of its type"),
        ("a.toml", "cache.max_entries = 1,000", "not an integer"),
        ("a.toml", "cache.layers = ['a',\nredis.port = 1", ":1: the value of cache.layers is not valid TOML"),
        ("a.env", "TRITON_DEBUG: 1", "lacks an equals sign"),
        ("a.env", "CC='gcc", "not closed"),
        ("a.env", "CC=$(which gcc)", "no command is run"),
        ("a.env", "A=gcc\nCC=${A:-${B}}", "inside another"),
        ("a.env", "TRITON_CACHE_DIR=$UNSET_HERE/x", "not set"),
        ("a.env", "export TRITON_CACHE_DIR=/x TRITON_DEBUG=1", ":1: TRITON_CACHE_DIR has a value that a shell would"),
        ("a.env", "TRITON_CACHE_DIR=/x; A=1", "a shell would split"),
        ("a.env", "TRITON_CACHE_DIR= A=1", "a shell would split"),
        ("a.env", "TRITON_CACHE_DIR == /x", "a shell would split"),
        ("a.env", "TRITON_CACHE_DIR=\u201c/x", "a shell would split"),
        ("a.env", "export CC=ccache gcc", "a shell would split"),
        ("a.env", 'TRITON_CACHE_DIR=${A:-"/x"}/y', "A default holds no quote"),
        ("a.env", "\nA=1 TRITON_DEBUG=1", ":2: TRITON_DEBUG stands inside another variable's statement"),
        ("a.env", 'A="open\nTRITON_DEBUG="1"', ":1: TRITON_DEBUG stands inside"),
        ("a.env", "export A=1 B=/x\nC=$B\nTRITON_CACHE_DIR=${C:-/y}", ":3: TRITON_CACHE_DIR depends on line 1, whose"),
        ("a.env", "A=/x\nunset B A\nTRITON_CACHE_DIR=$A", ":3: TRITON_CACHE_DIR depends on line 2"),
        ("a.env", "TRITON_DEBUG=1\nA=1; unset TRITON_DEBUG", ":2: TRITON_DEBUG stands inside another"),
        ("a.env", "export TRITON_CACHE_DIR=/x/{a,b}", ":1: TRITON_CACHE_DIR has a value that a shell would"),
        ("a.env", "TRITON_DEBUG=1\nunset TRITON_DEBUG", ":2: TRITON_DEBUG is withdrawn by `unset`"),
        ("a.env", "CC=gcc\nCC+=-12", ":2: CC lacks an equals sign"),
        ("a.env", "ENV TRITON_DEBUG 1", "has a word before it"),
        ("a.env", "CC=`which gcc`", "no command is run"),
        ("a.env", "A=gcc\nCC=${A:+clang}", "none of $NAME"),
        ("a.env", r'TRITON_CACHE_DIR="/a\tb"', "which a shell does not read"),
        ("a.env", "if false; then\nTRITON_DEBUG=1\nfi", ":1: expected NAME=VALUE"),
        ("a.env", "source other.env", ":1: expected NAME=VALUE"),
        ("a.env", 'export "TRITON_CACHE_DIR=/x"', ":1: expected NAME=VALUE"),
        ("a.env", "\uff34RITON_DEBUG=1", ":1: expected NAME=VALUE"),
        ("a.toml", "```toml\nruntime.debug = true\n```", ":1: expected `name = value`"),
        ("a.toml", 'cache.signing_key = "${KEY}"', ":1: cache.signing_key holds $NAME"),
        ("a.toml", "cache.layers = ['/a', '$HOME/b']", "do not expand"),
        ("a.toml", "cache.dir = $HOME/b", "do not expand"),
        ("a.toml", 'cache.dir = "`pwd`/b"', "do not expand"),
        ("a.toml", "cache.dir = null", "not plain text"),
        ("a.toml", 'cache.dir = /x"', "not plain text"),
        ("a.toml", "cache.dir = /x,", "not plain text"),
        ("a.toml", "cache.dir = /x ; a comment", "not plain text"),
        ("a.toml", "[cache]\ndir = /x max_size = 1GB", "not plain text"),
        ("a.toml", "cache.signing_key = false", "not of its type"),
        ("a.toml", "cache.max_entries = 1.000", "not an integer"),
        ("pyproject.toml", "[tool.knobs]\n[cache]\ndir = '/x'", ":3: cache.dir stands outside [tool.knobs]"),
        ("a.json", '{"cache": {},\n"c\\u0061che": {}}', ":2: cache is given again, after line 1"),
        ("a.json", '{"profiles": {"a": {"redis": {"port": 1, "port": 2}}}}', "profiles.a.redis.port is given again"),
        ("a.json", '{"cache": {"layers": [\n"${A}"]}}', ":2: cache.layers holds $NAME"),
        ("a.json", '// ours\n{"cache": {}}', "JSON has no comments"),
        ("a.json", "[]", "no JSON object"),
        ("a.yaml", "cache:\n  dir: x", "JSON and TOML (in a file named *.toml) are read"),
        ("a.cfg", "[cache]\ndir = 'x'", "ending in .toml"),
        ("a.toml", "cache.max_size = 10", "has no unit"),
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


WORDS = [
    "a",
    "/",
    ":",
    "~",
    "#",
    " ",
    "'",
    '"',
    "\\",
    "\n",
    ";",
    "=",
    "{",
    "}",
    "$",
    "$A",
    "${A}",
    "${E:-",
    "${E-",
    "${U-",
]
WORDS += ["'b c'", '"$A d"', '"\\$"', "${U:-$A}", "${E:-~/e}", " A=f", "\nA=g", "\nexport V=", "\nunset A"]


@settings(quick, max_examples=400)
@given(st.lists(st.sampled_from(WORDS), max_size=6).map("".join).filter(lambda value: not value.startswith(" ")))
def test_a_value_is_the_shells_or_is_refused(value):
    text, problems = f"A=x\nE=\nexport V={value}\n", []
    statements = dotenv.read("file", text, problems, "V".__eq__)
    if not problems:
        shell = subprocess.run(["bash", "--norc", "-c", text + '\nprintf "%s." "$V"'], capture_output=True, text=True)
        assert shell.stdout in ("", f"{statements[-1].value}.")  # blank if another variable's line is no shell


@quick
@given(st.lists(st.tuples(texts, st.sampled_from(["{}", "[{}, # c\n{{a = {}}}]", '"""\n{1}"""']))))
def test_valid_toml_reads_as_a_toml_parser_reads_it(items):
    quoted = [(json.dumps(value).replace("$", r"\u0024").replace("`", r"\u0060"), form) for value, form in items]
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
