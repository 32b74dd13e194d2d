import warnings

import pytest

import knobs
from knobs.backends.workers import pool


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    """One cache and one pool for all of these tests."""
    yield tmp_path_factory.mktemp("cache")
    pool.close()


@pytest.fixture(autouse=True)
def installed(isolated, absent_gpu, folder):
    with knobs.scope({"cache.dir": folder, "compilation.jobs": 2}), warnings.catch_warnings():
        warnings.simplefilter("error", knobs.KnobWarning)
        knobs.install()
        absent_gpu("sm80")
        yield
