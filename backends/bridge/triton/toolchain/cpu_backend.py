"""Shows the CPU backend to Triton while `runtime.backend` is "cpu", and to `triton.compile` whenever it is the target.

No entry point announces it: that would change what torch's `has_triton()` says for everyone who installs us.
"""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

from knobs.backends.adapters import torch, triton
from knobs.backends.bridge.patching import Group, Stage
from knobs.backends.bridge.replacing import Changes
from knobs.backends.bridge.triton.toolchain import driver
from knobs.namespaces import runtime

_LOST = "the CPU backend cannot be selected"

compiling = Group("CPU target", lost=_LOST)
selection = Group("CPU driver", lost=_LOST, stage=Stage.ON_DEMAND)


@compiling.wrap("triton.compiler.compiler:make_backend", ["target"])
def _knowing_our_target(original: Callable[[triton.Target], object], target: triton.Target) -> object:
    """Return the backend for a target: ours for the CPU, unless one named `cpu` is registered."""
    if target.backend != "cpu" or "cpu" in triton.backends().backends:
        return original(target)
    from knobs.backends.cpu.compiler import CPUBackend

    return CPUBackend(target)


@compiling.wrap("triton.compiler.compiler:parse", ["full_name", "ext"])
def _reading_our_stages(original: Callable[..., object], full_name: str, ext: str, context: object) -> object:
    """Read the override file of a stage, also of the CPU backend's stages `c` and `so`."""
    if ext == "c":
        return Path(full_name).read_text(encoding="utf-8-sig", errors="replace")
    return Path(full_name).read_bytes() if ext == "so" else original(full_name, ext, context)


@compiling.setup
def _follow_the_knob(changes: Changes) -> None:
    changes.follow("runtime.backend", lambda: selection.set_active(runtime.backend == "cpu"))


@selection.custom("triton.backends:backends")
def _register(changes: Changes, backends: Any, name: str) -> None:
    """Add the CPU backend to Triton's registered backends."""
    from knobs.backends.cpu.compiler import CPUBackend
    from knobs.backends.cpu.driver import CPUDriver

    changes.on_undo(torch.forget_triton)
    changes.set_item(getattr(backends, name), "cpu", backends.Backend(CPUBackend, CPUDriver))


@selection.setup
def _activate(changes: Changes) -> None:
    from knobs.backends.cpu.driver import CPUDriver

    driver.activate(changes, lambda displaced: CPUDriver(displaced=displaced))
    torch.forget_triton()
