"""The first training step of a compiled two-layer Llama on a new machine, against stock with its local caches full.

It needs an NVIDIA GPU, transformers and obstore. The model is built from a configuration; nothing is downloaded.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile

if sys.path[0] == os.path.dirname(os.path.realpath(__file__)):
    del sys.path[0]  # The scripts here would hide packages of the same names.

ROUNDS, TARGET = 3, 1.15

JOB = """
import json, os, time

if os.environ["SIDE"] == "ours":
    import knobs
    knobs.install()

import torch
from torch._dynamo.utils import counters
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from transformers import LlamaConfig, LlamaForCausalLM

torch.manual_seed(0)
sizes = dict(hidden_size=1024, intermediate_size=2816, num_attention_heads=16, num_key_value_heads=4, vocab_size=32000)
model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, use_cache=False, **sizes)).to("cuda", torch.bfloat16)
tokens = torch.randint(32000, (4, 512), device="cuda")
benchmarks, bench = [], CachingAutotuner.bench
CachingAutotuner.bench = lambda *args, **kwargs: benchmarks.append(1) or bench(*args, **kwargs)
torch.cuda.synchronize()
print("ready", flush=True)
input()
start = time.perf_counter()
loss = torch.compile(model)(input_ids=tokens, labels=tokens).loss
loss.backward()
torch.cuda.synchronize()
seconds, graphs = time.perf_counter() - start, counters["inductor"]["fxgraph_cache_miss"]
print(json.dumps({"seconds": seconds, "graphs": graphs, "benchmarks": len(benchmarks), "loss": loss.item()}))
"""

STRICT = {"KNOBS_CACHE_ON_MISS": "error", "KNOBS_AUTOTUNING_ON_MISS": "error"}


def start(machine, side, **variables):
    """A process with the folders of `machine`. It loads the model and waits for its turn."""
    folders = {"TRITON_HOME": os.path.abspath(machine), "TORCHINDUCTOR_CACHE_DIR": os.path.abspath(f"{machine}/torch")}
    environment = {**os.environ, "SIDE": side, **folders, **variables}
    environment.pop("TRITON_CACHE_DIR", None)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-W", "ignore", "job.py"], env=environment, text=True, bufsize=1, **pipes)


def first_steps(*processes):
    for process in processes:
        process.stdin.write("go\n")
    outputs = [process.communicate()[0] for process in processes]
    if any(process.returncode for process in processes):
        sys.exit("the job failed")
    return [json.loads(output.splitlines()[-1]) for output in outputs]


def cache_command(*arguments, folder):
    command = [sys.executable, "-m", "knobs", "cache", *arguments, "--set", f"cache.dir={folder}"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def main():
    with open("job.py", "w") as file:
        file.write(JOB)
    os.mkdir("bucket")
    remote = {"KNOBS_CACHE_REMOTE": f"file://{os.path.abspath('bucket')}"}
    sides = {
        "stock, its local caches full": lambda _: start("stock", "stock"),
        "empty folders and a bundle": lambda n: start(f"a{n}", "ours", KNOBS_CACHE_LAYERS="layer", **STRICT),
        "empty folders and the remote tier": lambda n: start(f"b{n}", "ours", **remote, **STRICT),
    }
    cold = first_steps(start("stock", "stock"), start("first", "ours", **remote))
    print(f"cold, both at once: stock {cold[0]['seconds']:.1f} s, ours {cold[1]['seconds']:.1f} s")
    cache_command("export", "bundle.tar.gz", folder="first/.triton/cache")
    cache_command("import", "bundle.tar.gz", folder="layer")
    shutil.rmtree("first")  # A stored graph names the folder that it was made in.
    print(f"the bundle has {os.path.getsize('bundle.tar.gz') / 1e6:.1f} MB")
    turns = [(label, side(n)) for n in range(ROUNDS) for label, side in sides.items()]
    for _, process in turns:
        process.stdout.readline()
    results = {label: [] for label in sides}
    for label, process in turns:
        results[label] += first_steps(process)
    peer = None
    for label, runs in results.items():
        seconds = statistics.median(run["seconds"] for run in runs)
        ratio = f", {seconds / peer:.2f} x (target <= {TARGET})" if peer else ""
        peer = peer or seconds
        print(f"{label}: {seconds:.2f} s{ratio}")
        for name in ("seconds", "graphs", "benchmarks"):
            print(f"  {name}: {[round(run[name], 2) for run in runs]}")
        if any(abs(run["loss"] - cold[0]["loss"]) > 0.05 for run in runs):
            sys.exit("the losses differ")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        main()
