"""A tiny kernel in a file that gets edited, knobs that get flipped, and the right binary for each combination."""

import hashlib
import itertools
import linecache
import os

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

SOURCE = """
import triton
import triton.language as tl

SHIFT = tl.constexpr({shift})

@triton.jit
def scaled(x):
    return x * {scale}

@triton.jit
def step(out):
    tl.store(out + {offset}, scaled(tl.load(out)) + SHIFT)
"""
# The first text, then an edit of a global, of a helper and of the kernel. A cubin holds its source's size and time, so
# all have the same.
TEXTS = [
    SOURCE.format(shift=shift, scale=scale, offset=offset)
    for shift, scale, offset in [(1.5, 3.0, 1), (2.5, 3.0, 1), (1.5, 5.0, 1), (1.5, 3.0, 2)]
]
# One that Triton reads before it makes the key, one that its C++ reads, and one that it reads in the last stage.
KNOBS = [("language", "default_fp_fusion"), ("compilation", "disable_line_info"), ("nvidia", "disable_ptxas_opt")]


class Workload:
    def __init__(self, folder):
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
        self.version, self.kernel = TEXTS.index(text), module["step"]

    def switch(self, number, on):
        namespace, name = KNOBS[number]
        setattr(getattr(triton.knobs, namespace), name, on)
        self.switches[number] = on

    @property
    def variant(self):
        return (self.version, *self.switches)

    def binary(self):
        """The digest of what Triton gives for the present text and knobs, from the cache or not."""
        kernel = triton.compile(ASTSource(self.kernel, {"out": "*fp32"}), GPUTarget("cuda", 80, 32))
        return hashlib.sha256(kernel.kernel).hexdigest()

    def clean_binaries(self, folder):
        """Each variant, compiled into an empty cache of its own. Call it before knobs is imported."""
        binaries = {}
        for version, *switches in itertools.product(range(len(TEXTS)), *[(False, True)] * len(KNOBS)):
            self.edit(version)
            for number, on in enumerate(switches):
                self.switch(number, on)
            triton.knobs.cache.dir = str(folder / str(len(binaries)))
            binaries[self.variant] = self.binary()
        assert len(set(binaries.values())) == len(binaries), "one variant could pass for another"
        return binaries
