import dataclasses
from pathlib import Path

import pytest

import knobs
from knobs.backends.why import tunings
from tests import process_state
from tests.backends.autotune.conftest import compiled, on_cpu  # noqa: F401
from tests.backends.autotune.kernels import Tuned, double_by_adding
from tests.cli.test_why import why

BLOCKS = (16, 32)


@pytest.fixture(autouse=True)
def empty_history(on_cpu):  # noqa: F811
    for file in Path(knobs.cache.dir).glob(".knobs/why/*"):
        file.unlink()


def reasons():
    return [[change["text"] for change in each["changes"]] for each in why("--json")["tunings"]]


def tune_anew(count=96, **options):
    """Launch as a new process would."""
    process_state.forget_tuning()
    Tuned(**{"blocks": BLOCKS, **options})(count)


@pytest.mark.contract
def test_an_argument_that_keeps_changing_is_named_with_the_remedy():
    tuned = Tuned(blocks=BLOCKS)
    for count in (*range(16, 160, 16), 16):
        tuned(count)
    assert reasons()[:3] == [["first tuning"], ["count 16 → 32"], ["count 32 → 48"]]
    *_, row, more, _, finding, advice = why("double", "-n", "1").splitlines()
    assert row.split()[3:5] == ["tuning:double", "cpu"] and row.endswith("s  count 128 → 144")
    assert "9 tunings" in more
    assert finding.startswith("churn: double tuned 9 times") and "count is in its key and took 9 values" in finding
    assert advice.startswith("  Take count out of key=")
    assert why("--json")["tunings"][0]["key"]["the dtype of source"] == "fp32"


def test_rounded_sizes_are_no_churn():
    tuned = Tuned(blocks=BLOCKS)
    for power in range(4, 13):
        tuned(2**power)
    assert len(reasons()) == 9 and why("--json")["churn"] == []


def test_results_that_are_not_kept_are_churn_and_a_reused_one_is_not_listed():
    for _ in range(9):
        tune_anew()
    (churn,) = why("--json")["churn"]
    assert (churn["compiles"], churn["advice"]) == (8, "Set autotuning.cache = true.")
    knobs.autotuning.cache = True
    tune_anew()
    tune_anew()
    assert reasons()[9:] == [["it was tuned before, but autotuning.cache was off"]]


def test_each_other_cause_is_named(tmp_path, monkeypatch):
    knobs.autotuning.cache = True
    tune_anew()
    tune_anew(blocks=(16, 32, 64))
    with knobs.autotuning.scope(tag="night"):
        tune_anew()
    with knobs.autotuning.scope(dir=tmp_path / "other"):
        tune_anew()
    monkeypatch.setattr(double_by_adding, "__name__", "double")
    tune_anew(function=double_by_adding)
    assert reasons()[1:] == [
        ["its candidates changed (2 → 3)"],
        ["autotuning.tag unset → night"],
        ["it was tuned before, but that result is gone"],
        ["the kernel, a helper or a value that it reads has changed"],
    ]


@dataclasses.dataclass(frozen=True)
class Settings:
    token: str


def test_texts_in_a_key_are_told_apart_but_not_stored():
    tuned = Tuned(blocks=BLOCKS)
    for kind in ("hunter2", "hunter3", Settings("hunter4")):
        tuned(kind=kind)
    _, [one], [other] = reasons()
    assert one.startswith("KIND a text (") and "→ a Settings (" in other
    assert b"hunter" not in Path(knobs.cache.dir, ".knobs/why/tunings-v1.jsonl").read_bytes()


def test_a_tuning_that_raises_is_listed_and_damaged_lines_are_passed_over():
    def fail(*_, **__):
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        tune_anew(do_bench=fail)
    file = Path(knobs.cache.dir, ".knobs/why/tunings-v1.jsonl")
    line = file.read_bytes()
    file.write_bytes(line[:40] + b"\n[]\n\xff" + line.replace(b'"key": {', b'"key": {"n": 1, ') + line)
    tune_anew()
    assert [each.tuning.outcome for each in tunings.of_all_processes()] == ["tuned", "failed"]
    assert reasons() == [["first tuning"]] * 2
