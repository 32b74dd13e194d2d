import warnings

import pytest

import knobs
from knobs.backends.cache import remote
from knobs.backends.cache.local import places
from knobs.backends.kernels import compiling
from knobs.core.errors import KnobWarning
from tests.backends.cache.support import miss_listeners


@pytest.fixture(autouse=True)
def strict_and_fresh(monkeypatch):
    """A warning that a test does not expect fails it, and no test inherits a private folder or a server."""
    report = compiling.report
    monkeypatch.setattr(compiling, "report", lambda miss: [each(miss) for each in (report, *miss_listeners)])
    miss_listeners.clear()
    with warnings.catch_warnings():
        warnings.simplefilter("error", KnobWarning)
        yield
    places._private.clear()
    remote._servers.clear()


@pytest.fixture
def missed():
    """The reasons of the kernel misses so far."""
    reasons = []
    miss_listeners.append(lambda miss: reasons.append(miss.reason))
    return reasons


@pytest.fixture
def installed():
    knobs.install()
    yield
    knobs.uninstall()
