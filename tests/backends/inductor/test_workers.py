"""An sm80 kernel's way through Inductor's real worker, tuner, bundler and static launcher. The driver is played."""

import json

from tests.support import run_python

KERNEL = """
import triton
import triton.language as tl
from torch._inductor.runtime import triton_helpers, triton_heuristics
from torch._inductor.runtime.hints import DeviceProperties

triton_helpers.set_driver_to_gpu = lambda: None
device = DeviceProperties("cuda", 0, 108, 80, 8, 65536, 2048, warp_size=32)

@triton_heuristics.pointwise(
    size_hints={"x": 2048},
    filename=__file__,
    triton_meta={
        "signature": {"out_ptr0": "*fp32", "xnumel": "i32", "XBLOCK": "constexpr"},
        "device": device,
        "constants": {},
        "configs": [{}],
    },
    inductor_meta={"grid_type": "Grid1D", "kernel_name": "triton_", "backend_hash": "any"},
)
@triton.jit
def triton_(out_ptr0, xnumel, XBLOCK: tl.constexpr):
    tl.store(out_ptr0 + tl.program_id(0) * XBLOCK + tl.arange(0, XBLOCK), 1.0)
"""

PROGRAM = """
    import json, os, pathlib, pickle, shutil, types
    from unittest import mock
    import knobs, torch
    from torch._dynamo.utils import get_metrics_context
    from torch._inductor import config
    from torch._inductor.async_compile import AsyncCompile
    from torch._inductor.runtime import triton_heuristics as heuristics
    from torch._inductor.triton_bundler import TritonBundler
    from torch._inductor.utils import clear_caches

    def step():
        with get_metrics_context():
            kernel = AsyncCompile().triton("triton_", os.environ["KERNEL"]).result()
        if len(kernel.launchers) > 1:
            kernel.autotune_to_one_config()
        return str(kernel.launchers[0].config)

    if __name__ == "__main__":
        loaded, benchmarks = [], []
        module = [None] * hasattr(heuristics.StaticallyLaunchedCudaKernel, "close")
        load = lambda path, *_: loaded.append(pathlib.Path(path).read_bytes()[:4].hex()) or (*module, 1, 0, 0)
        driver = types.SimpleNamespace(_load_kernel=load)
        heuristics.StaticallyLaunchedCudaKernel.C_impl = torch._C._StaticCudaLauncher = driver
        heuristics.CachingAutotuner.get_device_interface = lambda _: mock.Mock()
        heuristics.CachingAutotuner.bench = lambda *_, **__: benchmarks.append(1) or 1 / len(benchmarks)
        config.use_static_cuda_launcher = config.strict_static_cuda_launcher = True

        knobs.install()
        AsyncCompile.warm_pool()
        AsyncCompile.process_pool().submit(int).result()
        AsyncCompile.use_process_pool = classmethod(lambda _: True)
        here = []
        knobs.compilation.listener = lambda **_: here.append(1)
        os.mkdir("bucket")
        knobs.cache.remote = pathlib.Path("bucket").absolute().as_uri()
        knobs.cache.signing_key = "set after the workers began"

        os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.abspath("first/torch")
        with knobs.cache.scope(dir="first/cache", per_process=True):
            TritonBundler.begin_compile()
            first = step()
            bundle = pickle.dumps(TritonBundler.collect()[0])
        knobs.backends.cache.remote.uploads.finish()
        shutil.rmtree("first")

        clear_caches()
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.abspath("second/torch")
        knobs.cache.dir, knobs.cache.on_miss, knobs.autotuning.on_miss = "second/cache", "error", "error"
        AsyncCompile.process_pool().submit = None
        names = TritonBundler.read_and_emit(pickle.loads(bundle)).cached_kernel_names
        print(json.dumps([first == step(), sorted(set(names)), loaded, len(benchmarks), here]))
"""


def test_a_workers_kernel_is_bundled_and_then_loaded_elsewhere_with_no_compile_or_benchmark():
    done = run_python(PROGRAM, env={"KERNEL": KERNEL, "TORCHINDUCTOR_COMPILE_THREADS": 2})
    elf = b"\x7fELF".hex()
    assert json.loads(done.stdout.splitlines()[-1]) == [True, ["triton_"], [elf] * 3, 2, []]
