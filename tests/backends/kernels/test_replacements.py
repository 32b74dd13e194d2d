"""A program that changes Triton's compiler gets that in every binary, under a key that no unchanged Triton has."""

import ast
import dataclasses
import functools
import warnings
from unittest import mock

import pytest
import triton
import triton.language as tl
from triton._C.libtriton import llvm, passes
from triton.backends.nvidia.compiler import CUDABackend
from triton.language.extra.cuda import libdevice

import knobs
from knobs.backends.kernels import replacements
from knobs.backends.kernels.key import Key, Use
from knobs.backends.kernels.snapshot import Snapshot
from knobs.namespaces import release
from tests.backends.workers.support import finish, fresh, tuned
from tests.kernels import compile_for, softmax
from tests.support import run_python

pytestmark = [pytest.mark.contract, pytest.mark.filterwarnings("error::knobs.KnobWarning")]


def test_nothing_counts_as_replaced_in_stock_triton_whatever_is_loaded():
    code = """
        import knobs, triton, triton.compiler.code_generator, triton.experimental.gluon.language.nvidia
        import triton.language.extra.cuda.libdevice, triton.language.extra.hip.libdevice, triton.runtime.interpreter
        from knobs.backends.kernels import replacements
        knobs.install()
        knobs.runtime.backend = "cpu"
        print(replacements.in_front_end(), *map(replacements.in_later_stages, ("cuda", "hip", "cpu")))
    """
    assert run_python(code).stdout == "{} {} {} {}\n"


FRONT_END = {
    "an alias": (tl, "exp", tl.exp2),
    "a namesake from libdevice": (tl, "exp", libdevice.exp),
    "a wrapper": (tl, "exp", functools.wraps(tl.exp)(lambda x, _semantic=None: tl.exp2(x, _semantic=_semantic))),
    "bound arguments": (tl, "load", functools.update_wrapper(functools.partial(tl.load, volatile=True), tl.load)),
    "another source": (triton.JITFunction, "parse", lambda self: ast.parse(self.src.replace("tl.exp(", "tl.exp2("))),
    "a method": (tl.tensor, "__truediv__", tl.tensor.__mul__),
}


@pytest.mark.parametrize("what", FRONT_END)
def test_a_replaced_part_of_the_language_is_in_the_key_while_it_lasts(what, tmp_path):
    knobs.install()
    before = compile_for(kernel=softmax)
    with mock.patch.object(*FRONT_END[what]):
        patched = compile_for(kernel=softmax)
    assert patched.kernel != before.kernel and patched.hash != before.hash
    assert compile_for(kernel=softmax).kernel == before.kernel


def skipping(*_):
    pass


class Unoptimised(CUDABackend):
    def make_cubin(self, src, metadata, options, capability):
        return super().make_cubin(src.replace("ex2.approx", "lg2.approx"), metadata, options, capability)


def another_backend():
    registered = triton.backends.backends
    return mock.patch.dict(registered, nvidia=dataclasses.replace(registered["nvidia"], compiler=Unoptimised))


LATER_STAGES = {
    "a pass": lambda: mock.patch.object(passes.ttgpuir, "add_coalesce", skipping),
    "one pass for another": lambda: mock.patch.object(passes.ttgpuir, "add_coalesce", passes.common.add_cse),
    "a constant": lambda: mock.patch.object(llvm, "OPTIMIZE_O3", llvm.OPTIMIZE_O0),
    "a backend": another_backend,
}


@pytest.mark.parametrize("what", LATER_STAGES)
def test_a_changed_stage_has_a_key_of_its_own_that_lasts(what, compile_counter):
    knobs.install()
    before = compile_for(kernel=softmax, block=1024)
    with LATER_STAGES[what]():
        changed = compile_for(kernel=softmax, block=1024)
        assert compile_for(kernel=softmax, block=1024).hash == changed.hash != before.hash
        assert all(Key(Snapshot("cuda")).select(use) for use in (Use.DISK, Use.TUNING, Use.GRAPH, Use.WHY))
    assert changed.kernel != before.kernel == compile_for(kernel=softmax, block=1024).kernel
    assert compile_counter.count == 2


def test_a_wrapper_that_takes_on_tritons_name_is_keyed_by_its_own_code():
    def with_coalescing(is_on, stock=passes.ttgpuir.add_coalesce):
        wrapper = functools.wraps(stock)(lambda manager: is_on and stock(manager))
        with mock.patch.object(passes.ttgpuir, "add_coalesce", wrapper):
            return compile_for(kernel=softmax, block=1024).kernel

    knobs.install()
    assert with_coalescing(True) != with_coalescing(False)


def test_a_change_for_another_backend_leaves_the_key():
    with another_backend():
        assert replacements.in_later_stages("hip") == {} != replacements.in_later_stages("cuda")


def test_every_candidate_goes_through_a_changed_stage(absent_gpu):
    knobs.install()
    absent_gpu("sm80")
    knobs.compilation.jobs, seen = 2, []
    with mock.patch.object(passes.ttgpuir, "add_coalesce", lambda manager: seen.append(1)):
        finish(tuned(fresh()))
    assert len(seen) == 3


def test_a_stage_that_fetches_from_outside_is_never_served_to_another_process(tmp_path):
    code = """
        import knobs, triton
        from triton._C.libtriton import passes
        from tests.kernels import compile_for
        stock = passes.ttgpuir.add_coalesce
        passes.ttgpuir.add_coalesce = lambda manager: open("switch").read() and stock(manager)
        knobs.install()
        print("sizePerThread = [4]" in compile_for(block=1024).asm["ttgir"])
    """
    for text in ("on", ""):
        (tmp_path / "switch").write_text(text)
        done = run_python(code, cwd=tmp_path)
        assert done.stdout == f"{bool(text)}\n" and "add_coalesce" in done.stderr and "it calls open" in done.stderr


def test_a_hook_that_gives_no_key_gets_one_where_triton_calls_it():
    warnings.filterwarnings("ignore", "runtime.add_stages_inspection_hook")  # It has no effect before 3.6.
    before = compile_for().hash
    knobs.runtime.add_stages_inspection_hook = lambda *stages: ("", "")
    assert (compile_for().hash != before) == release.has("3.6+")
