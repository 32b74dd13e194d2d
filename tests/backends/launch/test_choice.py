"""Generated kernels get generated calls, by both paths. What reaches the driver must be the same.

Triton's binders, keys, backends and Python launchers are real. Only the compile is left out, since thousands of
variants would take minutes: each "binary" is the request for it.
"""

import collections
import enum
import importlib
import random
import runpy
import zlib

import pytest
import torch
import triton
import triton.language as tl
from triton.compiler import CompiledKernel
from triton.runtime.driver import driver
from triton.tools.tensor_descriptor import TensorDescriptor

import knobs
from knobs.backends.cpu.compiler import make_target
from tests import kernels
from tests.backends.launch.support import slow_runs

pytestmark = pytest.mark.contract

KERNELS = 20

Pair = collections.namedtuple("Pair", "left right")
Mode = enum.Enum("Mode", "FAST EXACT")


class Subclass(torch.Tensor):
    pass


BYTES = torch.zeros(256, dtype=torch.int8)
TENSORS = [
    *(BYTES[start : start + 64].view(dtype) for start in (0, 8, 16) for dtype in (torch.float32, torch.float16)),
    BYTES[1:],
    BYTES[:0],
    torch.nn.Parameter(torch.zeros(4)),
    *(torch.empty(size, dtype=torch.int8, device="meta") for size in (2**31 - 1, 2**31)),
]
EDGES = (0, 16, 2**31, -(2**31), 2**32, 2**63, -(2**63), 2**64)
INTEGERS = [edge + step for edge in EDGES for step in (-16, -1, 0, 1, 8)]
SCALARS = [0, 1, 2, 16, True, False, None, 0.0, -0.0, 1.0, 2.5]
TUPLES = [
    *((), (1,), (True,), (2, 16), (16, 2), ((2,), 16), ((2, 16),), Pair(2, 16), torch.Size([2, 16]), (None, 1.0)),
    *((each, 3) for each in TENSORS[::2]),
]
CONSTANTS = [
    *SCALARS,
    *(64, 128, 2**70, 2**71, "a", "b", "1", (1, 2), (1, 2.0), Pair(1, 2), tl.float16, tl.float32, *Mode, torch.int8),
    *(tl.constexpr(1), tl.constexpr(2), tl.constexpr(tl.int8), kernels.add, kernels.softmax),
]
ODD = [TENSORS[0].as_subclass(Subclass), triton.reinterpret(BYTES, tl.uint8), tl.constexpr(4), kernels.add, "a", [1]]
DESCRIPTORS = [
    TensorDescriptor.from_tensor(torch.zeros(shape, dtype=dtype), [block] * len(shape))
    for shape in ((32, 32), (64, 32), (32,))
    for dtype in (torch.float16, torch.float32)
    for block in (16, 32)
]
# An annotation, and the values from which a parameter's are drawn.
PARAMETERS = [
    *[("", TENSORS), ("", INTEGERS), (": tl.constexpr", CONSTANTS)] * 3,
    ("", [*TENSORS, None, 1, 16]),
    ("", SCALARS),
    ("", TUPLES),
    ("", [*ODD, 2]),
    ("", DESCRIPTORS),
    (": tl.const", TENSORS),
    (": tl.pointer_type(tl.float32)", [*TENSORS, None]),
    (": tl.int64", [*INTEGERS, TENSORS[0]]),
    (": tl.uint32", [0, 1, 2, 16]),
    (": tl.float32", SCALARS),
    (": bool", SCALARS),
]
OPTIONS = [{}] * 6 + [{"num_warps": 2}, {"num_warps": 8}, {"num_stages": 2}, {"debug": True}, {"debug": False}]
MISTAKES = [{"unheard_of": 1}, {"p0": 1}, {"grid": (1,)}, {"warmup": True}]
GRIDS = [(3,), (3, 2), [3, 2, 5], (1, 2, 3, 4), lambda named: (len(named), list(named).index("p0") + 1)] * 5 + [(), 3]
KNOBS = [{}] * 4 + [{"runtime.debug": True}, {"amd.use_buffer_ops": False}, {"runtime.launch_exit_hook": repr}]


class Driver:
    """Notes what its C launcher would get."""

    def __init__(self, target, launcher):
        self.target, self.launcher, self.launches = target, launcher, []
        self.device, self.stream, self.made = 0, 0, []

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return self.device

    def get_current_stream(self, device):
        return self.stream

    def note(self, *arguments):
        self.launches.append(arguments)

    def compile(self, source, target, options, **_):
        kernel, launcher = object.__new__(CompiledKernel), self.note
        if self.launcher:
            launcher = object.__new__(self.launcher)
            sizes = dict.fromkeys(("global_scratch_size", "profile_scratch_size", "gsan_enabled"), 0)
            named = "global_scratch_align profile_scratch_align launch_cooperative_grid launch_pdl num_ctas warp_size"
            named = {name: name for name in (*named.split(), "arg_annotations", "kernel_signature")}
            vars(launcher).update(sizes | named, launch=self.note)
        request = repr((self.device, source.signature, source.constants, source.attrs, options))
        vars(kernel).update(module=1, _module_pid=None, function=request, packed_metadata=(4, 1, 0), src=source)
        vars(kernel).update(run=launcher, _run=launcher, name="generated", metadata_group={}, hash="")
        self.made.append(kernel)
        return kernel


def plain(value, addresses):
    """An argument as a launcher understands it. To it, an empty chain of hooks is the same as none."""
    if isinstance(value, torch.Tensor):
        return plain(value.data_ptr(), addresses) if addresses else id(value)
    if isinstance(value, tuple):
        return type(value), [plain(each, addresses) for each in value]
    if hasattr(value, "extras"):  # what a launch hook is told
        return value.get()
    return repr(None if getattr(value, "calls", None) == [] else value)


def generate(rng, name):
    """A kernel's source, and for each parameter its name, values, and whether it has a default."""
    drawn = rng.choices(PARAMETERS, k=rng.randint(1, 6))
    required = rng.randint(len(drawn) // 2, len(drawn))
    parameters = [(f"p{i}", rng.sample(values, 4), i >= required) for i, (_, values) in enumerate(drawn)]
    names = [each[0] for each in parameters]
    texts = [f"p{i}{note}{f' = {rng.choice(SCALARS)}' * (i >= required)}" for i, (note, _) in enumerate(drawn)]
    lines = []
    for layer in rng.sample(["tuner", "heuristics"], rng.choice([0, 0, 1, 2])):
        if layer == "tuner":
            configs = f"[triton.Config({{'TILE': n}}, num_ctas=None) for n in {rng.choice([(8,), (8, 16, 32)])}]"
            keys = rng.sample([*names, "TILE"], 2)
            lines.append(f"@tuned({configs}, {keys})")
            texts.append("TILE: tl.constexpr = 0")
        else:
            lines.append(
                "@triton.heuristics({'SEEN': lambda named: ' '.join(named), 'MORE': lambda named: len(named)})"
            )
            texts += ["SEEN: tl.constexpr = 0", "MORE = 0"]
    loose, unaligned = ([each for each in names if rng.random() < 0.2] for _ in range(2))
    lines.append(f"@triton.jit(do_not_specialize={loose}, do_not_specialize_on_alignment={unaligned})")
    return "\n".join([*lines, f"def {name}({', '.join(texts)}):", "    pass", ""]), parameters


def tuned(configs, keys):
    """Its pick depends on all of the key."""

    def decorate(function):
        def pick(key, *_):
            tuner.cache[key] = configs[zlib.crc32(repr(key).encode()) % len(configs)]

        tuner = triton.autotune(configs, keys)(function)
        tuner.check_disk_cache = pick
        return tuner

    return decorate


def calls_for(rng, parameters, count):
    """Each call differs from the one before in one or two respects, which is where a wrong hit would be."""
    values = {name: pool[0] for name, pool, _ in parameters}
    state = {"options": {}, "device": 0, "knobs": {}}
    for _ in range(count):
        name, pool, _ = rng.choice(parameters)
        values[name] = rng.choice(pool)
        if rng.random() < 0.15:
            what, choices = rng.choice([("options", OPTIONS), ("device", [0, -1]), ("knobs", KNOBS)])
            state[what] = rng.choice(choices)
        positional = rng.randint(0, len(parameters))
        keywords = [name for name, _, default in parameters[positional:] if rng.random() < (0.8 if default else 0.99)]
        kwargs = {name: values[name] for name in rng.sample(keywords, len(keywords))} | state["options"]
        kwargs |= rng.choice(MISTAKES) if rng.random() < 0.03 else {}
        args = list(values.values())[:positional]
        yield state["knobs"], state["device"], rng.randrange(3), rng.choice(GRIDS), args, kwargs, rng.random() < 0.2


def outcomes(kernel, calls, gpu):
    for values, gpu.device, gpu.stream, grid, args, kwargs, by_run in calls:
        gpu.launches.clear()
        try:
            with knobs.scope(values):
                result = (
                    kernel.run(*args, grid=grid, warmup=False, **kwargs) if by_run else kernel[grid](*args, **kwargs)
                )
        except Exception as error:
            yield type(error), str(error)
        else:  # -1 is the device of the tensors, so only there may an address stand for one.
            launches = plain(tuple(gpu.launches), gpu.device == -1)
            yield result.function, launches, str(getattr(kernel, "best_config", None))


@pytest.fixture(params=["nvidia", "amd", "cpu"])
def gpu(request, absent_gpu, monkeypatch):
    backend = request.param
    if backend == "cpu":
        gpu = Driver(make_target(), None)
    else:
        module = importlib.import_module(f"triton.backends.{backend}.driver")
        launcher = getattr(module, "CudaLauncher", None) or module.HIPLauncher
        gpu = Driver(kernels.TARGETS["sm80" if backend == "nvidia" else "gfx942"], launcher)
    driver.set_active(gpu)
    monkeypatch.setattr(triton.compiler, "compile", gpu.compile)
    yield gpu
    for kernel in gpu.made:
        kernel.module = None  # There is nothing to unload.


def test_both_paths_hand_the_driver_the_same(gpu, tmp_path):
    rng, launched, short = random.Random(f"{gpu.target.backend} {triton.__version__}"), 0, 0
    for number in range(KERNELS):
        source, parameters = generate(rng, f"generated_{number}")
        (file := tmp_path / f"{number}.py").write_text(source)
        names = {"triton": triton, "tl": tl, "tuned": tuned}
        ours, stock = (runpy.run_path(file, names)[f"generated_{number}"] for _ in range(2))
        calls = list(calls_for(rng, parameters, 50))
        with knobs.runtime.scope(fast_launch=False):
            expected = list(outcomes(stock, calls, gpu))
        with slow_runs() as entered:
            for call, wanted, found in zip(calls, expected, outcomes(ours, calls, gpu), strict=True):
                assert found == wanted, f"{source}\n{call}"
                launched += len(found) == 3
                short += len(found) == 3 and not entered
                entered.clear()
    assert launched > KERNELS * 25
    assert short > launched / 8
