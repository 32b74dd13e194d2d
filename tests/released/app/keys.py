"""Prints, for a table of settings, the start of each key that any version of knobs makes of them. Nothing is compiled.

Usage: keys.py [--inductor]
"""

import contextlib
import json
import os
import sys
from pathlib import Path

import kernels
import machine
import triton

import knobs
from knobs.backends import autotune


class Asked(Exception):
    pass


class KeyCatcher(triton.runtime.cache.FileCacheManager):
    def __init__(self, key, override=False, dump=False):
        raise Asked(key)


class app_knobs(knobs.base_knobs, in_key=True):
    unroll = knobs.env_int("APP_UNROLL", 1)
    passes = knobs.env_list("APP_PASSES")
    budget = knobs.env_opt_size("APP_BUDGET")


knobs.register("app", app_knobs())


def assigned(name, value):
    return knobs.scope({name: value})


@contextlib.contextmanager
def variable(name, text):
    with knobs.scope():
        os.environ[name] = text
        yield
        del os.environ[name]


@contextlib.contextmanager
def file(text):
    with knobs.scope():
        knobs.load(written("knobs.toml", text))
        yield


def written(name, text):
    path = Path(name).absolute()
    path.write_text(text)
    path.chmod(0o755)
    return path


os.environ.pop("TRITON_HIP_LLD_PATH", None)  # The tests set it for Triton 3.4, and nothing is linked here.
os.environ["REAL_PTXAS"] = knobs.nvidia.ptxas.path
EVERY_BACKEND = {
    "defaults": knobs.scope(),
    "a default, spelt out": variable("TRITON_DEBUG", "0"),
    "not in the key": assigned("autotuning.print", True),
    "scope": assigned("runtime.debug", True),
    "local": knobs.local({"runtime.debug": True}),
    "variable": variable("TRITON_DEBUG", "yes"),
    "file": file("[runtime]\ndebug = true"),
    "off": assigned("language.default_fp_fusion", False),
    "choice": assigned("language.fp32_default", "ieee"),
    "text": assigned("compilation.use_ir_loc", "ttir"),
    "read by C++": variable("TRITON_DISABLE_LINE_INFO", "yes"),
    "boolean or text": assigned("compilation.disable_llvm_opt", "disable-lsr"),
    "own knobs": knobs.scope({"app.unroll": 4, "app.passes": ["a", "b"], "app.budget": "1kB"}),
}
NVIDIA = {
    "nvidia": assigned("nvidia.disable_mma_v3", True),
    "a file's content": assigned("nvidia.libdevice_path", written("libdevice.bc", "not bitcode")),
    "a tool's content": assigned("nvidia.ptxas", written("ptxas", '#!/bin/sh\nexec "$REAL_PTXAS" "$@"\n')),
}
# These have no business in the results of tuning on sm80, so what they do to those is left open.
IDLE_ON_SM80 = {
    "amd": assigned("amd.use_buffer_ops", False),
    "cpu": assigned("cpu.fast_math", True),
    "forced": assigned("compilation.always_compile", True),
    "prints": assigned("compilation.mlir_enable_timing", True),
    "dumps": assigned("compilation.dump_ir", True),
}


def kernel_key(target):
    try:
        triton.compile(machine.source(kernels.fill), target)
    except Asked as asked:
        return asked.args[0]


def keys(name):
    if "--inductor" in sys.argv:
        from torch._inductor.codegen.triton import TritonKernel

        return TritonKernel.inductor_meta_common().get("triton_knobs")
    found = {"fingerprint": knobs.fingerprint(), "sm80": kernel_key(machine.SM80)}
    if tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 9):  # Before, AMD's keys hold Triton's folder.
        found["gfx942"] = kernel_key(machine.GFX942)
    if name not in IDLE_ON_SM80:
        found["tuning"] = Path(autotune.path()).parent.name
    return " ".join(f"{kind}={key[:10]}" for kind, key in found.items())


machine.fix_tritons_digest()
machine.use_idle_gpu()
knobs.install()
knobs.cache.manager_class = KeyCatcher
table = {}
for name, setting in (EVERY_BACKEND if "--inductor" in sys.argv else EVERY_BACKEND | NVIDIA | IDLE_ON_SM80).items():
    with setting:
        table[name] = keys(name)
print(json.dumps(table))
