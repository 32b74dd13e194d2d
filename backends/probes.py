"""What Triton, torch and the device at hand can do.

These stand in for the functions of the same names in `torch.utils._triton`. Only what cannot change in a running
process is remembered, namely imports and hardware, so the answers follow knobs, backends and torch's configuration.
"""

from __future__ import annotations

import functools
import hashlib
import importlib
import os
import re
from typing import Any, NamedTuple

from knobs.backends.adapters import triton
from knobs.backends.build.errors import LoadError
from knobs.backends.build.loader import NOEXEC_ERROR
from knobs.core.digests import file_digest
from knobs.namespaces import cache

__all__ = [
    "extern_libs_key",
    "get_triton_version",
    "has_datacenter_blackwell_tma_device",
    "has_triton",
    "has_triton_cpu_backend",
    "has_triton_experimental_host_tma",
    "has_triton_package",
    "has_triton_reduction_ordering",
    "has_triton_stable_tma_api",
    "has_triton_tensor_descriptor_host_tma",
    "has_triton_tma",
    "has_triton_tma_device",
    "triton_backend",
    "triton_hash_with_backend",
]


class _Hardware(NamedTuple):
    """The compute capability of the NVIDIA GPU, (0, 0) without one, and whether there is an Intel GPU."""

    nvidia: tuple[int, int] = (0, 0)  # the compute capability; never that of an AMD GPU
    xpu: bool = False


@functools.cache
def _module(name: str) -> Any:
    """Return the named module, or None if it is missing or broken."""
    try:
        return importlib.import_module(name)
    except Exception:  # a broken install raises OSError, RuntimeError and more
        return None


def _has(module: str, *names: str) -> bool:
    """Return whether Triton is installed, and this module of it has all these names."""
    return has_triton_package() and all(hasattr(_module(module), name) for name in names)


@functools.cache
def _hardware() -> _Hardware:
    """Ask torch, once, which GPUs there are. This starts CUDA."""
    torch = _module("torch")
    if torch is None:
        return _Hardware()
    is_nvidia = torch.cuda.is_available() and not torch.version.hip
    major, minor = torch.cuda.get_device_capability() if is_nvidia else (0, 0)
    return _Hardware((major, minor), hasattr(torch, "xpu") and bool(torch.xpu.is_available()))


def _host_tma_device() -> bool:
    """Return whether the device takes descriptors from the host: an NVIDIA GPU from sm90, or a fit CPU backend."""
    return has_triton_package() and (_hardware().nvidia >= (9, 0) or _cpu_has_descriptors())


def _cpu_has_descriptors() -> bool:
    """Return whether a CPU backend is registered whose compiler class says that it implements tensor descriptors."""
    if _module("torch") is None or not has_triton_cpu_backend():
        return False
    return bool(getattr(_module("triton.backends").backends["cpu"].compiler, "supports_tensor_descriptors", False))


def has_triton_package() -> bool:
    """Return whether Triton can be imported."""
    return hasattr(_module("triton"), "jit")  # a stray folder named triton imports too


def get_triton_version(fallback: tuple[int, int] = (0, 0)) -> tuple[int, int]:
    """Return Triton's major and minor version, or `fallback` without Triton."""
    match = re.match(r"(\d+)\.(\d+)", getattr(_module("triton"), "__version__", ""))
    return (int(match[1]), int(match[2])) if match else fallback


def has_triton_cpu_backend() -> bool:
    """Return whether a backend named `cpu` is registered with Triton."""
    return has_triton_package() and "cpu" in _module("triton.backends").backends


def has_triton_reduction_ordering() -> bool:
    """Return whether `triton.language.ReductionOrdering.INNER_TREE` exists."""
    return _has("triton.language", "ReductionOrdering") and hasattr(
        _module("triton.language").ReductionOrdering, "INNER_TREE"
    )


def has_triton() -> bool:
    """Return whether torch has a device that Triton can drive."""
    if not has_triton_package() or _module("torch") is None:
        return False
    if getattr(_module("torch._inductor.config"), "triton_disable_device_detection", False):
        return False
    registry = _module("torch._dynamo.device_interface")
    if registry is None:
        return False
    # Each GPU registers its kind's interface again, as "cuda:0" and so on.
    interfaces = dict.fromkeys(interface for _, interface in registry.get_registered_device_interfaces())
    return any(_is_capable(interface) and _has_backend(interface) for interface in interfaces)


@functools.cache
def _is_capable(interface: Any) -> bool:
    """Return whether one of Dynamo's device interfaces has a device that is new enough for Triton."""
    try:
        return bool(interface.is_available() and interface.is_triton_capable())
    except (NotImplementedError, AttributeError, RuntimeError):
        return False


def _has_backend(interface: Any) -> bool:
    """Return whether Triton has a backend for one of Dynamo's device interfaces."""
    try:
        interface.raise_if_triton_unavailable()
    except (RuntimeError, ImportError):
        return False
    return True


def has_triton_experimental_host_tma() -> bool:
    """Return whether the device has TMA, and Triton its first, experimental API for descriptors made on the host."""
    name = "triton.tools.experimental_descriptor"
    if not (_host_tma_device() and _has(name, "create_1d_tma_descriptor", "create_2d_tma_descriptor")):
        return False
    return bool(getattr(_module(name), "enable_in_pytorch", lambda: True)())


def has_triton_tensor_descriptor_host_tma() -> bool:
    """Return whether the device has TMA, and Triton `TensorDescriptor`."""
    return _host_tma_device() and _has("triton.tools.tensor_descriptor", "TensorDescriptor")


def has_triton_tma() -> bool:
    """Return whether descriptors can be made on the host, by either API."""
    return has_triton_tensor_descriptor_host_tma() or has_triton_experimental_host_tma()


def _device_tma_device() -> bool:
    """Return whether a kernel on this device could make descriptors: as `_host_tma_device`, or on an Intel GPU."""
    return _host_tma_device() or (has_triton_package() and _hardware().xpu)


def has_triton_stable_tma_api() -> bool:
    """Return whether a kernel can call `tl.make_tensor_descriptor` on this device."""
    return _device_tma_device() and _has("triton.language", "make_tensor_descriptor")


def has_triton_tma_device() -> bool:
    """Return whether a kernel can make descriptors on this device, by either API."""
    old_api = ("experimental_device_tensormap_create1d", "experimental_device_tensormap_create2d")
    return has_triton_stable_tma_api() or (_device_tma_device() and _has("triton.language.extra.cuda", *old_api))


def has_datacenter_blackwell_tma_device() -> bool:
    """Return whether the GPU is a data centre's Blackwell, and Triton has descriptors on both host and device.

    torch says which GPUs those are. For a torch that cannot, they are those of compute capability 10.x.
    """
    if not (has_triton_tma_device() and has_triton_tensor_descriptor_host_tma()):
        return False
    torchs = getattr(_module("torch.utils._triton"), "has_datacenter_blackwell_tma_device", None)
    return bool(torchs()) if torchs else _hardware().nvidia[0] == 10


def triton_backend() -> Any:
    """Return Triton's compiler backend for the current device."""
    try:
        target = triton.current_target()
    except (ImportError, OSError) as error:
        if isinstance(error, LoadError) or NOEXEC_ERROR not in str(error):
            raise
        raise LoadError(
            f"{error}. Triton loads what it builds from its cache folder, {cache.dir}, and this is what a noexec mount "
            "causes. Set cache.dir (TRITON_CACHE_DIR) to a folder that allows programs, or call knobs.install()."
        ) from error
    return _backend(target, tuple(backend.compiler for backend in _module("triton.backends").backends.values()))


@functools.lru_cache(16)
def _backend(target: Any, registered: tuple[type, ...]) -> Any:
    """Return the compiler backend for a target. `registered` is there only to key the memo."""
    return _module("triton.compiler.compiler").make_backend(target)


def triton_hash_with_backend() -> str:
    """Return an upper-case SHA-256 of Triton's own key and the current backend's hash."""
    backend = triton_backend()
    return hashlib.sha256(f"{triton.own_key()}-{backend.hash()}".encode()).hexdigest().upper()


def extern_libs_key(backend: Any = None) -> str:
    """Return a key over the content of the libraries, such as libdevice, that `backend` links into kernels.

    `triton_hash_with_backend()` does not cover them. `backend` is by default the current one.
    """
    options = (triton_backend() if backend is None else backend).parse_options({})
    libraries = sorted(dict(getattr(options, "extern_libs", None) or ()).items())
    return "-".join(f"{name}-{file_digest(path)}" for name, path in libraries if os.path.isfile(path))
