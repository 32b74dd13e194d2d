"""A warmed cache holds exactly the keys that the program asks for."""

import sys

import pytest

import knobs
from tests.backends.warm.support import counts, knobs_run, run_strictly, take_record, variants, warm, write
from tests.backends.why.support import Tensor, load
from tests.support import ROOT

pytestmark = pytest.mark.usefixtures("known_triton")

LIBRARY = """
import triton
import triton.language as tl

SCALE = tl.constexpr(2)


@triton.jit
def scaled(value):
    return value * SCALE


@triton.jit(do_not_specialize=["n"])
def fill(x, n, BLOCK: tl.constexpr = 16):
    tl.store(x + tl.arange(0, BLOCK), scaled(n))
"""


@pytest.mark.contract
@pytest.mark.slow
def test_a_script_and_a_module_on_another_target(tmp_path):
    write(tmp_path, LIBRARY, "library.py", "")
    write(
        tmp_path,
        """
        import library
        SHIFT = tl.constexpr(len(sys.argv))

        @triton.jit
        def shifted(value, by: tl.constexpr = 1):
            return value + SHIFT + by

        def make(step):
            step = tl.constexpr(step)

            @triton.jit(
                debug=True,
            )
            def inner(x, n: tl.int64, pair, THEN: tl.constexpr, KIND: tl.constexpr, LIMIT: tl.constexpr):
                value = THEN(shifted(n)) + library.scaled(pair[0]) + step + SHIFT
                tl.store(x, tl.minimum(value.to(KIND), LIMIT))
            return inner

        make(5).warmup(Tensor(address=4), 48, (7, 1), library.scaled, tl.float32, float("inf"), grid=(1,), num_warps=2)
        with knobs.runtime.scope(debug=True):
            library.fill.warmup(Tensor("int32"), 1, grid=(1,))
        """,
    )
    report = warm(take_record(tmp_path), "-t", "sm90")
    assert (counts(report), report["notes"]) == ({"sm90": {"compiled": 2}}, [])
    assert (tmp_path / "work.log").read_text() == "working\n"
    run_strictly(tmp_path, "sm90")


def test_of_a_programs_settings_only_what_kernels_read_is_kept(tmp_path):
    library = """
        import dataclasses, os, triton, triton.language as tl

        @dataclasses.dataclass
        class Settings:
            block: int
            token: str

        settings = Settings(16, os.environ.get("APP_TOKEN"))

        @triton.jit
        def fill(x, BLOCK: tl.constexpr = settings.block):
            tl.store(x + tl.arange(0, BLOCK), 0)
    """
    write(tmp_path, library, "library.py", "")
    write(
        tmp_path,
        """
        import argparse, library
        options = argparse.Namespace(model=library.settings, token=library.settings.token)

        @triton.jit
        def put(x, VALUE: tl.constexpr = options.model.block):
            tl.store(x, VALUE)

        put.warmup(Tensor(), grid=(1,))
        library.fill.warmup(Tensor(), grid=(1,))
        """,
    )
    path = take_record(tmp_path, APP_TOKEN="swordfish")
    assert "swordfish" not in path.read_text()
    knobs.cache.layers = [*knobs.cache.layers, tmp_path / "recorded"]
    report = warm(path)
    assert (counts(report), report["notes"]) == ({"sm80": {"present": 2}}, [])


@pytest.mark.contract
def test_keys_do_not_depend_on_the_order_of_warming(tmp_path, absent_gpu):
    """In some releases, the first kernel to use a helper gets another key than it would as the second."""
    body = "\n@triton.jit\ndef {}(x):\n    tl.store(x, scaled(3))\n"
    library = load(tmp_path, LIBRARY + body.format("first") + body.format("second"))
    knobs.install()
    absent_gpu()
    with knobs.cache.scope(record=(path := tmp_path / "record.jsonl")):
        library.first.warmup(Tensor(), grid=(1,))
        library.second.warmup(Tensor(), grid=(1,))
    report = warm(path)
    assert (counts(report), report["notes"]) == ({"sm80": {"present": 2}}, [])


def test_a_record_from_the_cpu_serves_each_gpu(tmp_path):
    write(
        tmp_path,
        """
        from triton.compiler import ASTSource
        from triton.tools.tensor_descriptor import TensorDescriptor
        Pair = collections.namedtuple("Pair", "data size")
        Mode = enum.Enum("Mode", "FAST EXACT")

        @triton.jit
        def put(x, n, other, MODE: tl.constexpr):
            tl.store(x, 1)

        @triton.jit
        def tile(described):
            described.store([0, 0], described.load([16, 0]))

        for x, n, other, mode in [
            (Tensor(), 16, None, "Dense"),
            (Tensor(size=1 << 31), 32, None, "Dense"),  # the same kernel as the first, except on AMD
            (Tensor(), 1 << 63, True, Mode.FAST),
            (Tensor("bfloat16"), -(1 << 40) + 1, 0.1, (1, 2.5, tl.int8)),
            (Tensor(), 1, Pair(Tensor(address=8), 5), tl.constexpr(3)),
        ]:
            put.warmup(x, n, other, mode, grid=(1,))
        base = Tensor()
        base.dtype = tl.float32
        tile.warmup(TensorDescriptor(base, [64, 64], [64, 1], [16, 16]), grid=(1,))
        signature = {"x": "*i32", "n": "i32", "other": "i32", "MODE": "constexpr"}
        source = ASTSource(put, signature, {"MODE": 0}, {(0,): [["tt.divisibility", 16]]})
        triton.compile(source, options={"num_warps": 1})
        """,
    )
    report = warm(take_record(tmp_path, "cpu"), "-t", "sm90", "-t", "gfx942", "-t", "cpu")
    shared = {"compiled": 6, "present": 1}
    assert counts(report) == {"sm90": shared, "gfx942": {"compiled": 7}, "cpu": shared}
    assert all("direct triton.compile" in each["note"] for each in report["notes"])
    for device in report["targets"]:
        run_strictly(tmp_path, device)


def test_recorded_knobs_apply_unless_the_caller_sets_them(tmp_path):
    write(tmp_path, "import knobs\nknobs.nvidia.disable_ptxas_opt = True\n" + LIBRARY, "library.py", "")
    write(
        tmp_path,
        """
        import library
        del knobs.nvidia.disable_ptxas_opt
        library.fill.warmup(Tensor(), 1, grid=(1,))
        """,
    )
    path = take_record(tmp_path, TRITON_DISABLE_LINE_INFO="yes", KNOBS_CACHE_SIGNING_KEY="hush" * 8)
    assert variants(path)[0]["knobs"] == {"compilation.disable_line_info": "1"} and "hush" not in path.read_text()
    assert warm(path)["notes"] == []  # There would be one if the key were not the recorded one.
    with knobs.scope({"compilation.disable_line_info": False, "cache.on_miss": "error"}):
        report = warm(path)
    assert counts(report) == {"sm80": {"compiled": 1}}
    assert [each["note"].split()[0] for each in report["notes"]] == ["compilation.disable_line_info"]
    run_strictly(tmp_path, "sm80")


def test_a_module_that_differs_from_the_recorded_one(tmp_path):
    library = "import os\n" + LIBRARY.replace("constexpr(2)", "constexpr(int(os.getenv('SCALE', 2)))")
    write(tmp_path, library, "library.py", "")
    write(tmp_path, "import library\nlibrary.fill.warmup(Tensor(), 1, grid=(1,))")
    path = take_record(tmp_path, SCALE="3")

    def note():
        return warm(path)["notes"][0]["note"]

    assert "Both forms were warmed" in note()
    run_strictly(tmp_path, "sm80", SCALE="3")
    write(tmp_path, library.replace("value * SCALE", "value + SCALE + 1"), "library.py", "")
    assert "its present source was warmed" in note()
    run_strictly(tmp_path, "sm80")
    write(tmp_path, "raise SystemExit('needs a GPU')", "library.py", "")
    assert (
        note()
        == "The recorded source was warmed, since a module of library cannot be imported (SystemExit: needs a GPU)."
    )


def test_a_difference_that_the_key_would_hide_is_refused(tmp_path):
    library = "import os\n" + LIBRARY.replace("value * SCALE", "rounded(value * 0.5)")
    write(tmp_path, library + "rounded = getattr(tl, os.getenv('ROUNDING', 'floor'))", "library.py", "")
    write(tmp_path, "import library\nlibrary.fill.warmup(Tensor(), 1, grid=(1,))")
    (failure,) = warm(take_record(tmp_path, ROUNDING="ceil"), status=1)["problems"]
    assert "the global rounded is not what it was" in failure["problem"]


def prove_a_layer(folder, target, **variables):
    """Record real launches on the CPU, warm without a device, and serve them from an imported bundle."""
    workload = [sys.executable, ROOT / "tests/backends/warm/workload.py"]
    hidden = {"CUDA_VISIBLE_DEVICES": "", "KNOBS_RUNTIME_BACKEND": "cpu", "TRITON_CACHE_DIR": str(folder / "recorded")}
    knobs_run(folder, "--record", "record.jsonl", "--", *workload, **hidden)
    assert counts(warm(folder / "record.jsonl", "-t", target)) == {target: {"compiled": 8}}
    command = [sys.executable, "-m", "knobs", "cache"]
    knobs_run(folder, "--", *command, "export", "bundle.tar")
    knobs_run(folder, "--", *command, "import", "bundle.tar", TRITON_CACHE_DIR=str(folder / "layer"))
    strict = {
        "KNOBS_CACHE_LAYERS": f"{folder / 'layer'}:{knobs.cache.layers[0]}",
        "TRITON_CACHE_DIR": str(folder / "fresh"),
    }
    assert (
        knobs_run(folder, "--", *workload, KNOBS_CACHE_ON_MISS="error", **strict, **variables).stdout == "all right\n"
    )
    assert not list(folder.glob("fresh/*/*.ttir"))


def test_a_warmed_layer_serves_the_cpu(tmp_path):
    prove_a_layer(tmp_path, "cpu", KNOBS_RUNTIME_BACKEND="cpu")


@pytest.mark.gpu
def test_a_warmed_layer_serves_the_gpu(tmp_path):
    import torch

    prove_a_layer(tmp_path, "sm{}{}".format(*torch.cuda.get_device_capability()))
