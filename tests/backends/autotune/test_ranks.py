"""`sync` and tuning together, on four gloo ranks that each have a store of their own."""

import json
import math
import os
import re
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

import knobs
from knobs.backends import autotune
from knobs.backends.autotune.distributed import channels
from tests.backends.autotune.kernels import BLOCKS, Tuned
from tests.backends.cache.servers import free_port, redis_server
from tests.support import run_python


@pytest.fixture(scope="module")
def seen(tmp_path_factory, compiled):
    """By scene, what each rank saw."""
    folder = tmp_path_factory.mktemp("ranks")
    code = f"""
        import knobs
        knobs.install()
        from tests.backends.autotune import scenes
        scenes.main({str(folder)!r}, {free_port()})
    """
    with redis_server() as server:
        env = {"TRITON_CACHE_DIR": compiled, "GLOO_SOCKET_IFNAME": "lo", "TEST_REDIS": server.url}
        run_python(code, env=env | {"TRITON_HOME": folder, "KNOBS_CPU_THREADS": 1})
    ranks = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(4)]
    return {scene: [rank[scene] for rank in ranks] for scene in ranks[0]}


def the_one(values):
    assert values == [values[0]] * len(values)
    return values[0]


@pytest.mark.parametrize("scene", ["sync", "sync_by_broadcasts", "sync_by_cpu_group"])
def test_after_sync_all_hold_the_winner_of_rank_0(seen, scene):
    assert seen[scene] == [{"before": block, "count": 2, "after": [16, 16], "timed": []} for block in BLOCKS]


def test_a_knob_that_undoes_a_sync_is_not_silent(seen):
    assert seen["a_knob_changes_after_sync"] == [[16, 16, [True]], [32, 16, [True]]] * 2


def test_sync_in_a_subgroup_leaves_the_others_alone(seen):
    assert seen["sync_in_a_subgroup"] == [[0, 16], [1, 32], [0, 64], [1, 32]]


@pytest.mark.parametrize("scene", ["sync_reaches_the_store", "sync_reaches_redis"])
def test_the_next_run_agrees_too(seen, scene):
    assert seen[scene] == [16] * 4


def test_with_nothing_tuned_on_rank_0_sync_does_nothing(seen):
    assert seen["sync_with_nothing"] == [[0, 0, 0], [32, 0, 32], [64, 0, 64], [128, 0, 128]]


def test_results_larger_than_a_value_of_the_store_arrive_whole(seen):
    assert seen["sync_in_parts"] == [[100, 100]] * 4


def test_no_rank_guesses_alone(seen):
    for rank, (all_first, some_first, background) in enumerate(seen["guessing_together"]):
        assert all_first == [16, ""]
        assert (some_first[0], "no rank guesses or races alone" in some_first[1]) == (64, rank > 0)
        assert background[0] == 64 and "'background', but the kernel is tuned now" in background[1]


def test_a_candidate_that_is_wrong_on_one_rank_wins_on_none(seen):
    pick, warning = the_one(seen["checking_together"])
    assert pick == [1, 0] and re.search("num_stages=1.*total is off by up to 1", warning)


def test_no_rank_times_if_one_has_no_room_for_a_copy(seen):
    assert the_one(seen["one_rank_has_no_room"]) == [0, 64, True]


def test_no_rank_restores_in_lockstep_or_if_one_has_shared_memory(seen):
    assert the_one(seen["kernels_that_may_communicate"]) == [True, False, False]


def test_ranks_agree_on_presets(seen):
    assert seen["sync_passes_on_a_preset"] == [[before, 64, 64, [], 0] for before in (64, 32, 64, 128)]
    assert the_one(seen["a_preset_on_one_rank_serves_all"]) == [64, []]
    assert the_one(seen["a_result_on_any_rank_beats_a_preset"]) == [128, []]


def test_rank_0_may_exit_right_after_sync(seen):
    assert seen["last"] == [[16, 16]] * 4


@pytest.mark.parametrize(
    ("scene", "cause"),
    [
        ("unwritable", "On rank 0: The autotune result of double cannot be written down.* hold a object"),
        ("serialiser", "On rank 0: MemoryError: too large"),
        ("garbled", "On ranks 0, 1, 2, 3: Cannot read what rank 0 sent: it is cut short"),
        ("device", r"on rank 2: device 'H200 \(cuda 90\)', not '.*\(cpu "),
        ("triton", "on rank 3: Triton '3.1.0 abc', not '3"),
        ("format", "version is 1 on ranks 0, 2, 3, 2 on rank 1"),
        ("tag", "on rank 1: autotuning.tag 'other', not ''"),
        ("fingerprint", "on rank 2: cpu.fast_math true, not its default"),
    ],
)
def test_a_failed_sync_raises_on_every_rank_and_changes_none(seen, scene, cause):
    for transport in zip(*seen[scene], strict=True):
        messages, picks = zip(*transport, strict=True)
        assert re.search(cause, the_one(list(messages))) and picks == BLOCKS


def test_a_rank_that_never_arrives_is_named_and_the_group_recovers(seen):
    syncing, tuning, afterwards = map(list, zip(*seen["absent"], strict=True))
    assert "rank 3 did not arrive within 1 s (autotuning.timeout)" in the_one(syncing[:3])
    assert re.search("Tuning double .* rank 0 did not arrive within 1 s", the_one(tuning[1:]))
    assert afterwards == [[16, 16]] * 4
    assert "did not arrive" in the_one(seen["absent_from_broadcasts"][1:])


def test_sharing_times_each_candidate_once_and_all_take_the_winner(seen):
    timed = [rank.pop("timed") for rank in seen["share"]]
    assert sorted(block for share in timed for block in share) == [*BLOCKS, 256] and max(map(len, timed)) == 2
    found = the_one(seen["share"])
    assert [timing[0] for timing in found.pop("timings")] == [1.266, 1.282, 1.0, 1.378, 1.506, math.inf]
    assert found == {"winner": 64, "saved": 1, "again": [64, []]}
    assert seen["share_fewer_candidates_than_ranks_by_broadcasts"] == [[32, [16]], [32, [32]], [32, []], [32, []]]


def test_a_hit_on_any_rank_is_a_hit_on_all(seen):
    assert seen["share_a_hit"] == [[64, [], ["BLOCK=64"]]] * 4


@pytest.mark.parametrize(
    ("failure", "cause"),
    [
        ("raises", "On rank 2: ZeroDivisionError"),
        ("key", r"different steps.*ranks 0, 2, 3: Tuning double with the key \(96.*rank 1: .*key \(112"),
        ("candidates", "different steps.*4 candidates.*rank 1: .*3 candidates"),
        ("nameless", "On rank 3: The autotune result of double cannot be written down"),
        ("step", r"different steps.*rank 2: Sharing autotune results \(sync\)"),
        ("on_miss", "autotuning.on_miss is 'error'"),
        ("tag", "on rank 1: autotuning.tag 'other'"),
        ("together", "different steps.*share.*rank 1: .*lockstep"),
    ],
)
def test_a_failure_while_tuning_together_raises_on_every_rank(seen, failure, cause):
    for rank in seen["share_failures"]:
        assert re.search(cause, rank[failure]) and rank["afterwards"] == 64


def test_in_lockstep_every_rank_makes_the_same_launches(seen):
    found = the_one(seen["lockstep"])
    blocks = [the_one(launch) for launch in found["launches"]]
    assert blocks[:-1] == sorted(blocks[:-1]) and set(blocks) == {16, 32} and blocks[-1] == found["winner"]
    assert found["timings"][2] == [math.inf] * 3


def test_in_lockstep_a_candidate_is_as_fast_as_its_slowest_rank(seen):
    assert seen["lockstep_by_the_slowest_rank"] == [[32, [10, 5, 6]]] * 4


def test_in_lockstep_no_rank_launches_what_one_cannot_load(seen):
    assert seen["lockstep_with_a_candidate_that_one_rank_cannot_load"] == [[16, [16, 64]]] * 4


def test_in_lockstep_an_uneven_benchmark_is_an_error(seen):
    assert "between 1 and 4 times" in the_one(seen["lockstep_with_an_uneven_benchmark"])


def test_one_process_needs_no_group():
    knobs.autotuning.together = "lockstep"
    kernel = Tuned()
    assert kernel() == 32 and kernel.timed == list(BLOCKS)
    alone = types.SimpleNamespace(rank_in_group=0, world_size=1, broadcast_object=None)
    assert autotune.sync() == autotune.sync(alone) == 0


def test_a_rank_that_launches_before_it_has_a_group_is_told():
    knobs.autotuning.together, os.environ["WORLD_SIZE"] = "share", "4"
    with pytest.warns(knobs.KnobWarning, match="tunes alone.*init_process_group"):
        assert Tuned()() == 32


def test_what_is_no_group_is_refused():
    with pytest.raises(knobs.KnobError, match=r"A list is not a group.*rank_in_group"):
        autotune.sync([0, 1])


@pytest.mark.contract
def test_lockstep_fits_this_triton():
    """With a second rank that says whatever the first does."""
    said = []
    echo = types.SimpleNamespace(rank_in_group=0, world_size=2)
    echo.broadcast_object = lambda obj, src: said[-1] if src else said.append(obj) or obj
    knobs.autotuning.together, knobs.autotuning.group = "lockstep", lambda: echo
    kernel = Tuned(blocks=(16, 32, 1024), do_bench=None)
    assert kernel() in (16, 32)
    assert [math.isfinite(timing[0]) for timing in kernel.kernel.configs_timings.values()] == [True, True, False]


def test_ranks_meet_after_a_restart_in_a_store_that_outlived_them(monkeypatch):
    from torch.distributed import HashStore

    store, knobs.autotuning.timeout = HashStore(), 30

    def meet(*texts):
        with ThreadPoolExecutor() as pool:
            early = pool.submit(channels._Store(store, 1, 2).gather, texts[1])
            time.sleep(0.05)
            return [channels._Store(store, 0, 2).gather(texts[0]), early.result()]

    assert meet("a", "b") == [["a", "b"]] * 2
    with mock.patch.object(channels._Store, "_outcome", side_effect=SystemExit), pytest.raises(SystemExit):
        channels._Store(store, 1, 2).gather("killed while it waited")
    monkeypatch.setattr(channels, "_RUN", "restarted")
    assert meet("c", "d") == [["c", "d"]] * 2


def test_a_store_that_never_answers_is_a_timeout(monkeypatch):
    monkeypatch.setattr(channels, "_FAREWELL", 0)
    knobs.autotuning.timeout, resumed = 0.05, threading.Event()
    stopped = types.SimpleNamespace(compare_set=lambda *_: resumed.wait(60))
    with pytest.raises(TimeoutError, match="did not answer"):
        channels._Store(stopped, 1, 2).gather("text")
    resumed.set()
