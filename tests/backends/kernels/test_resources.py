"""Our reading of a binary, against what the vendors' own tools say."""

import re
import subprocess

import pytest
import triton
import triton.language as tl

import knobs
from knobs.backends.kernels.resources import Resources, of_kernel
from tests.kernels import add, compile_for, softmax

pytestmark = pytest.mark.contract


@triton.jit
def talk(values, count, BLOCK: tl.constexpr):
    tl.device_print("value", tl.load(values + tl.arange(0, BLOCK)))


@pytest.mark.parametrize(
    ("target", "kernel", "block", "options", "has_stack", "spills"),
    [
        ("sm80", add, 32, {}, False, False),
        ("sm90", softmax, 4096, {"maxnreg": 24}, True, True),
        ("sm100", talk, 32, {}, True, False),
    ],
)
def test_a_cubin_reads_as_cuobjdump_reads_it(target, kernel, block, options, has_stack, spills, tmp_path):
    cubin = compile_for(target, kernel, block, **options).kernel
    (path := tmp_path / "kernel.cubin").write_bytes(cubin)
    usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-res-usage", path], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    assert bool(stack) == has_stack
    assert of_kernel({"cubin": cubin}, 7) == Resources(registers, stack // 4 * spills, 7, stack)
    assert of_kernel({"cubin": cubin[:100]}, 7) == Resources(shared=7)


@pytest.mark.parametrize(("block", "spills"), [(64, False), (4096, True)])
def test_an_hsaco_reads_as_its_assembly_says(block, spills):
    kernel = compile_for("gfx942", softmax, block, num_warps=1, waves_per_eu=8)
    registers, stack = (
        int(re.search(rf"; {field}: (\d+)", kernel.asm["amdgcn"])[1]) for field in ("TotalNumVgprs", "ScratchSize")
    )
    assert bool(stack) == spills
    assert of_kernel({"hsaco": kernel.kernel}, 0) == Resources(registers, stack // 4, 0, stack)
