"""Puts in the key what has changed Triton's C++ for the rest of the process: plugins, and LLVM's switches."""

from __future__ import annotations

import os
import threading
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from knobs.backends.adapters import triton
from knobs.backends.bridge.patching import Group
from knobs.backends.bridge.replacing import Changes
from knobs.backends.kernels import snapshot
from knobs.backends.kernels.compiling import Listener
from knobs.core import observers, registry
from knobs.core.digests import content_digest
from knobs.core.errors import warn_once
from knobs.core.slots import Slot
from knobs.namespaces import compilation, release

_lock = threading.Lock()
_plugins: dict[str, None] = {}  # their digests, in the order of loading
_switches: Counter[str] = Counter()  # the compiles that have turned each on, or are about to


group = Group(
    "process state",
    lost="a plugin that is loaded by a call, or a switch that LLVM keeps, is not in the key",
    after="triton",
)


@group.setup
def _add_to_the_key(changes: Changes) -> None:
    """Have each snapshot include the plugins and LLVM's switches that are in force."""
    if triton.keeps_llvm_switches():
        changes.listen(_Switches)
    changes.append(snapshot.mismatches, _in_force)


@group.replace("triton._C.libtriton:ir.extend_dialects_with", when=triton.loads_dialect_plugins)
@group.replace("triton._C.libtriton:passes.plugin.extend_with", when=triton.loads_pass_plugins)
def _noting_the_plugin(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Return a loader of plugins that also notes each one's content for the key, and tells the observers."""

    def load(path: str) -> Any:
        content = content_digest(os.fspath(path))
        result = stock(path)
        _plugins[content] = None
        observers.notify(None)
        return result

    return load


def _asked_for() -> set[str]:
    """Return the switches of LLVM that `compilation.disable_llvm_opt` turns on now."""
    text = compilation.disable_llvm_opt
    return set(filter(None, text.split(","))) if isinstance(text, str) else set()


class _Switches(Listener):
    """Counts the compiles in this process that turn each of LLVM's switches on."""

    _asked: Iterable[str] = ()

    def looked_up(self, name: str, found: bool, compiles: bool) -> None:
        if compiles and not self.call.needs_a_worker:
            self._asked = _asked_for()
            with _lock:
                _switches.update(self._asked)

    def ended(self, kernel: triton.CompiledKernel | None) -> None:
        if self._asked and self.call.delegated:
            with _lock:
                _switches.subtract(self._asked)


def _in_force() -> dict[Slot, str]:
    """Return the plugins and switches that are in force although no knob asks for them, by the knob that would."""
    found = {}
    if _plugins:
        found[registry.find("compilation.plugin_paths")] = f"loaded by a call: {','.join(_plugins)}"
    left = ",".join(sorted((+_switches.copy()).keys() - _asked_for())) if _switches else ""
    if left:
        found[registry.find("compilation.disable_llvm_opt")] = f"LLVM keeps {left}"
        warn_once(
            ("llvm", left),
            f"compilation.disable_llvm_opt has turned on {left}, and Triton {release.full_version()} cannot turn that "
            "off again. Kernels that this process compiles still have it, under keys of their own. Use a new process.",
        )
    return found
