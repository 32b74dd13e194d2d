"""Steps that may crash or hang, so that each runs in a process of its own. They yield facts as they learn them."""

from __future__ import annotations

import json
import os
import pkgutil
from collections.abc import Callable, Iterator
from typing import Any

from knobs.backends import python_child
from knobs.backends.adapters import torch, triton
from knobs.core.environ import snapshot
from knobs.core.errors import KnobError

Facts = dict[str, Any]
TIMEOUT = 60.0
_MARK = "knobs-doctor-facts:"
_PROGRAM = f"from {__name__} import serve; serve(sys.argv[1])"
_MODULE = """#include <Python.h>
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "knobs_trial", "loaded", -1, NULL};
PyMODINIT_FUNC PyInit_knobs_trial(void) { return PyModule_Create(&definition); }
"""


def run(trial: str, patience: float | None = None) -> Facts:
    """Run a trial, named as in `_TRIALS` or as `module:function`, in a child.

    If it fails, the facts hold an `error`, and perhaps the `missing` module.
    After `patience` seconds, the facts so far are returned, and that is no error.
    """
    variables = snapshot()
    variables.pop("KNOBS_RUNTIME_BACKEND", None)  # the trial kernel is for the GPU
    status, output = python_child.run(_PROGRAM, [trial], variables=variables, timeout=patience or TIMEOUT)
    facts: Facts = {}
    last_words = ""
    for line in output.splitlines():
        if line.startswith(_MARK):
            facts.update(json.loads(line.removeprefix(_MARK)))
        elif line.strip():
            last_words = f" ({line.strip()[:300]})"
    if status is None and not patience:
        facts.setdefault("error", f"no answer in {TIMEOUT:g} s")
    elif status:
        ending = f"was killed by signal {-status}" if status < 0 else f"exited with {status}"
        facts.setdefault("error", f"the process {ending}{last_words}")
    return facts


def serve(trial: str) -> None:
    """Run a trial in the child that `run` started, and print its facts.

    Except after the trial `build`, it then ends the process at once.
    """

    def send(facts: Facts) -> None:
        print(f"\n{_MARK}{json.dumps(facts)}", flush=True)

    try:
        for facts in (_TRIALS.get(trial) or pkgutil.resolve_name(trial))():
            send(facts)
    except KnobError as error:
        send({"error": str(error), "ours": True})
    except Exception as error:
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        send({"error": f"{type(error).__name__}: {error}"[:2000], "missing": missing})
    if trial != "build":
        os._exit(0)  # they leave nothing to clean up, and unloading torch takes a second


def _triton() -> Iterator[Facts]:
    """Import Triton, and yield its path, version, backends and the CUDA releases that it knows."""
    package = triton.package()
    yield {"path": getattr(package, "__file__", None) or next(iter(package.__path__))}
    if hasattr(package, "jit"):
        yield {"version": package.__version__, "backends": sorted(triton.backends().backends)}
        compiler = triton.if_imported("backends.nvidia.compiler")
        if compiler is not None:
            yield {"cuda_releases": [major for major in range(10, 30) if _knows(compiler, major)]}


def _knows(compiler: Any, cuda: int) -> bool:
    """Return whether Triton's NVIDIA backend knows the PTX version of this CUDA release."""
    try:
        return bool(compiler.ptx_get_version(f"{cuda}.0"))
    except RuntimeError:
        return False


def _torch() -> Iterator[Facts]:
    """Import torch, and yield its versions and whether it sees a GPU."""
    package = torch.package()
    yield {"version": package.__version__, "cuda": package.version.cuda, "hip": package.version.hip}
    yield {"sees_gpu": package.cuda.is_available()}


def _kernel() -> Iterator[Facts]:
    """Yield the facts of torch and, if it sees a GPU, whether a kernel runs there."""
    for facts in _torch():
        yield facts
    if facts["sees_gpu"]:
        from knobs.backends.doctor.kernel import launch

        yield {"launched": launch()}


def _build() -> Iterator[Facts]:
    """Build and load a small C module without the cache, and yield how far that got."""
    from knobs.backends.build import impl, loader, store
    from knobs.backends.build.request import make_request

    request = make_request("knobs_trial", source=_MODULE)
    built = store.build_uncached(request, impl.choose_compiler("c"))
    yield {"built": True}
    yield {"loaded": loader.load(built).__doc__ == "loaded"}


def _cuda() -> Iterator[Facts]:
    """Load and start the NVIDIA driver, and yield its path, version, status and devices."""
    import ctypes

    from knobs.backends.build.libcuda import find_libcuda

    path = find_libcuda(strict=True)
    yield {"path": path}
    cuda = ctypes.CDLL(path)

    def ask(function: Any, *args: int) -> int:
        value = ctypes.c_int()
        status = function(ctypes.byref(value), *args)
        if status:
            raise OSError(f"{function.__name__} gave CUDA error {status}")
        return value.value

    version = ask(cuda.cuDriverGetVersion)
    yield {"cuda": [version // 1000, version % 1000 // 10]}
    status = cuda.cuInit(0)
    yield {"status": status}
    devices = []
    for index in range(0 if status else ask(cuda.cuDeviceGetCount)):
        device, name = ask(cuda.cuDeviceGet, index), ctypes.create_string_buffer(256)
        cuda.cuDeviceGetName(name, len(name), device)
        major, minor = (ask(cuda.cuDeviceGetAttribute, attribute, device) for attribute in (75, 76))
        devices.append([name.value.decode(errors="replace"), major * 10 + minor])
    yield {"devices": devices}


_TRIALS: dict[str, Callable[[], Iterator[Facts]]] = {
    "torch": _torch,
    "kernel": _kernel,
    "triton": _triton,
    "build": _build,
    "cuda": _cuda,
}
