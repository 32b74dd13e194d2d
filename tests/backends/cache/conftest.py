import warnings

import pytest

import knobs
from knobs.backends.cache import misses, remote
from knobs.backends.cache.local import places
from knobs.core.errors import KnobWarning


@pytest.fixture(autouse=True)
def strict_and_fresh(monkeypatch):
    """A warning that a test does not expect fails it, and no test inherits a private folder or a server."""
    monkeypatch.setattr(misses, "listeners", [])
    with warnings.catch_warnings():
        warnings.simplefilter("error", KnobWarning)
        yield
    places._private.clear()
    remote._servers.clear()


@pytest.fixture
def missed():
    """The reasons of the kernel misses so far."""
    reasons = []
    misses.listeners.append(lambda miss: reasons.append(miss.reason))
    return reasons


@pytest.fixture
def installed():
    knobs.install()
    yield
    knobs.uninstall()
