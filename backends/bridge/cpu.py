"""Shows the CPU backend to Triton while `runtime.backend` is "cpu", and to `triton.compile` whenever it is the target.

No entry point announces it: that would change what torch's `has_triton()` says for everyone who installs us.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from knobs.namespaces import runtime

if TYPE_CHECKING:
    from knobs.backends.bridge.patching import Patches


def apply(patches: Patches) -> None:
    from triton.compiler import compiler

    patches.wrap(compiler, "make_backend", _knowing_our_target, params=("target",))
    patches.wrap(compiler, "parse", _reading_our_stages, params=("full_name", "ext"))
    patches.wrap(compiler.CompiledKernel, "__init__", _marking_our_kernels, params=("self",))

    selection = _Selection()
    patches.on_undo(selection.leave)
    patches.follow("runtime.backend", lambda: selection.enter() if runtime.backend == "cpu" else selection.leave())
    patches.when_imported("torch._inductor.async_compile", _keep_inductor_in_process)


def _keep_inductor_in_process(patches: Patches) -> None:
    """Inductor's workers may be older than the choice of backend, and would not know it."""
    compiler = sys.modules["torch._inductor.async_compile"].AsyncCompile
    stock = compiler.use_process_pool
    patches.set(compiler, "use_process_pool", staticmethod(lambda: runtime.backend != "cpu" and stock()))


class _Selection:
    def __init__(self) -> None:
        self._undo: ExitStack | None = None

    def enter(self) -> None:
        if self._undo is not None:
            return
        from triton.backends import Backend, backends
        from triton.runtime import driver

        from knobs.backends.cpu.compiler import CPUBackend
        from knobs.backends.cpu.driver import CPUDriver

        self._undo = undo = ExitStack()
        if "cpu" in backends:
            undo.callback(backends.__setitem__, "cpu", backends["cpu"])
        undo.callback(backends.pop, "cpu", None)
        backends["cpu"] = Backend(CPUBackend, CPUDriver)

        # Reading `driver.active` would start a GPU's driver, or fail for want of one, so we go by its attributes.
        state = vars(driver)
        undo.callback(state.update, dict(state))
        ours = CPUDriver(displaced=state.get("_active", state.get("active")))
        state.update({name: ours for name in state if name.lstrip("_") in ("active", "default")})
        undo.callback(_forget_what_torch_found)
        _forget_what_torch_found()

    def leave(self) -> None:
        undo, self._undo = self._undo, None
        if undo is not None:
            undo.close()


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


def _marking_our_kernels(original: Callable[..., None]) -> Callable[..., None]:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if hasattr(self.metadata, "check_bounds") and self.metadata.target.backend == "cpu":
            from knobs.backends.cpu.driver import CPUKernel

            self.__class__ = CPUKernel

    return __init__
