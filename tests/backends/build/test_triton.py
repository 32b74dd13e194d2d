"""Triton's own drivers, launchers and compiles, with the bridge in place."""

import importlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime import build as stock

import knobs
from knobs.backends.build import BuildError, ptxas
from knobs.namespaces import release
from tests.backends.build.cuda import described_libcuda
from tests.backends.build.sources import module_source, script
from tests.support import run_python

nvidia = importlib.import_module("triton.backends.nvidia.driver")
amd = importlib.import_module("triton.backends.amd.driver")


@triton.jit
def store_one(out):
    tl.store(out, 1.0)


def compile_for(*target, **options):
    return triton.compile(ASTSource(store_one, {"out": "*fp32"}), target=GPUTarget(*target), options=options)


def ours():
    return sorted(
        path.name.partition("-")[0]
        for path in Path(knobs.cache.dir).glob("*/*-*.cpython*.so")
        if (path.parent / "module.meta").exists()
    )


@pytest.mark.contract
def test_the_nvidia_driver_and_launcher_build_through_us(tmp_path, cc):
    """With a libcuda that has no libcuda.so link, in a folder that the dynamic loader does not know."""
    knobs.nvidia.libcuda_path = described_libcuda(tmp_path / "driver").parent
    knobs.build.cflags = "-O0"
    code = """
import types, knobs
knobs.install()
import triton.backends.nvidia.driver as nvidia
assert callable(nvidia.CudaUtils().load_binary) and knobs.build.impl is None
if hasattr(nvidia, "make_launcher"):
    metadata = types.SimpleNamespace(num_ctas=1, cluster_dims=(1, 1, 1), launch_cooperative_grid=0, launch_pdl=0,
        global_scratch_size=0, global_scratch_align=1, profile_scratch_size=0, profile_scratch_align=1)
    assert callable(nvidia.CudaLauncher(types.SimpleNamespace(signature={"out": "*fp32"}), metadata).launch)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
    assert ours() == (["__triton_launcher", "cuda_utils"] if release.version() < (3, 7) else ["cuda_utils"])
    assert len(cc.runs) == len(ours())


@pytest.mark.contract
def test_a_launch_builds_its_launcher_beside_the_compile_and_a_warmup_builds_none(tmp_path, absent_gpu):
    class Loaded(Exception):
        pass

    def stop(**_):
        raise Loaded

    knobs.nvidia.libcuda_path = described_libcuda(tmp_path / "driver").parent
    knobs.build.cflags = "-O0"
    knobs.install()
    absent_gpu("sm80")
    triton.runtime.driver.active.launcher_cls = nvidia.CudaLauncher
    kernel = triton.jit(store_one.fn)
    kernel.warmup(triton.MockTensor(tl.float16), grid=(1,))
    assert ours() == []
    with knobs.runtime.scope(jit_post_compile_hook=stop), pytest.raises(Loaded):
        kernel[(1,)](triton.MockTensor(tl.float32))
    assert ours() == (["__triton_launcher"] if release.version() < (3, 7) else [])


@pytest.mark.contract
def test_install_puts_the_builder_in_place_and_uninstall_takes_it_away(tmp_path):
    source = module_source("N", prelude="#include <n.h>")
    knobs.install()
    for value in (1, 2):
        (tmp_path / "n.h").write_text(f"#define N {value}")
        for caller in (stock, amd):
            assert caller.compile_module_from_src(source, "probe", None, [str(tmp_path)]).value() == value
    assert triton.knobs.build.impl is None
    knobs.uninstall()
    assert not Path(stock.compile_module_from_src(module_source(name="plain"), "plain").__file__).name.startswith(
        "plain-"
    )


@pytest.mark.contract
def test_cc_takes_effect_without_install(monkeypatch):
    source = module_source("N", name="attached", prelude="#ifndef N\n#define N 0\n#endif")
    assert stock.compile_module_from_src(source, "attached").value() == 0
    for value in (1, 2):
        with knobs.build.scope(cc=f"gcc -DN={value}"):
            assert stock.compile_module_from_src(source, "attached").value() == value
    monkeypatch.setenv("CC", "")
    assert stock.compile_module_from_src(source, "attached").value() == 0
    assert ours() == ["attached"] * 3


@pytest.mark.contract
def test_every_entry_point_of_the_release_is_ours(tmp_path, cc):
    (tmp_path / "n.h").write_text("#define N 3")
    src = tmp_path / "probe.c"
    src.write_text(module_source("N", prelude='#include "n.h"'))
    flags = [["-DUNUSED"]] if release.version() >= (3, 5) else []
    assert Path(stock._build("probe", str(src), str(tmp_path), [], [], [], *flags)).parent == tmp_path
    assert cc.runs[0].count("-DUNUSED") == len(flags)
    if release.version() >= (3, 8):
        assert stock.compile_module_from_file(str(src), "probe").value() == 3
        (tmp_path / "n.h").write_text("#define N 4")
        assert Path(stock.compile_so_from_file(str(src), "probe")).exists()
        assert stock.compile_module_from_file(str(src), "probe").value() == 4
        assert Path(stock.compile_so_from_src("template <int> int f();", "plain", language="c++")).exists()
        assert ours() == ["plain", "probe", "probe"]


@pytest.mark.contract
def test_the_library_look_ups_follow_their_knobs(tmp_path):
    for folder in (tmp_path / "one", tmp_path / "two"):
        folder.mkdir()
        (folder / "libcuda.so.1").touch()
        (folder / "libamdhip64.so").touch()
        with knobs.scope({"nvidia.libcuda_path": folder, "amd.libhip_path": folder / "libamdhip64.so"}):
            assert nvidia.libcuda_dirs() == nvidia.library_dirs()[1:] == [str(folder)]
            assert amd._get_path_to_hip_runtime_dylib() == str(folder / "libamdhip64.so")


@pytest.mark.contract
def test_an_old_ptxas_is_an_exception(tmp_path):
    knobs.nvidia.ptxas = script(tmp_path / "ptxas", "echo 'ptxas: Cuda compilation tools, release 11.8, V11.8.89'")
    with pytest.raises(
        BuildError, match=r"ptxas 11\.8 .* too old for sm_90, which needs ptxas 12\.0 .* nvidia\.ptxas "
    ):
        compile_for("cuda", 90, 32)


@pytest.mark.contract
def test_an_old_ptx_version_is_an_exception():
    knobs.install()
    with pytest.raises(BuildError, match="ptx_version=70 is too old for sm_90"):
        compile_for("cuda", 90, 32, ptx_version=70)


def test_a_real_ptxas_that_lacks_the_target():
    knobs.nvidia.ptxas_blackwell = knobs.nvidia.ptxas
    with pytest.raises(BuildError, match=r"too old for sm_110.*TRITON_PTXAS_BLACKWELL_PATH"):
        compile_for("cuda", 110, 32)


@pytest.mark.contract
def test_the_table_of_targets_agrees_with_the_bundled_tools():
    for tool in {knobs.nvidia.ptxas, knobs.nvidia.ptxas_blackwell}:
        listed = subprocess.check_output([tool.path, "--help"], text=True)
        for capability in ptxas._FIRST:
            if f"'sm_{capability}'" in listed:
                ptxas.check_ptxas(tool.path, tool.version, capability)
            else:
                with pytest.raises(BuildError):
                    ptxas.check_ptxas(tool.path, tool.version, capability)


@pytest.mark.contract
@pytest.mark.parametrize("target", [("cuda", 80, 32), ("hip", "gfx942", 64)])
def test_a_library_that_changes_in_place_changes_the_key(tmp_path, target):
    knobs.install()
    backend = triton.compiler.make_backend(GPUTarget(*target))
    keys = []
    for content in (b"one", b"two", b"one"):
        (tmp_path / "library.bc").write_bytes(content)
        keys.append(backend.parse_options({"extern_libs": {"mine": str(tmp_path / "library.bc")}}).hash())
    assert keys[0] == keys[2] != keys[1]


def test_a_changed_libdevice_misses_the_cache(tmp_path):
    libdevice = tmp_path / "libdevice.10.bc"
    shutil.copy(release.bundled("backends/nvidia/lib/libdevice.10.bc"), libdevice)
    knobs.install()
    first = compile_for("cuda", 80, 32, extern_libs={"libdevice": str(libdevice)}).hash
    with libdevice.open("ab") as file:
        file.write(bytes(4))
    assert compile_for("cuda", 80, 32, extern_libs={"libdevice": str(libdevice)}).hash != first


@pytest.mark.gpu
def test_a_real_driver_and_launcher_build_through_us(tmp_path, cc):
    (tmp_path / "launch.py").write_text(
        "import knobs\nknobs.install()\nfrom knobs.backends.doctor.kernel import launch\nassert launch()\n"
    )
    for _ in range(2):
        subprocess.run([sys.executable, tmp_path / "launch.py"], check=True)
        assert ours()[-1] == "cuda_utils"
        assert ("__triton_launcher" in ours()) is (release.version() < (3, 7))
        assert len(cc.runs) == len(ours())


@pytest.mark.contract
def test_compilers_get_no_secret(tmp_path, monkeypatch):
    log = tmp_path / "environments"
    os.environ.update(KNOBS_CACHE_SIGNING_KEY="hunter2", TRITON_REDIS_HOST="redis://name/0?token=hunter2")
    monkeypatch.setenv("KEPT", "for the compiler")
    knobs.build.cc = script(tmp_path / "cc", f'env | grep -e KEPT -e hunter2 >> {log}; exec gcc "$@"')
    real = knobs.nvidia.ptxas.path
    knobs.nvidia.ptxas = script(tmp_path / "ptxas", f'env | grep -e KEPT -e hunter2 >> {log}; exec {real} "$@"')
    stock.compile_module_from_src(module_source(), "probe")
    compile_for("cuda", 80, 32)
    assert os.environ["KNOBS_CACHE_SIGNING_KEY"] == "hunter2"
    assert log.read_text().count("KEPT=for the compiler") >= 2 and "hunter2" not in log.read_text()


@pytest.mark.contract
@pytest.mark.parametrize("vendor", ["in its source", "set before", "set after"])
def test_another_vendors_builder_stays_in_charge(tmp_path, vendor):
    """The first stands for a Triton whose `runtime/build.py` looks for Intel's compiler."""
    source = (
        Path(stock.__file__)
        .read_text()
        .replace('which("gcc")', 'which("icpx")')
        .replace('which("clang")', 'which("icpx")')
    )
    (tmp_path / "build.py").write_text(source)
    script(tmp_path / "bin/icpx", f'echo icpx > {tmp_path}/used; exec gcc "$@"')
    code = f"""
        import subprocess, warnings, knobs
        from triton.runtime import build

        def theirs(name, src, srcdir, *rest, **more):
            subprocess.run(["icpx", "-shared", "-fPIC", src, "-o", f"{{srcdir}}/{{name}}.so"], check=True)
            return f"{{srcdir}}/{{name}}.so"

        if {vendor!r} == "in its source":
            build.__file__ = "{tmp_path}/build.py"
            exec(compile(open(build.__file__).read(), build.__file__, "exec"), vars(build))
        if {vendor!r} == "set before":
            build._build = theirs
        knobs.install()
        if {vendor!r} == "set after":
            build._build = theirs
        with warnings.catch_warnings(record=True) as said:
            knobs.build.cflags = "-O0"
            module = build.compile_module_from_src({module_source("7")!r}, "probe")
        print(module.value(), *(each.message for each in said))
    """
    done = run_python(code, env={"PATH": f"{tmp_path}/bin:{os.environ['PATH']}", "CC": None})
    assert done.stdout.startswith("7 build.cflags may not reach") and done.stderr == ""
    assert (tmp_path / "used").exists() and ours() == []
