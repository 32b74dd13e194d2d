"""Runs a seeded sample of liger-kernel's and fla's operators on a GPU that launches nothing, and prints their binaries.

Usage: libraries.py SEED. It needs no knobs.
"""

import gc
import hashlib
import json
import random
import sys

import torch
import triton
from fla.ops.gla import chunk_gla, fused_recurrent_gla
from liger_kernel.ops.cross_entropy import LigerCrossEntropyFunction
from liger_kernel.ops.geglu import LigerGELUMulFunction
from liger_kernel.ops.rms_norm import LigerRMSNormFunction
from liger_kernel.ops.swiglu import LigerSiLUMulFunction

from tests import idle_gpu

chance = random.Random(int(sys.argv[1]))
idle_gpu.activate()
for tuner in sorted(
    (each for each in gc.get_objects() if isinstance(each, triton.runtime.Autotuner)),
    key=lambda each: each.base_fn.__name__,
):
    tuner.configs = random.Random(f"{sys.argv[1]} {tuner.base_fn.__name__}").sample(
        tuner.configs, min(3, len(tuner.configs))
    )
    tuner.do_bench = lambda launch, **_: launch() or [1.0] * 3
    tuner.cache_results = False


def rows(*shape):
    return torch.zeros(*shape, dtype=torch.bfloat16)


width = chance.choice([64, 96, 256])
LigerRMSNormFunction.apply(rows(4, width), rows(width), 1e-6)
LigerSiLUMulFunction.apply(rows(4, width), rows(4, width))
LigerGELUMulFunction.apply(rows(4, width), rows(4, width))
LigerCrossEntropyFunction.apply(rows(4, width), torch.zeros(4, dtype=torch.long), None)
for operator in (chunk_gla, fused_recurrent_gla):
    operator(*(rows(1, 64, 1, 32) for _ in range(4)))

compiled = [each for each in gc.get_objects() if type(each) is triton.compiler.CompiledKernel]
print(json.dumps(sorted({f"{each.name} {hashlib.sha256(each.kernel).hexdigest()[:12]}" for each in compiled})))
