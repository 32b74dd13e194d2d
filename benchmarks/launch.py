"""The time of one launch after `knobs.install()`, beside stock Triton, and what the first launch of a variant costs.

Without a GPU the kernels are compiled for sm80, and the launcher does nothing. With one, and with fla-core installed,
`--step` also times a whole step of `chunk_gla` on small tensors. fla puts a lock around every autotuner's `run`, so the
autotuned launch is then slower on both sides, and has no target.
"""

import gc
import statistics
import subprocess
import sys
import time
from types import SimpleNamespace

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.tools.tensor_descriptor import TensorDescriptor

ON_GPU = torch.cuda.is_available()
PROCESSES, ROUNDS, LAUNCHES = 3 if ON_GPU else 2, 40, 300
TARGETS = {
    "5 arguments": 0.5,
    "20 arguments": 0.45 if ON_GPU else 0.5,
    "20 arguments, autotuned with heuristics": 0.33 if ON_GPU else 0.35,
}
STEP, FLOOR = "a step of chunk_gla", "Triton's launcher alone"
DESCRIPTORS = {"3 descriptors": 0.7, "3 descriptors, autotuned with a pre_hook": 0.7}
UNUSUAL = dict.fromkeys(["a reinterpreted tensor", "a launch hook", "a pre-run hook, which falls back"], 1.03)


@triton.jit
def add(left, right, out, count, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = index < count
    tl.store(out + index, tl.load(left + index, inside) + tl.load(right + index, inside), inside)


@triton.jit
def wide(
    a, b, c, bias, out, rows, columns, a_row, a_column, b_row, b_column, c_row, c_column, out_row, out_column, scale,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, EVEN: tl.constexpr, BIASED: tl.constexpr,
):  # fmt: skip
    row, column = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None], tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) if EVEN else (row < rows) & (column < columns)
    total = tl.load(a + row * a_row + column * a_column, inside) * tl.load(b + row * b_row + column * b_column, inside)
    total += tl.load(c + row * c_row + column * c_column, inside)
    if BIASED:
        total += tl.load(bias + column, column < columns)
    tl.store(out + row * out_row + column * out_column, total * scale, inside)


@triton.jit
def add_blocks(left, right, out, ROWS: tl.constexpr):
    at = tl.program_id(0) * ROWS
    out.store([at, 0], left.load([at, 0]) + right.load([at, 0]))


def shape_blocks(arguments):
    for name in ("left", "right", "out"):
        arguments[name].block_shape = [arguments["ROWS"], 64]


CONFIGS = [triton.Config({"ROWS": rows, "COLUMNS": 64}) for rows in (16, 32)]
RULES = {"EVEN": lambda args: args["columns"] == args["COLUMNS"], "BIASED": lambda args: args["bias"] is not None}


class IdleDriver:
    class utils:
        get_device_properties = staticmethod(lambda device: {"max_shared_mem": 2**17})
        load_binary = staticmethod(lambda *binary: (1, 1, 1, 0, 1024))
        unload_module = staticmethod(lambda module: None)

    launcher_cls = staticmethod(lambda source, metadata: lambda *arguments: None)
    get_current_device = get_current_stream = staticmethod(lambda *device: 0)
    get_current_target = staticmethod(lambda: GPUTarget("cuda", 80, 32))
    get_device_interface = staticmethod(lambda: SimpleNamespace(device_count=lambda: 1))


def launches():
    a, b, c, out = (torch.ones(64, 64, device="cuda" if ON_GPU else "cpu") for _ in range(4))
    bias = a[0].clone()
    tuned = triton.autotune(CONFIGS, ["rows", "columns"], do_bench=lambda launch, quantiles: [1.0] * 3)
    tuned = tuned(triton.heuristics(RULES)(wide))

    def five():
        return add[(4,)](a, b, out, 4096, BLOCK=1024)

    def twenty():
        wide[(4,)](a, b, c, bias, out, 64, 64, 64, 1, 64, 1, 64, 1, 64, 1, 0.5, ROWS=16, COLUMNS=64, EVEN=True, BIASED=True)  # fmt: skip  # noqa: E501

    def autotuned():
        tuned[lambda meta: (64 // meta["ROWS"],)](a, b, c, bias, out, 64, 64, 64, 1, 64, 1, 64, 1, 64, 1, 0.5)

    kernel = five()
    launcher, *handles = kernel.run, kernel.function, kernel.packed_metadata

    def floor():
        launcher(4, 1, 1, 0, *handles, None, None, None, a, b, out, 4096, 1024)

    def reinterpreted(wrapped=triton.reinterpret(a, tl.float32)):  # noqa: B008
        add[(4,)](wrapped, b, out, 4096, BLOCK=1024)

    hooked = triton.jit(add.fn)
    hooked.add_pre_run_hook(lambda *args, **kwargs: None)

    def with_a_hook():
        hooked[(4,)](a, b, out, 4096, BLOCK=1024)

    blocks, tuned_blocks = ([TensorDescriptor.from_tensor(each, [16, 64]) for each in (a, b, out)] for _ in range(2))
    configs = [triton.Config({"ROWS": rows}, pre_hook=shape_blocks) for rows in (16, 32)]
    shaped = triton.autotune(configs, [], do_bench=lambda launch, quantiles: [1.0] * 3)(add_blocks)

    def descriptors():
        add_blocks[(4,)](*blocks, ROWS=16)

    def shaped_descriptors():
        shaped[lambda meta: (64 // meta["ROWS"],)](*tuned_blocks)

    functions = (five, twenty, autotuned, descriptors, shaped_descriptors, reinterpreted, five, with_a_hook, floor)
    return dict(zip([*TARGETS, *DESCRIPTORS, *UNUSUAL, FLOOR], functions, strict=True))


def chunk_gla_step():
    from fla.ops.gla import chunk_gla

    for each in gc.get_objects():  # Tuning would take minutes, and both sides must have the same picks.
        if issubclass(type(each), triton.runtime.Autotuner):
            each.prune_configs = lambda _, prune=each.prune_configs: prune(_)[:1]
    q, k, v, g = torch.randn(4, 1, 128, 2, 64, device="cuda", dtype=torch.bfloat16)
    g = torch.nn.functional.logsigmoid(g)
    return lambda: chunk_gla(q, k, v, g)


def timed(launch, count):
    start = time.perf_counter()
    for _ in range(count):
        launch()
    seconds = (time.perf_counter() - start) / count
    if ON_GPU:
        torch.cuda.synchronize()
    return seconds


def serve(side):
    """Time each case whose name arrives on standard input."""
    if side == "ours":
        import knobs

        knobs.install()
    if not ON_GPU:
        triton.runtime.driver.set_active(IdleDriver())
    cases = launches() | ({STEP: chunk_gla_step()} if "--step" in sys.argv else {})
    for launch in cases.values():
        launch()
    if side == "ours":
        from knobs.backends.bridge.triton.run import path

        path.load()
    for line in sys.stdin:
        name = line.strip().removeprefix("first: ")
        if line.startswith("first: "):
            with knobs.runtime.scope(fast_launch=False):
                without = timed(cases[name], 1)
            for function in (add, wide):  # The short path starts from nothing.
                vars(function).pop("_knobs_plan", None)
            print(timed(cases[name], 1) - without, flush=True)
        elif "launch hook" in name:

            def hook(metadata):
                pass

            triton.knobs.runtime.launch_enter_hook.add(hook)
            print(timed(cases[name], LAUNCHES), flush=True)
            triton.knobs.runtime.launch_enter_hook.remove(hook)
        else:
            print(timed(cases[name], LAUNCHES // 15 if name == STEP else LAUNCHES), flush=True)


def main():
    pipe, command = subprocess.PIPE, [sys.executable, __file__, *sys.argv[1:], "--serve"]
    # Several processes a side: the layout of one process's memory alone moves its time by a few percent.
    processes = [
        subprocess.Popen([*command, side], stdin=pipe, stdout=pipe, text=True) for side in ("ours", "stock") * PROCESSES
    ]

    def ask(some, case):
        for process in some:
            print(case, file=process.stdin, flush=True)
            yield float(process.stdout.readline())

    for case in [*TARGETS, *DESCRIPTORS, *UNUSUAL, *[FLOOR] * ON_GPU, *[STEP] * ("--step" in sys.argv)]:
        best = list(map(min, zip(*(list(ask(processes, case)) for _ in range(ROUNDS)), strict=True)))
        ours, stock = statistics.median(best[::2]), statistics.median(best[1::2])
        line = f"{case:42} {ours * 1e6:7.2f} us against {stock * 1e6:7.2f}: {ours / stock:.3f} x"
        target = (TARGETS | DESCRIPTORS | UNUSUAL).get(case)
        if target and not ("--step" in sys.argv and "autotuned" in case):
            line += f", target {target} {'met' if ours / stock <= target else 'MISSED'}"
        print(line)
    for case in TARGETS:
        more = statistics.median(each for _ in range(9) for each in ask(processes[::2], f"first: {case}"))
        print(f"{case:42} {more * 1e3:7.2f} ms more at first, target 1 {'met' if more <= 1e-3 else 'MISSED'}")
    for process in processes:
        process.communicate()


if __name__ == "__main__":
    serve(sys.argv[-1]) if "--serve" in sys.argv else main()
