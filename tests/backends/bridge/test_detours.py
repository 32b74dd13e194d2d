"""Programs that reach Triton past the knobs, or at a bad moment, leave no wrong binary behind."""

import os

import pytest
import triton
from triton.backends.nvidia.compiler import CUDABackend

import knobs
from tests.kernels import add, compile_for, warm_up


def test_a_copy_in_place_of_tritons_namespace_poisons_no_entry(monkeypatch):
    knobs.nvidia.disable_ptxas_opt = True
    with monkeypatch.context() as patched:
        patched.setattr(triton.knobs, "nvidia", triton.knobs.nvidia.copy().reset())
        patched.delenv("DISABLE_PTXAS_OPT")
        with pytest.warns(knobs.KnobWarning, match="disable_ptxas_opt does not reach Triton"):
            optimised = compile_for()
    assert compile_for().kernel != optimised.kernel


def test_tritons_refresh_reaches_such_a_copy(monkeypatch):
    monkeypatch.setattr(triton.knobs, "runtime", triton.knobs.runtime.copy())
    os.environ["TRITON_DEBUG"] = "1"
    triton.knobs.refresh_knobs()
    assert triton.knobs.runtime.debug


@pytest.mark.parametrize("before", ["unset", "set", "respelt and removed"])
def test_a_variable_that_only_c_sees_poisons_no_entry(before):
    if before == "set":
        os.environ["DISABLE_LLVM_OPT"] = "0"
    elif before != "unset":
        os.environ["DISABLE_LLVM_OPT"] = "no"
        knobs.refresh_knobs()
        del os.environ["DISABLE_LLVM_OPT"]
    os.putenv("DISABLE_LLVM_OPT", "1")
    try:
        unoptimised = compile_for()
    finally:
        os.unsetenv("DISABLE_LLVM_OPT")
    assert compile_for().asm["llir"] != unoptimised.asm["llir"]


def test_a_variable_that_only_c_lacks_poisons_no_entry():
    os.environ["DISABLE_LLVM_OPT"] = "1"
    os.unsetenv("DISABLE_LLVM_OPT")
    optimised = compile_for()
    os.environ["DISABLE_LLVM_OPT"] = "1"
    assert compile_for().asm["llir"] != optimised.asm["llir"]


def test_options_from_before_a_write_are_not_kept_for_after_it(absent_gpu, monkeypatch):
    absent_gpu("sm80")
    stock = CUDABackend.parse_options

    def then_write(*args):
        options = stock(*args)
        monkeypatch.undo()
        knobs.language.default_fp_fusion = False
        return options

    monkeypatch.setattr(CUDABackend, "parse_options", then_write)
    assert [warm_up().metadata.enable_fp_fusion for _ in range(2)] == [True, False]


def test_default_backend_says_when_it_is_too_late(monkeypatch):
    monkeypatch.setattr(triton.runtime.driver, "_default", object())
    with pytest.warns(knobs.KnobWarning, match="default_backend is read once"):
        knobs.runtime.default_backend = "amd"


def test_a_compiles_own_passing_change_does_not_repeat_it(monkeypatch, compile_counter):
    stock = CUDABackend.make_ptx

    def make_ptx(*args):
        with knobs.scope({"nvidia.disable_ptxas_opt": True, "compilation.disable_line_info": True}):
            pass
        return stock(*args)

    monkeypatch.setattr(CUDABackend, "make_ptx", make_ptx)
    assert compile_for().hash == compile_for().hash
    assert compile_counter.count == 1


def test_clearing_a_functions_kernels_clears_those_of_every_setting(absent_gpu):
    absent_gpu("sm80")
    plain = warm_up()
    with knobs.runtime.scope(debug=True):
        add.device_caches.clear()
    assert warm_up() is not plain


def test_a_dump_knob_does_not_act_again_for_a_write_to_another(absent_gpu):
    absent_gpu("sm80")
    knobs.compilation.always_compile = True
    first = warm_up()
    with knobs.runtime.scope(debug=True):
        pass
    assert warm_up() is first
