"""Loads and launches kernels. `runtime/` does the work in C; this reads signatures and words the errors."""

from __future__ import annotations

import functools
import hashlib
import math
import os
import re
from pathlib import Path
from typing import Any, NoReturn

from knobs.backends.adapters import triton
from knobs.backends.build import LoadError, loader
from knobs.backends.cpu import toolchain
from knobs.backends.cpu.errors import KernelAssertionError, OutOfBoundsError
from knobs.backends.cpu.ir import Location
from knobs.backends.kernels import processor
from knobs.core.errors import KnobError, KnobValueError
from knobs.namespaces import cpu

_ASSERTION, _OUT_OF_BOUNDS = 1, 2  # `enum failure_kind` in abi.h
_ACCESSES = ("load", "store", "atomic")  # the kinds of `struct access`
_INDUCTORS_NAME = re.compile(r"triton_((poi|red|per|spl|tem|for|unk)_\w*)?")

_functions: dict[str, int] = {}


def load(name: str, binary: bytes) -> int:
    """Load a compiled kernel and return its handle. The same bytes are loaded once, and stay loaded."""
    digest = hashlib.sha256(binary).hexdigest()
    if digest not in _functions:
        path = loader.loadable_path(loader.Built(name, f"{digest[:24]}.so", binary, None))
        try:
            function, features = toolchain.runtime().load(os.fsencode(path))
        except OSError as error:
            raise LoadError(f"The CPU kernel {name} cannot be loaded: {error}.") from None
        finally:
            Path(path).unlink(missing_ok=True)
        missing = set(features.split()) - _host_features()
        if missing and _host_features():
            raise LoadError(
                f"The CPU kernel {name} was compiled for a processor with {', '.join(sorted(missing))}, which this "
                "one lacks. Set cpu.arch (KNOBS_CPU_ARCH) to 'native'."
            )
        _functions[digest] = function
    return _functions[digest]


@functools.cache
def _host_features() -> frozenset[str]:
    """Return the instruction sets of this processor, or none if the system does not tell them."""
    return frozenset(processor.field("flags", "Features").split())


def usable_cores() -> int:
    """Return how many cores this process may run on, or fewer if its container has a smaller quota."""
    cores = len(os.sched_getaffinity(0))
    try:
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
    except (OSError, ValueError):
        return cores
    return min(cores, math.ceil(quota / period))


def make_launcher(source: Any, metadata: Any, threads: int | None = None) -> Any:
    """Return the object that launches a kernel. While `cpu.threads` is unset it uses `threads`, or one a core."""
    signature = Signature(source, metadata)
    hook_chain = getattr(triton.settings(), "HookChain", None)
    return toolchain.runtime().Launcher(
        signature.layout, signature, cpu, hook_chain, threads or usable_cores(), signature.addresses_storages
    )


class Signature:
    """Describes a kernel's parameters to the C launcher, which calls these methods for descriptors and errors."""

    def __init__(self, source: Any, metadata: Any) -> None:
        self.name = metadata.name
        #: Inductor's own kernels may leave a view, for `as_strided` or to fill padding. Their bound is its storage.
        self.addresses_storages = bool(_INDUCTORS_NAME.fullmatch(self.name))
        # The cache serves a kernel to every copy of its source, so the file that it names may be another checkout's.
        function = getattr(getattr(source, "fn", None), "fn", None)
        self._own_files = {metadata.source_file: function.__code__.co_filename} if function else {}
        names = list(source.fn.arg_names) if hasattr(source, "fn") else list(source.signature)
        self.parameters = [(name, source.signature[name]) for name in names if name in source.signature]
        constants = getattr(source, "constants", {})

        def codes(type: Any, path: tuple[int, ...]) -> str:
            if path in constants or type == "constexpr":
                return "-"
            if isinstance(type, tuple):
                return f"({''.join(codes(item, (*path, i)) for i, item in enumerate(type))})"
            return "d" if type.startswith("tensordesc") else "v"

        #: How to unpack the arguments: a v(alue), a d(escriptor), a (tuple), or - for one that is compiled in.
        self.layout = "".join(codes(type, (names.index(name),)) for name, type in self.parameters).encode()

    @staticmethod
    def descriptor_parts(descriptor: Any) -> tuple[Any, ...]:
        """Return the arguments into which Triton's rewrite turns a tensor descriptor that was made on the host."""
        flags = [descriptor.padding == "nan"] if hasattr(descriptor, "padding") else []
        if hasattr(descriptor, "round_f32_to_tf32"):
            flags.append(descriptor.round_f32_to_tf32)
        extents = (*descriptor.shape, *descriptor.strides)
        return (descriptor.base, *extents, *flags, *extents)

    def report(self, program: tuple[int, int, int], kind: int, message: str) -> NoReturn:
        """Raise the error for a program that failed. `kind` is from `enum failure_kind` in abi.h."""
        if kind == _ASSERTION:
            raise KernelAssertionError(f"{self.name}, program {program}: {message}")
        if kind == _OUT_OF_BOUNDS:
            raise OutOfBoundsError(f"{self.name}, program {program}: {message}")
        raise KnobError(f"There is not enough memory for the tiles of {self.name}. Use smaller blocks.")

    def report_access(
        self,
        program: tuple[int, int, int],
        kind: int,
        address: int,
        size: int,
        source: tuple[str, int],
        tensor: tuple[int, int, int, int] | None,
    ) -> NoReturn:
        """Raise the error for an access that was refused. `tensor` is the argument that it was meant for."""
        where = f"at address {address:#x}, and no argument is a tensor"
        if tensor:
            position, pointer, start, span = tensor
            distance = (address - pointer + 2**63) % 2**64 - 2**63  # Addresses wrap.
            detail = f"which spans {span // size}" if span else "which is empty"
            if start <= address <= start + span - size:
                detail = "where that view has a gap"
            where = f"at element {distance // size} of {self.parameters[position][0]}, {detail}"
        file, line = source
        raise OutOfBoundsError(
            f"{self.name}, program {program}: out-of-bounds {_ACCESSES[kind]} {where}, "
            f"in {Location(self._own_files.get(file, file), line).quoted()}\n"
            "Mask it, or pass a tensor that covers this address. cpu.check_bounds = false turns the check off."
        )

    def refuse_unknown_size(self, position: int, value: Any) -> NoReturn:
        """Raise the error for an argument whose bounds are to be checked, and which does not tell its size."""
        raise KnobValueError(
            f"cpu.check_bounds = true needs the size of {self.name}'s argument {self.parameters[position][0]}, and a "
            f"{type(value).__name__} does not tell it. Pass a tensor, or unset cpu.check_bounds."
        )

    def refuse_argument(self, position: int, value: Any) -> NoReturn:
        """Raise the error for an argument of the wrong type, or on another device."""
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
        """Raise the error for a launch with too few or too many arguments."""
        names = ", ".join(str(name) for name, _ in self.parameters)
        raise KnobValueError(f"{self.name} takes the arguments ({names}), which the {count} given do not match.")

    def refuse_grid(self, *grid: Any) -> NoReturn:
        """Raise the error for a grid that is negative, too large or not made of integers."""
        raise KnobValueError(
            f"{grid} is no grid for {self.name}. Give whole numbers from 0 to 2**31 - 1, whose product is below 2**59."
        )
