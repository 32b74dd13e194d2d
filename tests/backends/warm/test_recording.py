import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton

import knobs
from knobs.backends.warm.record import record_file
from knobs.core.errors import KnobWarning
from tests import kernels
from tests.backends.warm.support import counts, take_record, variants, warm, write, zero

pytestmark = pytest.mark.usefixtures("known_triton")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "record.jsonl"


def test_hits_count_and_no_data_is_kept(path):
    knobs.runtime.backend = "cpu"
    values = torch.full((4321,), 98765.0)

    def launch(count):
        kernels.add[(1,)](values, values, values, count, BLOCK=16)

    launch(4321)
    with knobs.cache.scope(record=path):
        launch(4321)
        launch(4319)
    launch(32)
    (variant,) = variants(path)
    assert variant["arguments"]["left"] == {"tensor": "torch.float32", "aligned": True, "over_2gib": False}
    assert (variant["arguments"]["count"], variant["arguments"]["BLOCK"]) == ({"integer": "i32", "aligned": False}, 16)


def test_every_rank_adds_to_one_file(tmp_path):
    write(
        tmp_path,
        """
        import multiprocessing, os
        from tests import kernels

        def rank(number):
            kernels.warm_up(block=16)
            kernels.warm_up(block=32 << number)
            os._exit(0)

        if __name__ == "__main__":
            contexts = map(multiprocessing.get_context, ["fork", "spawn"])
            ranks = [context.Process(target=rank, args=(n,)) for n, context in enumerate(contexts)]
            for each in ranks:
                each.start()
            for each in ranks:
                each.join()
        """,
    )
    assert sorted(line["arguments"]["BLOCK"] for line in variants(take_record(tmp_path))) == [16, 32, 64]


def tuned(blocks, **options):
    timings = iter(range(len(blocks)))

    def first_wins(call, quantiles):
        call()
        return [next(timings)] * 3

    return triton.autotune([triton.Config({"BLOCK": each}) for each in blocks], [], do_bench=first_wins, **options)(
        zero
    )


def test_candidates_are_listed_even_if_nothing_is_tuned(path):
    knobs.runtime.backend = "cpu"
    kernel = tuned([8, 16, 32], prune_configs_by={"early_config_prune": lambda configs, *_, **__: configs[:2]})
    out = torch.ones(64)
    kernel[(1,)](out)
    out.fill_(1)
    knobs.cache.record = path
    kernel[(1,)](out)
    roles = [(line["autotune"], line["arguments"]["BLOCK"]) for line in variants(path)]
    assert roles == [("winner", 8), ("candidate", 8), ("candidate", 16)]
    assert out.sum() == 56


def test_candidates_that_the_cache_has_are_not_recorded_as_direct_compiles(path):
    knobs.install()
    knobs.runtime.backend = "cpu"
    tuned([8, 16])[(1,)](torch.ones(64))
    zero.device_caches.clear()
    knobs.cache.record = path
    tuned([8, 16])[(1,)](torch.ones(64))
    assert sorted(line.get("autotune", "direct") for line in variants(path)) == ["candidate", "candidate", "winner"]


def test_winners_or_all_candidates(path):
    with knobs.scope({"runtime.backend": "cpu", "cache.record": path}):
        tuned([8, 16, 64])[(1,)](torch.ones(64))
    report = warm(path, "-t", "sm80", "--winners")
    assert counts(report) == {"sm80": {"compiled": 1}} and "It won on cpu" in report["notes"][0]["note"]
    report = warm(path, "-t", "sm80")
    assert counts(report) == {"sm80": {"compiled": 1, "present": 1, "rejected": 1}}
    assert report["complete"] and "too wide" in report["problems"][0]["problem"]


def test_a_preloaded_kernel_is_not_tied_to_its_target(path, absent_gpu):
    absent_gpu()
    saved = []
    with knobs.runtime.scope(jit_cache_hook=lambda compile, **_: saved.append(compile["specialization_data"]) or True):
        kernels.warm_up(num_warps=2)
    with knobs.cache.scope(record=path):
        kernels.add.preload(saved[0])
    assert variants(path)[0]["options"] == {"num_warps": 2}


@pytest.mark.parametrize("content", ["notes\n", '{"format": "knobs-record", "version": 3}\n'])
def test_another_file_is_left_alone_and_the_job_goes_on(path, absent_gpu, content):
    absent_gpu()
    path.write_text(content)
    knobs.cache.record = path
    with pytest.warns(KnobWarning, match="lacks kernel add: .* (not a record|version 3)"):
        assert kernels.warm_up().asm["cubin"]
    assert path.read_text() == content


def test_writers_share_a_file_and_outlast_a_cut_line(path):
    def line(number):
        return {"definition": str(number), "triton": "3", "roots": [], "functions": []}

    def add_all(_):
        writer = record_file.Writer(path)
        for number in range(50):
            writer.add(line(number))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add_all, range(4)))
    assert path.read_text().splitlines()[1:] == [json.dumps(line(number)) for number in range(50)]
    os.truncate(path, path.stat().st_size - 5)
    add_all(0)
    assert list(record_file.read(path))[-2:] == [(51, None), (52, line(49))]


def test_a_tilde_means_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert record_file.start("~/record.jsonl", {})["KNOBS_CACHE_RECORD"] == str(tmp_path / "record.jsonl")
    assert "holds no kernel" in warm("~/record.jsonl", status=1, as_json=False)
