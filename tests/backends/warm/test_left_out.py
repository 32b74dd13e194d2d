"""Variants with a value that a record leaves out. It holds their front end's output instead."""

import os
import sys
from pathlib import Path

import pytest

import knobs
from tests.backends.warm.support import counts, knobs_run, run_strictly, take_record, variants, warm, write

pytestmark = pytest.mark.usefixtures("known_triton")

SQUARE = """
    @triton.jit
    def square(x, URL: tl.constexpr):
        at = x + tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
        tl.store(at, tl.dot(tl.load(at), tl.load(at)))

    square.warmup(Tensor(), "redis://me:swordfish@home/0", grid=(1,))
"""


def test_a_urls_password_is_left_out_and_each_variant_is_warmed(tmp_path):
    write(
        tmp_path,
        """
        import os
        HOME = tl.constexpr(f"redis://me:{os.environ['APP_TOKEN']}@home/0")

        @triton.jit
        def put(x, URL: tl.constexpr):
            tl.store(x, URL == HOME)

        for url in (HOME.value, HOME.value.replace("@", "1@"), HOME.value.replace("@", "2@")):
            put.warmup(Tensor(), url, grid=(1,))
        """,
    )
    os.environ["APP_TOKEN"] = "swordfish"
    path = take_record(tmp_path)
    assert "swordfish" not in path.read_text()
    assert counts(warm(path)) == {"sm80": {"compiled": 3}}
    run_strictly(tmp_path, "sm80")


def test_a_variant_whose_ir_has_a_password_is_not_recorded(tmp_path):
    write(
        tmp_path,
        """
        import os

        @triton.jit
        def show(x, URL: tl.constexpr):
            tl.device_print(URL, tl.load(x))

        for url in ("plain", f"redis://me:{os.environ['APP_TOKEN']}@home/0"):
            show.warmup(Tensor(), url, grid=(1,))
        """,
    )
    done = knobs_run(
        tmp_path, "--record", "record.jsonl", "--", sys.executable, "train.py", "sm80", APP_TOKEN="swordfish"
    )
    path = tmp_path / "record.jsonl"
    assert "lacks kernel show: its IR holds a URL with a password" in done.stderr
    assert len(variants(path)) == 1 and "swordfish" not in path.read_text() + done.stderr


@pytest.mark.parametrize("change", ["a knob", "the release"])
def test_the_output_is_not_stored_under_a_key_that_stands_for_another(tmp_path, change):
    write(tmp_path, SQUARE)
    path = take_record(tmp_path)
    if change == "a knob":
        knobs.language.fp32_default = "ieee"  # The front end writes it into each dot.
    else:
        path.write_text(path.read_text().replace('"triton": "3.', '"triton": "2.'))
    assert "only for sm80, and as it was recorded" in warm(path, status=1, as_json=False)
    assert not list(Path(knobs.cache.dir).glob("*/*.cubin"))


def test_a_target_is_warmed_from_its_own_line(tmp_path):
    write(tmp_path, SQUARE)
    take_record(tmp_path, "sm80")
    assert counts(warm(take_record(tmp_path, "sm90"), "-t", "sm90")) == {"sm90": {"compiled": 1}}
    run_strictly(tmp_path, "sm90")


def test_a_call_that_does_not_fit_fails_beside_one_that_does(tmp_path):
    write(
        tmp_path,
        """
        import contextlib, torch

        @triton.autotune([triton.Config({"ROWS": 16}), triton.Config({"ROWS": 32})], key=["DEPTH"])
        @triton.jit
        def product(x, DEPTH: tl.constexpr, ROWS: tl.constexpr):
            rows, depth = tl.arange(0, ROWS), tl.arange(0, DEPTH[1])
            left, right = tl.load(x + rows[:, None] + depth[None, :]), tl.load(x + depth[:, None] + rows[None, :])
            tl.store(x + rows[:, None] + rows[None, :], tl.dot(left, right))

        for depth in (16, 2048):
            with contextlib.suppress(triton.OutOfResources):
                product[(1,)](torch.zeros(4096, dtype=torch.float16, device="cuda"), ("depth", depth))
        """,
        prelude="import triton, triton.language as tl\n",
    )
    command = ["--pretend", "l4", "--skip-launches", "--record", "record.jsonl", "--", sys.executable, "train.py"]
    knobs_run(tmp_path, *command)
    assert counts(warm(tmp_path / "record.jsonl", status=1))["sm89"]["failed"] == 2
