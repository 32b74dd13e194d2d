"""Shows the CPU backend to Triton while `runtime.backend` is "cpu", and to `triton.compile` whenever it is the target.

No entry point announces it: that would change what torch's `has_triton()` says for everyone who installs us.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from knobs.backends.bridge.patching import Patches
from knobs.namespaces import runtime


def apply(patches: Patches) -> None:
    from triton.compiler import compiler

    patches.wrap(compiler, "make_backend", _knowing_our_target, params=("target",))
    patches.wrap(compiler, "parse", _reading_our_stages, params=("full_name", "ext"))
    if hasattr(compiler.CompiledKernel, "__del__"):
        patches.wrap(compiler.CompiledKernel, "__del__", _unloading_only_a_gpus)
    selection = patches.branch()

    def follow() -> None:
        if runtime.backend != "cpu":
            selection.undo()
        elif not selection.applied:
            _select(selection)

    patches.follow("runtime.backend", follow)
    patches.when_imported("torch._inductor.async_compile", _keep_inductor_in_process)


def _keep_inductor_in_process(patches: Patches) -> None:
    """Inductor's workers may be older than the choice of backend, and would not know it."""
    compiler = sys.modules["torch._inductor.async_compile"].AsyncCompile
    stock = compiler.use_process_pool
    patches.set(compiler, "use_process_pool", staticmethod(lambda: runtime.backend != "cpu" and stock()))


def _select(patches: Patches) -> None:
    from triton import backends
    from triton.runtime import driver

    from knobs.backends.cpu.compiler import CPUBackend
    from knobs.backends.cpu.driver import CPUDriver

    patches.on_undo(_forget_what_torch_found)
    patches.set_item(backends.backends, "cpu", backends.Backend(CPUBackend, CPUDriver))
    patches.note(backends, "backends")
    # Reading `driver.active` would start a GPU's driver, or fail for want of one, so we go by its attributes.
    attributes = vars(driver)
    ours = CPUDriver(displaced=attributes.get("_active", attributes.get("active")))
    for name in [name for name in attributes if name.lstrip("_") in ("active", "default")]:
        patches.set_item(attributes, name, ours)
    patches.note(type(driver), "active")
    _forget_what_torch_found()


def _forget_what_torch_found() -> None:
    """torch asks once whether Triton has a device, and which backend's hash goes into its keys."""
    module = sys.modules.get("torch.utils._triton")
    for name in ("has_triton", "triton_backend", "triton_hash_with_backend"):
        if clear := getattr(getattr(module, name, None), "cache_clear", None):
            clear()


def _knowing_our_target(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def make_backend(target: Any) -> Any:
        from triton.backends import backends

        if target.backend != "cpu" or "cpu" in backends:
            return original(target)
        from knobs.backends.cpu.compiler import CPUBackend

        return CPUBackend(target)

    return make_backend


def _reading_our_stages(original: Callable[..., Any]) -> Callable[..., Any]:
    def parse(full_name: str, ext: str, context: Any) -> Any:
        if ext == "c":
            return Path(full_name).read_text(encoding="utf-8-sig", errors="replace")
        return Path(full_name).read_bytes() if ext == "so" else original(full_name, ext, context)

    return parse


def _unloading_only_a_gpus(original: Callable[[Any], None]) -> Callable[[Any], None]:
    """Triton would ask the active driver to unload a CPU kernel, and by now that may be a GPU's, or none."""

    def __del__(self: Any) -> None:
        if not hasattr(getattr(self, "metadata", None), "check_bounds"):
            original(self)

    return __del__
