import json
import os
import subprocess
import sys

import pytest
from click.testing import CliRunner

import knobs
from knobs.backends.kernels import cards
from knobs.backends.workers.connection import MAX_GROWTH
from knobs.cli.main import cli
from tests import kernels
from tests.backends.cache.servers import redis_server
from tests.backends.warm.conftest import known_triton as known_triton
from tests.backends.warm.support import counts, knobs_run, take_record, warm, write

pytestmark = pytest.mark.usefixtures("known_triton")

PUT = "import triton, triton.language as tl\n@triton.jit\ndef put(x):\n    tl.store(x, 1)\n"
HEADER = '{"format": "knobs-record", "version": 1}\n'


@pytest.fixture
def path(tmp_path, absent_gpu):
    """A record of two variants. Its lines are the header, a definition and those two."""
    absent_gpu()
    with knobs.cache.scope(record=tmp_path / "record.jsonl", dir=tmp_path / "recorded", layers=[]):
        kernels.warm_up(block=16)
        kernels.warm_up(block=32)
    return tmp_path / "record.jsonl"


def test_it_skips_what_is_there_and_reads_joined_and_resaved_records(path):
    (file := path.with_name("serving.toml")).write_text("locked = ['cache.on_miss']\ncache.on_miss = 'error'\n")
    assert counts(warm(path, "-j2", "-t", "SM_80", "-t", "sm80", "--file", str(file))) == {"sm80": {"compiled": 2}}
    path.write_bytes(2 * (b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n")))
    header, row, summary = warm(path, as_json=False).splitlines()
    assert header.split() == ["target", "compiled", "present", "rejected", "failed"]
    assert row.split() == ["sm80", "0", "2", "0", "0"] and summary.startswith(f"Warmed {knobs.cache.dir}")


def test_a_rule_beats_a_recorded_knob_and_an_idle_one_warns(path):
    header, definition, variant, _ = path.read_text().splitlines()
    line = json.loads(variant) | {"knobs": {"runtime.debug": "true", "compilation.disable_line_info": "1"}}
    path.write_text("\n".join([header, definition, json.dumps(line)]))
    rules = ["--set", "ad?:runtime.debug=0", "--set", "ad?:compilation.disable_line_info=1"]
    command = [sys.executable, "-m", "knobs", "warm", path, *rules, "--set", "addd:runtime.debug=1"]
    done = knobs_run(path.parent, "--", *command)
    assert "runtime.debug is not as it was recorded" in done.stdout and "disable_line_info" not in done.stdout
    assert done.stderr.count("matched no kernel") == 1 and "'addd'" in done.stderr and "rules.py" not in done.stderr
    shown = knobs_run(path.parent, "--", sys.executable, "-m", "knobs", "cache", "show", "add", "--json")
    assert [list(each["knobs"]) for each in json.loads(shown.stdout)] == [["compilation.disable_line_info"]]


def test_it_goes_on_past_each_kind_of_failure(path):
    good = json.loads(path.read_text().splitlines()[-1])
    faults = {
        "power of 2": {"arguments": good["arguments"] | {"BLOCK": 3}},
        "argument BLOCK: a record cannot hold a Foo": {"arguments": good["arguments"] | {"BLOCK": {"opaque": "a Foo"}}},
        "no longer has the argument gone": {"arguments": good["arguments"] | {"gone": 1}},
        "waves_per_eu": {"options": {"waves_per_eu": 2}},
        "knob nvidia.ptxas cannot be applied": {"knobs": {"nvidia.ptxas": str(path.parent / "ptxas")}},
    }
    header, definition, *rest = path.read_text().splitlines()
    path.write_text(
        "\n".join([header, definition, *(json.dumps(good | each) for each in faults.values()), "{cut", *rest])
    )
    *lines, summary = warm(path, status=1, as_json=False).splitlines()
    assert lines[1].split() == ["sm80", "2", "0", "0", "5"] and summary.startswith("Partly warmed")
    for number, (line, text) in enumerate(zip(lines[2:], [*faults, "is damaged"], strict=True), 3):
        assert text in line and f"{path}:{number}" in line


def test_a_crash_or_a_hang_costs_one_variant(tmp_path):
    for name in ("crashes", "works", "hangs"):
        write(tmp_path, PUT, f"{name}.py", "")
    write(tmp_path, "for name in 'crashes', 'works', 'hangs':\n    __import__(name).put.warmup(Tensor(), grid=(1,))")
    path = take_record(tmp_path)
    write(tmp_path, "import os; print('last words', flush=True); os.kill(os.getpid(), 9)", "crashes.py", "")
    write(tmp_path, "import time; time.sleep(1000)", "hangs.py", "")
    lines = path.read_text().splitlines(keepends=True)
    path.write_text("".join(lines[:-2]))
    report = warm(path, status=1)
    assert counts(report) == {"sm80": {"compiled": 1, "failed": 1}}
    assert report["problems"][0]["problem"] == "the compiling process ended (Killed): last words"
    path.write_text("".join([lines[0], *lines[-2:]]))
    assert "raise --timeout" in warm(path, "--timeout", "1", status=1)["problems"][0]["problem"]


def test_a_worker_that_has_grown_is_replaced(tmp_path):
    for name, size in (("small", 0), ("large", MAX_GROWTH + (32 << 20)), ("after", 0)):
        ballast = f"import os; print(os.getpid(), file=open({str(tmp_path / name)!r}, 'w')); kept = b'x' * {size}\n"
        write(tmp_path, ballast + PUT, f"{name}.py", "")
    write(tmp_path, "for name in 'small', 'large', 'after':\n    __import__(name).put.warmup(Tensor(), grid=(1,))")
    warm(take_record(tmp_path))
    small, large, after = (int((tmp_path / name).read_text()) for name in ("small", "large", "after"))
    assert small == large != after


def test_it_says_what_of_a_script_it_cannot_reproduce(tmp_path):
    write(
        tmp_path,
        """
        class Sizes:
            BLOCK = 16
        SIZES = tl.constexpr(Sizes)

        @triton.jit
        def classy(x):
            tl.store(x, SIZES.value.BLOCK)

        @triton.jit
        def plain(x):
            tl.store(x, 1)

        classy.warmup(Tensor(), grid=(1,))
        plain.warmup(Tensor(), grid=(1,))
        """,
    )
    path = take_record(tmp_path)
    write(tmp_path, "# edited")
    report = warm(path, "-t", "sm80", "-t", "sm90", status=1)
    assert counts(report) == {"sm80": {"compiled": 2}, "sm90": {"compiled": 1, "failed": 1}}
    problem = report["problems"][0]["problem"]
    assert "classy uses the global SIZES, and a record cannot hold the class Sizes" in problem
    assert "it can be warmed only for sm80" in problem
    assert "train.py has changed since it was recorded" in report["notes"][0]["note"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        ("", "is not a record"),
        ("[" * 100_000, "is not a record"),
        ("x" * (9 << 20), "more than 8 MiB"),
        (HEADER.replace("1", "3"), "version 3"),
        (HEADER, "holds no kernel"),
    ],
    ids=range(6),
)
def test_a_file_that_is_no_record(tmp_path, content, message):
    if content is not None:
        (tmp_path / "file").write_text(content)
    assert message in warm(tmp_path / "file", status=1)


def test_other_bad_input(path, tmp_path):
    assert "Or name a card: a100, b200" in warm(path, "-t", "h1000", status=1)
    assert "--max-spills has nothing to judge" in warm(path, "-t", "cpu", "--max-spills", "0", status=1)
    os.mkfifo(tmp_path / "pipe")
    assert "not a regular file" in warm(tmp_path / "pipe", status=1)
    knobs.cache.dir = path / "cache"
    assert "Cannot warm" in warm(path, status=1)


def test_run_refuses_to_record_over_another_file(tmp_path):
    (tmp_path / "train.py").write_text("print('ran')")
    done = knobs_run(tmp_path, "--record", "train.py", "--", sys.executable, "train.py", check=False)
    assert (done.returncode, done.stdout) == (1, "") and "is not a record" in done.stderr
    assert (tmp_path / "train.py").read_text() == "print('ran')"


def test_a_bucket_has_every_variant_when_it_ends(path, tmp_path):
    knobs.cache.remote = (tmp_path / "bucket").as_uri()
    assert counts(warm(path, "-j1", "-t", "sm80")) == {"sm80": {"compiled": 2}}
    assert len(list(tmp_path.glob("bucket/entries/*/__entry__*"))) == 2 and not list(tmp_path.glob("bucket/leases/*"))


def test_the_last_upload_does_not_fail_in_silence(path, tmp_path):
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:-1]))
    (tmp_path / "bucket").mkdir()
    (tmp_path / "bucket/entries").symlink_to("nowhere")  # It reads as empty, and takes no write.
    knobs.cache.remote = (tmp_path / "bucket").as_uri()
    assert "refuses writes" in warm(path, as_json=False)


def test_it_reports_a_kernel_that_comes_out_otherwise_than_in_the_program(tmp_path, monkeypatch):
    write(
        tmp_path,
        """
        import os

        @(getattr(triton, "constexpr_function", None) or tl.constexpr_function)
        def rows():
            return int(os.environ["ROWS"])

        @triton.jit
        def fill(x):
            tl.store(x, rows())

        fill.warmup(Tensor(), grid=(1,))
        """,
    )
    path = take_record(tmp_path, ROWS="2")
    monkeypatch.setenv("ROWS", "3")
    assert "front end makes other IR of it here" in warm(path, status=1)["problems"][0]["problem"]
    monkeypatch.setenv("ROWS", "2")
    assert counts(warm(path)) == {"sm80": {"compiled": 1}}


TUNED = """
import triton, triton.language as tl
from sizes import BLOCKS

@triton.autotune([triton.Config({"BLOCK": each}, num_warps=each // 8) for each in BLOCKS], ["N"])
@triton.heuristics({"HALF": lambda given: given["BLOCK"] // 2})
@triton.jit
def fill(x, N: tl.constexpr, BLOCK: tl.constexpr, HALF: tl.constexpr):
    tl.static_assert(BLOCK >= N)
    tl.store(x + tl.arange(0, BLOCK), 1)
"""


def card_with(folder, **limits):
    (folder / "card.json").write_text(cards.load("a100")._replace(**limits).text())
    return str(folder / "card.json")


def test_what_does_not_fit_the_card_or_spills_fails(tmp_path, absent_gpu):
    knobs.install()
    absent_gpu()
    with knobs.cache.scope(record=tmp_path / "record.jsonl"):
        kernels.warm_up(kernels.add, num_warps=64)
        kernels.warm_up(kernels.softmax, 2048, maxnreg=24, num_warps=2)
    _, row, _, misfit, _ = warm(tmp_path / "record.jsonl", status=1, as_json=False).splitlines()
    assert row.split() == ["sm80", "0", "1", "0", "1"]
    assert misfit.split(None, 4) == ["add", "sm80", "1", "failed", "needs 2,048 threads, and the card has 1,024"]

    small = card_with(tmp_path, shared_memory=1)
    report = warm(tmp_path / "record.jsonl", "-t", "A100", "-t", small, "--max-spills", "3", status=1)
    assert counts(report) == {"sm80": {"failed": 2}}
    problems = {each["card"]: each["problem"] for each in report["misfits"] if each["kernel"] == "softmax"}
    assert problems["A100"].endswith("spills, and --max-spills is 3") and "bytes of shared memory" in problems[small]
    listed = CliRunner().invoke(cli, ["cache", "ls", "--target", "a100"]).output
    assert "softmax" in listed and "warning" not in listed


def test_each_call_needs_one_candidate_that_fits_and_the_candidates_must_be_the_modules(tmp_path, monkeypatch):
    write(tmp_path, TUNED, "library.py", "")
    write(tmp_path, "import os\nBLOCKS = [8, int(os.environ.get('WIDE', 32))]", "sizes.py", "")
    write(
        tmp_path,
        """
        from library import fill
        fill.do_bench = lambda call, quantiles: (call(), [1.0] * 3)[1]
        for n in (8, 32):
            fill.run(Tensor(), n, grid=(1,), warmup=True)
        """,
    )
    path = take_record(tmp_path)
    # The call with N=8 has a candidate of one warp. That with N=32 has only the one of four.
    report = warm(path, "-t", card_with(tmp_path, threads=32), status=1)
    assert counts(report) == {"sm80": {"compiled": 2, "rejected": 1, "failed": 1}} and not report["notes"]
    assert [(each["status"], each["variants"]) for each in report["misfits"]] == [("failed", 1), ("passed over", 1)]

    monkeypatch.setenv("WIDE", "64")
    assert "other candidates than in the recorded program" in warm(path, "--winners")["notes"][0]["note"]
    write(tmp_path, "BLOCKS = [8, 64, 128]", "sizes.py", "")
    problem = warm(path, "--winners", status=1)["problems"][0]["problem"]
    assert "no longer those of library: 2 new, 1 gone" in problem


def test_two_processes_with_one_redis_divide_a_record(path, tmp_path):
    # Each process's assembler waits for the other's, so neither can finish by waiting for the other's variant.
    meeting = tmp_path / "meeting"
    meeting.mkdir()
    ptxas = tmp_path / "ptxas"
    ptxas.write_text(
        f'#!/bin/sh\nif [ "$1" != --version ]; then\n  touch "{meeting}/$RANK"\n'
        f'  until [ -e "{meeting}/0" ] && [ -e "{meeting}/1" ]; do sleep 0.05; done\nfi\n'
        f'exec "{knobs.nvidia.ptxas.path}" "$@"\n'
    )
    ptxas.chmod(0o755)
    command = [sys.executable, "-m", "knobs", "warm", path, "-j1", "--no-modules", "--json", "--timeout", "60"]
    with redis_server() as server:
        shared = {"KNOBS_REDIS_URL": server.url, "KNOBS_CACHE_SIGNING_KEY": "k" * 32, "TRITON_PTXAS_PATH": str(ptxas)}
        processes = [
            subprocess.Popen(
                command,
                env=os.environ | shared | {"RANK": rank, "TRITON_CACHE_DIR": str(tmp_path / rank)},
                stdout=subprocess.PIPE,
            )
            for rank in "01"
        ]
        reports = [json.loads(process.communicate()[0]) for process in processes]
        assert [counts(report) for report in reports] == [{"sm80": {"compiled": 1, "present": 1}}] * 2
        assert not server.client.keys("*__lease__*")
    assert [len(list(tmp_path.glob(f"{rank}/*/add.cubin"))) for rank in "01"] == [2, 2]
