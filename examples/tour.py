"""The main job, end to end: compile, build, change knobs, launch, and find it all in the cache the second time.

Usage: python examples/tour.py [FOLDER]

FOLDER keeps the cache between runs. Without it a temporary one is used, a cold autotuned start is timed too, and a
program for a GPU runs on a pretended one.
"""

import hashlib
import importlib.util
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import kernels
import triton
from triton.backends.compiler import GPUTarget

import knobs
from knobs.backends.build import load_module

TARGETS = {
    "sm80": GPUTarget("cuda", 80, 32),
    "sm90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}

TRIPLER = """
#include <Python.h>
static PyObject *triple(PyObject *self, PyObject *number) { return PyLong_FromLong(3 * PyLong_AsLong(number)); }
static PyMethodDef methods[] = {{"triple", triple, METH_O, NULL}, {NULL}};
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "tripler", NULL, -1, methods};
PyMODINIT_FUNC PyInit_tripler(void) { return PyModule_Create(&module); }
"""

hits: list[bool] = []


def show(label: str, kernel: triton.JITFunction, target: str = "sm80") -> bytes:
    """Compile a kernel for a GPU that need not be here."""
    *pointers, size, block = kernel.arg_names
    signature = {**dict.fromkeys(pointers, "*fp32"), size: "i32", block: "constexpr"}
    binary = triton.compile(triton.compiler.ASTSource(kernel, signature, {block: 32}), TARGETS[target]).kernel
    outcome = "hit" if hits[-1] else "compiled"
    print(f"  {label:38} {outcome:9} {len(binary):6} bytes  {hashlib.sha256(binary).hexdigest()[:12]}")
    return binary


def compile_for_every_target() -> None:
    print("Kernels, through our cache")
    for target in TARGETS:
        if target == "gfx942" and triton.__version__.startswith("3.4.") and not knobs.amd.lld_path:
            print("  gfx942 is left out: Triton 3.4 needs a recent ld.lld, named by TRITON_HIP_LLD_PATH")
            continue
        for kernel in (kernels.vector_add, kernels.softmax, kernels.matmul):
            show(f"{kernel.__name__} for {target}", kernel, target)


def build_a_module() -> None:
    print("A C module, through our builder")
    module = load_module("tripler", TRIPLER)
    print(f"  {Path(module.__file__).name}: triple(14) is {module.triple(14)}")


def change_knobs(folder: Path) -> None:
    print("Knobs change the binary")
    binaries = [show("the defaults", kernels.vector_add)]
    with knobs.runtime.scope(debug=True):
        binaries.append(show("knobs.runtime.scope(debug=True)", kernels.vector_add))

    with knobs.compilation.scope():
        os.environ["TRITON_DISABLE_LINE_INFO"] = "yes"
        binaries.append(show("TRITON_DISABLE_LINE_INFO=yes", kernels.vector_add))

    other = folder / "ptxas-O0"
    other.write_text(f'#!/bin/sh\nexec {shlex.quote(knobs.nvidia.ptxas.path)} "$@" -O0\n')
    other.chmod(0o755)
    with knobs.nvidia.scope():
        knobs.nvidia.ptxas = other
        binaries.append(show(f"knobs.nvidia.ptxas = {other.name}", kernels.vector_add))

    if len(set(binaries)) != 4 or show("the defaults again", kernels.vector_add) != binaries[0]:
        sys.exit("Each change should have given another binary. Is one of these knobs set in your environment?")


def launch() -> None:
    if importlib.util.find_spec("torch") is None:
        print("Launches are left out: they need torch")
        return
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    print(f"Launches on {torch.cuda.get_device_name() if device == 'cuda' else 'our CPU backend'}, against torch")
    left, right, out = (torch.randn(100, 100, device=device) for _ in range(3))
    launches = [
        (kernels.vector_add, (triton.cdiv(out.numel(), 256),), (left, right, out, out.numel(), 256), left + right),
        (kernels.softmax, (100,), (left, out, 100, 128), left.softmax(1)),
        (kernels.matmul, (4, 4), (left, right, out, 100, 32), left @ right),
    ]
    with knobs.runtime.scope(backend="auto" if device == "cuda" else "cpu"):
        for kernel, grid, arguments, expected in launches:
            kernel[grid](*arguments)
            torch.testing.assert_close(out, expected, atol=1e-4, rtol=1e-4)
            print(f"  {kernel.__name__:38} {'hit' if hits[-1] else 'compiled':9} agrees")


def start_cold(folder: Path) -> None:
    print("\n== The first call of an autotuned matmul, with an empty cache", flush=True)
    if importlib.util.find_spec("torch") is None:
        print("It is left out: it needs torch")
        return
    for flags in ([], ["--install"]):
        env = {**os.environ, "TRITON_CACHE_DIR": tempfile.mkdtemp(dir=folder), "TRITON_DEFAULT_FP_FUSION": "1"}
        status = subprocess.call([sys.executable, Path(__file__).with_name("cold_start.py"), *flags], env=env)
        if status:
            sys.exit(status)


def pretend(folder: Path) -> None:
    print("\n== A program that says cuda, on a pretended H100", flush=True)
    if importlib.util.find_spec("torch") is None:
        print("It is left out: it needs torch")
        return
    env = {**os.environ, "TRITON_CACHE_DIR": str(folder / "cache"), "TRITON_DEFAULT_FP_FUSION": "1"}
    program = [sys.executable, Path(__file__).with_name("says_cuda.py")]
    status = subprocess.call([sys.executable, "-m", "knobs", "run", "--pretend", "h100", "--", *program], env=env)
    if status:
        sys.exit(status)


def main(folder: Path) -> None:
    knobs.install()
    knobs.cache.dir = folder / "cache"
    knobs.language.default_fp_fusion = True  # It is the default; Triton 3.9 warns unless someone says so.
    knobs.compilation.listener = lambda *, cache_hit, **_: hits.append(cache_hit)
    compile_for_every_target()
    build_a_module()
    change_knobs(folder)
    launch()
    print(f"{hits.count(False)} compiled, {hits.count(True)} hits")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        Path(sys.argv[1]).mkdir(parents=True, exist_ok=True)
        main(Path(sys.argv[1]).resolve())
    else:
        with tempfile.TemporaryDirectory() as temporary:
            for title in ("The first run", "A second run, in a new process"):
                print(f"\n== {title}", flush=True)
                status = subprocess.call([sys.executable, __file__, temporary])
                if status:
                    sys.exit(status)
            start_cold(Path(temporary))
            pretend(Path(temporary))
