"""Makes the GPU backends' libraries follow their knobs and their content, and keeps secrets from their tools."""

from __future__ import annotations

import functools
import hashlib
import os
import subprocess
from collections.abc import Callable
from typing import Any

from knobs.backends.adapters import triton
from knobs.backends.bridge.patching import Group
from knobs.backends.bridge.replacing import Changes, like_a_memo, without_memo
from knobs.core.digests import file_digest
from knobs.core.transfer import environment_without_secrets
from knobs.namespaces import amd

libcuda = Group("libcuda", lost="a change of libcuda may be ignored")
libhip = Group("libhip", lost="a change of libhip may be ignored")
nvidia_libraries = Group("NVIDIA's libraries", lost="an edit of libdevice may be ignored")
amd_libraries = Group("AMD's libraries", lost="an edit of a library that AMD kernels link may be ignored")
secrets = Group("secrets", lost="ptxas and the C compiler get secret knobs in their environment")


def _libcuda_dirs() -> list[str]:
    from knobs.backends.build.drivers import libcuda_dirs

    return libcuda_dirs()


libcuda.replace("triton.backends.nvidia.driver:libcuda_dirs")(lambda _: like_a_memo(_libcuda_dirs))
libcuda.replace("triton.backends.nvidia.driver:library_dirs")(without_memo)


@libhip.replace("triton.backends.amd.driver:_get_path_to_hip_runtime_dylib")
def _remembered_by_knob(memo: Any) -> Callable[[], Any]:
    """Return Triton's search for libhip, remembered for each value of `amd.libhip_path` and not for good."""
    search = memo.__wrapped__
    remembered = functools.lru_cache(lambda _: search())
    return like_a_memo(lambda: remembered(amd.libhip_path))


@nvidia_libraries.replace("triton.backends.nvidia.compiler:file_hash", ["path"])
@amd_libraries.replace("triton.backends.amd.compiler:file_hash", ["path"], triton.hashes_amd_libraries)
def _by_present_content(_: object) -> Callable[[str], str]:
    """Return a `file_hash` that notices when a file changes."""
    return like_a_memo(lambda path: file_digest(os.fspath(path)))


@amd_libraries.wrap("triton.backends.amd.compiler:HIPOptions.hash", when=lambda: not triton.hashes_amd_libraries())
def _with_content(original: Callable[[Any], str], options: Any) -> str:
    """Add the content of each library to the hash. The bundled ones stay out, so that default keys are stock's."""
    bundled = os.path.join(os.path.dirname(triton.amd_compiler().__file__), "lib")
    paths = [path for _, path in options.extern_libs if os.path.dirname(path) != bundled and os.path.isfile(path)]
    if not paths:
        return original(options)
    return hashlib.sha256("-".join([original(options), *map(file_digest, paths)]).encode()).hexdigest()


class _Subprocess:
    """Stands for the module `subprocess`, and starts programs without the secret knobs."""

    def __getattr__(self, name: str) -> Any:
        found = getattr(subprocess, name)
        if name not in ("run", "call", "check_call", "check_output"):
            return found
        return functools.partial(found, env=environment_without_secrets())


@secrets.custom("triton.backends.amd.compiler:subprocess", when=triton.links_amd_kernels_by_a_program)
@secrets.custom("triton.backends.nvidia.compiler:subprocess")
@secrets.custom("triton.runtime.build:subprocess")
def _without_secrets(changes: Changes, module: Any, name: str) -> None:
    """Give a module of Triton's a `subprocess` that leaves the secret knobs out of the environment."""
    if getattr(module, name) is subprocess:
        changes.assign(module, name, _Subprocess())
