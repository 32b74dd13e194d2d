import pytest

import knobs
from tests.backends.build.sources import CountingCompiler


@pytest.fixture
def cc(tmp_path):
    compiler = CountingCompiler(tmp_path / "tools")
    knobs.build.cc = compiler.path
    return compiler
