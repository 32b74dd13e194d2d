"""Finds the NVIDIA driver's library."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Iterator

from knobs.backends.build.compilers import SYSTEM_LIBRARY_DIRS
from knobs.backends.build.errors import BuildError
from knobs.backends.disk.files import read_or_empty
from knobs.core.environ import getenv
from knobs.core.errors import warn_once
from knobs.namespaces import nvidia

NAME = "libcuda.so.1"
INSTALL_DRIVER = (
    "It comes with the NVIDIA driver, not with the CUDA toolkit or pip: install libcuda1 (Debian), "
    "libnvidia-compute-VERSION (Ubuntu) or nvidia-driver-cuda-libs (RHEL), or start the container with `--gpus all`. "
    "If it is installed, set nvidia.libcuda_path (TRITON_LIBCUDA_PATH) to its folder."
)
_LOADER_CACHE = "/etc/ld.so.cache"
# Where container runtimes, WSL, NixOS, Apptainer and CUDA's forward-compatibility package put the driver.
_USUAL_DIRS = (
    *SYSTEM_LIBRARY_DIRS,
    "/usr/local/nvidia/lib64",
    "/usr/local/nvidia/lib",
    "/usr/lib64-nvidia",
    "/usr/lib/wsl/lib",
    "/run/opengl-driver/lib",
    "/.singularity.d/libs",
    "/usr/local/cuda/compat",
)


def find_libcuda(strict: bool = False) -> str:
    """Return libcuda's path: in `nvidia.libcuda_path`, else where the dynamic loader looks, else in a usual folder.

    Unless `strict`, a wrong `nvidia.libcuda_path` is only a warning while there is a libcuda elsewhere.
    """
    chosen = nvidia.libcuda_path
    if chosen:
        for path in (os.path.join(chosen, NAME), os.path.join(chosen, "libcuda.so"), chosen):
            if os.path.isfile(path):
                return path
    found = next(filter(_fits, _candidates()), None)
    if chosen:
        message = (
            f"nvidia.libcuda_path (TRITON_LIBCUDA_PATH) is {chosen!r}, which holds no {NAME}. "
            "Set it to the folder of the NVIDIA driver's libraries, or unset it."
        )
        if strict or found is None:
            raise BuildError(message)
        warn_once(f"libcuda_path {chosen}", f"{message} Using {found}.")
    if found is None:
        raise BuildError(f"{NAME} is not in LD_LIBRARY_PATH, the loader's cache or a usual folder. {INSTALL_DRIVER}")
    return found


def link_name(folders: Iterable[str]) -> str | None:
    """Return the name under which `folders` hold libcuda. Drivers in containers often lack the plain `libcuda.so`."""
    names = (name for folder in folders for name in (NAME, "libcuda.so") if os.path.isfile(os.path.join(folder, name)))
    return next(names, None)


def _candidates() -> Iterator[str]:
    """Yield the paths where libcuda may be, in the order in which they are tried."""
    yield from (os.path.join(folder, NAME) for folder in (getenv("LD_LIBRARY_PATH") or "").split(":") if folder)
    yield from _in_loader_cache()
    yield from (os.path.join(folder, NAME) for folder in _USUAL_DIRS)


def _in_loader_cache() -> Iterator[str]:
    """Yield libcuda's paths as `ldconfig -p` would. In every version of its file, they are NUL-terminated strings."""
    strings = read_or_empty(_LOADER_CACHE).split(b"\0")
    ending = f"/{NAME}".encode()
    yield from (os.fsdecode(text) for text in strings if text.endswith(ending))


def _elf_kind(path: str) -> bytes:
    """Return an ELF file's magic number, word size and machine."""
    try:
        with open(path, "rb") as file:
            header = file.read(20)
    except OSError:
        return b""
    return header[:5] + header[18:]


@functools.cache
def _own_kind() -> bytes:
    """Return the `_elf_kind` of this Python."""
    return _elf_kind("/proc/self/exe")


def _fits(path: str) -> bool:
    """Return whether this process could load `path`. Drivers add a 32-bit copy, and containers leave empty ones."""
    kind = _elf_kind(path)
    return kind.startswith(b"\x7fELF") and _own_kind() in (kind, b"")
