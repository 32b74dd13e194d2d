"""The GPU backends' libraries follow their knobs and their content."""

from __future__ import annotations

import functools
import hashlib
import os
import sys
from collections.abc import Callable
from typing import Any

from knobs.backends.bridge.patching import Patches, forgetful
from knobs.core.digests import file_digest
from knobs.namespaces import amd


def apply(patches: Patches) -> None:
    patches.when_imported("triton.backends.nvidia.driver", _nvidia_driver)
    patches.when_imported("triton.backends.nvidia.compiler", _nvidia_compiler)
    patches.when_imported("triton.backends.amd.driver", _amd_driver)
    patches.when_imported("triton.backends.amd.compiler", _amd_compiler)


def _libcuda_dirs() -> list[str]:
    from knobs.backends.build.drivers import libcuda_dirs

    return libcuda_dirs()


def _file_hash(path: str) -> str:
    return file_digest(os.fspath(path))


def _nvidia_driver(patches: Patches) -> None:
    driver = sys.modules["triton.backends.nvidia.driver"]
    patches.wrap(driver, "libcuda_dirs", lambda _: forgetful(_libcuda_dirs))
    patches.wrap(driver, "library_dirs", lambda memo: forgetful(memo.__wrapped__))


def _amd_driver(patches: Patches) -> None:
    def by_knob(memo: Any) -> Callable[[], Any]:
        search = memo.__wrapped__
        remembered = functools.lru_cache(lambda _: search())
        return forgetful(lambda: remembered(amd.libhip_path))

    patches.wrap(sys.modules["triton.backends.amd.driver"], "_get_path_to_hip_runtime_dylib", by_knob)


def _nvidia_compiler(patches: Patches) -> None:
    compiler = sys.modules["triton.backends.nvidia.compiler"]
    patches.wrap(compiler, "file_hash", lambda _: forgetful(_file_hash), params=("path",))


def _amd_compiler(patches: Patches) -> None:
    compiler = sys.modules["triton.backends.amd.compiler"]
    if hasattr(compiler, "file_hash"):
        patches.wrap(compiler, "file_hash", lambda _: forgetful(_file_hash), params=("path",))
        return
    # Earlier releases key a library by its path. The bundled ones stay out here, so that default keys are stock's.
    bundled = os.path.join(os.path.dirname(compiler.__file__ or ""), "lib")

    def with_content(original: Callable[[Any], str]) -> Callable[[Any], str]:
        def hash(self: Any) -> str:
            paths = [path for _, path in self.extern_libs if os.path.dirname(path) != bundled and os.path.isfile(path)]
            if not paths:
                return original(self)
            return hashlib.sha256("-".join([original(self), *map(_file_hash, paths)]).encode()).hexdigest()

        return hash

    patches.wrap(compiler.HIPOptions, "hash", with_content)
