import os
import warnings

import pytest

import knobs
from knobs.namespaces import release, tools
from tests.support import executable, run_python


def bundled(name):
    return release.bundled("backends", "nvidia", "bin", name)


def test_a_tool_is_set_as_a_path_and_read_with_its_version(tmp_path):
    default = knobs.nvidia.ptxas
    assert default == knobs.NvidiaTool.from_path(bundled("ptxas"))
    knobs.nvidia.ptxas = path = executable(tmp_path / "ptxas", "echo 'Cuda compilation tools, release 11.1, V11'")
    assert knobs.nvidia.ptxas == knobs.nvidia.ptxas_blackwell == knobs.NvidiaTool(str(path), "11.1")
    executable(path, "echo 'Cuda compilation tools, release 11.22, V11'")
    assert knobs.nvidia.ptxas.version == "11.22"
    knobs.nvidia.ptxas = default
    assert knobs.nvidia.ptxas_blackwell.path == bundled("ptxas-blackwell")


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (None, "does not exist"),
        ("exit 3", "status 3"),
        ("sleep 60 & sleep 60", "did not answer"),
        ("echo gcc 12", "is not ptxas"),
        (f"exec {bundled('cuobjdump')} --version", "is cuobjdump, not ptxas"),
    ],
)
def test_a_bad_tool_is_refused_when_assigned_and_passed_over_in_the_environment(tmp_path, monkeypatch, body, words):
    path = executable(tmp_path / "tool", body) if body else tmp_path / "tool"
    default = knobs.nvidia.ptxas
    if "sleep" in (body or ""):
        monkeypatch.setattr(tools, "TIME_LIMIT", 0.2)
    with pytest.raises(knobs.KnobError, match=f"nvidia.ptxas = .*{words}"):
        knobs.nvidia.ptxas = path
    assert "TRITON_PTXAS_PATH" not in os.environ
    plain = knobs.fingerprint()
    os.environ["TRITON_PTXAS_PATH"] = str(path)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [knobs.nvidia.ptxas, knobs.nvidia.ptxas, knobs.fingerprint()] == [default, default, plain]
    assert [words in str(each.message) for each in caught] == [True]


def test_without_triton_the_knobs_work_and_a_tool_says_what_is_missing():
    code = """
        import sys
        sys.modules["triton"] = None
        import knobs
        knobs.install()
        with knobs.amd.scope(global_prefetch=1):
            assert len(knobs.fingerprint()) == 64
        print(knobs.explain("nvidia.ptxas").error)
    """
    done = run_python(code)
    assert ("Triton is not installed" in done.stdout, done.stderr) == (True, "")


def test_the_bundled_tool_outlasts_a_slow_start_and_a_passing_failure(monkeypatch):
    def exhausted(*_, **__):
        raise BlockingIOError(11, "Resource temporarily unavailable")

    knobs.NvidiaTool.from_path.cache_clear()
    monkeypatch.setattr(tools, "TIME_LIMIT", 0)
    with monkeypatch.context() as patched:
        patched.setattr(tools.subprocess, "Popen", exhausted)
        with pytest.raises(knobs.KnobError, match="temporarily unavailable"):
            _ = knobs.nvidia.ptxas
    assert knobs.nvidia.ptxas.version


def test_a_bundled_tool_that_hangs_is_given_up_and_asked_again(tmp_path, monkeypatch):
    mended = tmp_path / "mended"
    tool = executable(tmp_path / "ptxas", f"test -e {mended} || sleep 60; echo ptxas: release 12.8")
    monkeypatch.setattr(tools.release, "folder", lambda: str(tmp_path))
    with monkeypatch.context() as patched:
        patched.setattr(tools, "BUNDLED_TIME_LIMIT", 0.2)
        with pytest.raises(ValueError, match=r"did not answer --version within 0\.2 s"):
            tools.probe(str(tool))
    mended.touch()
    assert tools.probe(str(tool))[0].version == "12.8"
