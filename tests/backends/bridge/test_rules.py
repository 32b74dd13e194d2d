"""What a rule, or a `local` on a knob that C++ reads, does to compiles and launches."""

import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl

import knobs
from tests import kernels
from tests.cli.installed import knobs_command
from tests.kernels import add, compile_for, softmax, warm_up


@pytest.mark.contract
def test_a_launch_obeys_a_rule_at_once_and_other_kernels_keep_their_binary(absent_gpu):
    knobs.install()
    absent_gpu()
    plain, other = warm_up(add), warm_up(softmax)
    with knobs.for_kernels("a?d", {"runtime.debug": True}):
        checked = warm_up(add)
        assert "__assertfail" in checked.asm["ptx"] and "__assertfail" not in plain.asm["ptx"]
        assert warm_up(add) is checked and warm_up(softmax) is other
    assert warm_up(add) is plain
    with knobs.runtime.scope(debug=True):
        assert warm_up(add).hash == checked.hash


def test_a_direct_compile_obeys_a_rule(wrapped_ptxas):
    ptxas = wrapped_ptxas("logging")
    with knobs.for_kernels("add", {"nvidia.ptxas": ptxas, "nvidia.ptxas_options": "-O1"}):
        compile_for(kernel=add), compile_for(kernel=softmax)
    [assembly] = Path(f"{ptxas}.log").read_text().splitlines()
    assert "-O1" in assembly.split()


@pytest.mark.contract
def test_what_cpp_reads_is_compiled_in_a_worker_under_the_usual_key(absent_gpu, tmp_path):
    absent_gpu()
    with knobs.for_kernels("add", {"compilation.disable_line_info": True}):
        bare = warm_up(add)
        assert ".loc\t" not in bare.asm["ptx"] and ".loc\t" in warm_up(softmax).asm["ptx"]
        assert "TRITON_DISABLE_LINE_INFO" not in os.environ
    with knobs.scope({"compilation.disable_line_info": True, "cache.dir": tmp_path}):
        here = compile_for()
        with knobs.compilation.local(disable_line_info=False):
            assert ".loc\t" in compile_for().asm["ptx"]
    with knobs.compilation.local(disable_line_info=True):
        there = compile_for()
    assert (there.hash, there.asm["cubin"]) == (here.hash, here.asm["cubin"])


def test_a_dump_by_cpp_shows_one_kernel_even_if_it_is_cached(capfd):
    knobs.install()
    compile_for(kernel=add)
    with knobs.for_kernels("add", {"compilation.mlir_enable_dump": True}):
        compile_for(kernel=add), compile_for(kernel=softmax)
    printed = capfd.readouterr().err
    assert "IR Dump" in printed and "@add" in printed and "@softmax" not in printed


def test_a_file_of_ir_travels_too(tmp_path):
    knobs.install()
    source = tmp_path / "add.ttir"
    source.write_text(compile_for().asm["ttir"])
    with knobs.compilation.local(disable_line_info=True):
        assert ".loc\t" not in triton.compile(str(source), target=kernels.TARGETS["sm80"]).asm["ptx"]


def test_a_changed_stage_cannot_travel_so_it_is_an_error_and_stores_nothing(monkeypatch):
    knobs.install()
    monkeypatch.setattr(triton._C.libtriton.passes.ttgpuir, "add_coalesce", lambda *_: None)
    with knobs.compilation.local(disable_line_info=True), pytest.raises(knobs.KnobError) as caught:
        compile_for()
    assert all(word in str(caught.value) for word in ("compilation.disable_line_info", "add_coalesce", "scope()"))
    with knobs.compilation.scope(disable_line_info=True):
        assert ".loc\t" not in compile_for().asm["ptx"]


@pytest.mark.parametrize("disabled", [True, False])
def test_the_front_end_obeys_one_threads_line_info(tmp_path, disabled):
    knobs.install()
    with knobs.compilation.scope(disable_line_info=not disabled), knobs.compilation.local(disable_line_info=disabled):
        for_one_thread = compile_for()
    with knobs.scope({"compilation.disable_line_info": disabled, "cache.dir": tmp_path}):
        assert for_one_thread.asm == compile_for().asm


def test_a_compile_error_in_the_worker_is_tritons_own():
    with knobs.compilation.local(disable_line_info=True), pytest.raises(triton.CompilationError, match="power of 2"):
        compile_for(block=3)


def test_a_rule_reaches_the_tuner_and_real_launches(capsys, launch_path):
    knobs.install()
    knobs.install()
    knobs.runtime.backend = "cpu"

    def tuned(kernel):
        return triton.autotune([triton.Config({"BLOCK": size}) for size in (16, 32)], key=[])(kernel)

    @tuned
    @triton.jit
    def loud(out, BLOCK: tl.constexpr):
        tl.store(out + tl.arange(0, BLOCK), 1.0)

    @tuned
    @triton.jit
    def quiet(out, BLOCK: tl.constexpr):
        tl.store(out + tl.arange(0, BLOCK), 2.0)

    out = torch.zeros(32)
    with knobs.for_kernels("loud", {"autotuning.print": True}):
        quiet[(1,)](out)
        loud[(1,)](out)
    printed = capsys.readouterr().out
    assert out[0] == 1 and "loud" in printed and "quiet" not in printed


@pytest.mark.parametrize("block", ["rule", "scope", "local"])
def test_a_block_counts_from_the_next_launch_and_ends_with_it(launch_path, block):
    knobs.install()
    knobs.runtime.backend, values, settings = "cpu", torch.ones(4), {"runtime.debug": True}
    blocks = {"rule": lambda: knobs.for_kernels("add", settings), "scope": lambda: knobs.scope(settings)}

    def debugs():
        return {kernel[(1,)](*[values] * count, 4, 4).metadata.debug for _ in range(3) for kernel, count in launched}

    launched = [(add, 3)]
    assert debugs() == {False}
    with blocks.get(block, lambda: knobs.runtime.local(debug=True))():
        assert debugs() == {True}
        launched = [(softmax, 2)]
        assert debugs() == {block != "rule"}
    launched = [(add, 3)]
    assert debugs() == {False}


def test_editing_an_override_file_recompiles_that_kernel_alone(tmp_path):
    knobs.install()
    with knobs.scope({"compilation.dump_ir": True, "cache.dump_dir": tmp_path / "dump"}):
        compile_for(kernel=add)
    [dumped] = [path for path in (tmp_path / "dump").glob("*/add.ttir") if path.parent.name.isupper()]
    file = tmp_path / "override" / dumped.parent.name / dumped.name
    file.parent.mkdir(parents=True)
    shutil.copy(dumped, file)
    usual = compile_for(kernel=softmax).hash
    with knobs.scope({"compilation.override": True, "cache.override_dir": tmp_path / "override"}):
        assert "arith.addf" in compile_for(kernel=add).asm["ttir"]
        copy = tmp_path / "override" / "by-kernel" / "add" / "sm80" / "add.ttir"
        copy.parent.mkdir(parents=True)
        copy.write_text(file.read_text().replace("arith.addf", "arith.mulf"))
        with pytest.warns(knobs.KnobWarning, match=f"by-kernel.* does not override .* must be in {file.parent}"):
            assert "arith.addf" in compile_for(kernel=add).asm["ttir"]
        file.write_text(file.read_text().replace("arith.addf", "arith.subf"))
        assert "arith.subf" in compile_for(kernel=add).asm["ttir"]
        assert compile_for(kernel=softmax).hash == usual


def test_a_rule_of_the_command_reaches_a_grandchild_and_an_idle_one_warns(tmp_path):
    (tmp_path / "job.py").write_text(
        "from tests import kernels\nprint('__assertfail' in kernels.compile_for().asm['ptx'])\n"
    )
    rules = ["--set", "ad*:runtime.debug=1", "--set", "addd:nvidia.ptxas_options=-O1"]
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path(kernels.__file__).parent.parent)]))
    command = ["sh", "-c", f"{sys.executable} job.py; true"]
    done = knobs_command("run", *rules, "--", *command, cwd=tmp_path, env={"PYTHONPATH": path})
    assert done.stdout == "True\n"
    assert done.stderr.count("matched no kernel") == 1 and "'addd'" in done.stderr and "'add'" in done.stderr
