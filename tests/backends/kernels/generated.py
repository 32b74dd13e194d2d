"""Writes a program of autotuned kernels whose code depends on Python values, by a seed.

The program prints a digest of each candidate's binary. Its first argument chooses the values, 2 or 3.
"""

import random

HEAD = """\
import collections, dataclasses, enum, functools, hashlib, json, os, sys, threading, types
import triton, triton.language as tl
from triton.language.extra import libdevice
from tests import idle_gpu

V = int(sys.argv[1])
idle_gpu.activate()
folded = getattr(triton, "constexpr_function", None) or tl.constexpr_function

class Mask(enum.Enum):
    TWO = 2
    THREE = 3

@dataclasses.dataclass(frozen=True)
class Config:
    rows: int
    api_key: str = "swordfish"
    def doubled(self): return 2 * self.rows

class Silent:
    rows = V
    def __repr__(self): return "silent"

Pair = collections.namedtuple("Pair", "rows api_key")
TWO, HALF, SCALE = tl.constexpr(Mask.TWO), tl.constexpr(tl.float16), tl.constexpr(V)
settings = types.ModuleType("settings")
settings.rows, settings.thread, settings.table = V, threading.local(), {"rows": V, "api_key": "swordfish"}
settings.thread.rows = V
rounding = tl.floor if V == 2 else tl.ceil

@folded
def of_thread(): return getattr(settings.thread, "rows", 0)

@folded
def of_table(name): return settings.table[name]

@triton.jit
def rows_of(CONFIG: tl.constexpr): return tl.full((), CONFIG.rows, tl.int32)

@triton.jit(noinline=True)
def apart(x): tl.store(x, 5.0)

def report(kernel, given):
    kernel[(1,)](idle_gpu.Pointer(), given)
    compiled = kernel.fn.device_caches[0][0].values()
    binaries[kernel.fn.__name__] = sorted(hashlib.sha256(each.kernel).hexdigest()[:12] for each in compiled)

binaries = {}
"""

# name: (the constant argument, an expression of the kernel)
ARGUMENTS = {
    "enum": ("Mask(V)", "(7.0 if GIVEN == TWO else 1.5)"),
    "dtype": ("(tl.float16, tl.float32)[V - 2]", "(7.0 if GIVEN is HALF.value else 1.5)"),
    "dataclass": ("Config(V)", "GIVEN.rows"),
    "dataclass passed on": ("Config(V)", "rows_of(GIVEN)"),
    "method": ("Config(V)", "GIVEN.doubled()"),
    "object": ("Silent()", "GIVEN.rows"),
    "number": ("(2, 2.5)[V - 2]", "GIVEN"),
}
GLOBALS = ("SCALE", "settings.rows", "of_thread()", "of_table('rows')", "rounding(value)", "libdevice.erf(value)")
PATCHES = (
    "tl.sqrt = tl.sqrt_rn",
    "tl.sqrt = functools.wraps(tl.sqrt)(lambda x, _semantic=None: tl.exp(x, _semantic=_semantic))",
)

KERNEL = """
@triton.autotune([triton.Config({{"BLOCK": 32}}, num_warps=n) for n in (1, 2)] + [triton.Config({{"BLOCK": 64}})], [])
@triton.jit
def {name}(x, GIVEN: tl.constexpr, BLOCK: tl.constexpr):
    value = tl.sqrt(tl.load(x + tl.arange(0, BLOCK)))
    {call}
    tl.store(x + tl.arange(0, BLOCK), value + {terms})
{patch}
report({name}, {given})
"""


def program(seed):
    chance = random.Random(seed)
    arguments = sorted(ARGUMENTS)
    chance.shuffle(arguments)
    kernels = []
    for number, argument in enumerate(arguments):
        given, term = ARGUMENTS[argument]
        # The first kernels read only what a record can rebuild.
        pool = GLOBALS if number > 2 else (*GLOBALS[:2], *GLOBALS[4:], "tl.extra.cuda.num_threads()")
        terms = " + ".join([term, *chance.sample(pool, 2)])
        patch = f"if V == 3: {chance.choice(PATCHES)}" * (number == len(arguments) - 1)
        call = chance.choice(["pass", "apart(x)"])
        kernels.append(KERNEL.format(name=f"kernel_{number}", terms=terms, given=given, patch=patch, call=call))
    return "".join([HEAD, *kernels, "print(json.dumps(binaries))\n"])
