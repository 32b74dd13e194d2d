"""What four gloo ranks go through, in one run. Each scene returns what its rank saw, and `test_ranks` judges that."""

import json
import os
import time
import traceback
import warnings
from datetime import timedelta
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import triton

import knobs
from knobs.backends import autotune, cpu
from knobs.backends.autotune.distributed import channels
from knobs.backends.autotune.presets import preset_file
from knobs.backends.autotune.results import configuration, document, session, store
from knobs.backends.autotune.search import copies
from tests import process_state
from tests.backends.autotune import test_backups, test_presets
from tests.backends.autotune.kernels import BLOCKS, Tuned, made_up
from tests.backends.autotune.test_checking import Faulty

SIZE = 4
SCENES = []


def scene(function):
    SCENES.append(function)
    return function


def outcome(call, *arguments):
    try:
        return call(*arguments)
    except knobs.KnobError as error:
        return str(error)


class Coordinator:
    """A framework's own kind of group."""

    def __init__(self, rank, group=None):
        self.rank_in_group, self.world_size, self._group = rank, SIZE, group

    def broadcast_object(self, obj=None, src=0):
        assert obj is None or type(obj) is str
        box = [obj]
        dist.broadcast_object_list(box, src, self._group)
        return box[0]


def agreeing(rank, group=None):
    kernel = Tuned(BLOCKS[rank])
    before = kernel()
    if rank == 0:
        kernel(112)
    count = autotune.sync(group)
    kernel.timed.clear()
    return {"before": before, "count": count, "after": [kernel(), kernel(112)], "timed": kernel.timed}


@scene
def sync(rank):
    return agreeing(rank)


@scene
def a_knob_changes_after_sync(rank):
    kernel = Tuned(BLOCKS[rank % 2], blocks=BLOCKS[:2])
    kernel()
    autotune.sync()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with knobs.autotuning.scope(tag="other"):
            kernel()
        with knobs.cpu.scope(opt_level=1):
            apart = kernel()
            autotune.sync()
            return [apart, kernel(), ["not as it was at sync()" in str(each.message) for each in caught]]


@scene
def sync_by_broadcasts(rank):
    return agreeing(rank, Coordinator(rank))


@scene
def sync_by_cpu_group(rank):
    group = Coordinator(rank)
    group.cpu_group, group.broadcast_object = dist.new_group(backend="gloo"), None
    return agreeing(rank, group)


@scene
def sync_in_a_subgroup(rank):
    kernel = Tuned(BLOCKS[rank])
    kernel()
    return [autotune.sync(dist.new_group([1, 3])), kernel()]


@scene
def sync_reaches_the_store(rank):
    knobs.autotuning.cache = True
    agreeing(rank)
    process_state.forget_tuning()
    return Tuned(BLOCKS[rank])()


@scene
def sync_reaches_redis(rank):
    knobs.autotuning.cache = True
    kernel = Tuned(BLOCKS[rank])
    with knobs.autotuning.scope(cache=False):
        kernel()
    knobs.redis.url, knobs.cache.signing_key = os.environ["TEST_REDIS"], "key"
    for turn in range(SIZE):
        if turn == rank:
            autotune.save()
        dist.barrier()
    autotune.sync()
    dist.barrier()
    process_state.forget_tuning()
    knobs.autotuning.dir += "-new"
    return Tuned(64)()


@scene
def sync_with_nothing(rank):
    kernel = Tuned(BLOCKS[rank])
    return [rank and kernel(), autotune.sync(), rank and kernel()]


@scene
def sync_in_parts(rank):
    for key in range(100 if rank == 0 else 0):
        session.known |= made_up(key)
    with mock.patch.object(channels, "_PART", 1000):
        return [autotune.sync(), len(session.known)]


def failing(name, odd_rank, fault):
    """With `fault` on one rank, `sync` must raise everywhere and change nothing."""

    def run(rank):
        found = []
        for group in (None, Coordinator(rank)):
            kernel = Tuned(BLOCKS[rank])
            kernel()
            with fault() if rank == odd_rank else knobs.scope():
                message = outcome(autotune.sync, group)
            found.append([message, kernel()])
        return found

    run.__name__ = name
    scene(run)


def with_a_nameless_key():
    Tuned(blocks=(16, 32))(96, object())
    return knobs.scope()


failing("unwritable", 0, with_a_nameless_key)
failing("serialiser", 0, lambda: mock.patch.object(document, "dumps", side_effect=MemoryError("too large")))
failing("garbled", 0, lambda: mock.patch.object(document, "dumps", return_value="{"))
failing("device", 2, lambda: mock.patch.object(configuration, "device_model", return_value="H200 (cuda 90)"))
failing("triton", 3, lambda: mock.patch.object(configuration, "_triton", return_value="3.1.0 abc"))
failing("format", 1, lambda: mock.patch.object(document, "VERSION", 2))
failing("tag", 1, lambda: knobs.autotuning.scope(tag="other"))
failing("fingerprint", 2, lambda: knobs.cpu.scope(fast_math=True))


@scene
def absent(rank):
    """Each rank in turn stays away. Afterwards the group works as before."""
    found = []
    for away in (3, 0):
        with knobs.autotuning.scope(timeout=1, together="share"):
            dist.barrier()
            found.append(None if rank == away else outcome(autotune.sync if away else Tuned()))
    dist.barrier()
    return [*found, agreeing(rank)["after"]]


@scene
def absent_from_broadcasts(rank):
    group = Coordinator(rank, dist.new_group(backend="gloo"))
    knobs.autotuning.timeout = 0.2
    return None if rank == 0 else outcome(autotune.sync, group)


@scene
def share(rank):
    knobs.autotuning.together, knobs.autotuning.cache = "share", True
    kernel, again = Tuned(64, blocks=(*BLOCKS, 256, 1024)), Tuned(16, blocks=(*BLOCKS, 256, 1024))
    found = {"winner": kernel(), "timed": kernel.timed, "timings": list(kernel.kernel.configs_timings.values())}
    return found | {"saved": len(store.everything()), "again": [again(), again.timed]}


@scene
def share_fewer_candidates_than_ranks_by_broadcasts(rank):
    knobs.autotuning.together, knobs.autotuning.group = "share", lambda: Coordinator(rank)
    kernel = Tuned(32, blocks=(16, 32))
    return [kernel(), kernel.timed]


@scene
def share_a_hit(rank):
    knobs.autotuning.cache = True
    if rank >= 2:
        Tuned(BLOCKS[rank])()
    knobs.autotuning.together, knobs.autotuning.on_miss = "share", "error"
    kernel = Tuned(16)
    return [kernel(), kernel.timed, [at.kernel.candidates[r.winner][:8] for at, r in store.everything().items()]]


@scene
def share_failures(rank):
    def broken(launch, quantiles):
        return 1 / (rank - 2)

    knobs.autotuning.together = "share"
    found = {
        "raises": outcome(Tuned(do_bench=broken)),
        "key": outcome(Tuned(), 112 if rank == 1 else 96),
        "candidates": outcome(Tuned(blocks=BLOCKS[:3] if rank == 1 else BLOCKS)),
        "nameless": outcome(Tuned(), 96, object() if rank == 3 else 0),
        "step": outcome(autotune.sync if rank == 2 else Tuned()),
    }
    for name, value in (("on_miss", "error"), ("tag", "other"), ("together", "lockstep")):
        with knobs.autotuning.scope(**{name: value} if rank == 1 else {}):
            found[name] = outcome(Tuned())
    return found | {"afterwards": Tuned(64)()}


@scene
def lockstep(rank):
    """Each launch waits for the other ranks, so one launch more or fewer on any of them would stall the run."""
    launches = []

    def meet(*_):
        dist.all_gather_object(blocks := [None] * SIZE, kernel.last_block())
        launches.append(blocks)

    knobs.autotuning.together = "lockstep"
    kernel = Tuned(blocks=(16, 32, 1024), do_bench=None, hook=lambda _: time.sleep(0.002 * rank))
    with knobs.runtime.scope(launch_exit_hook=meet):
        return {"winner": kernel(), "launches": launches, "timings": list(kernel.kernel.configs_timings.values())}


@scene
def lockstep_by_the_slowest_rank(rank):
    def bench(launch, quantiles):
        launch()
        return {16: 1 + 9 * (rank == 2), 32: 5 - rank, 64: 6}[kernel.last_block()]

    knobs.autotuning.together = "lockstep"
    kernel = Tuned(blocks=(16, 32, 64), do_bench=bench)
    return [kernel(), list(kernel.kernel.configs_timings.values())]


@scene
def lockstep_with_a_candidate_that_one_rank_cannot_load(rank):
    from triton.compiler import CompiledKernel
    from triton.runtime.errors import OutOfResources

    def load(self, stock=CompiledKernel._init_handles):
        if rank == 1 and 32 in self.src.constants.values():
            raise OutOfResources(2, 1, "shared memory")
        stock(self)

    knobs.autotuning.together = "lockstep"
    kernel = Tuned(32, blocks=(16, 32, 64))
    with mock.patch.object(CompiledKernel, "_init_handles", load):
        return [kernel(), kernel.timed]


@scene
def lockstep_with_an_uneven_benchmark(rank):
    knobs.autotuning.together = "lockstep"
    return outcome(Tuned(do_bench=lambda launch, quantiles: len([launch() for _ in range(rank + 1)])))


def with_warnings(call):
    process_state.forget_warnings()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return [call(), " ".join(str(each.message) for each in caught)]


@scene
def guessing_together(rank):
    """Each rank lists another candidate first."""
    knobs.autotuning.together, found = "share", []
    for count, on_miss in ((96, "first"), (112, "first" if rank else "tune"), (128, "background")):
        knobs.autotuning.on_miss = on_miss
        found.append(with_warnings(partial(Tuned(64, blocks=BLOCKS[rank:] + BLOCKS[:rank]), count)))
    return found


@scene
def checking_together(rank):
    """The fastest candidate is wrong on one rank only."""
    knobs.autotuning.together, knobs.autotuning.check = "share", True
    kernel = Faulty(0.0, 0.0, 0.0)
    kernel.kernel.configs[0].pre_hook = lambda arguments: arguments["total"].add_(float(rank == 2))
    return with_warnings(kernel)


@scene
def one_rank_has_no_room(rank):
    knobs.autotuning.together, x = "share", torch.zeros(test_backups.LARGE)
    kernel = test_backups.Tuned(test_backups.increment)
    with mock.patch.object(copies, "free_memory", lambda: 1000 if rank == 2 else 1 << 30):
        _, warning = with_warnings(partial(kernel, x, 1))
    return [kernel.timed, float(x.sum()), "is not tuned" in warning]


@scene
def kernels_that_may_communicate(rank):
    """Whether each rank's tensor was put back."""
    found = []
    for together, is_shared in (("share", False), ("share", rank == 1), ("lockstep", False)):
        knobs.autotuning.together, x = together, torch.zeros(64)
        kernel = test_backups.Tuned(test_backups.increment)
        kernel.kernel.configs.append(triton.Config({"BLOCK": 64}))
        process_state.forget_tuning()
        kernel(x.share_memory_() if is_shared else x, 1)
        found.append(float(x.sum()) == 64)
    return found


def preset_on(rank, owner, *, is_current=True):
    """Give only the rank `owner` a preset whose winner is 64. Every rank begins with no result."""
    Tuned(64)()
    if rank == owner:
        path = store.root() + ".json"
        results = session.known.items()
        preset_file.add(path, {at if is_current else test_presets.on_triton(at, "3.0.0"): each for at, each in results})
        knobs.autotuning.presets = [path]
    process_state.forget_tuning()


@scene
def sync_passes_on_a_preset(rank):
    preset_on(rank, 0)
    kernel, later = Tuned(BLOCKS[rank]), Tuned(BLOCKS[rank])
    before = kernel()
    knobs.autotuning.cache = True
    autotune.sync()
    return [before, kernel(), later(), later.timed, len(store.everything())]


@scene
def a_preset_on_one_rank_serves_all(rank):
    preset_on(rank, 2, is_current=False)
    knobs.autotuning.together = "share"
    knobs.autotuning.on_miss = "error" if rank == 1 else "tune"
    kernel = Tuned(16)
    return [kernel(), kernel.timed]


@scene
def a_result_on_any_rank_beats_a_preset(rank):
    preset_on(rank, 0)
    knobs.autotuning.cache = True
    if rank == 3:
        Tuned(128)()
    knobs.autotuning.together = "share"
    kernel = Tuned(16)
    return [kernel(), kernel.timed]


@scene
def last(rank):
    """Rank 0, which holds the store, ends the moment that this returns."""
    return agreeing(rank)["after"]


def play(rank, folder, port):
    warnings.simplefilter("error", knobs.KnobWarning)
    limit = timedelta(seconds=60)
    meeting_place = dist.TCPStore("127.0.0.1", port, SIZE, rank == 0, limit)
    dist.init_process_group("gloo", store=meeting_place, rank=rank, world_size=SIZE, timeout=limit)
    knobs.autotuning.timeout = limit
    seen = {}
    for each in SCENES:
        process_state.forget_tuning()
        dist.barrier()
        with knobs.scope({"autotuning.dir": folder / f"{each.__name__}-{rank}"}):
            seen[each.__name__] = each(rank)
    (folder / f"{rank}.json").write_text(json.dumps(seen))


def main(folder, port):
    """Forking spares the ranks three imports of torch."""
    cpu.activate()
    for rank in range(SIZE):
        if os.fork() == 0:
            try:
                play(rank, Path(folder), port)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
    assert [os.wait()[1] for _ in range(SIZE)] == [0] * SIZE
