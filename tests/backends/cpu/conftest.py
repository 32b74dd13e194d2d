import pytest
import torch

import knobs


@pytest.fixture(autouse=True)
def on_cpu():
    torch.manual_seed(0)
    with knobs.scope({"runtime.backend": "cpu", "cpu.threads": 3}):
        yield
