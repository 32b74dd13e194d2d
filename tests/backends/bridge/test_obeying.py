"""The real Triton obeys, on real compiles."""

import asyncio
import contextlib
import ctypes
import gc
import os
import runpy
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import triton

import knobs
from knobs.namespaces import release
from tests import kernels
from tests.kernels import compile_for, warm_up
from tests.support import run_python

pytestmark = [pytest.mark.contract, pytest.mark.filterwarnings("error::knobs.KnobWarning")]


def afresh(absent_gpu):
    """The binary that a compile gives now, with nothing in memory or on disk."""
    absent_gpu("sm80")
    with knobs.compilation.scope(always_compile=True):
        return warm_up().kernel


def runs(tool):
    log = Path(f"{tool}.log")
    return log.read_text().splitlines() if log.exists() else []


@pytest.mark.parametrize("installed", [False, True])
def test_ptxas_runs_for_the_next_compile_and_the_old_binary_returns_after(
    absent_gpu, compile_counter, wrapped_ptxas, installed
):
    if installed:
        knobs.install()
    absent_gpu("sm80")
    tool, old = wrapped_ptxas("ptxas", "-O0"), warm_up()
    with knobs.nvidia.scope():
        knobs.nvidia.ptxas = tool
        new = warm_up()
        assert (len(runs(tool)), new.kernel != old.kernel, warm_up() is new) == (1, True, True)
    assert warm_up() is old
    absent_gpu("sm80")
    assert warm_up().kernel == old.kernel
    assert compile_counter.kernels == ["add", "add"]


def test_tools_that_print_one_version_are_keyed_by_content(wrapped_ptxas):
    keys = []
    for name, arguments in (("a", "-O0"), ("b", "-O1"), ("b", "-O2")):
        knobs.nvidia.ptxas = wrapped_ptxas(name, arguments)
        keys.append(compile_for().hash)
    assert len(set(keys)) == 3


@pytest.mark.parametrize("target", ["sm90", "sm100"])
def test_ptxas_serves_every_target_unless_blackwell_is_set(wrapped_ptxas, target):
    knobs.nvidia.ptxas = tool = wrapped_ptxas("ptxas")
    compile_for(target)
    assert len(runs(tool)) == 1
    if target == "sm100" and release.has("3.6+"):
        knobs.nvidia.ptxas_blackwell = other = wrapped_ptxas("other")
        compile_for(target)
        assert (len(runs(tool)), len(runs(other))) == (1, 1)


def test_knobs_that_triton_freezes_at_import_work_later(absent_gpu, wrapped_ptxas):
    absent_gpu("sm80")
    assert "assert" not in warm_up().asm["ttir"]
    with knobs.runtime.scope(debug=True):
        assert "assert" in warm_up().asm["ttir"]
        assert "assert" in compile_for().asm["ttir"]
    os.environ["TRITON_DEBUG"] = "yes"
    assert "assert" in warm_up().asm["ttir"]
    del os.environ["TRITON_DEBUG"]
    if release.has("3.6+"):
        with knobs.nvidia.scope(ptxas=(tool := wrapped_ptxas("ptxas")), ptxas_options="--maxrregcount=40"):
            warm_up()
            assert "--maxrregcount=40" in runs(tool)[0]
        absent_gpu("sm90")
        with knobs.compilation.scope(instrumentation_mode="consan"):
            assert warm_up().metadata.instrumentation_mode == "consan"


def test_a_direct_change_reaches_the_next_compile_and_after_a_refresh_the_kernels_in_memory(absent_gpu):
    absent_gpu("sm80")
    plain = warm_up()
    os.environ["DISABLE_PTXAS_OPT"] = "1"
    slow = warm_up(block=64)
    assert slow.metadata.DISABLE_PTXAS_OPT == "true"
    knobs.refresh_knobs()
    assert warm_up().kernel != plain.kernel
    del os.environ["DISABLE_PTXAS_OPT"]
    knobs.refresh_knobs()
    assert warm_up() is plain
    assert warm_up(block=64).kernel != slow.kernel


def test_a_default_value_a_folder_and_a_hook_keep_stock_tritons_key(tmp_path):
    targets = ["sm90", "sm80" if knobs.amd.lld_path else "gfx942"]  # on Triton 3.4, gfx942 needs a knob set
    stock = run_python(f"from tests.kernels import *; print(*[compile_for(target).hash for target in {targets}])")
    os.environ.update(TRITON_DISABLE_LINE_INFO="0", TRITON_DEFAULT_FP_FUSION="yes", MLIR_ENABLE_DUMP="", USE_IR_LOC=" ")
    values = {"nvidia.ptxas": knobs.nvidia.ptxas.path, "cache.dump_dir": tmp_path, "nvidia.disable_ptxas_opt": False}
    hits = []
    with knobs.scope({**values, "compilation.listener": lambda *, cache_hit, **_: hits.append(cache_hit)}):
        assert [compile_for(target).hash for target in targets] == stock.stdout.split()
        knobs.amd.scalarize_packed_fops = True
        compile_for("sm90")
    assert hits == [True] * 3


def test_cpp_sees_the_value_that_we_do():
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_char_p
    assert ".loc" in compile_for().asm["ptx"]
    os.environ["DISABLE_MMA_V3"] = " Yes"
    assert "wgmma" not in compile_for("sm90", kernels.matmul, 64).asm["ptx"]
    assert (getenv(b"DISABLE_MMA_V3"), os.environ["DISABLE_MMA_V3"]) == (b"1", " Yes")
    knobs.nvidia.disable_mma_v3 = False
    os.environ["DISABLE_MMA_V3"] = "on"
    assert "wgmma" in compile_for("sm90", kernels.matmul, 64).asm["ptx"]
    del knobs.nvidia.disable_mma_v3
    assert getenv(b"DISABLE_MMA_V3") == b"1"
    os.environ["DISABLE_MMA_V3"] = "ture"
    with pytest.raises(knobs.KnobError, match="DISABLE_MMA_V3='ture'"):
        compile_for()


def test_without_propagation_python_obeys_and_cpp_is_warned_of(tmp_path):
    plain = compile_for()
    knobs.propagate_env = False
    before = dict(os.environ)
    with knobs.scope({"nvidia.disable_ptxas_opt": True, "cache.dir": tmp_path}):
        assert compile_for().kernel != plain.kernel
        assert (dict(os.environ), any(tmp_path.glob("*/add.cubin"))) == (before, True)
    with pytest.warns(knobs.KnobWarning, match="does not reach Triton's C"):
        knobs.nvidia.disable_mma_v3 = True
    unreached = compile_for().hash
    knobs.propagate_env = True
    knobs.nvidia.disable_mma_v3 = True
    assert compile_for().hash != unreached


def test_dumps_and_overrides_work_on_a_warm_cache(absent_gpu, tmp_path, capfd):
    absent_gpu("sm80")
    plain = warm_up()
    for folder in ("one", "two", "one"):
        shutil.rmtree(tmp_path / folder, ignore_errors=True)
        with knobs.scope({"compilation.dump_ir": True, "cache.dump_dir": tmp_path / folder}):
            warm_up()
            compile_for()
        assert {path.suffix for path in (tmp_path / folder).glob("*/add.*")} >= {".ttir", ".ptx", ".cubin"}
    for name, words in (("nvidia.dump_nvptx", ".visible .entry add"), ("compilation.mlir_enable_dump", "IR Dump")):
        with knobs.scope({name: True}):
            assert warm_up().kernel == plain.kernel
        assert words in "".join(capfd.readouterr())

    for path in list((tmp_path / "one").glob("*/add.*")):
        path.write_text(
            path.read_text().replace("arith.addf", "arith.mulf")
        ) if path.suffix == ".ttir" else path.unlink()
    with knobs.scope({"compilation.override": True, "cache.override_dir": tmp_path / "one"}):
        assert "mul.f32" in warm_up().asm["ptx"]
        for path in (tmp_path / "one").glob("*/add.ttir"):
            path.write_text(path.read_text().replace("arith.mulf", "arith.subf"))
        assert "sub.f32" in compile_for().asm["ptx"]
    absent_gpu("sm80")
    assert warm_up().kernel == plain.kernel


def own_value(number):
    """Compile with this thread's or task's architecture, directly and through the JIT."""
    arch = ("sm80", "sm86", "sm87", "sm89")[number % 4]
    found = [knobs.runtime.override_arch, triton.knobs.runtime.override_arch, warm_up().metadata.arch]
    assert found == [arch] * 3
    assert ("assert" in warm_up().asm["ttir"]) == ("assert" in compile_for().asm["ttir"]) == (number >= 4)


def local_for(number):
    return knobs.runtime.local(override_arch=("sm80", "sm86", "sm87", "sm89")[number % 4], debug=number >= 4)


def test_threads_parse_kernels_at_once():
    def switch(*_):  # as a finalizer that runs Python may
        time.sleep(0.0005)

    def parse(depth):
        return parse(depth - 1) if depth else [kernels.matmul.parse().body[0].name for _ in range(20)][-1]

    knobs.refresh_knobs()
    usual = gc.get_threshold()
    gc.set_threshold(50)
    gc.callbacks.append(switch)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert set(pool.map(parse, range(4))) == {"matmul"}
    finally:
        gc.callbacks.remove(switch)
        gc.set_threshold(*usual)


def test_threads_and_tasks_compile_with_their_own_local_values(absent_gpu):
    absent_gpu("sm80")
    together = threading.Barrier(8, timeout=120)

    def in_thread(number):
        with local_for(number), contextlib.ExitStack() as on_failure, contextlib.suppress(threading.BrokenBarrierError):
            on_failure.callback(together.abort)
            for _ in range(3):
                together.wait()
                own_value(number)
            on_failure.pop_all()

    async def in_task(number):
        with local_for(number):
            for _ in range(3):
                await asyncio.sleep(0)
                own_value(number)

    async def tasks():
        await asyncio.gather(*map(in_task, range(8)))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(in_thread, range(8)))
    assert not together.broken
    absent_gpu("sm80")
    asyncio.run(tasks())


@pytest.mark.parametrize("flips", [1, 99])
def test_a_knob_that_changes_under_a_compile_poisons_no_entry(absent_gpu, monkeypatch, flips):
    from triton.backends.nvidia.compiler import CUDABackend

    absent_gpu("sm80")
    make_ptx, remaining = CUDABackend.make_ptx, iter(range(flips))

    def flip_first(*args):
        if next(remaining, None) is not None:
            knobs.nvidia.disable_ptxas_opt = not knobs.nvidia.disable_ptxas_opt
        return make_ptx(*args)

    told = pytest.warns(knobs.KnobWarning, match="cache will not serve it") if flips > 1 else contextlib.nullcontext()
    with monkeypatch.context() as patched, told:
        patched.setattr(CUDABackend, "make_ptx", flip_first)
        warm_up()
    served = []
    for value in (False, True):
        knobs.nvidia.disable_ptxas_opt = value
        served.append(warm_up().kernel)
    for value in (False, True):
        knobs.nvidia.disable_ptxas_opt = value
        assert afresh(absent_gpu) == served[value] != served[not value]


def test_an_asynchronous_compile_has_the_knobs_of_its_request(absent_gpu):
    if not release.has("3.5+"):
        assert not hasattr(triton, "AsyncCompileMode")
        return
    absent_gpu("sm80")
    go = threading.Event()
    with ThreadPoolExecutor(1) as pool, triton.AsyncCompileMode(pool):
        pool.submit(go.wait, 60)
        with knobs.nvidia.scope(disable_ptxas_opt=True):
            scoped = warm_up()
        with knobs.runtime.local(override_arch="sm86"):
            local = warm_up()
        with knobs.compilation.scope(disable_line_info=True):
            native = warm_up()
        go.set()
    with knobs.nvidia.scope(disable_ptxas_opt=True):
        assert scoped.result().kernel == afresh(absent_gpu)
    assert local.result().metadata.arch == "sm86"
    assert ".loc\t" not in native.result().asm["ptx"]


def test_a_changed_global_is_not_served_the_earlier_binary(tmp_path):
    knobs.refresh_knobs()
    path = tmp_path / "scaled.py"
    path.write_text(
        "import triton, triton.language as tl\n"
        "FACTOR = tl.constexpr(factor)\n"
        "@triton.jit\n"
        "def helper(value):\n"
        "    return value * FACTOR\n"
        "@triton.jit\n"
        "def scaled(x, count, BLOCK: tl.constexpr):\n"
        "    tl.store(x, helper(tl.load(x)))\n"
    )
    binaries = [compile_for(kernel=runpy.run_path(path, {"factor": factor})["scaled"]).kernel for factor in (3, 5, 3)]
    assert binaries[0] == binaries[2] != binaries[1]
