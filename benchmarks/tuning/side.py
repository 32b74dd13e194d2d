"""One process of `benchmarks/autotune.py`: `side.py JOB [ours|stock] [untimed]`.

It does its imports, and then answers requests, a line of JSON each: "start" with the time to the job's first result,
and another process's picks with how they compare with its own.
"""

import gc
import json
import statistics
import sys
import time

import jobs
import torch
from triton.runtime.autotuner import Autotuner

launches = {}  # by kernel: its tuner, and the arguments that it was called with


def note_launches():
    """At a miss only, so that a later launch is left as it is."""
    stock = Autotuner.prune_configs

    def prune_configs(tuner, kwargs):
        launches[tuner.base_fn.__name__] = tuner, tuple(tuner.nargs.values()), kwargs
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
    tuners = {name: tuner for name, (tuner, _, _) in launches.items()}
    return {
        "seconds": seconds,
        "device": torch.cuda.get_device_name() if on_gpu else "no GPU",
        "picks": {name: str(tuner.best_config) for name, tuner in tuners.items()},
        "tuned": any(hasattr(tuner, "bench_time") for tuner in tuners.values()),
    }


def compare(picks):
    """The ms that those picks take together, and that ours do. They take turns on Triton's benchmark."""
    totals = [0.0, 0.0]
    for name, pick in picks.items():
        tuner, args, kwargs = launches[name]
        pair = next(config for config in tuner.configs if str(config) == pick), tuner.best_config
        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        rounds = [{each: tuner._bench(*args, config=each, **kwargs)[0] for each in set(pair)} for _ in range(3)]
        for side, config in enumerate(pair):
            totals[side] += statistics.median(times[config] for times in rounds)
    return totals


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
