"""How a loaded kernel is launched.

NVIDIA's and AMD's launchers are Python around one C function. Where that Python only passes its arguments on, the short
path calls the C function itself.
"""

from __future__ import annotations

import functools
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple

from knobs.backends.adapters import triton
from knobs.backends.kernels.guards import ABSENT
from knobs.backends.launch.known import LAUNCHER, Args, names_in

_MODULES = ("triton.backends.nvidia.driver", "triton.backends.amd.driver")
_WORK = ("global_scratch_size", "profile_scratch_size", "gsan_enabled")  # With one of these, the Python has work to do.


class Variant(NamedTuple):
    """How one variant is launched: by `callee(*before, x, y, z, stream, function, *after, *arguments)`.

    It keeps no kernel alive.
    """

    facts: Args
    key: Any
    """The key under which Triton keeps the kernel."""
    launcher: Any
    metadata: Any
    python: Any
    """The launcher's `__call__`, if `callee` goes around it."""
    callee: Any
    before: Args
    after: Args
    nests: bool
    """Whether the arguments go in as one tuple."""
    guards: Args
    """The guards on the values that the kernel read when it was compiled."""


@functools.lru_cache(8)
def _is_known(python: FunctionType) -> bool:
    """Return whether this is NVIDIA's or AMD's `__call__`, and uses only the names that we know."""
    return python.__globals__.get("__name__") in _MODULES and names_in(python.__code__) <= set(LAUNCHER.split())


def variant_of(facts: Args, key: Any, compiled: triton.CompiledKernel, guards: Args) -> Variant:
    """Return the quickest way to launch a loaded kernel, for calls with these facts."""
    launcher, metadata = compiled.run, compiled.packed_metadata
    python, after = type(launcher).__call__, (metadata, None, None, None)  # no launch metadata, and no hooks
    known = isinstance(python, FunctionType) and _is_known(python)
    if not known or any(getattr(launcher, name, 0) for name in _WORK):
        return Variant(facts, key, launcher, metadata, None, launcher, (), after, False, guards)
    # The order differs between releases, so the launcher is asked: a copy of it calls us.
    passed: list[Any] = []
    python(SimpleNamespace(**vars(launcher) | {"launch": lambda *args: passed.extend(args)}), *[ABSENT] * 5, *after, ())
    first = next(place for place, each in enumerate(passed) if each is ABSENT)
    before, after = tuple(passed[:first]), tuple(passed[first + 5 : -1])
    return Variant(facts, key, launcher, metadata, python, launcher.launch, before, after, passed[-1] != (), guards)
