import pytest

from tests.support import run_python

PROGRAM = """
    import sys, torch, knobs
    from torch._dynamo.utils import counters
    from torch._inductor.async_compile import AsyncCompile

    def run(size=64):
        torch._dynamo.reset()
        counters.clear()
        x = torch.arange(float(size), device=DEVICE)
        assert torch.equal(torch.compile(lambda x: x * 3 + 1)(x), x * 3 + 1)
        return "hit" if counters["inductor"]["fxgraph_cache_hit"] else "miss"
"""


def test_inductors_caches_do_not_hide_a_changed_knob(tmp_path):
    steps = """
    DEVICE, levels = "cpu", []
    knobs.runtime.backend = "cpu"
    knobs.compilation.listener = lambda *, metadata, **_: levels.append(metadata["opt_level"])
    torch._inductor.config.cpu_backend = "triton"
    first = run()
    with knobs.cpu.scope(opt_level=1):
        scoped = run()
    print(first, scoped, run(), *levels[:2])
    """
    assert run_python(PROGRAM + steps, env={"TORCHINDUCTOR_CACHE_DIR": tmp_path}).stdout == "miss miss hit 2 1\n"


def test_a_worker_drops_what_it_inherited_and_has_ended_since():
    done = run_python("""
        import knobs
        from knobs.backends.bridge.torch import workers
        from knobs.core import transfer

        knobs.redis.port = 1
        texts = transfer.variables()
        knobs.load(profile="debug")
        knobs.redis.port = 2
        with knobs.redis.local(host="far"):
            job = lambda: print(knobs.runtime.debug, knobs.redis.port, knobs.redis.host)
            workers.run_as_parent_would(0, texts, False, job)
    """)
    assert done.stdout == "False 1 localhost\n"


@pytest.mark.gpu
def test_workers_that_are_already_running_obey_a_scope_and_a_local(tmp_path):
    steps = """
    import json, pathlib
    DEVICE = "cuda"

    def marks():
        found = [json.loads(path.read_text()) for path in pathlib.Path(knobs.cache.dir).glob("*/triton_*.json")]
        return sorted({name for each in found for name in each if name.isupper() and "PATH" not in name})

    if __name__ == "__main__":
        AsyncCompile.warm_pool()
        AsyncCompile.wait_pool_ready()
        knobs.install()
        here = []
        knobs.compilation.listener = lambda *, cache_hit, **_: cache_hit or here.append(1)
        print(run(), marks())
        with knobs.compilation.scope(disable_line_info=True):
            print(run(), marks())
        with knobs.nvidia.local(disable_ptxas_opt=True):
            print(run(), marks())
        print(run(), here)
    """
    env = {"TORCHINDUCTOR_CACHE_DIR": tmp_path, "TORCHINDUCTOR_COMPILE_THREADS": 2, "TRITON_CACHE_DIR": tmp_path / "t"}
    assert run_python(PROGRAM + steps, env=env).stdout.splitlines() == [
        "miss []",
        "miss ['TRITON_DISABLE_LINE_INFO']",
        "miss ['DISABLE_PTXAS_OPT', 'TRITON_DISABLE_LINE_INFO']",
        "hit []",
    ]
