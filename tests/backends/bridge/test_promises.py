"""Whatever works without us works with us, and a request that cannot take effect says so."""

import os
import shutil
from pathlib import Path

import pytest
import triton
from triton.backends.nvidia.compiler import CUDABackend

import knobs
from knobs.backends.cache.entry import key_of
from knobs.backends.why import history
from knobs.namespaces import release
from tests import kernels
from tests.kernels import compile_for, warm_up
from tests.support import executable, run_python

contract = pytest.mark.contract
pytestmark = pytest.mark.filterwarnings("error::knobs.KnobWarning")


@contract
def test_a_file_that_an_option_or_a_flag_names_is_keyed_by_content(tmp_path):
    knobs.install()
    override, plain = tmp_path / "add.ttir", compile_for().asm["ttir"]
    for operation in ("mul", "sub"):
        override.write_text(plain.replace("arith.addf", f"arith.{operation}f"))
        assert f"{operation}.f32" in compile_for(ir_override=str(override)).asm["ptx"]
    assert next(history.events("add")).changes[0].name == "the file in ir_override"
    if release.has("3.6+"):
        binaries, knobs.nvidia.ptxas_options = set(), f"--options-file {tmp_path}/flags"
        for flags in ("-O0", "-O3"):
            (tmp_path / "flags").write_text(flags)
            binaries.add(compile_for().kernel)
        assert len(binaries) == 2


@pytest.mark.parametrize("put_back", [False, True])
def test_a_tool_that_is_replaced_during_a_compile_leaves_nothing_under_its_key(
    wrapped_ptxas, put_back, unnoticed_stages
):
    monkeypatch = pytest.MonkeyPatch()
    knobs.nvidia.ptxas, stock = wrapped_ptxas("ptxas"), CUDABackend.make_cubin

    def replacing(*args):
        monkeypatch.undo()
        wrapped_ptxas("ptxas", "-O0")
        try:
            return stock(*args)
        finally:
            wrapped_ptxas("ptxas", "" if put_back else "-O0")

    monkeypatch.setattr(CUDABackend, "make_cubin", replacing)
    compile_for()
    wrapped_ptxas("ptxas")
    served = compile_for().kernel
    with knobs.compilation.scope(always_compile=True):
        assert served == compile_for().kernel


@contract
def test_a_hook_that_changes_the_stages_is_in_the_key():
    def hook(*args):
        if not args:
            return "mine", 1
        stages, before = args[1], args[1]["ptx"]
        stages["ptx"] = lambda *given: before(*given).replace("add.f32", "mul.f32")

    plain = compile_for().kernel
    if release.has("3.6+"):
        with knobs.runtime.scope(add_stages_inspection_hook=hook):
            assert compile_for().kernel != plain
    assert compile_for().kernel == plain


def test_a_plugin_that_is_loaded_by_a_call_is_keyed_by_content(tmp_path):
    code = """
        import triton, knobs
        from triton._C.libtriton import passes
        from tests.kernels import *

        passes.plugin.extend_with = print  # A real plugin needs Triton's C++ headers.
        knobs.install()
        triton.runtime.driver.set_active(AbsentGPU("sm80"))
        keys = [warm_up().hash]
        for content in ("one", "two"):
            open("plugin.so", "w").write(content)
            passes.plugin.extend_with("plugin.so")
            keys.append(warm_up().hash)
        print(len(set(keys)))
    """
    assert run_python(code).stdout.split() == ["plugin.so", "plugin.so", "3"]


@contract
@pytest.mark.slow
def test_effects_that_triton_leaves_behind_reach_no_later_key_or_compile():
    code = """
        import torch, triton, triton.language as tl, knobs
        from tests.kernels import *

        with knobs.runtime.scope(interpret=True):
            @triton.jit
            def total(out):
                tl.store(out, tl.sum(tl.full((4,), 1.0, tl.float32)))

            total[(1,)](out := torch.zeros(1))
        plain = compile_for(kernel=matmul, block=16)
        with knobs.compilation.scope(disable_llvm_opt="disable-lsr"):
            compile_for(kernel=matmul, block=16)
        with knobs.compilation.scope(always_compile=True):
            after = compile_for(kernel=matmul, block=16)
        print(out.item(), len(compile_for(kernel=softmax).kernel) > 0)
        print((after.hash == plain.hash) == (after.kernel == plain.kernel))
    """
    assert run_python(code).stdout == "4.0 True\nTrue\n"


def test_knobs_can_be_read_in_a_full_graph_which_follows_them(tmp_path):
    import torch

    class mine(knobs.base_knobs):
        size = knobs.env_int("MINE_SIZE", 1)

    own, theirs = mine(), triton.knobs

    @torch.compile(backend="eager", fullgraph=True)
    def count(x):
        switches = theirs.runtime.debug + 10 * knobs.runtime.debug + 100 * theirs.compilation.always_compile
        return x + switches + 1000 * own.size + (theirs.cache.dir == knobs.cache.dir) - 1

    found = [count(torch.zeros(1)).item()]
    with knobs.runtime.scope(debug=True), own.local(size=2):
        found.append(count(torch.zeros(1)).item())
    os.environ["TRITON_ALWAYS_COMPILE"] = "1"
    assert [*found, count(torch.zeros(1)).item()] == [1000, 2011, 1100]


def test_a_librarys_own_knob_attaches_only_if_it_is_in_a_key():
    code = """
        import os, triton, knobs

        class mine(knobs.base_knobs):
            workers = knobs.env_int("MINE_WORKERS", 4)
            hook = knobs.env_hook()

        class keyed(knobs.base_knobs, in_key=True):
            unroll = knobs.env_int("KEYED_UNROLL", 4)

        stock, own = type(triton.knobs.cache), knobs.register("mine", mine())
        own.workers, own.hook = 2, print
        open("mine.toml", "w").write("[mine]\\nworkers = 3")
        with own.scope(), own.local(workers=1), knobs.scope({"mine.workers": 5}):
            os.environ["MINE_WORKERS"] = "7"
            knobs.explain("mine.workers"), knobs.load("mine.toml")
        print(type(triton.knobs.cache) is stock)
        knobs.register("keyed", keyed()).unroll = 2
        print(type(triton.knobs.cache) is stock)
    """
    assert run_python(code).stdout == "True\nFalse\n"


def edited_triton(folder, edits):
    """The installed Triton with some of its files changed. Returns the variables that select it."""
    (package := folder / "triton").mkdir()
    for path in Path(triton.__file__).parent.iterdir():
        if path.name in edits:
            text = path.read_text()
            for old, new in edits[path.name].items():
                assert old in text
                text = text.replace(old, new)
            (package / path.name).write_text(text)
        elif path.name != "__pycache__":
            (package / path.name).symlink_to(path)
    return {"PYTHONPATH": os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")])}


def test_a_later_tritons_defaults_and_new_knobs_are_followed(tmp_path):
    declared = "class nvidia_knobs(base_knobs):\n"
    edits = {
        "__init__.py": {triton.__version__: "3.10.0"},
        "knobs.py": {'FP_FUSION", True': 'FP_FUSION", False', declared: f'{declared}    novel = env_bool("NOVEL")\n'},
    }
    code = """
        import os, triton, knobs
        from tests.kernels import *

        knobs.install()
        triton.runtime.driver.set_active(AbsentGPU("sm80"))
        plain = warm_up()
        with triton.knobs.nvidia.scope():
            triton.knobs.nvidia.novel = True
            print(plain.metadata.enable_fp_fusion, triton.knobs.nvidia.novel, warm_up().hash != plain.hash)
        with knobs.language.scope(default_fp_fusion=True):
            print(warm_up().metadata.enable_fp_fusion)
        print(warm_up() is plain)
    """
    assert run_python(code, env=edited_triton(tmp_path, edits)).stdout == "False True True\nTrue\nTrue\n"


@contract
@pytest.mark.slow
def test_a_nightly_build_with_the_last_releases_number_works(tmp_path):
    major, minor = release.version()
    code = """
        import torch, triton, knobs
        from tests.kernels import *

        knobs.install()
        print(compile_for().hash != compile_for("sm90").hash, triton.knobs.amd.use_buffer_ops)
        knobs.runtime.backend = "cpu"
        add[(1,)](ones := torch.ones(4), ones, out := torch.zeros(4), 4, BLOCK=4)
        print(out.sum().item())
    """
    variables = edited_triton(tmp_path, {"__init__.py": {triton.__version__: f"{major}.{max(minor - 1, 4)}.0"}})
    done = run_python(code, env=variables)
    assert (done.stdout, "KnobWarning" in done.stderr) == (f"True {knobs.amd.use_buffer_ops}\n8.0\n", False)


@contract
def test_a_ptxas_that_this_triton_does_not_know_gets_our_error(tmp_path):
    from triton.backends.nvidia.compiler import ptx_get_version

    version = "13.0" if release.has("3.4") else "9.2"
    knobs.nvidia.ptxas = executable(tmp_path / "ptxas", f"echo 'ptxas: release {version}, V{version}.1'")
    with pytest.raises(knobs.KnobError, match=r"too (new|old) for Triton .* Unset nvidia\.ptxas"):
        ptx_get_version(version)
    with pytest.raises(knobs.KnobError, match=f"ptxas {version}"):
        compile_for()
    if release.has("3.4"):
        report = run_python(
            "from knobs.cli.main import main; import sys; sys.argv[1:] = ['doctor']; main()", check=False
        )
        assert "ptxas 13.0 is too new" in report.stdout


@contract
def test_an_override_file_in_the_wrong_folder_is_named(tmp_path):
    stray = tmp_path / "add.ttir"
    stray.write_text(compile_for().asm["ttir"].replace("arith.addf", "arith.mulf"))
    folder = tmp_path / key_of(kernels.source().hash())
    with knobs.scope({"compilation.override": True, "cache.override_dir": tmp_path}):
        with pytest.warns(knobs.KnobWarning, match=f"{stray} does not override .* must be in {folder}"):
            compile_for()
        folder.mkdir(exist_ok=True)
        stray.rename(folder / stray.name)
        assert "mul.f32" in compile_for().asm["ptx"]


def test_a_scope_on_a_kernel_is_refused_where_it_is_written():
    for kernel in (kernels.add, triton.autotune([triton.Config({})], [])(kernels.add)):
        with pytest.raises(knobs.KnobError, match="cannot decorate the kernel"):
            knobs.runtime.scope(debug=True)(kernel)


@contract
@pytest.mark.parametrize("installed", [False, True])
def test_a_launch_fills_a_new_cache_folder_with_no_compile_hook_or_reload(absent_gpu, tmp_path, installed):
    if installed:
        knobs.install()
    absent_gpu("sm80")
    with knobs.cache.scope(dir=tmp_path / "first"):
        kernel = warm_up()
    heard = []
    knobs.runtime.jit_cache_hook = knobs.compilation.listener = lambda **event: heard.append(event.get("cache_hit"))
    for name in ("copied", "from memory"):
        with knobs.cache.scope(dir=tmp_path / name):
            assert warm_up() is kernel is warm_up()
        shutil.rmtree(tmp_path / "first", ignore_errors=True)
    assert heard == []
    knobs.runtime.jit_cache_hook = None
    for name in ("copied", "from memory"):
        absent_gpu("sm80")
        with knobs.cache.scope(dir=tmp_path / name):
            assert warm_up().asm == kernel.asm
    assert heard == [True, True]


def test_the_kernels_that_are_set_aside_in_memory_are_bounded(absent_gpu, tmp_path, compile_counter):
    from knobs.backends.bridge.triton.launch import memory

    knobs.install()
    absent_gpu()
    first = kernels.warm_up()
    for number in range(2 * memory.MAX_IDENTITIES):
        with knobs.cache.scope(dir=tmp_path / str(number)):
            assert kernels.warm_up() is first
    assert len(kernels.add._knobs_memory) == memory.MAX_IDENTITIES
    assert kernels.warm_up() is first and compile_counter.count == 1
