import re

import pytest

import knobs
from knobs.backends.bridge.triton.run import path


@pytest.fixture(autouse=True)
def short_path(isolated):
    """Loaded from the first launch on, where a program would not wait for it."""
    import torch  # noqa: F401
    import triton  # noqa: F401

    knobs.install()
    path.load()
    assert path.run is not None


@pytest.fixture
def reasons(caplog):
    """What the log says of the slow way. Our own wrappers of `run`, which earlier tests leave, are left out."""
    caplog.set_level("INFO", "knobs")
    return lambda: [each for each in caplog.messages if re.search(r"launch path|another `run` (?!.*/bridge/)", each)]
