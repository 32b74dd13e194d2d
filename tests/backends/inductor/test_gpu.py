import json

import pytest

from tests.support import run_python

PROGRAM = """
    import contextlib, json, os, pathlib
    import knobs, torch
    from torch._dynamo.utils import counters
    from torch._inductor import config
    from torch._inductor.async_compile import AsyncCompile
    from torch._inductor.utils import clear_caches

    def step(function=lambda x: x.softmax(-1) * 3, **options):
        torch._dynamo.reset()
        clear_caches()
        counters.clear()
        x = torch.ones(64, 64, device="cuda")
        torch.testing.assert_close(torch.compile(function, options=options)(x), function(x))
        return [counters["inductor"][f"triton_bundler_{name}"] > 0 for name in ("save_kernel", "load_static_autotuner")]

    def twice(name):
        '''Compiled and bundled; then loaded from the graph, with an empty Inductor folder and no compile.'''
        with torch.compiler.config.patch(cache_key_tag=name):
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.abspath(f"{name}-1")
            bundled, _ = step()
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.abspath(f"{name}-2")
            with knobs.cache.scope(on_miss="error"):
                found[name] = [bundled, step()[1]]

    if __name__ == "__main__":
        knobs.install()
        found, config.strict_static_cuda_launcher = {}, True
        AsyncCompile.warm_pool()
        AsyncCompile.wait_pool_ready()
        SCENES
        print(json.dumps(found))
"""


def run(scenes):
    program = PROGRAM.replace("SCENES", scenes.strip())
    return json.loads(run_python(program, env={"TORCHINDUCTOR_COMPILE_THREADS": 2}).stdout.splitlines()[-1])


@pytest.mark.gpu
def test_the_static_launcher_and_the_bundler_work_wherever_the_workers_kernels_lie():
    found = run("""
        twice("default")
        with knobs.cache.scope(layers=[knobs.cache.dir], dir="empty"):
            twice("layer")
        with knobs.cache.scope(per_process=True):
            twice("per_process")
        with knobs.cache.scope(dir="assigned"):
            os.environ["TRITON_CACHE_DIR"] = os.path.abspath("framework")
            twice("overwritten")
            with knobs.cache.local(dir="mine"):
                twice("local")
        assert not os.path.exists("framework") and list(pathlib.Path("mine").glob("*/*.cubin"))
    """)
    assert found == {name: [True, True] for name in ("default", "layer", "per_process", "overwritten", "local")}


@pytest.mark.gpu
def test_max_autotune_obeys_a_local_in_its_subprocess_and_is_not_repeated():
    found = run("""
        options = {"max_autotune": True, "autotune_in_subproc": True, "test_configs.max_mm_configs": 2}
        with knobs.compilation.local(disable_line_info=True):
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.abspath("first")
            step(lambda x: x @ x, **options)
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.abspath("second")
            with knobs.autotuning.scope(on_miss="error"):
                step(lambda x: x @ x, fx_graph_cache=False, **options)
        kernels = [json.loads(path.read_text()) for path in pathlib.Path(knobs.cache.dir).glob("*/triton_*.json")]
        found = ["TRITON_DISABLE_LINE_INFO" in kernel for kernel in kernels]
    """)
    assert len(found) >= 2 and all(found)
