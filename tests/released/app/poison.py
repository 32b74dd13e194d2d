"""A program that knobs 0.2 gives wrong binaries. It prints, each kernel's binaries, and which it compiled.

Usage: poison.py [--spoil]. With --spoil it also leaves the entries that another program's patch and override would.
"""

import enum
import hashlib
import json
import sys
from pathlib import Path

import machine
import triton
import triton.language as tl

import knobs


class Mask(enum.Enum):
    NONE = 0
    CAUSAL = 1


CAUSAL, SIZES = tl.constexpr(Mask.CAUSAL), {"rows": 7.0}


@triton.constexpr_function
def rows():
    return SIZES["rows"]


@triton.autotune(
    [triton.Config({"BLOCK": 16 << n}) for n in range(3)], [], do_bench=lambda run, **_: run() or [1.0] * 3
)
@triton.jit
def tuned_with_an_enum(out, MODE: tl.constexpr, BLOCK: tl.constexpr):
    tl.store(out + tl.arange(0, BLOCK), 7.0 if MODE == CAUSAL else 1.5)


@triton.jit
def plain_with_an_enum(out, MODE: tl.constexpr):
    tl.store(out, 7.0 if MODE == CAUSAL else 1.5)


@triton.jit
def with_a_function(out):
    tl.store(out, rows())


@triton.jit
def plain(out):
    tl.store(out, 7.0)


@triton.jit
def patched(out):
    tl.store(out, tl.maximum(tl.load(out), 7.0))


@triton.jit
def overridden(out):
    tl.store(out + 1, 7.0)


def spoil():
    with knobs.cache.scope(dir="dumped", dump_dir="edit"), knobs.compilation.scope(dump_ir=True):
        made = overridden[(1,)](out)
    edited = Path("edited.ttir")
    edited.write_text(made.asm["ttir"].replace("7.0", "1.5"))
    binary = triton.compile(str(edited)).kernel
    knobs.uninstall()
    Path(overridden[(1,)](out).metadata_group["overridden.cubin"]).write_bytes(binary)
    overridden.device_caches.clear()
    knobs.install()
    tl.maximum = tl.minimum


machine.fix_tritons_digest()
machine.use_idle_gpu()
knobs.install()
knobs.compilation.jobs, knobs.compilation.disable_line_info = 2, True
out, compiled = machine.Buffer("f", [0] * 64), set()
knobs.compilation.listener = lambda *, src, cache_hit, **_: cache_hit or compiled.add(src.name)
tuned_with_an_enum[(1,)](out, Mask.CAUSAL)
kernels = [*tuned_with_an_enum.fn.device_caches[0][0].values(), plain_with_an_enum[(1,)](out, Mask.CAUSAL)]
kernels += [with_a_function[(1,)](out), plain[(1,)](out)]
if "--spoil" in sys.argv:
    spoil()
kernels += [patched[(1,)](out), overridden[(1,)](out)]
binaries = {}
for kernel in kernels:
    binaries.setdefault(kernel.name, set()).add(hashlib.sha256(kernel.kernel).hexdigest())
print(json.dumps({"binaries": {name: sorted(found) for name, found in binaries.items()}, "compiled": sorted(compiled)}))
