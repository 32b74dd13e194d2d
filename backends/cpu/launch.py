"""Stage 7: load a kernel and launch it. The work is in `runtime/`; this is what is better said in Python."""

from __future__ import annotations

import functools
import hashlib
import math
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import triton

from knobs.backends.build import LoadError, loader
from knobs.backends.cpu import toolchain
from knobs.backends.cpu.errors import KernelAssertionError, OutOfBoundsError
from knobs.backends.kernels import processor
from knobs.core.errors import KnobError, KnobValueError
from knobs.namespaces import cpu

_ASSERTION, _OUT_OF_BOUNDS = 1, 2  # `enum failure_kind` in abi.h

_functions: dict[str, int] = {}


def load(name: str, binary: bytes) -> int:
    """The handle of a compiled kernel. The same bytes are loaded once, and stay loaded."""
    digest = hashlib.sha256(binary).hexdigest()
    if digest not in _functions:
        path = loader.loadable_path(loader.Built(name, f"{digest[:24]}.so", binary, None))
        try:
            function, features = toolchain.runtime().load(os.fsencode(path))
        except OSError as error:
            raise LoadError(f"The CPU kernel {name} cannot be loaded: {error}.") from None
        finally:
            Path(path).unlink(missing_ok=True)
        if _host_features() and (missing := set(features.split()) - _host_features()):
            raise LoadError(
                f"The CPU kernel {name} was compiled for a processor with {', '.join(sorted(missing))}, which this "
                "one lacks. Set cpu.arch (KNOBS_CPU_ARCH) to 'native'."
            )
        _functions[digest] = function
    return _functions[digest]


@functools.cache
def _host_features() -> frozenset[str]:
    return frozenset(processor.field("flags", "Features").split())


def usable_cores() -> int:
    """The cores that this process may run on, or fewer if its container has a smaller quota."""
    cores = len(os.sched_getaffinity(0))
    try:
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
    except (OSError, ValueError):
        return cores
    return min(cores, math.ceil(quota / period))


def make_launcher(source: Any, metadata: Any) -> Any:
    signature = Signature(source, metadata.name)
    hook_chain = getattr(triton.knobs, "HookChain", None)
    return toolchain.runtime().Launcher(signature.layout, signature, cpu, hook_chain, usable_cores())


class Signature:
    """A kernel's parameters. The launcher calls these methods when it is off its fast path."""

    def __init__(self, source: Any, name: str) -> None:
        self.name = name
        names = list(source.fn.arg_names) if hasattr(source, "fn") else list(source.signature)
        self.parameters = [(name, source.signature[name]) for name in names if name in source.signature]
        constants = getattr(source, "constants", {})

        def codes(type: Any, path: tuple[int, ...]) -> str:
            if path in constants or type == "constexpr":
                return "-"
            if isinstance(type, tuple):
                return f"({''.join(codes(item, (*path, slot)) for slot, item in enumerate(type))})"
            return "d" if type.startswith("tensordesc") else "v"

        #: How to unpack the arguments: a v(alue), a d(escriptor), a (tuple), or - for one that is compiled in.
        self.layout = "".join(codes(type, (names.index(name),)) for name, type in self.parameters).encode()

    @staticmethod
    def descriptor_parts(descriptor: Any) -> tuple[Any, ...]:
        """A host-side tensor descriptor as the arguments that Triton's rewrite gives it."""
        flags = [descriptor.padding == "nan"] if hasattr(descriptor, "padding") else []
        if hasattr(descriptor, "round_f32_to_tf32"):
            flags.append(descriptor.round_f32_to_tf32)
        layout = (*descriptor.shape, *descriptor.strides)
        return (descriptor.base, *layout, *flags, *layout)

    def extents(self, tensors: list[tuple[int, Any]]) -> bytes:
        return b"".join(struct.pack("QQ", start, end) for _, start, end in self._extents(tensors))

    def _extents(self, tensors: list[tuple[int, Any]]) -> Iterator[tuple[str, int, int]]:
        """The name of each tensor argument, and the addresses from its first element to the end of its last."""
        for position, tensor in tensors:
            name = self.parameters[position][0]
            if tensor is None:
                continue
            if not hasattr(tensor, "stride"):
                raise KnobValueError(
                    f"cpu.check_bounds needs the size of {self.name}'s argument {name}, and a "
                    f"{type(tensor).__name__} does not tell it. Pass a tensor, or launch with check_bounds=False."
                )
            last = sum((extent - 1) * stride for extent, stride in zip(tensor.shape, tensor.stride(), strict=True))
            if all(tensor.shape):
                yield name, tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()

    def report(
        self,
        kind: int,
        message: str,
        program: tuple[int, int, int],
        access: str | None,
        address: int,
        size: int,
        tensors: list[tuple[int, Any]],
    ) -> NoReturn:
        who = f"{self.name}, program {program}"
        if kind == _ASSERTION:
            raise KernelAssertionError(f"{who}: {message}")
        if kind != _OUT_OF_BOUNDS:
            raise KnobError(f"There is not enough memory for the tiles of {self.name}. Use smaller blocks.")
        if access is None:
            raise OutOfBoundsError(f"{who}: {message}")
        extents = self._extents(tensors)
        nearest = min(extents, key=lambda extent: max(extent[1] - address, address - extent[2]), default=None)
        place = f"at address {address:#x}, and no argument tensor has any elements"
        if nearest:
            name, start, end = nearest
            place = f"at element {(address - start) // size} of {name}, which spans {(end - start) // size}"
        raise OutOfBoundsError(f"{who}: out-of-bounds {access} {place}, in {message}")

    def refuse_argument(self, position: int, value: Any) -> NoReturn:
        if position >= len(self.parameters):
            self.refuse_count(position + 1)
        name, expected = self.parameters[position]
        tensor = getattr(value, "base", value)
        if getattr(tensor, "is_cpu", True) is False:
            raise KnobValueError(
                f"{self.name}'s argument {name} is on {tensor.device}, and runtime.backend is 'cpu'. "
                "Move it with .cpu(), or leave the CPU backend."
            )
        raise KnobValueError(f"{self.name}'s argument {name} must be {expected}, and it got a {type(value).__name__}.")

    def refuse_count(self, count: int) -> NoReturn:
        names = ", ".join(str(name) for name, _ in self.parameters)
        raise KnobValueError(f"{self.name} takes the arguments ({names}), which the {count} given do not match.")

    def refuse_grid(self, *grid: Any) -> NoReturn:
        raise KnobValueError(
            f"{grid} is no grid for {self.name}. Give whole numbers from 0 to 2**31 - 1, whose product is below 2**59."
        )
