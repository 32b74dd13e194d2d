import re
import shutil
import sys
import textwrap

import pytest

import knobs
from knobs.testing import assert_no_compiles, count_compiles
from tests.support import ROOT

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


def test_fresh_cache_forgets_what_tuning_picked(request):
    from tests.backends.autotune.kernels import Tuned

    knobs.install()
    knobs.runtime.backend, kernel = "cpu", Tuned(blocks=(16, 32))
    kernel()
    request.getfixturevalue("fresh_cache")
    kernel()
    assert kernel.timed == [16, 32] * 2


def test_the_readmes_cold_start_is_cold_each_time(pytester):
    example = re.search(r"def test_cold_start.*\n", (ROOT / "README.md").read_text())[0]
    body = "    with count_compiles() as compiles:\n        kernels.warm_up()\n    assert compiles.count == 1\n"
    head = """
        import knobs, triton
        from knobs.testing import count_compiles
        from tests import kernels
        knobs.install()
        triton.runtime.driver.set_active(kernels.AbsentGPU("sm80"))
    """
    pytester.makepyfile(textwrap.dedent(head) + example + body + example.replace("start", "again") + body)
    pytester.runpytest_subprocess("-p", "no:hypothesispytest", "-o", f"pythonpath={ROOT}").assert_outcomes(passed=2)


OBEYING = """
import os, sys, knobs
from knobs.backends import bridge

def test_obeyed():
    assert (knobs.redis.port, knobs.own.size, os.environ["SEEN_BY_CONFTEST"]) == (PORT, 3, str(PORT))
    assert bridge.installed() and "triton" not in sys.modules
"""

CONFTEST = """
import os, knobs

os.environ["SEEN_BY_CONFTEST"] = os.environ["TRITON_REDIS_PORT"]

class own_knobs(knobs.base_knobs):
    size = knobs.env_int("OWN_SIZE")

knobs.register("own", own_knobs())
"""


def test_one_ini_option_makes_pytest_obey_a_settings_file(pytester, monkeypatch):
    pytester.makeini("[pytest]\nknobs_file = knobs.toml\nfilterwarnings = error\n")
    settings = pytester.makefile(".toml", knobs="redis.port = 1\nown.size = 3\nprofiles.ci.redis.port = 2")
    pytester.makeconftest(CONFTEST)
    pytester.makepyfile(**{"below/test_a": OBEYING.replace("PORT", "1")})
    monkeypatch.chdir("below")
    result = pytester.runpytest_subprocess("-p", "no:hypothesispytest")
    result.assert_outcomes(passed=1)
    assert result.errlines == []

    settings.write_text("redis.port = 'many'")
    result = pytester.runpytest_subprocess("-p", "no:hypothesispytest")
    assert result.ret == pytest.ExitCode.USAGE_ERROR and "knobs.toml:1: " in result.stderr.str()


def test_knobs_run_keeps_its_profile_and_causes_no_warning(pytester, monkeypatch):
    pytester.makeini("[pytest]\nknobs_file = knobs.toml\nfilterwarnings = error\n")
    pytester.makefile(".toml", knobs="redis.port = 1\nprofiles.ci.redis.port = 2")
    pytester.makepyfile("import knobs\ndef test_profile(): assert knobs.redis.port == 2")
    # The installed copy of the start-up file may be older than this checkout.
    shutil.copy(ROOT / "backends/bridge/startup/sitecustomize.py", pytester.path / "_knobs_startup.py")
    monkeypatch.setenv("PYTHONPATH", f"{pytester.path}:{ROOT}")
    program = "import knobs, pytest; raise SystemExit(pytest.main(['-p', 'no:hypothesispytest']))"
    result = pytester.run(sys.executable, "-m", "knobs", "run", "--profile", "ci", "--", sys.executable, "-c", program)
    result.assert_outcomes(passed=1, warnings=0)
