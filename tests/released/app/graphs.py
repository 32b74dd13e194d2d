"""A user's `torch.compile` program, on the CPU backend. It prints what torch had to do, and what it got, as JSON."""

import json

import machine
import torch
from torch._dynamo.utils import counters
from torch._inductor import codecache, config
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

import knobs

benchmarks = []


def cube(x):
    return x * x * x + 1


def counting(bench):
    return lambda *args, **kwargs: benchmarks.append(args) or bench(*args, **kwargs)


machine.fix_tritons_digest()
codecache.torch_key.set(b"torch on any machine")
CachingAutotuner.bench = counting(CachingAutotuner.bench)
config.cpu_backend, config.compile_threads = "triton", 1
config.cpp.threads = 1  # or else the number of cores is in each key
torch._functorch.config.error_on_custom_op_aliasing = False  # or else it is in a key whether the variable CI is set
knobs.install()
knobs.runtime.backend = "cpu"

x = torch.arange(2048.0).requires_grad_()
y = torch.compile(cube, dynamic=False)(x)
y.backward(torch.ones_like(x))
report = {
    "results": [y[3].item(), x.grad[3].item()],
    "graphs compiled": counters["inductor"]["fxgraph_cache_miss"],
    "traced": counters["aot_autograd"]["autograd_cache_miss"],
    "benchmarks": len(benchmarks),
}
print(json.dumps(report))
