"""Random kernels whose every operation is exact, so that any two right implementations agree to the bit."""

import importlib.util
import random
import sys
from pathlib import Path

import numpy as np
import torch

INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
FLOATS = ("float16", "float32", "float64")
TYPES = INTEGERS + FLOATS * 2
INPUTS = ("int8", "uint8", "int16", "int32", "int64", *FLOATS)
MIDDLE = 2**13  # Pointers start in the middle of their tensors, so that offsets may be negative.
OUTPUTS = 6


class Generator:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.rows, self.columns = self.random.choice([(1, 64), (4, 16), (8, 8), (16, 16), (2, 64), (32, 1), (16, 2)])
        self.shape = f"({self.rows}, {self.columns})"
        self.lines, self.values, self.indent = [], [], 1

    def pick(self, *options):
        return self.random.choice(options)

    def write(self, line):
        self.lines.append("    " * self.indent + line)

    def define(self, type, text):
        name = f"v{len(self.lines)}"
        self.write(f"{name} = tl.broadcast_to({text}, {self.shape}).to(tl.{type})")
        self.values.append((name, type))
        return name

    def value(self, type):
        name, source = self.random.choice(self.values[-6:])
        if source in FLOATS and type in INTEGERS:
            name = f"tl.minimum(tl.abs({name}), 100.0)"
        elif type in FLOATS and type != source:
            name = f"({name} % 100)" if source in INTEGERS else name
        return f"{name}.to(tl.{type})"

    def index(self, depth=2):
        """A formula of the position. Between them, these cross every boundary at which a run must end."""
        if depth == 0:
            return self.pick("c", "c", "(c + n)", "(n - c)", "(c - 5)", "r", "(r * n + c)", "(c * 3 + r)", "(c + pid)")
        a, b, k = self.index(depth - 1), self.index(0), self.pick("3", "8", "n", "21")
        return self.pick(
            *(a, a, f"({a} + {b})", f"({a} - {b})", f"({a} % {k})", f"({a} // {k})", f"({a} * 2)", f"({a} << 1)"),
            *(f"tl.minimum({a}, {k})", f"tl.maximum({a}, {k})", f"tl.where({b} < {k}, {a}, n)", f"({a} ^ 5)"),
            *(f"({a} + 120).to(tl.int8).to(tl.int32)", f"({a} * 9).to(tl.uint8).to(tl.int32)", f"{a}.to(tl.int64)"),
        )

    def mask(self):
        def comparison():
            index = self.index(1) + self.pick("", "", ".to(tl.uint32)")
            sides = [index, self.pick("n", "4", "r", "17")]
            self.random.shuffle(sides)
            return f"({sides[0]} {self.pick('<', '<', '<=', '>', '>=', '==', '!=')} {sides[1]})"

        return self.pick(comparison(), f"({comparison()} {self.pick('&', '|')} {comparison()})", "(r >= 0)")

    def load(self):
        type = self.pick(*INPUTS)
        address = f"in_{type} + {MIDDLE} + tl.broadcast_to({self.index()}, {self.shape})"
        self.define(type, f"tl.load({address}, mask={self.mask()}, other={self.pick(0, 3)})")

    def arithmetic(self, type):
        a, b = self.value(type), self.value(type)
        shared = (f"tl.minimum({a}, {b})", f"tl.maximum({a}, {b})", f"tl.where({self.mask()}, {a}, {b})")
        shared += (f"tl.where({a} {self.pick('<', '>=', '==', '!=')} {b}, {a}, {self.value(type)})",)
        if type in FLOATS:
            text = self.pick(f"{a} + {b}", f"{a} - {b}", f"{a} * {b}", f"{a} * 0.375", f"tl.abs({a})", *shared)
            return f"tl.minimum(tl.maximum({text}, -200.0), 200.0)"
        divisor = f"(({b} & 62) + 1).to(tl.{type})"
        return self.pick(
            *(f"{a} {symbol} {b}" for symbol in "+-*&|^"),
            *(f"({a} >> 1) // {divisor}", f"{a} % {divisor}", f"{a} << ({b} & 7)", f"{a} >> ({b} & 7)", *shared),
        )

    def rearrangement(self, type):
        a, axis = self.value(type), self.pick(0, 1)
        options = [
            f"tl.{self.pick('max', 'min')}({a}, {axis}, keep_dims=True)",
            f"tl.reshape(tl.trans({a}), {self.shape})",
            f"tl.split(tl.join({a}, {self.value(type)}))[{axis}]",
        ]
        if self.rows == self.columns:
            options.append(f"tl.trans({a})")
        if type in ("int32", "int64"):
            options += [f"tl.sum({a}, {axis}, keep_dims=True)", f"tl.cumsum({a}, {axis}, {self.pick(True, False)})"]
        return self.pick(*options)

    def scratch(self):
        """Overwrite memory between a load from it and that load's use."""
        own = f"scratch + pid * 1024 + r * {self.columns} + c"
        name = f"v{len(self.lines)}"
        self.write(f"{name} = tl.load({own})")
        self.write("tl.debug_barrier()" if self.pick(True, False, False) else "GPU_BARRIER")
        new = self.pick(self.value("int32"), f"{name} + 1")
        self.write(f"tl.store({own} + {self.pick(0, 1, self.columns)}, {new}, mask={self.mask()})")
        self.write("GPU_BARRIER")
        self.values.append((name, "int32"))

    def control(self):
        type = self.pick(*TYPES)
        # The two must differ: Triton's front end does not carry a variable that is assigned its own first value.
        first, second = self.define(type, self.value(type)), self.define(type, f"{self.value(type)} + 1")
        walker, kind = f"p{len(self.lines)}", self.pick("for", "for", "while", "if")
        self.write(f"{walker} = in_int16 + {MIDDLE} + tl.broadcast_to({self.index(1)}, {self.shape})")
        self.write(f"{walker}_turn = 0")
        heads = {"for": f"for _ in range({self.pick('n % 4', '3', 'n, 9, -2', 'pid')}):", "if": "if pid == 1:"}
        self.write(heads.get(kind, f"while {walker}_turn < 2:"))
        outer = list(self.values)
        self.indent += 1
        self.define("int16", f"tl.load({walker})")
        self.statements(2)
        turned = f"tl.trans({first})" if self.rows == self.columns else first
        self.write(f"{first}, {second} = {self.define(type, self.arithmetic(type))}, {self.pick(first, turned)}")
        self.write(f"{walker} += {self.pick('n', '-3', 'c')}")
        self.write(f"{walker}_turn += 1")
        self.indent -= 1
        self.values = outer
        self.define("int16", f"tl.load({walker})")

    def statements(self, count):
        for _ in range(count):
            kind, type = self.random.random(), self.pick(*TYPES)
            if kind < 0.2:
                self.load()
            elif kind < 0.3:
                self.scratch()
            elif kind < 0.42 and self.indent < 3:
                self.control()
            else:
                self.define(type, self.rearrangement(type) if kind < 0.6 else self.arithmetic(type))

    def kernel(self, name):
        self.write("pid = tl.program_id(0)")
        self.write(f"r, c = tl.arange(0, {self.rows})[:, None], tl.arange(0, {self.columns})[None, :]")
        self.load()
        self.load()
        self.statements(8)
        for slot, (value, type) in enumerate(self.random.sample(self.values, OUTPUTS)):
            column = self.pick("c", "c", f"({self.columns - 1} - c)", "c * 2", f"(c + 3) % {self.columns}")
            address = f"(pid * {OUTPUTS} + {slot}) * 512 + r * {2 * self.columns} + {column}"
            self.write(f"tl.store({'reals' if type in FLOATS else 'wholes'} + {address}, {value}, mask={self.mask()})")
        parameters = ", ".join(f"in_{type}" for type in INPUTS)
        return "\n".join(["@triton.jit", f"def {name}({parameters}, scratch, reals, wholes, n):", *self.lines, ""])


def run(seeds, folder, device="cpu"):
    """Each seed's kernel's outputs, on whatever Triton is set to use."""
    source = "\n\n".join(Generator(seed).kernel(f"kernel_{seed}") for seed in seeds)
    # One thread runs a whole program on the CPU, so it must get by without the barriers that a GPU needs.
    source = source.replace("GPU_BARRIER", "pass" if device == "cpu" else "tl.debug_barrier()")
    path = Path(folder, f"generated_{device}.py")
    path.write_text(f"import triton\nimport triton.language as tl\n\n\n{source}")
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)

    numbers = np.random.default_rng(0)
    inputs = [
        numbers.normal(0, 8, 2 * MIDDLE).astype(type)
        if type in FLOATS
        else numbers.integers(np.iinfo(type).min, np.iinfo(type).max, 2 * MIDDLE, dtype=type)
        for type in INPUTS
    ]
    inputs = [torch.from_numpy(array).to(device) for array in inputs]
    results = {}
    for seed in seeds:
        outputs = {
            "scratch": torch.arange(2048, dtype=torch.int32, device=device),
            "reals": torch.full((2 * OUTPUTS * 512,), 0.5, dtype=torch.float64, device=device),
            "wholes": torch.full((2 * OUTPUTS * 512,), 77, device=device),
        }
        getattr(module, f"kernel_{seed}")[(2,)](*inputs, *outputs.values(), 13, enable_fp_fusion=False)
        results.update({f"{seed} {name}": tensor.cpu().numpy() for name, tensor in outputs.items()})
    return results


def differences(ours, theirs):
    return [name for name in ours if not np.array_equal(ours[name], theirs[name])]
