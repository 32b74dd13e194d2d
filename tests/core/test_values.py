import os
import traceback
from datetime import timedelta
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import knobs
from knobs.core import registry
from tests.core.sample import Colour, Derived, app_knobs
from tests.support import run_python

HOME = os.path.expanduser("~")


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        *[("flag", text, True) for text in ("1", "true", "YES", " On ", "y", "True\n")],
        *[("maybe", text, False) for text in ("0", "False", "no", "OFF", " N")],
        ("maybe", "", None),
        ("title", "  ", "plain"),
        ("workers", " 8 ", 8),
        ("workers", "", 4),
        ("ratio", "1e-3", 0.001),
        ("level", "1", 1),
        ("colour", "BLUE", Colour.BLUE),
        ("tags", "a, b,,c", ["a", "b", "c"]),
        ("tags", '["a,b", "c"]', ["a,b", "c"]),
        ("root", "~/x", f"{HOME}/x"),
        ("search", "/a:~/b,/c", ["/a", f"{HOME}/b", "/c"]),
        ("quota", "10GB", 10**10),
        ("quota", "512 MiB", 512 << 20),
        ("quota", "1.5k", 1500),
        ("quota", "9007199254740993", 9007199254740993),
        ("wait", "7d", 604800.0),
        ("wait", "1h 30m", 5400.0),
        ("wait", "250ms", 0.25),
        ("wait", "2", 2.0),
        ("plugin", "tests.core.sample:Derived", Derived),
    ],
)
def test_a_variable_is_read_as_its_type(app, name, text, value):
    getattr(app, name)
    os.environ[f"APP_{name.upper()}"] = text
    assert getattr(app, name) == value
    assert type(getattr(app, name)) is type(value)


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("flag", "2", "is not a boolean"),
        ("workers", "four", "is not an integer"),
        ("workers", "0", "The least is 1"),
        ("workers", "65", "The most is 64"),
        ("ratio", "nan", "is not a finite number"),
        ("ratio", "0,5", "decimal point"),
        ("colour", "bleu", "Did you mean 'blue'?"),
        ("tags", "[1", "is not a list"),
        ("quota", "10 parsecs", "is not a size"),
        ("quota", "-1", "is not a size"),
        ("quota", "1e999", "is not a size"),
        ("wait", "1h30", "is not a duration"),
        ("plugin", "tests.core.sample.Derived", "MODULE:CLASS"),
        ("plugin", "no_such_module:Derived", "No module named 'no_such_module'"),
        ("plugin", "tests.core.sample:Colour", "is not of type 'Base'"),
    ],
)
def test_bad_text_names_the_variable_the_knob_and_the_cause(app, name, text, words):
    os.environ[f"APP_{name.upper()}"] = text
    with pytest.raises(knobs.KnobError) as caught:
        getattr(app, name)
    assert isinstance(caught.value, ValueError)
    for part in (f"APP_{name.upper()}={text!r}", f"(app.{name}, from the environment)", words):
        assert part in str(caught.value)


def test_the_error_for_a_typo():
    os.environ["TRITON_DEBUG"] = "ture"
    with pytest.raises(RuntimeError) as caught:
        _ = knobs.runtime.debug
    assert str(caught.value) == (
        "TRITON_DEBUG='ture' is not a boolean (runtime.debug, from the environment). Did you mean 'true'?"
    )


@pytest.mark.parametrize(
    ("name", "assigned", "value"),
    [
        ("flag", 1, True),
        ("ratio", 2, 2.0),
        ("colour", Colour.BLUE, Colour.BLUE),
        ("tags", ("a,b", " c"), ["a,b", " c"]),
        ("tags", [], []),
        ("root", Path("~/x"), f"{HOME}/x"),
        ("search", [Path("/a:b"), "/c"], ["/a:b", "/c"]),
        ("quota", "2 KiB", 2048),
        ("wait", timedelta(minutes=2), 120.0),
        ("wait", 1e-6, 1e-6),
        ("plugin", Derived, Derived),
        ("plugin", "tests.core.sample:Derived", Derived),
    ],
)
def test_an_assignment_reads_back_here_and_from_its_variable(app, name, assigned, value):
    setattr(app, name, assigned)
    assert getattr(app, name) == value
    assert type(getattr(app, name)) is type(value)
    assert getattr(app_knobs(), name) == value


@settings(max_examples=60, derandomize=True, database=None, deadline=None)
@given(st.lists(st.text(st.sampled_from('ab ,:["\\é'), max_size=4), max_size=3))
def test_any_list_survives_its_variable(items):
    one = app_knobs()
    with one.scope(tags=items):
        assert app_knobs().tags == items


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("flag", "yes"),
        ("flag", 2),
        ("flag", None),
        ("workers", "8"),
        ("workers", True),
        ("workers", 1.5),
        ("title", 3),
        ("title", "a\0b"),
        ("title", "x" * 200_000),
        ("level", True),
        ("level", 3),
        ("tags", "a,b"),
        ("tags", [1]),
        ("root", 7),
        ("root", ""),
        ("quota", -1),
        ("wait", float("inf")),
        ("plugin", int),
        ("hook", "print"),
    ],
    ids=lambda value: repr(value)[:12],
)
def test_a_refused_assignment_changes_nothing(app, name, value):
    values, environment = app.knobs, dict(os.environ)
    with pytest.raises(knobs.KnobError, match=f"app.{name} = "):
        setattr(app, name, value)
    with pytest.raises(ValueError, match=f"app.{name} = "), knobs.scope({"app.note": "set", f"app.{name}": value}):
        pass
    assert (app.knobs, dict(os.environ)) == (values, environment)


@pytest.mark.parametrize(
    ("misspelt", "meant"),
    [
        (lambda: setattr(knobs.cache, "dri", "x"), "dir"),
        (lambda: knobs.cache.scope(dri="x").__enter__(), "dir"),
        (lambda: knobs.local({"cahce.dir": "x"}).__enter__(), "cache"),
        (lambda: knobs.explain("TRITON_CACHE_DIRR"), "TRITON_CACHE_DIR"),
        (lambda: knobs.explain("ptxas"), "nvidia.ptxas"),
    ],
)
def test_a_misspelt_name_gets_a_suggestion(misspelt, meant):
    with pytest.raises(knobs.KnobError, match=f"Did you mean '{meant}'"):
        misspelt()
    assert not hasattr(knobs.cache, "dri")


def test_a_list_that_was_read_is_the_readers_own(app):
    app.tags = ["a"]
    app.tags.append("b")
    assert app.tags == ["a"]


def test_a_secret_is_never_shown(app):
    secret = "hunter" + "2"
    app.token = secret
    assert app.token == secret and secret not in str(os.environ)
    with pytest.raises(knobs.KnobError) as caught:
        app.token = secret.encode()
    shown = [repr(app.knobs), repr(knobs.explain("app.token")), *traceback.format_exception(caught.value)]
    assert secret not in "".join(shown)
    with pytest.raises(knobs.KnobError, match="secret"):
        knobs.env_secret("APP_KEY", in_key=True)


def test_former_names_work_and_warn(app):
    with pytest.warns(DeprecationWarning, match="use app.workers"):
        app.threads = 9
    assert app.workers == 9
    del app.workers
    os.environ["APP_THREADS"] = "7"
    with pytest.warns(FutureWarning, match="set APP_WORKERS"):
        assert app.workers == 7
    os.environ["APP_WORKERS"] = "6"
    assert app.workers == 6


@pytest.mark.parametrize(
    ("name", "value", "fix"),
    [("cache.max_size", 10, "10GB"), ("cache.max_size", "0.5", "0.5GB"), ("redis.ttl", "1M", "a month is 30d")],
)
def test_a_limit_that_would_evict_everything_by_a_slip_is_refused(name, value, fix):
    with pytest.raises(knobs.KnobError, match=fix), knobs.scope({name: value}):
        pass
    os.environ[registry.find(name).knob.key] = str(value)
    assert fix in knobs.explain(name).error


def test_a_small_limit_keeps_its_unit_and_other_bare_numbers_their_meaning():
    knobs.cache.max_size = "10kB"
    knobs.cache.max_size = knobs.cache.max_size
    os.environ["KNOBS_REDIS_TTL"], knobs.cache.lock_timeout = "30", "5M"
    code = "import knobs; print(knobs.cache.max_size, knobs.redis.ttl, knobs.cache.lock_timeout)"
    assert run_python(code).stdout == "10000 30.0 300.0\n"
