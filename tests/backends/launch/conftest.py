import re

import pytest

import knobs


@pytest.fixture(autouse=True)
def installed(isolated):
    knobs.install()


@pytest.fixture
def reasons(caplog):
    """What the log says of the slow way. Our own wrappers of `run`, which earlier tests leave, are left out."""
    caplog.set_level("INFO", "knobs")
    return lambda: [each for each in caplog.messages if re.search(r"launch path|another `run` (?!.*/bridge/)", each)]
