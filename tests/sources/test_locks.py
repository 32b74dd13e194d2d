import os

import pytest

import knobs
from knobs.sources import files
from tests.support import run_python

LOCKED = '\nlocked = ["cache.on_miss", "runtime.debug"]\n[cache]\non_miss = "error"\n'


def test_a_variable_that_disagrees_is_passed_over_with_one_warning(load, recwarn):
    os.environ["KNOBS_CACHE_ON_MISS"] = "warn"
    load(LOCKED)
    assert [knobs.cache.on_miss for _ in range(3)] == ["error"] * 3
    [warning] = recwarn
    assert "KNOBS_CACHE_ON_MISS is passed over" in str(warning.message) and "knobs.toml:2" in str(warning.message)
    assert "locked at" in knobs.explain("cache.on_miss").where


def test_a_knob_without_a_value_is_held_at_its_default(load):
    load(LOCKED)
    os.environ["TRITON_DEBUG"] = "1"
    with pytest.warns(knobs.KnobWarning, match="TRITON_DEBUG is passed over"):
        assert knobs.runtime.debug is False


@pytest.mark.parametrize(
    "block", [knobs.scope, knobs.local, lambda values: knobs.for_kernels("a", values)], ids=["scope", "local", "rule"]
)
def test_a_write_that_disagrees_raises_and_one_that_agrees_does_not(load, block):
    load(LOCKED)
    with pytest.raises(knobs.KnobError, match=r"knobs\.toml:2 locks it at 'error'"), block({"cache.on_miss": "warn"}):
        pass
    with pytest.raises(knobs.KnobError, match=r"knobs\.toml:2"):
        knobs.cache.on_miss = "warn"
    with block({"cache.on_miss": "error"}):
        assert knobs.cache.on_miss == "error"


def test_another_file_cannot_change_it_but_the_same_file_can(load, refused):
    load(LOCKED)
    assert "other.toml:2: cache.on_miss is locked at" in refused("[cache]\non_miss = 'warn'", "other.toml")
    load("[cache]\non_miss = 'warn'")
    knobs.runtime.debug = True
    assert knobs.cache.on_miss == "warn" and knobs.runtime.debug and "KNOBS_LOCKED" not in os.environ


def test_a_profiles_lock_holds_only_in_that_profile_and_ends_with_its_scope(load):
    text = "[profiles.serve]\nLocked = 'TRITON_DEBUG, cache.on-miss'\n"
    with knobs.scope():
        load(text, profile="serve")
        with pytest.raises(knobs.KnobError, match=r"knobs\.toml:2"):
            knobs.runtime.debug = True
    load(text)
    knobs.runtime.debug = True
    assert knobs.runtime.debug and "KNOBS_LOCKED" not in os.environ


def test_a_lock_holds_in_a_child_whatever_its_variables_say(load):
    load(LOCKED)
    code = """
        import knobs
        print(knobs.cache.on_miss)
        knobs.runtime.debug = True
    """
    done = run_python(code, env={"KNOBS_CACHE_ON_MISS": "compile"}, check=False)
    assert done.stdout == "error\n" and done.stderr.count("is passed over") == 1
    assert "runtime.debug cannot be True" in done.stderr and done.stderr.count("knobs.toml:2") == 2


@pytest.mark.parametrize(
    "names, message", [("['cache.on_mis']", "Did you mean"), ("['build.impl']", "function"), ("[3]", "3")]
)
def test_a_bad_name_is_refused_with_its_line(refused, names, message):
    said = refused(f"\nlocked = {names}")
    assert "knobs.toml:2: locked" in said and message in said


def test_a_built_in_profile_cannot_change_it(load):
    with pytest.raises(knobs.KnobError, match=r"knobs\.toml:2: locks runtime\.debug, which the profile debug"):
        load(LOCKED, profile="debug")
    load(LOCKED, profile="production")
    load(LOCKED + "[profiles.mine]\nextends = 'debug'\n", profile="mine")
    assert knobs.runtime.debug


def test_a_later_file_may_repeat_the_default_that_is_locked(tmp_path):
    (first := tmp_path / "first.toml").write_text(LOCKED)
    (second := tmp_path / "second.toml").write_text("runtime.debug = false")
    files.apply([first, second], "production", strict=True)
    assert "locked at" in knobs.explain("runtime.debug").where
