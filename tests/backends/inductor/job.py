"""A `torch.compile` job, for `knobs run`. Usage: job.py DEVICE first|second

Compiles are slow, so one process plays many machines. It prints what happened in each scene, as JSON.
"""

import contextlib
import json
import os
import pathlib
import sys
import tempfile
import warnings
from collections import Counter
from unittest import mock

import torch
from torch._dynamo.utils import counters
from torch._inductor.codecache import FxGraphCache
from torch._inductor.runtime.triton_heuristics import CachingAutotuner, StaticTritonCompileResult
from torch._inductor.utils import clear_caches, fresh_cache

import knobs
from knobs.backends.cache.local import cache_folders
from knobs.backends.cache.local import counters as our_counters
from knobs.backends.why import history

DEVICE = sys.argv[1]
ON_IN_CI = "error_on_custom_op_aliasing"
report, calls = {}, Counter()


def count_calls(owner, name):
    stock = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: calls.update([name]) or stock(*args, **kwargs))


def cube(x):
    return x * x * x + 1


def train():
    x = torch.arange(2048.0, device=DEVICE).div(64).requires_grad_()
    torch.compile(cube, dynamic=False)(x).backward(torch.ones_like(x))
    torch.testing.assert_close(x.grad, 3 * x.detach() ** 2)


def infer(size=16):
    x = torch.arange(float(size), device=DEVICE)
    torch.testing.assert_close(torch.compile(cube, dynamic=False)(x), cube(x))


@contextlib.contextmanager
def scene(name, inductors_folder=None, **settings):
    """A new process, as far as torch can tell, and by default with empty folders."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.abspath(inductors_folder or tempfile.mkdtemp(dir="."))
    torch._dynamo.reset()
    for forget in (clear_caches, counters.clear, calls.clear):
        forget()
    with knobs.cache.scope(**settings), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        our_counters.reset(cache_folders.own_store())
        error, earlier = None, len(list(history.events()))
        try:
            yield
        except Exception as raised:
            if "on_miss is 'error'" not in (error := str(raised)):
                raise
        counts = our_counters.of_folder(cache_folders.own_store())
        report[name] = {
            "graphs compiled": counters["inductor"]["fxgraph_cache_miss"],
            "traced": counters["aot_autograd"]["autograd_cache_miss"],
            "saved": counters["aot_autograd"]["autograd_cache_saved"],
            "benchmarks": calls["bench"],
            "static": calls["make_launcher"],
            "hits": counts.hits,
            "misses": counts.misses,
            "why": [[each.kernel, *(c.text for c in each.changes)] for each in history.events()][::-1][earlier:],
            "warnings": [str(each.message) for each in caught if each.category is knobs.KnobWarning],
            "error": error,
        }


def machine(name, inductors_folder=None, **settings):
    return scene(name, inductors_folder, dir=os.path.abspath(name), **settings)


def first():
    with scene("cold", "inductor"):
        train()
        infer()
    report["variable"] = os.environ.get("TRITON_CACHE_DIR")
    with knobs.cache.scope(remote=None):
        with machine("adopted", "inductor", on_miss="error"):
            train()
        with machine("turned off", "inductor", inductor=False):
            train()
        for path in pathlib.Path("inductor/fxgraph").glob("*/*/*"):
            path.write_bytes(path.read_bytes().replace(b"AsyncCompile", b"AsyncCompilf"))
        with machine("damaged in Inductor's folder", "inductor", on_miss="error"):
            infer()


def second():
    with scene("image"):
        train()
    with scene("other size"):
        infer(17)
    with scene("other knob"), knobs.language.scope(default_fp_fusion=False):
        infer()
    with scene("other autograd option"), torch._functorch.config.patch(max_dist_from_bw=7):
        infer()
    if hasattr(torch._functorch.config, ON_IN_CI):
        with (
            scene("other side of CI", on_miss="warn"),
            torch._functorch.config.patch({ON_IN_CI: not os.environ.get("CI")}),
        ):
            infer()
    with scene("no guards"):
        report["served without guards"] = served_without_guards()
    with machine("damaged", layers=[os.environ["DAMAGED"]]):
        infer()
    with machine("not tuned", layers=[os.environ["UNTUNED"]], on_miss="compile"):
        train()
    with machine("timed", layers=[os.environ["TIMED"]], on_miss="compile"):
        train()
    with mock.patch.dict(os.environ, json.loads(os.environ["REMOTE"])):
        with machine("remote", layers=[]):
            train()
        with machine("other signing key", layers=[], signing_key="another"):
            infer()
        with machine("fresh", on_miss="warn"), knobs.autotuning.scope(on_miss="warn"), fresh_cache():
            infer()
    knobs.autotuning.on_miss = "tune"
    with machine("late backward", on_miss="compile"):
        with knobs.language.scope(default_fp_fusion=False):
            y = torch.compile(cube, dynamic=False)(torch.ones(16, device=DEVICE, requires_grad=True))
        y.sum().backward()


def served_without_guards():
    """Asks for a stored graph as vLLM does, which has torch's guards ignored in one of two ways."""
    key = os.environ["GRAPH"]
    real = torch.fx.experimental.symbolic_shapes.ShapeEnv()
    served = []
    for shapes, skip in ((real, False), (real, True), (object(), False)):
        with (
            mock.patch.object(FxGraphCache, "_get_shape_env", lambda shapes=shapes: shapes),
            torch._inductor.config.patch(unsafe_skip_cache_dynamic_shape_guards=skip),
        ):
            served.append(FxGraphCache.find_guarded_entry(key, True, None, None, [])[0] is not None)
    return served


if __name__ == "__main__":
    count_calls(CachingAutotuner, "bench")
    count_calls(StaticTritonCompileResult, "make_launcher")
    if DEVICE == "cpu":
        knobs.runtime.backend = "cpu"
        torch._inductor.config.cpu_backend = "triton"
    globals()[sys.argv[2]]()
    print(json.dumps(report))
