import itertools
import os
import warnings

import pytest

import knobs
from knobs.backends.cache.local import cache_folders
from knobs.backends.cache.remote import uploads
from knobs.backends.kernels import compiling
from knobs.core.errors import KnobWarning
from tests import process_state
from tests.backends.cache.s3 import Relay, s3_server
from tests.backends.cache.support import miss_listeners


@pytest.fixture(autouse=True)
def strict_and_fresh(monkeypatch):
    """A warning that a test does not expect fails it, and no test inherits a private folder or a server."""
    report = compiling.report
    monkeypatch.setattr(compiling, "report", lambda miss: [each(miss) for each in (report, *miss_listeners)])
    miss_listeners.clear()
    monkeypatch.setenv("KNOBS_CACHE_ALLOW_UNSIGNED", "1")  # test_unsigned.py takes that back.
    with warnings.catch_warnings():
        warnings.simplefilter("error", KnobWarning)
        yield
        uploads.finish()
    cache_folders._private.clear()
    process_state.forget_servers()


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


@pytest.fixture
def new_machine(tmp_path):
    numbers = itertools.count()

    def move(name=None):
        uploads.finish()
        knobs.cache.dir = tmp_path / f"machine-{next(numbers) if name is None else name}"

    return move


@pytest.fixture(scope="package")
def s3():
    with s3_server() as server:
        yield server


@pytest.fixture
def bucket(s3):
    """An empty prefix in `cache.remote`, and a client for it."""
    os.environ.update(s3.variables())
    knobs.cache.remote = url = s3.new_url()
    knobs.redis.timeout = knobs.cache.lock_timeout = 30  # a busy test machine is no stalled server
    return s3.client(url)


@pytest.fixture
def relay(s3, bucket):
    with Relay(s3) as relay:
        os.environ.update(s3.variables(port=relay.port))
        yield relay
        uploads.finish()
