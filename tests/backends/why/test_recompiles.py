import time
from pathlib import Path

import pytest
import torch

import knobs
from knobs.backends.timeline import spans
from knobs.backends.why import recompiles
from tests.cli.test_why import why


@pytest.fixture(autouse=True)
def fresh_dynamo():
    knobs.install()
    torch._dynamo.reset()
    yield
    torch._dynamo.reset()


def reasons():
    return [each["changes"][0]["text"] for each in why("--json")["recompiles"]]


def step(x):
    return x * 2


def test_a_size_that_keeps_recompiling_is_named_with_the_remedy():
    compiled = torch.compile(step, backend="eager", dynamic=False)
    with torch._dynamo.config.patch(recompile_limit=5):
        for size in range(3, 9):
            compiled(torch.ones(2, size))
    _, first, *_, last, _, finding, advice = why("step").splitlines()
    assert "dynamo:step" in first and first.endswith("s  size 1 of x 3 → 4")
    assert "gave up  size 1 of x" in last
    assert finding.startswith("churn: step recompiled 4 times") and "size 1 of x keeps changing" in finding
    assert "mark_dynamic(x, 1)" in advice


def test_one_recompile_in_each_of_many_processes_is_no_churn(monkeypatch):
    for process in "abcd":
        monkeypatch.setattr(recompiles, "_RANDOM", process)
        torch._dynamo.reset()
        compiled = torch.compile(step, backend="eager")
        for size in (3, 4, 5):
            compiled(torch.ones(size))
    assert reasons() == ["size 0 of x 3 → 4"] * 4 and why("--json")["churn"] == []


def test_other_arguments_are_named_and_their_values_are_not_stored():
    @torch.compile(backend="eager", dynamic=False)
    def forward(batch, token, items):
        return batch["input_ids"].sum() + batch["Hunter-2"].sum() + len(token) + len(items)

    arguments = {"batch": {"input_ids": torch.ones(2), "Hunter-2": torch.ones(2)}, "token": "Hunter3", "items": [1]}
    for change in (
        {},
        {"token": "Hunter4"},
        {"items": [1, 2]},
        {"batch": {"input_ids": torch.ones(2).double(), "Hunter-2": torch.ones(2)}},
        {"batch": {"input_ids": torch.ones(2).double(), "Hunter-2": torch.ones(3)}},
    ):
        arguments |= change
        forward(**arguments)
    assert reasons() == [
        "the value of token changed",
        "the length of items changed",
        "the dtype of batch['input_ids'] Float → Double",
        "size 0 of batch[…] 2 → 3",
    ]
    assert b"Hunter" not in Path(knobs.cache.dir, ".knobs/why/recompiles-v1.jsonl").read_bytes()


def test_a_branch_on_a_dynamic_size_is_named():
    @torch.compile(backend="eager", dynamic=True)
    def forward(x):
        return x + 1 if x.shape[0] > 10 else x - 1

    forward(torch.ones(5))
    forward(torch.ones(20))
    assert reasons() == ["size 0 of x changed"]


def test_the_timeline_has_the_forward_and_the_backward(tmp_path, monkeypatch):
    (tmp_path / "timeline").touch()
    monkeypatch.setattr(spans, "_path", str(tmp_path / "timeline"))
    began = time.monotonic_ns()
    torch.compile(step, backend="aot_eager")(torch.ones(2, requires_grad=True)).sum().backward()
    forward, backward = spans.read(tmp_path / "timeline")
    assert (forward.kind, forward.name, backward.name) == ("torch.compile", "step", "backward of step")
    assert began < forward.start < forward.end < backward.start < backward.end < time.monotonic_ns()
