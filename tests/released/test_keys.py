"""The keys of kernels, tuning results and Inductor's graphs, and the fingerprint, are those of the released code."""

import importlib.metadata
import json

import pytest

from tests.released.support import HERE, Machine

PINNED = json.loads((HERE / "keys.json").read_text())


@pytest.mark.contract
def test_each_setting_has_the_keys_that_it_had(tmp_path):
    assert Machine(tmp_path).run("keys.py") == PINNED[importlib.metadata.version("triton")]


def test_inductors_keys_get_the_text_that_they_got(tmp_path):
    assert Machine(tmp_path).run("keys.py", "--inductor") == PINNED["inductor"]
