"""One process of `benchmarks/autotune.py`: `side.py JOB [ours|stock] [untimed]`.

It does its imports, and then answers requests, a line of JSON each: "start" with the time to the job's first result,
and another process's picks with how they compare with its own.
"""

import functools
import gc
import json
import statistics
import sys
import time

import jobs
import torch
import triton
from triton.runtime.autotuner import Autotuner

launches = []  # for each tuning: its tuner, and the arguments that it was called with


def note_launches():
    """At a miss only, so that a later launch is left as it is."""
    stock = Autotuner.prune_configs

    def prune_configs(tuner, kwargs):
        launches.append((tuner, tuple(tuner.nargs.values()), kwargs))
        return stock(tuner, kwargs)

    Autotuner.prune_configs = prune_configs


def launch_once(launch, quantiles):
    launch()
    return [1.0] * len(quantiles)


def first_result(job, ours):
    began = time.perf_counter()
    if ours:
        import knobs

        knobs.install()
    if name != "sm80" and not on_gpu:
        from knobs.backends import cpu
        from knobs.backends.bridge import catalog, patching

        if not ours:
            patching.groups[:] = [each for each in catalog.all_groups() if each.name != "autotune"]
        cpu.activate()
    result = job()
    wait()
    return result, time.perf_counter() - began


def report(job, is_right, ours):
    result, seconds = first_result(job, ours)
    assert is_right(result)
    return {
        "seconds": seconds,
        "device": torch.cuda.get_device_name() if on_gpu else "no GPU",
        "picks": [str(config) for config in own_picks()],
        "tuned": any(hasattr(tuner, "bench_time") for tuner, _, _ in launches),
    }


def own_picks():
    """The pick of each tuning, in their order. A guess is `None`."""
    in_order = {tuner: iter(list(tuner.cache.values())) for tuner, _, _ in launches}
    return [next(in_order[tuner], None) for tuner, _, _ in launches]


def compare(picks):
    """For each tuning, the ms that the given pick takes, and that ours does. They take turns, in both orders."""
    found = []
    for (tuner, args, kwargs), pick, own in zip(launches, picks, own_picks(), strict=True):
        pair = [next(config for config in tuner.configs if str(config) == pick), own]
        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        if on_gpu:
            tuner.do_bench = functools.partial(triton.testing.do_bench, warmup=2, rep=15)
        times = {config: [] for config in pair}
        for config in (pair + pair[::-1]) * 3 if len(times) > 1 else [own]:
            times[config].append(tuner._bench(*args, config=config, **kwargs)[0])
        found.append([statistics.median(times[config]) for config in pair])
    return found


if __name__ == "__main__":
    name, *options = sys.argv[1:]
    job, is_right = getattr(jobs, name)()
    on_gpu = name != "sm80" and torch.cuda.is_available()
    wait = torch.cuda.synchronize if on_gpu else lambda: None
    if "untimed" in options:
        Autotuner.do_bench = staticmethod(launch_once)
    note_launches()
    gc.collect()  # or else one that the imports have made due would count
    wait()
    print(flush=True)
    for line in sys.stdin:
        request = json.loads(line)
        answer = report(job, is_right, "ours" in options) if request == "start" else compare(request)
        print(json.dumps(answer), flush=True)
