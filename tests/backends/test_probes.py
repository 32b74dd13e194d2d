import hashlib
import re
import subprocess
import sys
import types

import pytest
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime.driver import driver

import knobs
from knobs.backends import probes
from tests.backends.build.cuda import described_libcuda
from tests.backends.build.mounts import run_with_mount
from tests.backends.build.sources import script

QUESTIONS = [name for name in probes.__all__ if name.startswith("has_")]
OURS_ALONE = {"has_triton_cpu_backend", "has_triton_reduction_ordering"}
SHARED = [*(name for name in QUESTIONS if name not in OURS_ALONE), "get_triton_version"]
HOST = {"has_triton_tma", "has_triton_tensor_descriptor_host_tma"}
DEVICE = {"has_triton_tma_device", "has_triton_stable_tma_api"}
BLACKWELL = {"has_datacenter_blackwell_tma_device"}
TMA = HOST | DEVICE | BLACKWELL | {"has_triton_experimental_host_tma"}


@pytest.fixture
def torch():
    import torch
    import torch.utils._triton

    return torch


@pytest.fixture(autouse=True)
def forget():
    """Hardware and imports do not change in a real process, so they are remembered; here they do."""

    def clear():
        for module in filter(None, (probes, sys.modules.get("torch.utils._triton"))):
            for function in vars(module).values():
                getattr(function, "cache_clear", lambda: None)()

    clear()
    yield
    clear()


@pytest.fixture
def describe(torch, monkeypatch):
    def describe(capability=None, hip=None, xpu=False):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: capability is not None)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: capability)
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setattr(torch.xpu, "is_available", lambda: xpu)

    return describe


@pytest.fixture
def target(monkeypatch):
    def aim(*description):
        described = types.SimpleNamespace(get_current_target=lambda: GPUTarget(*description))
        monkeypatch.setattr(type(driver), "active", property(lambda _: described), raising=False)

    return aim


def true_ones(module=probes):
    return {name for name in TMA if getattr(module, name, bool)()}


def register_cpu(monkeypatch, **attributes):
    backend = types.SimpleNamespace(compiler=type("Compiler", (), attributes))
    monkeypatch.setitem(triton.backends.backends, "cpu", backend)


def agree(torch):
    for name in SHARED:
        if hasattr(torch.utils._triton, name):  # An older torch has fewer.
            assert getattr(probes, name)() == getattr(torch.utils._triton, name)(), name


def test_they_agree_with_torch(torch):
    agree(torch)


@pytest.mark.gpu
def test_they_agree_with_torch_on_a_gpu(torch):
    agree(torch)
    assert probes.has_triton()
    assert type(probes.triton_backend()) is type(torch.utils._triton.triton_backend())
    assert probes.triton_hash_with_backend() == torch.utils._triton.triton_hash_with_backend()
    assert probes.extern_libs_key().startswith("libdevice-")


@pytest.mark.parametrize(
    ("device", "expected"),
    [
        ({}, set()),
        ({"capability": (7, 5)}, set()),
        ({"capability": (8, 9)}, set()),
        ({"capability": (9, 0)}, HOST | DEVICE),
        ({"capability": (10, 0)}, HOST | DEVICE | BLACKWELL),
        ({"capability": (10, 3)}, HOST | DEVICE | BLACKWELL),
        ({"capability": (11, 0)}, HOST | DEVICE),
        ({"capability": (12, 0)}, HOST | DEVICE),
        ({"capability": (9, 4), "hip": "6.4"}, set()),
        ({"capability": (10, 3), "hip": "6.4"}, set()),
        ({"xpu": True}, DEVICE),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_the_tma_table(torch, describe, device, expected):
    describe(**device)
    if device.get("capability") == (11, 0):  # It depends on the release whether torch counts this one.
        expected = expected | (BLACKWELL & true_ones(torch.utils._triton))
    assert true_ones() == expected
    if torch.__version__ >= "2.9" or "xpu" not in device:  # torch 2.8 knows no descriptors on an XPU.
        assert true_ones(torch.utils._triton) == expected & set(dir(torch.utils._triton))


def test_tma_needs_the_api_too(describe, monkeypatch):
    describe((10, 0))
    monkeypatch.delattr(tl, "make_tensor_descriptor")
    assert true_ones() == HOST
    monkeypatch.delattr("triton.tools.tensor_descriptor.TensorDescriptor")
    assert true_ones() == set()
    for size in "12":
        monkeypatch.setattr(
            probes._module("triton.language.extra.cuda"),
            f"experimental_device_tensormap_create{size}d",
            object(),
            raising=False,
        )
    assert true_ones() == {"has_triton_tma_device"}


@pytest.mark.parametrize("switch", [None, True, False])
def test_the_experimental_host_api(torch, describe, monkeypatch, switch):
    describe((9, 0))
    api = types.SimpleNamespace(create_1d_tma_descriptor=None, create_2d_tma_descriptor=None)
    if switch is not None:
        api.enable_in_pytorch = lambda: switch
    monkeypatch.setitem(sys.modules, "triton.tools.experimental_descriptor", api)
    api.__spec__ = None
    assert probes.has_triton_experimental_host_tma() is (switch is not False)


def test_they_follow_a_cpu_backend(describe, monkeypatch):
    describe()
    assert (probes.has_triton_cpu_backend(), probes.has_triton(), true_ones()) == (False, False, set())
    register_cpu(monkeypatch)
    assert (probes.has_triton_cpu_backend(), probes.has_triton(), true_ones()) == (True, True, set())
    register_cpu(monkeypatch, supports_tensor_descriptors=True)
    assert true_ones() == HOST | DEVICE
    monkeypatch.delitem(triton.backends.backends, "cpu")
    assert (probes.has_triton_cpu_backend(), probes.has_triton(), true_ones()) == (False, False, set())


@pytest.mark.parametrize(("available", "capable"), [(True, True), (True, False), (False, True)])
def test_has_triton_asks_every_interface(torch, describe, monkeypatch, available, capable):
    from torch._dynamo import device_interface
    from torch._inductor import config

    class Accelerator(device_interface.DeviceInterface):
        is_available = staticmethod(lambda: available)
        is_triton_capable = staticmethod(lambda device=None: capable)

    describe()
    assert not probes.has_triton()
    monkeypatch.setitem(device_interface.device_interfaces, "unfinished", device_interface.DeviceInterface)
    monkeypatch.setitem(device_interface.device_interfaces, "accelerator", Accelerator)
    assert probes.has_triton() is (available and capable)
    if hasattr(config, "triton_disable_device_detection"):
        with config.patch(triton_disable_device_detection=True):
            assert not probes.has_triton()


def test_reduction_ordering(monkeypatch):
    monkeypatch.setattr(tl, "ReductionOrdering", types.SimpleNamespace(UNORDERED=0), raising=False)
    assert not probes.has_triton_reduction_ordering()
    tl.ReductionOrdering.INNER_TREE = 1
    assert probes.has_triton_reduction_ordering()
    monkeypatch.delattr(tl, "ReductionOrdering")
    assert not probes.has_triton_reduction_ordering()


@pytest.mark.parametrize(
    ("path", "text", "true"),
    [
        ("triton.py", "raise ModuleNotFoundError('triton')", []),
        ("triton.py", "raise OSError('a broken library')", []),
        ("triton/__init__.py", "", []),
        ("torch.py", "raise ModuleNotFoundError('torch')", ["has_triton_package"]),
    ],
)
def test_without_triton_or_torch(tmp_path, path, text, true):
    (tmp_path / path).parent.mkdir(exist_ok=True)
    (tmp_path / path).write_text(text)
    asked = [name for name in QUESTIONS if not true or name != "has_triton_reduction_ordering"]
    code = f"""
from knobs.backends import probes
print([name for name in {asked} if getattr(probes, name)() is not False], probes.get_triton_version((1, 2)) == (1, 2))
"""
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True) == f"{true} {not true}\n"


def test_the_hash_is_torchs_and_follows_target_and_ptxas(torch, target, tmp_path):
    target("cuda", 80, 32)
    first = probes.triton_hash_with_backend()
    assert re.fullmatch("[0-9A-F]{64}", first)
    assert first == torch.utils._triton.triton_hash_with_backend()
    assert probes.triton_backend() is probes.triton_backend()
    with knobs.nvidia.scope(ptxas=script(tmp_path / "ptxas", "echo ptxas: release 12.1, V12.1.66")):
        assert probes.triton_hash_with_backend() != first
    assert probes.triton_hash_with_backend() == first
    target("hip", "gfx942", 64)
    assert probes.triton_backend().target.arch == "gfx942"
    assert probes.triton_hash_with_backend() != first


def test_the_extern_libs_key_follows_the_content(target, tmp_path):
    target("cuda", 90, 32)
    knobs.nvidia.libdevice_path = tmp_path / "libdevice.bc"
    for content in (b"one", b"two"):
        (tmp_path / "libdevice.bc").write_bytes(content)
        assert probes.extern_libs_key() == f"libdevice-{hashlib.sha256(content).hexdigest()}"


def test_noexec_is_an_import_error_that_names_the_folder_without_install(tmp_path, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(described_libcuda(tmp_path / "driver").parent))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "mount/cache"))
    code = """
import triton.backends.nvidia.driver as nvidia
from knobs.backends import probes
nvidia.CudaDriver.is_active = staticmethod(lambda: True)
try:
    probes.triton_backend()
except ImportError as error:
    print(error)
"""
    said = run_with_mount(tmp_path / "mount", "noexec", sys.executable, "-c", code).stdout
    assert f"its cache folder, {tmp_path}/mount/cache, and this is what a noexec mount" in said


def test_they_follow_our_cpu_backend(describe):
    describe()
    with knobs.runtime.scope(backend="cpu"):
        assert (probes.has_triton_cpu_backend(), probes.has_triton(), true_ones()) == (True, True, HOST | DEVICE)
        assert probes.triton_backend().target.backend == "cpu"
        before = probes.triton_hash_with_backend()
        knobs.build.cc = "clang"
        assert probes.triton_hash_with_backend() != before
    assert (probes.has_triton_cpu_backend(), probes.has_triton(), true_ones()) == (False, False, set())
