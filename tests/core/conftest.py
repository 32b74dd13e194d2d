import pytest

import knobs
from tests.core.sample import app_knobs


@pytest.fixture
def app():
    return knobs.register("app", app_knobs())
