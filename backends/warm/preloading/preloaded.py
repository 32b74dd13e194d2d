"""A compiled kernel made from its cache entry alone, so that it can be loaded before the program has defined it."""

from __future__ import annotations

import sys
import types
from typing import Any, NamedTuple

Handles = dict[str, Any]
"""The attributes that loading gives a compiled kernel. Empty for one that does not fit the device."""

_LAST = ("function", "module")  # Another thread takes a kernel that has these for ready.


class Interface(NamedTuple):
    """All that a launcher reads of a kernel's source."""

    arg_names: list[str] | None
    signature: list[tuple[Any, Any]]
    constants: list[Any]

    @classmethod
    def of(cls, src: Any) -> Interface:
        names = list(src.fn.arg_names) if hasattr(src, "fn") else None
        signature = [(name, _plain(kind)) for name, kind in src.signature.items()]
        return cls(names, signature, list(getattr(src, "constants", ())))


def _plain(kind: Any) -> Any:
    return tuple(map(_plain, kind)) if isinstance(kind, tuple) else kind


class Compiled(NamedTuple):
    """What a worker says of a kernel that is in the cache now."""

    hash: str
    files: dict[str, str]
    interface: Interface


class _Source:
    def __init__(self, interface: Interface) -> None:
        self.signature, self.constants = dict(interface.signature), dict.fromkeys(interface.constants)
        if interface.arg_names is not None:
            self.fn = types.SimpleNamespace(arg_names=interface.arg_names)


class Twin:
    def __init__(self, compiled: Compiled, place: str) -> None:
        self.place, self._interface = place, compiled.interface
        make = sys.modules["triton.compiler.compiler"].CompiledKernel
        self._kernel = make(_Source(compiled.interface), compiled.files, compiled.hash)
        self._kernel.asm = {}
        self._kernel._knobs_twin = True
        self.handles: Handles | None = None
        self.problem = ""

    def stands_for(self, kernel: Any) -> bool:
        """The key does not settle it: a forced compile or an override gives another binary under the same one."""
        mine = (self._kernel.kernel, self._kernel.metadata, self._interface)
        return mine == (kernel.kernel, kernel.metadata, Interface.of(kernel.src))

    def load(self) -> None:
        """On the current device, once."""
        if self.handles is not None or self.problem:
            return
        before = dict(vars(self._kernel))
        try:
            self._kernel._init_handles()
        except sys.modules["triton.runtime.errors"].OutOfResources:
            self.handles = {}
        except Exception as error:
            self.problem = f"{type(error).__name__}: {error}"
        else:
            new = {name: value for name, value in vars(self._kernel).items() if value is not before.get(name)}
            self.handles = {name: new[name] for name in (*(new.keys() - _LAST), *_LAST)}
