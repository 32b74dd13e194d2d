"""The backend as Triton and its users meet it: selection, the cache, hooks, threads and errors."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from triton.compiler import ASTSource

import knobs
from knobs.backends import cpu, probes
from knobs.backends.build import BuildError, LoadError
from tests.backends.cpu import kernels
from tests.support import executable, run_python

SIGNATURE = {"source": "*fp32", "target": "*fp32", "count": "i32", "BLOCK": "constexpr"}


@pytest.fixture
def copy():
    """The copy kernel, with nothing in memory."""
    return triton.jit(kernels.copy.fn)


@pytest.fixture
def compiles():
    """For each kernel that Triton asks the cache for, whether it had to be compiled."""
    seen = []
    knobs.compilation.listener = lambda *, cache_hit, **_: seen.append(not cache_hit)
    return seen


@pytest.mark.contract
def test_the_first_case(copy, compiles):
    x, padded = torch.randn(10), torch.full((30,), 7.0)
    before = cpu.launch_count()
    for _ in range(101):
        copy[(10,)](x, padded[10:20], 10, BLOCK=16)
    assert padded.tolist() == [7] * 10 + x.tolist() + [7] * 10
    assert compiles == [True]
    assert cpu.launch_count() - before == 101


@pytest.mark.contract
@pytest.mark.slow
def test_it_changes_nothing_until_selected_and_can_be_left():
    done = run_python("""
        import gc, triton, knobs
        from knobs.backends import cpu, probes
        from tests.backends.cpu import kernels

        class Tensor:
            dtype = triton.language.float32
            def data_ptr(self):
                return 0

        def state():
            return dict(triton.backends.backends), dict(vars(triton.runtime.driver)), probes.has_triton_cpu_backend()

        before = state()
        assert not before[2] and cpu.launch_count() == 0
        with knobs.runtime.scope(backend="cpu"):
            assert probes.has_triton_cpu_backend()
            kernel = triton.jit(kernels.copy.fn)
            kernel[(1,)](Tensor(), Tensor(), 0, BLOCK=16)
        assert state() == before
        del kernel
        gc.collect()
        cpu.activate()
        assert triton.runtime.driver.active.get_current_target() == cpu.target()
        cpu.deactivate()
        assert state() == before
    """, env={"KNOBS_RUNTIME_BACKEND": None})  # fmt: skip
    assert done.stderr == ""


def test_a_second_process_starts_no_compiler():
    code = """
        import sys
        started = []
        sys.addaudithook(lambda event, args: event == "subprocess.Popen" and started.append(args[0]))
        import ctypes, knobs, triton
        from tests.backends.cpu import kernels

        class Floats(ctypes.c_float * 3):
            dtype = triton.language.float32
            data_ptr = lambda self: ctypes.addressof(self)

        knobs.install()
        out = Floats()
        kernels.copy[(1,)](Floats(1, 2, 3), out, 3, BLOCK=16)
        print(list(out), bool(set(started) - {"/sbin/ldconfig"}))  # which a torch for CUDA runs on import
    """
    outputs = [run_python(code, env={"KNOBS_RUNTIME_BACKEND": "cpu"}).stdout for _ in range(2)]
    assert outputs == ["[1.0, 2.0, 3.0] True\n", "[1.0, 2.0, 3.0] False\n"]


@pytest.mark.contract
def test_compiling_ahead_of_time(copy):
    cpu.deactivate()
    kernel = triton.compile(ASTSource(copy, SIGNATURE, {"BLOCK": 16}), target=cpu.target("generic"))
    assert not probes.has_triton_cpu_backend()
    assert kernel.metadata.arch == "generic"
    assert "knobs_kernel" not in kernel.asm["ttir"] and "KERNEL(" in kernel.asm["c"]

    cpu.activate()
    x, out = torch.randn(2, 20)
    kernel[(2, 1, 1)](x, out, 20, 16)
    assert torch.equal(out, x)


def test_each_setting_but_threads_gives_another_kernel(copy, compiles):
    x = torch.zeros(4)
    settings = [{}, {"threads": 2}, {"opt_level": 1}, {"arch": "generic"}, {"fast_math": True}]
    settings += [{"check_bounds": True}, {"check_bounds": False}]
    hashes = []
    for changes in settings * 2:
        with knobs.cpu.scope(**changes):
            hashes.append(copy[(1,)](x, x, 4, BLOCK=16).hash)
    assert hashes[0] == hashes[1] and len(set(hashes)) == 6
    assert compiles == [True] * 6


def test_another_c_compiler_gives_another_kernel(copy):
    x = torch.zeros(4)
    for compiler, mark in (("gcc", b"GCC"), ("clang", b"clang")):
        with knobs.build.scope(cc=compiler):
            assert mark in copy[(1,)](x, x, 4, BLOCK=16).asm["so"]


@pytest.mark.contract
def test_the_c_can_be_dumped_and_overridden(copy, tmp_path):
    x, out = torch.ones(4), torch.zeros(4)
    with knobs.scope({"compilation.dump_ir": True, "cache.dump_dir": tmp_path / "dump"}):
        copy[(1,)](x, out, 4, BLOCK=16)
    (dumped,) = (tmp_path / "dump").glob("*/copy.c")
    edited = tmp_path / "override" / dumped.parent.name / "copy.c"
    edited.parent.mkdir(parents=True)
    edited.write_text(dumped.read_text().replace("program->arguments[2].integer", "2"))

    for override, expected in ((True, [1, 1, 0, 0]), (False, [1, 1, 1, 1])):
        with knobs.scope({"compilation.override": override, "cache.override_dir": tmp_path / "override"}):
            copy[(1,)](x, out.zero_(), 4, BLOCK=16)
        assert out.tolist() == expected


def test_a_kernel_of_a_newer_format_is_refused(copy, tmp_path):
    x = torch.zeros(4)
    source = copy[(1,)](x, x, 4, BLOCK=16).asm["c"].replace("KERNEL(", "KERNEL(.abi = 99, ")
    (tmp_path / "newer.c").write_bytes(b"\xef\xbb\xbf// caf\xe9\r\n" + source.encode())
    with pytest.raises(LoadError, match="format 99"):
        copy[(1,)](x, x, 4, BLOCK=16, ir_override=str(tmp_path / "newer.c"))


@pytest.mark.contract
def test_storing_only_binaries(copy):
    knobs.compilation.store_binary_only = True
    x, out = torch.randn(2, 4)
    assert "c" not in copy[(1,)](x, out, 4, BLOCK=16).asm
    assert torch.equal(out, x)


@pytest.mark.contract
def test_launch_hooks_fire_around_the_kernel(copy):
    x, out, seen = torch.ones(1), torch.zeros(1), []
    knobs.runtime.launch_enter_hook = lambda metadata: seen.append((metadata.get()["name"], out.item()))
    knobs.runtime.launch_exit_hook = lambda metadata: seen.append(("exit", out.item()))
    copy[(1,)](x, out, 1, BLOCK=16)
    assert seen == [("copy", 0), ("exit", 1)]

    knobs.runtime.launch_enter_hook = lambda metadata: 1 / 0
    with pytest.raises(ZeroDivisionError):
        copy[(1,)](x, out.zero_(), 1, BLOCK=16)
    assert out.item() == 0


@pytest.mark.contract
def test_autotuning(copy):
    configs = [triton.Config({"BLOCK": block}, num_warps=8, num_stages=2) for block in (16, 512)]
    tuned = triton.autotune(configs, key=["count"])(copy)
    x, out = torch.randn(2, 50_000)
    tuned[lambda meta: (triton.cdiv(50_000, meta["BLOCK"]),)](x, out, 50_000)
    assert torch.equal(out, x)
    assert all(0 < times[0] < float("inf") for times in tuned.configs_timings.values())


def test_bad_launches_are_refused_in_words(copy):
    x = torch.zeros(4)
    for elsewhere in (x.to("meta"), triton.reinterpret(x.to("meta"), tl.int32)):
        with pytest.raises(knobs.KnobError, match="argument target is on meta"):
            copy[(1,)](x, elsewhere, 4, BLOCK=16)
    for grid in ((-1,), (2**31,), (1.5,), (2**30, 2**30, 2**30)):
        with pytest.raises(knobs.KnobError, match="is no grid for copy"):
            copy[grid](x, x, 4, BLOCK=16)
    launch = copy[(1,)](x, x, 4, BLOCK=16)[(1, 1, 1)]
    with pytest.raises(knobs.KnobError, match="count must be i32, and it got a str"):
        launch(x, x, "4", 16)
    for args in ((x, x), (x, x, 4, 16, 0)):
        with pytest.raises(knobs.KnobError, match=r"takes the arguments \(source, target, count, BLOCK\)"):
            launch(*args)
    with pytest.raises(cpu.UnsupportedError, match="launch_cooperative_grid"):
        copy[(1,)](x, x, 4, BLOCK=16, launch_cooperative_grid=True)
    with knobs.cpu.scope(arch="abacus"), pytest.raises(BuildError, match=r"(?s)cpu.arch.*abacus"):
        copy[(1,)](x, x, 4, BLOCK=16)


@pytest.mark.x86
def test_a_kernel_for_avx512_runs_or_is_refused():
    knobs.cpu.arch = "skylake-avx512"
    a, b, out = torch.randn(3, 64, 64)

    def launch():
        kernels.matmul[(1, 1)](a, b, out, 64, 64, 64, 64, 1, 64, 1, 64, 64, 32)

    if "avx512vl" in Path("/proc/cpuinfo").read_text():
        launch()
        torch.testing.assert_close(out, a @ b, atol=1e-4, rtol=1e-4)
    else:
        with pytest.raises(LoadError, match=r"avx512f.*cpu\.arch"):
            launch()


@triton.jit
def meet(arrived, expected):
    """Ends only if `expected` programs run at once."""
    tl.atomic_add(arrived, 1)
    while tl.atomic_add(arrived, 0) < expected:
        pass


def test_threads_run_the_grid_and_survive_fork():
    def three_at_once():
        arrived = torch.zeros(1, dtype=torch.int32)
        meet[(3,)](arrived, 3)
        return arrived.item() == 3

    meet[(3,)](torch.zeros(1, dtype=torch.int32), -5)  # However quick it was the last time.
    assert all(three_at_once() for _ in range(20))
    if (child := os.fork()) == 0:
        try:
            os._exit(0 if three_at_once() else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert three_at_once()


def test_a_kernel_releases_the_gil_and_others_launch_meanwhile(copy):
    arrived = torch.zeros(1, dtype=torch.int32)
    waiting = threading.Thread(target=lambda: meet[(2,)](arrived, 100), daemon=True)
    waiting.start()
    while arrived.item() == 0 and waiting.is_alive():
        time.sleep(0.01)
    x, out = torch.randn(2, 100_000)
    copy[(100,)](x, out, len(x), BLOCK=1024)
    assert waiting.is_alive()
    arrived.fill_(100)
    waiting.join()
    assert torch.equal(out, x)


def test_launches_from_many_threads_each_run_their_whole_grid():
    @triton.jit
    def kernel(counts):
        tl.atomic_add(counts + tl.program_id(0), 1)

    def launch_many(threads):
        counts = torch.zeros(20_000, dtype=torch.int32)
        with knobs.cpu.local(threads=threads):
            for size in (2, 20_000, 7, 20_000) * 25:
                kernel[(size,)](counts)
        return counts.tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(launch_many, (2, 3, 5, 9))) == [[100] * 2 + [75] * 5 + [50] * 19_993] * 4


def test_one_thread_runs_programs_in_order():
    @triton.jit
    def kernel(counter, tickets):
        tl.store(tickets + tl.program_id(0), tl.atomic_add(counter, 1))

    counter, tickets = torch.zeros(1, dtype=torch.int32), torch.zeros(500_000, dtype=torch.int32)
    with knobs.cpu.local(threads=1):
        kernel[(len(tickets),)](counter, tickets)
    assert torch.equal(tickets, torch.arange(len(tickets), dtype=torch.int32))


def test_a_tile_larger_than_a_stack():
    x, out = torch.randn(2, 2, 2**20 - 3, dtype=torch.float64)
    kernels.cumulative_sum[(2,)](x, out, x.shape[1], *x.stride(), BLOCK=2**20)
    torch.testing.assert_close(out, x.cumsum(1))


def test_subnormals_are_kept_when_torch_flushes_them():
    x, out = torch.full((2**16,), 1e-40), torch.zeros(2**16)
    assert torch.set_flush_denormal(True)
    try:
        kernels.add[(64,)](x, x, out, x.numel(), BLOCK=1024)
        flushed_by_torch = x[:1] + x[:1]
    finally:
        torch.set_flush_denormal(False)
    assert torch.equal(out.view(torch.int32), 2 * x.view(torch.int32))
    assert flushed_by_torch.item() == 0


@triton.jit
def pass_back(flags):
    """Each program waits for the next one, with plain loads."""
    mine = flags + tl.program_id(0)
    seen = tl.load(mine + 1, cache_modifier=".cv")
    while seen == 0:
        tl.debug_barrier()
        seen = tl.load(mine + 1, cache_modifier=".cv")
    tl.store(mine, seen + 1)


def test_a_loop_that_rereads_an_address_sees_what_other_programs_write():
    pass_back[(3,)](torch.ones(4, dtype=torch.int32))
    for _ in range(5):
        flags = torch.tensor([0, 0, 0, 1], dtype=torch.int32)
        pass_back[(3,)](flags)
        assert flags.tolist() == [4, 3, 2, 1]


def test_a_header_that_a_flag_names_is_in_the_key_even_if_it_changes_during_the_compile(tmp_path, copy):
    def marker():
        kernel = triton.compile(ASTSource(copy, SIGNATURE, {"BLOCK": 16}), target=cpu.target()).kernel
        return [name for name in ("first", "other") if f"marker_{name}".encode() in kernel]

    header, edit = tmp_path / "site.h", tmp_path / "edit"
    knobs.build.cflags = f"-include {header}"
    knobs.build.cc = executable(
        tmp_path / "cc", f'case "$*" in *kernel.c*) [ -e {edit} ] && mv {edit} {header};; esac; exec gcc "$@"'
    )
    header.write_text("int marker_first;")
    edit.write_text("int marker_other;")
    assert marker() == ["other"]
    for name in ("first", "other"):
        header.write_text(f"int marker_{name};")
        assert marker() == [name]
