"""Small kernels that no cache has yet, and what their compiles show."""

import os
import time

import triton
import triton.language as tl
from triton.runtime.jit import MockTensor

from knobs.backends.bridge.triton.autotune.precompile import compile_ahead

OUT = MockTensor(tl.float32)


def fresh(**settings):
    salt = tl.constexpr(int.from_bytes(os.urandom(3), "big"))

    @triton.jit(**settings)
    def fill(out, BLOCK: tl.constexpr):
        tl.static_assert(BLOCK < 1024, "too wide")
        tl.store(out + tl.arange(0, BLOCK), salt)

    return fill


def tuned(kernel, blocks=(8, 16, 32), **more):
    return triton.autotune([triton.Config({"BLOCK": block}, **more) for block in blocks], [], do_bench=print)(kernel)


def ahead(tuner, *args, **kwargs):
    return compile_ahead(tuner, tuner.configs, args or (OUT,), {"grid": (1,), "warmup": False, **kwargs})


def load(tuner, config, *args):
    """A launch, up to where it needs a device."""
    return tuner.fn.run(*args or (OUT,), grid=(1,), warmup=True, **config.all_kwargs())


def arrivals(compiles):
    while (config := compiles.next(120)) is not None:  # A `Config` cannot be compared with None.
        yield config


def finish(tuner, *args):
    with ahead(tuner, *args) as compiles:
        return {config.kwargs["BLOCK"]: load(tuner, config, *args) for config in arrivals(compiles)}


def stayed(caplog):
    """Why compiles did not go to a worker."""
    return [line for line in caplog.messages if "not in a worker" in line or "one by one" in line]


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_alive(pid):
    try:
        with open(f"/proc/{pid}/stat") as file:
            return file.read().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False
