import warnings

import pytest

import knobs
from knobs.backends.cpu.driver import Event
from tests import process_state
from tests.backends.autotune.kernels import Paced


@pytest.fixture(scope="session")
def compiled(tmp_path_factory):
    """One compile cache for all of these tests."""
    return tmp_path_factory.mktemp("compiled")


@pytest.fixture(autouse=True)
def on_cpu(isolated, compiled, tmp_path):
    """A process that has tuned nothing, with an empty store. A warning that a test does not expect fails it."""
    process_state.forget_tuning()
    settings = {"runtime.backend": "cpu", "cache.dir": compiled, "autotuning.dir": tmp_path / "store"}
    with knobs.scope(settings), warnings.catch_warnings():
        warnings.simplefilter("error", knobs.KnobWarning)
        knobs.install()
        yield
    process_state.forget_tuning()


@pytest.fixture
def rigged_clock(monkeypatch):
    monkeypatch.setattr(Event, "record", lambda event: setattr(event, "_seconds", Paced.now))


@pytest.fixture
def caching():
    knobs.autotuning.cache = True
