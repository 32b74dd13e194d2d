"""A compile takes the knobs once, and whatever other threads do meanwhile stays out of its binary."""

import contextlib
import logging
import os
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import triton
import triton.language as tl
from triton.backends.nvidia.compiler import CUDABackend

import knobs
from knobs.namespaces import release
from tests.kernels import compile_for, warm_up
from tests.support import run_python

pytestmark = [
    pytest.mark.contract,
    pytest.mark.filterwarnings("error::knobs.KnobWarning"),
    pytest.mark.usefixtures("unnoticed_stages"),
]

# (the stage that reads the knob, what another thread does around it, the compiles that it takes)
MEANWHILE = {
    "a scope": ("make_cubin", lambda: knobs.nvidia.scope(disable_ptxas_opt=True), 1),
    "a variable": ("make_cubin", lambda: mock.patch.dict(os.environ, DISABLE_PTXAS_OPT="1"), 1),
    "a scope for C++": ("make_llir", lambda: knobs.compilation.scope(disable_llvm_opt=True), 2),
    "a variable for C++": ("make_llir", lambda: variable("DISABLE_LLVM_OPT", "1"), 2),
    "an idle scope for C++": ("make_llir", lambda: knobs.compilation.scope(disable_line_info=False), 1),
    "an idle variable for C++": ("make_llir", lambda: variable("TRITON_DISABLE_LINE_INFO", "off"), 1),
}


@contextlib.contextmanager
def variable(name, text):
    os.environ[name] = text
    yield
    del os.environ[name]


@pytest.mark.parametrize("what", MEANWHILE)
def test_another_threads_passing_change_reaches_no_binary(what, compile_counter, tmp_path):
    stage, change, compiles = MEANWHILE[what]
    stock = getattr(CUDABackend, stage)

    def disturbed(*args):
        if compile_counter.count > 1:
            return stock(*args)
        with ThreadPoolExecutor(1) as other, contextlib.ExitStack() as stack:
            other.submit(stack.enter_context, change()).result()
            other.submit(lambda: triton.knobs.nvidia.disable_ptxas_opt).result()  # which could leave a memo behind
            try:
                return stock(*args)
            finally:
                other.submit(stack.close).result()

    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(CUDABackend, stage, disturbed)
        raced = compile_for()
    assert compile_counter.count == compiles
    with knobs.cache.scope(dir=tmp_path):
        clean = compile_for()
    assert (raced.hash, raced.kernel) == (clean.hash, clean.kernel)


def test_a_lasting_change_by_another_thread_is_for_the_next_compile(monkeypatch, compile_counter):
    stock, seen = CUDABackend.make_ptx, []

    def make_ptx(*args):
        writer = threading.Thread(target=setattr, args=(knobs.nvidia, "disable_ptxas_opt", True))
        writer.start()
        writer.join()
        seen.append(triton.knobs.nvidia.disable_ptxas_opt)
        with knobs.nvidia.scope(disable_ptxas_opt=not seen[-1]):  # The compile's own writes take effect.
            seen.append(triton.knobs.nvidia.disable_ptxas_opt)
        return stock(*args)

    monkeypatch.setattr(CUDABackend, "make_ptx", make_ptx)
    assert compile_for().kernel != compile_for().kernel
    assert (seen, compile_counter.count) == ([False, True, True, False], 2)


def test_a_compile_sees_its_own_writes_whatever_others_write(monkeypatch):
    stock, seen = CUDABackend.make_ptx, []

    def make_ptx(*args):
        with variable("DISABLE_PTXAS_OPT", "1"), knobs.redis.scope(port=1), ThreadPoolExecutor(1) as other:
            other.submit(setattr, knobs.redis, "port", 2).result()
            seen.extend([triton.knobs.nvidia.disable_ptxas_opt, triton.knobs.redis.port])
        seen.extend([triton.knobs.nvidia.disable_ptxas_opt, triton.knobs.redis.port])
        return stock(*args)

    monkeypatch.setattr(CUDABackend, "make_ptx", make_ptx)
    compile_for()
    assert seen == [True, 1, False, 6379]


def test_later_scopes_do_not_disturb_an_asynchronous_compile(absent_gpu, compile_counter):
    absent_gpu("sm80")
    with contextlib.ExitStack() as stack:
        if release.has("3.5+"):
            stack.enter_context(triton.AsyncCompileMode(stack.enter_context(ThreadPoolExecutor(2))))
        for block in (16, 32, 64):
            with knobs.nvidia.scope(disable_ptxas_opt=block == 32):
                warm_up(block=block)
    absent_gpu("sm80")
    for block in (16, 32, 64):
        with knobs.nvidia.scope(disable_ptxas_opt=block == 32):
            warm_up(block=block)
    assert compile_counter.count == 3


def test_an_invalid_knob_stops_only_its_own_backend(absent_gpu, monkeypatch):
    absent_gpu("sm80")
    monkeypatch.setenv("AMDGCN_USE_BUFFER_OPS", "maybe")
    assert warm_up().asm["cubin"]
    with pytest.raises(knobs.KnobError, match="AMDGCN_USE_BUFFER_OPS='maybe'"):
        compile_for("gfx942")


def test_another_vendors_knob_leaves_the_kernels_in_memory_and_the_picks(absent_gpu):
    from tests.kernels import add

    absent_gpu("sm80")
    timed, asked = [], []
    configs = [triton.Config({"BLOCK": 16}), triton.Config({"BLOCK": 32})]
    tuned = triton.autotune(configs, [], do_bench=lambda *_, **__: timed.append(1) or [1.0] * 3)(add)
    arguments = [*[triton.runtime.jit.MockTensor(tl.float32)] * 3, 64]
    first = tuned.run(*arguments, grid=(1,), warmup=True)
    knobs.runtime.jit_cache_hook = lambda **_: asked.append(1)
    with knobs.scope({"amd.scalarize_packed_fops": True, "cpu.opt_level": 0, "build.cflags": "-O0"}):
        assert tuned.run(*arguments, grid=(1,), warmup=True) is first
    assert (len(timed), asked) == (2, [])


def test_a_compile_error_has_few_frames_of_ours(tmp_path):
    knobs.install()
    with pytest.raises(triton.CompilationError) as caught:
        compile_for(block=3)
    package = os.path.dirname(knobs.__file__)
    assert 0 < sum(frame.filename.startswith(package) for frame in traceback.extract_tb(caught.tb)) <= 3


def test_each_keys_entries_are_logged(caplog):
    knobs.nvidia.disable_ptxas_opt = knobs.amd.scalarize_packed_fops = True
    with caplog.at_level(logging.DEBUG, "knobs"):
        kernel = compile_for()
    assert f"key {kernel.hash} of add: nvidia.disable_ptxas_opt=true" in caplog.messages


def test_our_cache_works_under_another_librarys_wrappers_and_says_when_it_is_replaced():
    code = """
        import triton, knobs
        from triton.compiler import compiler
        from triton.runtime import cache
        from tests.kernels import compile_for

        def wrapping(function):
            return lambda *args, **kwargs: seen.append(result := function(*args, **kwargs)) or result

        seen = []
        cache.get_cache_manager = wrapping(cache.get_cache_manager)
        compiler.get_cache_manager = wrapping(compiler.get_cache_manager)
        triton.compile = compiler.compile = wrapping(compiler.compile)
        knobs.install()
        with knobs.nvidia.local(disable_ptxas_opt=True):
            print(compile_for().metadata.DISABLE_PTXAS_OPT, *[type(each).__module__.split(".")[0] for each in seen])
    """
    done = run_python(code, env={"KNOBS_LOG": "debug"})
    assert done.stdout == "true knobs triton\n"
    assert "add is not in the cache" in done.stderr and "KnobWarning" not in done.stderr
    replacing = code.replace("wrapping(compiler.get_cache_manager)", "lambda key: cache.FileCacheManager(key)")
    assert "Triton is not using our cache, though knobs is installed" in run_python(replacing).stderr
