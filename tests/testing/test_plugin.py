import pytest

import knobs
from knobs.testing import assert_no_compiles, count_compiles

MARKED = """
import pytest, knobs

pytestmark = pytest.mark.knobs({"redis.host": "module", "redis.port": 1})
CASE = pytest.param("case", marks=pytest.mark.knobs({"redis.host": "case"}))

@pytest.fixture
def seen():
    return knobs.redis.host

@pytest.mark.knobs({"TRITON_REDIS_HOST": "class"})
class TestNearestWins:
    def test_class(self, seen):
        assert (seen, knobs.redis.port) == ("class", 1)

    @pytest.mark.knobs({"redis.host": "function"})
    @pytest.mark.parametrize("host", ["function", CASE])
    def test_function(self, host):
        assert knobs.redis.host == host

@pytest.mark.knobs({"redis.port": 2}, {"redis.port": 3})
@pytest.mark.knobs({}, {"cache.signing_key": "hunter2"})
def test_each(request):
    assert f"redis.port={knobs.redis.port}" in request.node.name and "hunter2" not in request.node.name
    assert (knobs.cache.signing_key is None) == ("unchanged" in request.node.name)
"""

LEAKY = """
import os, pytest, knobs

@pytest.fixture(scope="module")
def wide():
    with knobs.redis.scope(read_only=True):
        yield

def test_restored(restore_knobs):
    restore_knobs.redis.port = 1
    knobs.runtime.launch_enter_hook.add(print)
    os.environ["TRITON_DEBUG"] = "1"

def test_patched(monkeypatch):
    monkeypatch.setenv("TRITON_DEBUG", "1")

def test_assigns():
    knobs.redis.host = "left"

def test_sets_a_secret():
    os.environ["KNOBS_REDIS_URL"] = "redis://:hunter" + "2@host.invalid"

def test_adds_a_hook():
    knobs.runtime.launch_exit_hook.add(print)

def test_ignored():
    knobs.cache.dir = "/ignored"

def test_innocent(wide):
    pass
"""


def test_marker(pytester):
    pytester.makepyfile(MARKED)
    pytester.runpytest_inprocess("--knobs-leaks", "--strict-markers").assert_outcomes(passed=7)


def test_a_wrong_marker_fails_its_own_test(pytester):
    marks = ['{"redis.prot": 1}', '{"redis.port": "x"}', "port=1", "{}"]
    tests = "".join(f"@pytest.mark.knobs({mark})\ndef test_{n}(): pass\n" for n, mark in enumerate(marks))
    pytester.makepyfile("import pytest\n" + tests)
    result = pytester.runpytest_inprocess()
    result.assert_outcomes(passed=1, errors=3)
    result.stdout.fnmatch_lines(["*Did you mean 'port'?*", "*is not an integer*", "*marker takes dicts*"])


def test_leak_check_and_marker_under_xdist(pytester):
    pytester.makeini("[pytest]\nknobs_leaks = true\nknobs_leaks_ignore = cache.dir\n")
    pytester.makepyfile(test_leaky=LEAKY, test_marked=MARKED)
    result = pytester.runpytest_subprocess("-n", "2", "-p", "no:hypothesispytest")
    result.assert_outcomes(passed=14, errors=3)
    report = result.stdout.str()
    assert "test_leaky.py::test_assigns left redis.host changed: it is now left (assigned, " in report
    assert "test_sets_a_secret left redis.url" in report and "hunter2" not in report
    assert "test_adds_a_hook left runtime.launch_exit_hook" in report


def test_unused_it_changes_and_imports_nothing(pytester):
    code = """
        import sys

        def test_free(pytestconfig):
            assert pytestconfig.pluginmanager.has_plugin("knobs")
            assert not {"triton", "torch", "pydantic", "knobs.backends"} & set(sys.modules)

        def test_a_leak_is_no_failure():
            sys.modules["knobs"].redis.port = 1
    """
    pytester.makepyfile(code)
    pytester.runpytest_subprocess("-p", "no:hypothesispytest").assert_outcomes(passed=2)


@pytest.mark.contract
def test_only_real_compiles_count(fresh_cache, compile_counter):
    from tests import kernels

    heard = []
    knobs.compilation.listener = lambda **event: heard.append(event["cache_hit"])
    with pytest.raises(AssertionError, match="there was 1 compile: add"), assert_no_compiles():
        kernels.compile_for()
    with assert_no_compiles():
        kernels.compile_for()
    assert (compile_counter.count, compile_counter.kernels, heard) == (1, ["add"], [False, True])
    assert len(list(fresh_cache.glob("*/add.cubin"))) == 1


def test_fresh_cache_forgets_kernels_in_memory_and_layers(absent_gpu, request):
    from tests import kernels

    knobs.install()
    absent_gpu()
    kernels.warm_up()
    knobs.cache.layers = [knobs.cache.dir]
    request.getfixturevalue("fresh_cache")
    with count_compiles() as compiles:
        kernels.warm_up()
        kernels.warm_up()
    assert compiles.kernels == ["add"]
