import os
import subprocess
import sys

import pytest

import knobs
from tests import kernels
from tests.backends.build.cuda import described_libcuda
from tests.backends.warm.support import warm
from tests.support import ROOT

SERVER = """
import types, knobs
knobs.install()
import triton, triton.backends.nvidia.driver as nvidia
from tests import kernels
triton.runtime.driver.set_active(driver := kernels.AbsentGPU("sm80"))
driver.utils = nvidia.CudaUtils()
kernel = kernels.warm_up()
assert callable(nvidia.CudaLauncher(kernel.src, kernel.metadata).launch)
assert driver.utils.get_device_properties(0)["multiprocessor_count"] == 16
from knobs.backends.launch import building
assert building.here()
"""


@pytest.fixture
def record(known_triton, tmp_path, absent_gpu):
    knobs.install()
    absent_gpu()
    with knobs.cache.scope(record=tmp_path / "record.jsonl"):
        kernels.warm_up()
    return tmp_path / "record.jsonl"


@pytest.mark.contract
@pytest.mark.slow
def test_a_machine_with_libcuda_and_no_compiler_uses_what_one_without_libcuda_built(record, tmp_path):
    libcuda = described_libcuda(tmp_path / "driver").parent
    knobs.build.cflags = "-O0"
    assert warm(record, modules=True)["notes"] == []
    variables = {"PATH": str(tmp_path), "TRITON_LIBCUDA_PATH": str(libcuda), "KNOBS_CACHE_ON_MISS": "error"}
    subprocess.run([sys.executable, "-c", SERVER], env=os.environ | variables, cwd=ROOT, check=True)


def test_it_says_where_it_cannot_build(record, tmp_path):
    os.environ["PATH"] = str(tmp_path)
    report = warm(record, modules=True)
    assert report["complete"] and "needs a C compiler and Python.h" in report["notes"][0]["note"]
