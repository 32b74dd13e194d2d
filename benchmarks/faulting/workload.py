"""Tiny kernels in a file that gets edited, knobs that get flipped, and the right binaries for each combination."""

import hashlib
import itertools
import linecache
import os

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import MockTensor

TARGET = GPUTarget("cuda", 80, 32)
SOURCE = """
import enum
import triton
import triton.language as tl

SHIFT = tl.constexpr({shift})

@triton.jit
def scaled(x):
    return x * {scale}

@triton.jit
def step(out):
    tl.store(out + {offset}, scaled(tl.load(out)) + SHIFT)

Mask = enum.Enum("Mask", "NONE CAUSAL")
CAUSAL = tl.constexpr(Mask.CAUSAL)

CANDIDATES = [triton.Config(dict(), num_warps=n) for n in (1, 2, 4)]

@triton.autotune(CANDIDATES, [], do_bench=lambda run, **_: run() or [1.0] * 3)
@triton.jit
def tuned(out, MODE: tl.constexpr):
    tl.store(out + {offset}, scaled(tl.load(out)) + (SHIFT if MODE == CAUSAL else 0.0))
"""
# The first text, then an edit of a global, of a helper and of the kernel. A cubin holds its source's size and time, so
# all have the same.
TEXTS = [
    SOURCE.format(shift=shift, scale=scale, offset=offset)
    for shift, scale, offset in [(1.5, 3.0, 1), (2.5, 3.0, 1), (1.5, 5.0, 1), (1.5, 3.0, 2)]
]
# One that Triton reads before it makes the key, one that its C++ reads, and one that it reads in the last stage.
KNOBS = [("language", "default_fp_fusion"), ("compilation", "disable_line_info"), ("nvidia", "disable_ptxas_opt")]


class IdleGPU:
    """Launches nothing, and notes each binary that is loaded."""

    def __init__(self):
        self.utils, self.loaded = self, []

    def load_binary(self, name, binary, *_):
        self.loaded.append(hashlib.sha256(binary).hexdigest())
        return 1, 1, 1, 0, 1024

    get_device_properties = staticmethod(lambda _: {"max_shared_mem": 1 << 16, "multiprocessor_count": 1})
    get_current_device = get_current_stream = set_current_device = unload_module = staticmethod(lambda *_: 0)
    get_current_target = staticmethod(lambda: TARGET)
    launcher_cls = staticmethod(lambda *_: lambda *_: None)


class Workload:
    def __init__(self, folder):
        self.gpu = IdleGPU()
        triton.runtime.driver.set_active(self.gpu)
        self.path = folder / "edited.py"
        self.switches = [False] * len(KNOBS)
        self.edit(0)
        for number in range(len(KNOBS)):
            self.switch(number, False)

    def edit(self, version):
        """Save another version of the file, and import it again. Other processes keep the one that they have."""
        draft = self.path.with_suffix(f".{os.getpid()}")
        draft.write_text(TEXTS[version])
        os.utime(draft, (1e9, 1e9))
        draft.replace(self.path)
        self.load(TEXTS[version])

    def load(self, text):
        name, module = str(self.path), {"__name__": "edited"}
        linecache.cache[name] = (len(text), None, text.splitlines(keepends=True), name)
        exec(compile(text, name, "exec"), module)
        self.version, self.module = TEXTS.index(text), module

    def switch(self, number, on):
        namespace, name = KNOBS[number]
        setattr(getattr(triton.knobs, namespace), name, on)
        self.switches[number] = on

    @property
    def variant(self):
        return (self.version, *self.switches)

    def binaries(self, tuned):
        """The digests of what Triton gives for the present text and knobs: one kernel, or each candidate of another."""
        if not tuned:
            kernel = triton.compile(ASTSource(self.module["step"], {"out": "*fp32"}), TARGET)
            return [hashlib.sha256(kernel.kernel).hexdigest()]
        self.load(TEXTS[self.version])  # so that nothing is in memory
        self.gpu.loaded.clear()
        self.module["tuned"][(1,)](MockTensor(tl.float32), self.module["Mask"].CAUSAL)
        return list(self.gpu.loaded)

    def clean_binaries(self, folder):
        """Each variant, compiled into an empty cache of its own. Call it before knobs is imported."""
        binaries = {}
        for version, *switches in itertools.product(range(len(TEXTS)), *[(False, True)] * len(KNOBS)):
            self.edit(version)
            for number, on in enumerate(switches):
                self.switch(number, on)
            triton.knobs.cache.dir = str(folder / str(len(binaries)))
            binaries[self.variant] = self.binaries(tuned=False) + self.binaries(tuned=True)
        digests = [digest for found in binaries.values() for digest in found]
        assert len(set(digests)) == len(digests), "one variant could pass for another"
        return binaries
