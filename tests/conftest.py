"""Each test starts with every knob at its default and an empty home for Triton, and leaves nothing behind."""

import glob
import importlib.metadata
import os
import platform
import shutil
import sys

import pytest

import knobs
from knobs.backends.kernels import replacements
from knobs.core import registry
from knobs.namespaces import release
from tests import process_state

pytest_plugins = ["pytester"]

for slot in registry.slots():
    os.environ.pop(slot.knob.key, None)

if release.version() == (3, 4):  # This release links AMD kernels with the system's lld, which must be a recent one.
    os.environ["TRITON_HIP_LLD_PATH"] = max(
        glob.glob("/usr/bin/ld.lld-[12][0-9]"), default=shutil.which("ld.lld") or ""
    )


@pytest.fixture(scope="session", autouse=True)
def short_path(tmp_path_factory):
    """Tests that install knobs launch as users do. It is built in a cache of its own."""
    if "triton" in sys.modules:
        with knobs.cache.scope(dir=tmp_path_factory.mktemp("short-path")):
            process_state.load_the_short_path()


@pytest.fixture(params=["short path", "Triton's path"])
def launch_path(request, isolated):
    """Runs a test both ways. The short path needs `knobs.install()` too."""
    knobs.runtime.fast_launch = request.param == "short path"
    return request.param


@pytest.fixture
def beyond_knobs():
    """Puts back what no scope covers: other variables, the registered namespaces and the warnings given once."""
    environment, namespaces = dict(os.environ), dict(registry.registered)
    process_state.forget_warnings()
    yield
    registry.registered.clear()
    registry.registered.update(namespaces)
    for name in os.environ.keys() - environment.keys():
        del os.environ[name]
    os.environ.update(environment)


@pytest.fixture(autouse=True)
def isolated(beyond_knobs, restore_knobs, tmp_path_factory):
    os.environ["TRITON_HOME"] = str(tmp_path_factory.mktemp("home"))
    yield
    knobs.propagate_env = True
    knobs.uninstall()


@pytest.fixture
def absent_gpu():
    """Call it with a target's name: the JIT then compiles for that target, with nothing in memory."""
    from triton.runtime.driver import driver

    from tests import kernels

    def choose(target="sm80"):
        driver.set_active(kernels.AbsentGPU(target))
        for kernel in (kernels.add, kernels.softmax, kernels.matmul):
            kernel.device_caches = {}

    before = dict(vars(driver))
    yield choose
    vars(driver).clear()
    vars(driver).update(before)


def pytest_collection_modifyitems(items):
    torch = tuple(map(int, importlib.metadata.version("torch").split(".")[:2]))
    markers = {
        "x86": platform.machine() == "x86_64",
        "triton39": release.version() == (3, 9),
        "torch213": torch == (2, 13),
        "torch216": torch >= (2, 16),
    }
    for marker, fits in markers.items():
        items[:] = [item for item in items if fits or not item.get_closest_marker(marker)]


def pytest_collection_finish():
    """Triton 3.9 gives some warnings once a process. Whichever test came first would count them as ours."""
    getattr(sys.modules.get("triton._utils"), "prewarm_deprecation_warnings", lambda: None)()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """A test that skips has checked nothing, so it fails."""
    report = yield
    if report.skipped and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
    return report


@pytest.fixture
def unnoticed_stages(monkeypatch):
    """Lets a test put a fault into a stage of the compiler, without the key of its own that such a change gets."""
    monkeypatch.setattr(replacements, "in_later_stages", lambda backend: {})
