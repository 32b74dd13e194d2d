"""torch's `precompile.capture()` and `load()`, with real sm80 kernels, and with or without knobs at each end."""

import json

import pytest

from tests.support import executable, run_python

pytestmark = pytest.mark.torch216

PROGRAM = """
    import json, os, sys, warnings
    sys.path.append(os.getcwd())
    step, use = os.environ["STEP"].split()
    if use != "stock":
        import knobs
        warnings.simplefilter("error", knobs.KnobWarning)
        knobs.install() if use == "installed" else setattr(knobs.autotuning, "print", False)
    import torch, triton, triton.language as tl
    from triton.backends import backends
    from triton.runtime.build import compile_module_from_src
    from tests import idle_gpu
    from model import add

    idle_gpu.activate()
    backends["nvidia"].driver.is_active = staticmethod(lambda: True)
    compiles, benchmarks = [], []
    triton.knobs.compilation.listener = lambda cache_hit, **_: cache_hit or compiles.append(1)

    def second_is_faster(launch, quantiles):
        launch()
        benchmarks.append(1)
        return [1 / idle_gpu.IdleGPU.launched.num_warps] * 3

    @triton.autotune([triton.Config({}, num_warps=n) for n in (1, 2)], key=["n"], do_bench=second_is_faster)
    @triton.jit
    def fill(out, n):
        tl.store(out + tl.arange(0, 64), n)

    def work():
        source = '''#include <Python.h>
            static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "utils"};
            PyMODINIT_FUNC PyInit_utils(void) { return PyModule_Create(&definition); }'''
        compile_module_from_src(source, "utils")
        fill[(1,)](idle_gpu.Pointer(), 7)

    paths = {"artifact_path": os.environ["ARTIFACT"] + ".py", "cache_path": os.environ["ARTIFACT"]}
    before = triton.knobs.cache.dir
    if step == "capture":
        work()
        if use == "installed":  # Hits in a layer, and picks in memory, must not keep anything out.
            knobs.cache.layers, knobs.cache.dir = [before], (before := before + "-second")
        with torch.compiler.precompile.capture(add, **paths, backend="eager") as captured:
            work()
            captured(torch.ones(4))
    else:
        os.environ["PATH"] = os.getcwd() + os.pathsep + os.environ["PATH"]  # with a C compiler that fails
        for _ in range(2):
            assert torch.compiler.precompile.load(**paths)(torch.ones(4)).sum() == 8
        work()
    kept = triton.knobs.cache.dir == before
    print(json.dumps([len(compiles), len(benchmarks), idle_gpu.IdleGPU.launched.num_warps, kept]))
"""


@pytest.mark.parametrize(
    ("capturing", "loading"),
    [("installed", "installed"), ("installed", "stock"), ("stock", "installed"), ("attached", "attached")],
)
def test_the_loading_process_compiles_builds_and_tunes_nothing(tmp_path, capturing, loading):
    def run(step, use):
        (home := tmp_path / step).mkdir()
        env = {"STEP": f"{step} {use}", "ARTIFACT": tmp_path / "artifact", "TRITON_HOME": home, "CC": None}
        return json.loads(
            run_python(PROGRAM, env=env | {"TORCHINDUCTOR_CACHE_DIR": home / "torch"}, cwd=tmp_path).stdout
        )

    (tmp_path / "model.py").write_text("def add(x):\n    return x + 1\n")
    executable(tmp_path / "gcc", "exit 1")
    assert run("capture", capturing)[2:] == [2, True]
    assert run("load", loading) == [0, 0, 2, loading == "installed"]
