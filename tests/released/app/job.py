"""A user's program, for any version of knobs. It prints what it had to do, and what it got, as JSON.

Usage: job.py [--fixed-digest] PART...
"""

import hashlib
import json
import sys
from pathlib import Path

import kernels
import machine
import triton

import knobs
from knobs.backends import autotune, build

MODULE = """
#include <Python.h>
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "stored", "a stored module"};
PyMODINIT_FUNC PyInit_stored(void) { return PyModule_Create(&module); }
"""
LIBRARY = "int stored(void) { return 42; }"

report = {"knobs": knobs.__file__, "compiled": [], "binaries": [], "winners": [], "modules": []}


def keep(kernel):
    report["binaries"].append([kernel.hash, hashlib.sha256(kernel.kernel).hexdigest()])


def fill(**arguments):
    out = machine.Buffer("f", [0] * 16)
    keep(kernels.fill[(1,)](out, 7, **{"BLOCK": 8, **arguments}))
    return out


def sm80():
    fill()
    fill(BLOCK=16)
    with knobs.compilation.scope(disable_line_info=True):
        fill()


def another_variant():
    fill(num_warps=2)


def gfx942():
    keep(triton.compile(machine.source(kernels.fill), machine.GFX942))


def tuned():
    keep(kernels.halve[(1,)](machine.Buffer("f", [0] * 16), 7))
    report["winners"].append(kernels.halve.best_config.kwargs["BLOCK"])


def objects():
    import with_objects  # It needs a recent Triton.

    out = machine.Buffer("f", [0] * 16)
    keep(with_objects.masked[(1,)](out, with_objects.Mask.CAUSAL))
    keep(with_objects.scaled[(1,)](out, with_objects.Layer("attention", 0.5)))
    report["winners"].append(with_objects.scaled.best_config.kwargs["BLOCK"])


def load():
    report["loaded"] = autotune.load("tuned.json")


def settings():
    """Launches under knobs that change code."""
    with knobs.runtime.scope(debug=True):
        fill()
    with knobs.language.local(default_fp_fusion=False):
        tuned()
    with knobs.nvidia.scope(disable_ptxas_opt=True):
        fill()
    with knobs.autotuning.scope(tag="another"):
        tuned()


def cpu():
    with knobs.runtime.scope(backend="cpu"):
        assert fill()[6:8].tolist() == [1.5, 0]
        tuned()
        with knobs.cpu.scope(arch="generic", fast_math=True, opt_level=1):
            fill()


def store_outside():
    """The first variant of `cpu`, on a buffer that is too short."""
    with knobs.runtime.scope(backend="cpu"):
        try:
            kernels.fill[(1,)](machine.Buffer("f", [0] * 6), 7, BLOCK=8)
        except IndexError as error:
            report["refused"] = str(error)


def library():
    report["modules"].append(hashlib.sha256(Path(build.build_library("stored", LIBRARY)).read_bytes()).hexdigest())


def module():
    report["modules"].append(build.load_module("stored", MODULE).__doc__)
    with knobs.build.scope(cflags="-DANOTHER"):
        library()


def count(*, src, cache_hit, **_):
    if not cache_hit:
        report["compiled"].append(src.name)


parts = sys.argv[1:]
if parts[0] == "--fixed-digest":
    machine.fix_tritons_digest()
    del parts[0]
machine.use_idle_gpu()
knobs.install()
knobs.autotuning.cache = "load" not in parts
knobs.compilation.listener = count
for part in parts:
    globals()[part]()
print(json.dumps({**report, "benchmarks": len(kernels.benchmarks)}))
