"""A compiled kernel made from its cache entry alone, so that it can be loaded before the program has defined it."""

from __future__ import annotations

import types
from typing import Any

from knobs.backends.adapters import triton
from knobs.backends.warm.record.report import Compiled, Interface

Handles = dict[str, Any]
"""The attributes that loading gives a compiled kernel. Empty for one that does not fit the device."""

_LAST = ("function", "module")  # Another thread takes a kernel that has these for ready.


class _Source:
    """What a launcher reads of a kernel's source, in the shape of Triton's `ASTSource`."""

    def __init__(self, interface: Interface) -> None:
        self.signature, self.constants = dict(interface.signature), dict.fromkeys(interface.constants)
        if interface.arg_names is not None:
            self.fn = types.SimpleNamespace(arg_names=interface.arg_names)


class PreloadedKernel:
    """A kernel that is loaded before its launch. `label` names its variant in messages."""

    def __init__(self, compiled: Compiled, label: str) -> None:
        self.label, self._interface = label, compiled.interface
        make = triton.compiler().CompiledKernel
        self._kernel = make(_Source(compiled.interface), compiled.files, compiled.hash)
        self._kernel.asm = {}
        self._kernel._knobs_preloaded = True
        self.handles: Handles | None = None
        self.problem = ""

    def stands_for(self, kernel: Any) -> bool:
        """Return whether `kernel` has this one's binary, metadata and interface.

        The key does not settle that: a forced compile or an override gives another binary under the same one.
        """
        mine = (self._kernel.kernel, self._kernel.metadata, self._interface)
        return mine == (kernel.kernel, kernel.metadata, Interface.of(kernel.src))

    def load(self) -> None:
        """Load the kernel on the current device, once. Keep its handles, or why that failed."""
        if self.handles is not None or self.problem:
            return
        before = dict(vars(self._kernel))
        try:
            self._kernel._init_handles()
        except triton.errors().OutOfResources:
            self.handles = {}
        except Exception as error:
            self.problem = f"{type(error).__name__}: {error}"
        else:
            new = {name: value for name, value in vars(self._kernel).items() if value is not before.get(name)}
            self.handles = {name: new[name] for name in (*(new.keys() - _LAST), *_LAST)}
