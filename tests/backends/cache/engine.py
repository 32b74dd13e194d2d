"""A server that sets the cache's variables in one of the ways that vLLM and SGLang do. Usage: engine.py WAY

As theirs, its launcher never imports Triton, and its worker is a spawned process.
"""

import multiprocessing
import os
import sys

WAY = sys.argv[1]
OWN = os.path.expanduser("~/engine")

if WAY in ("default", "overwrite"):  # SGLang, when it is imported
    os.environ.setdefault("TRITON_CACHE_DIR", f"{OWN}/triton")


def start_compiling(rank):
    folder = f"{OWN}/hash/rank_{rank}"
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{folder}/inductor"
    if WAY == "overwrite":  # SGLang's adaptor for Inductor
        os.environ["TRITON_CACHE_DIR"] = f"{folder}/triton"
    elif WAY == "late default":  # vLLM's
        os.environ.setdefault("TRITON_CACHE_DIR", f"{folder}/triton")


def worker(rank):
    from tests.backends.cache import engine_kernels

    engine_kernels.early[(1,)]()
    start_compiling(rank)
    engine_kernels.late[(1,)]()


if __name__ == "__main__":
    process = multiprocessing.get_context("spawn").Process(target=worker, args=(os.environ.get("RANK", 0),))
    process.start()
    process.join()
    sys.exit(process.exitcode)
