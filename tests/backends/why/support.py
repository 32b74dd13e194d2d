"""A kernel whose every ingredient can be changed, and ways to compile it without a GPU."""

import importlib.util
import linecache

import triton

from knobs.backends.why import history
from knobs.backends.workers.absent_device import AbsentDevice

SOURCE = """\
import triton
import triton.language as tl

OFFSET = tl.constexpr(1)


@triton.jit
def _deep(value):
    return value + 3


@triton.jit
def _gelu(value):
    return _deep(value) * 2


@triton.jit
def other(value):
    return value


@triton.jit
def step(x, n, extra, BLOCK: tl.constexpr, THEN: tl.constexpr):
    index = tl.arange(0, BLOCK)
    value = _gelu(tl.load(x + index, index < n)) + OFFSET
    if THEN is not None:
        value = THEN(value)
    tl.store(x + index, value, index < n)
"""


class Tensor:
    def __init__(self, dtype="float32", address=256, size=1024):
        self.dtype, self.data_ptr, self.ptr_range = dtype, lambda: address, lambda: size


def load(folder, source=SOURCE, name="model"):
    """A fresh copy of the module, as a new process would have."""
    path = folder / f"{name}.py"
    path.write_text(source)
    linecache.clearcache()
    module = importlib.util.module_from_spec(importlib.util.spec_from_file_location(name, path))
    exec(compile(source, str(path), "exec"), vars(module))
    return module


def launch(folder, source=SOURCE, target="sm80", name="model", **changes):
    """Needs the `absent_gpu` fixture, which puts the driver back."""
    triton.runtime.driver.set_active(AbsentDevice(target))
    module = load(folder, source, name)
    arguments = {"x": Tensor(), "n": 64, "extra": None, "BLOCK": 64, "THEN": None} | changes
    if arguments["THEN"]:
        arguments["THEN"] = getattr(module, arguments["THEN"])
    return module.step.warmup(**arguments, grid=(1,))


def latest():
    return next(history.events())


def reasons():
    return [change.text for change in latest().changes]
