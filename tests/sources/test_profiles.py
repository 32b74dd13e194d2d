import pytest

import knobs
from knobs.sources.checks import findings
from knobs.sources.profiles import BUILT_IN

TEXT = """
[cache]
max_entries = 1
max_size = 1GB

[profiles.base]
extends = "debug"
cache.max_entries = 2
redis.port = 2

[profiles.Long-Run]
extends = "Base"
[profiles.long_run.cache]
max_entries = 3
max_size = ""

[profiles.debug.autotuning]
print = false
"""


def test_without_a_profile_none_applies(load):
    load(TEXT)
    assert (knobs.cache.max_entries, knobs.redis.port, knobs.runtime.debug) == (1, 6379, False)


def test_a_profile_lies_over_those_that_it_extends(load):
    path = load(TEXT, profile="long-run")
    assert (knobs.cache.max_entries, knobs.cache.max_size, knobs.redis.port) == (3, None, 2)
    assert knobs.runtime.debug and not knobs.autotuning.print
    assert knobs.explain("cache.max_entries").where == f"{path}:14"


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_built_in_needs_no_file(name):
    knobs.load(profile=name)
    told = {knob: knobs.explain(knob) for knob in BUILT_IN[name]}
    assert {knob: each.value for knob, each in told.items()} == BUILT_IN[name]
    assert {each.origin for each in told.values()} == {"file"} and findings() == []


def test_a_built_in_goes_with_a_dotenv_file(load):
    load("TRITON_REDIS_PORT=1\nTRITON_KERNEL_DUMP=0", ".env", profile="dump_ir")
    assert knobs.redis.port == 1 and knobs.compilation.dump_ir


@pytest.mark.parametrize(
    ("text", "profile", "message"),
    [
        (TEXT, "bsae", "Did you mean 'base'?"),
        ("[profiles.a]\nextends = 'nope'", None, ":2: no profile is called 'nope'"),
        ("profiles.a.extends = 'b'\nprofiles.b.extends = 'a'", "a", "a -> b -> a"),
        ("profiles.a.extends = 'a'", None, "a -> a"),
        ("profiles.a.extends = ['debug', 'production']", None, "one profile"),
        ("profiles = 'debug'", None, "must be a table"),
        ("[[profiles]]\nname = 'a'", None, "must be a table"),
    ],
)
def test_faults(refused, text, profile, message):
    assert message in refused(text, profile=profile)
