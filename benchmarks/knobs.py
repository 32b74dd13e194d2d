"""The cost of a read, a scope and the import, beside `triton.knobs`, pydantic-settings and torch's config.

Run it as `python benchmarks/knobs.py`.
"""

import compileall
import importlib
import json
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

# This file hides the package of the same name from every script in its folder, so it steps aside.
HERE = Path(__file__).resolve().parent
sys.path[:] = [folder for folder in sys.path if Path(folder).resolve() != HERE]
if __name__ == "knobs":
    del sys.modules["knobs"]
    importlib.import_module("knobs")

ROUNDS = 15

# Stock Triton is timed in a process of its own, since our first write attaches the bridge.
DISPATCH = f"""
import sys; sys.path.append({str(HERE.parent)!r})
from tests.kernels import AbsentGPU, MockTensor, add, tl, triton
triton.runtime.driver.set_active(AbsentGPU("sm80"))
amd, tensor = triton.knobs.amd, MockTensor(tl.float32)
launch = lambda: add.run(tensor, tensor, tensor, 64, BLOCK=32, grid=(1,), warmup=True)  # all but the driver's share
"""
SETUP = {
    "triton.knobs": DISPATCH + "from triton.knobs import cache, compilation, redis",
    "knobs": DISPATCH + "from knobs import cache, compilation, redis",
    "pydantic-settings": """
from pydantic_settings import BaseSettings
class Settings(BaseSettings):
    triton_kernel_dump: bool = False
    triton_redis_port: int = 6379
""",
    "torch config": "import torch._inductor.config as config",
}
SCOPE = "with compilation.scope():\n    compilation.always_compile = True"
CASES = {
    "read a bool": (
        0.5,
        "compilation.dump_ir",
        {"pydantic-settings": "Settings().triton_kernel_dump", "torch config": "config.debug"},
    ),
    "read an int": (
        0.5,
        "redis.port",
        {"pydantic-settings": "Settings().triton_redis_port", "torch config": "config.unroll_reductions_threshold"},
    ),
    "read the default cache.dir": (0.2, "cache.dir", {}),
    "a scope with one write": (0.5, SCOPE, {"torch config": "with config.patch(debug=True):\n    pass"}),
    "the same, for a path": (0.5, "with cache.scope():\n    cache.dir = '/tmp'", {}),
    "a scope around a launch": (1.0, "with amd.scope():\n    amd.use_buffer_ops = False\n    launch()", {}),
}


def serve(side: str) -> None:
    """Time each statement that arrives on standard input, for about 10 ms."""
    names: dict[str, object] = {}
    exec(SETUP[side], names)
    for line in sys.stdin:
        timer = timeit.Timer(json.loads(line), globals=names)
        timer.timeit(3)
        count = max(1, int(0.01 / (timer.timeit(20) / 20)))
        print(timer.timeit(count) / count, flush=True)


def report(name: str, ours: float, theirs: float, target: float, unit: str, scale: float, more: str = "") -> None:
    ratio = ours / theirs
    verdict = f"target {target} {'met' if ratio <= target else 'MISSED'}"
    print(f"{name:28} {ours * scale:8.2f} {unit} against {theirs * scale:8.2f}: {ratio:.3f} x, {verdict}{more}")


def reads() -> None:
    pipe = subprocess.PIPE
    sides = {
        side: subprocess.Popen([sys.executable, __file__, side], stdin=pipe, stdout=pipe, text=True) for side in SETUP
    }

    def once(side: str, statement: str) -> float:
        process = sides[side]
        assert process.stdin and process.stdout
        print(json.dumps(statement), file=process.stdin, flush=True)
        return float(process.stdout.readline())

    for name, (target, statement, others) in CASES.items():
        statements = {"knobs": statement, "triton.knobs": statement, **others}
        rounds = [{side: once(side, each) for side, each in statements.items()} for _ in range(ROUNDS)]
        best = {side: min(times[side] for times in rounds) for side in statements}
        more = "".join(f"; {side} {best[side] * 1e9:.0f} ns" for side in others)
        report(name, best["knobs"], best["triton.knobs"], target, "ns", 1e9, more)
    for process in sides.values():
        process.communicate()


def imports() -> None:
    import triton

    import knobs

    script = """
import time
def resident():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * 4096
memory, start = resident(), time.perf_counter()
import {}
print(time.perf_counter() - start, resident() - memory)
"""

    def once(module: str) -> list[float]:
        with tempfile.TemporaryDirectory() as folder:
            output = subprocess.check_output([sys.executable, "-c", script.format(module)], cwd=folder)
        return [float(word) for word in output.split()]

    for module in (knobs, triton):  # as pip does when it installs them
        compileall.compile_dir(module.__path__[0], quiet=2)
    rounds = [(once("knobs"), once("knobs; knobs.cache.dir"), once("triton.knobs")) for _ in range(9)]
    ours, used, theirs = (min(side) for side in zip(*rounds, strict=True))
    more = f"; with the first read {used[0] * 1e3:.2f} ms and {used[1] / 1e6:.1f} MB (target 3)"
    report("import", ours[0], theirs[0], 0.05, "ms", 1e3, more)


if __name__ == "__main__":
    if sys.argv[1:]:
        serve(sys.argv[1])
    else:
        reads()
        imports()
