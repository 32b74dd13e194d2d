"""Our builder beside stock Triton's: a cold build, and a new process's first warm load.

Both sides call `triton.runtime.build.compile_module_from_src` in a fresh process, ours after `knobs.install()`. The
time is that of the call, which for us includes importing the builder; stock's comes with `import triton`.
"""

import json
import os
import subprocess
import sys
import tempfile

from knobs.backends.build import BuildError, libcuda
from knobs.namespaces import release

TARGETS = {"cold build": 1.15, "first warm load": 1.5}
ROUNDS = 9

CHILD = """
import json, sys, time
import triton.runtime.build
if sys.argv[1] == "knobs":
    import knobs
    knobs.install()
arguments = json.load(sys.stdin)
start = time.perf_counter()
triton.runtime.build.compile_module_from_src(**arguments)
print(time.perf_counter() - start)
"""

SMALL = """#include <Python.h>
static PyObject *twice(PyObject *self, PyObject *number) { return PyNumber_Add(number, number); }
static PyMethodDef methods[] = {{"twice", twice, METH_O, NULL}, {NULL}};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "small", NULL, -1, methods};
PyMODINIT_FUNC PyInit_small(void) { return PyModule_Create(&definition); }
"""


def cases():
    nvidia = os.path.join(release.folder(), "backends", "nvidia")
    headers = [os.path.join(nvidia, "include")]
    yield "small module", {"name": "small", "src": SMALL}
    yield "with cuda.h", {"name": "small", "src": f'#include "cuda.h"\n{SMALL}', "include_dirs": headers}
    try:
        folder = os.path.dirname(libcuda.find_libcuda())
    except BuildError:
        return
    with open(os.path.join(nvidia, "driver.c")) as file:
        driver = {"name": "cuda_utils", "src": file.read(), "include_dirs": headers}
    library = "libcuda.so.1" if release.version() >= (3, 6) else ":libcuda.so.1"
    yield "CUDA driver", {**driver, "library_dirs": [folder], "libraries": [library]}


def measure(side, arguments, cache):
    command = [sys.executable, "-c", CHILD, side]
    environment = {**os.environ, "TRITON_CACHE_DIR": cache}
    return float(subprocess.check_output(command, input=json.dumps(arguments), env=environment, text=True))


def main(scratch):
    # Both sides run from bytecode, as installed packages do.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ["PYTHONPYCACHEPREFIX"] = os.path.join(scratch, "bytecode")
    for side in ("stock", "knobs"):
        measure(side, {"name": "small", "src": SMALL}, os.path.join(scratch, side))
    print(f"Triton {'.'.join(map(str, release.version()))}, best of {ROUNDS} interleaved rounds")
    print(f"{'':32}{'stock ms':>10}{'knobs ms':>10}{'ratio':>8}{'target':>8}")
    for title, arguments in cases():
        times = {(kind, side): [] for kind in TARGETS for side in ("stock", "knobs")}
        for _ in range(ROUNDS):
            with tempfile.TemporaryDirectory() as folder:
                for (_kind, side), seen in times.items():
                    seen.append(measure(side, arguments, os.path.join(folder, side)))
        for kind, target in TARGETS.items():
            stock, ours = (min(times[kind, side]) * 1000 for side in ("stock", "knobs"))
            verdict = "met" if ours / stock <= target else "MISSED"
            print(f"{f'{title}, {kind}':32}{stock:10.1f}{ours:10.1f}{ours / stock:8.2f}{target:8.2f}  {verdict}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
