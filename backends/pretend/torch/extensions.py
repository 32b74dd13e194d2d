"""Keeps pretended tensors from the functions of CUDA extensions, which would hand their addresses to a real GPU."""

from __future__ import annotations

import contextlib
import functools
import inspect
import struct
import types
from collections.abc import Callable
from typing import Any

from knobs.backends.pretend import pretence
from knobs.backends.pretend.errors import refusal
from knobs.backends.pretend.torch.places import is_on_card, tensors_in

_SECTIONS_FOR_A_GPU = {b".nv_fatbin", b".hip_fatbin"}


def guard(module: types.ModuleType) -> None:
    """Make the functions of an extension module that holds code for a GPU refuse pretended tensors."""
    if module.__name__.partition(".")[0] in ("torch", "triton") or not _has_code_for_a_gpu(module):
        return
    for name, value in list(vars(module).items()):
        if inspect.isbuiltin(value) or type(value).__module__ == "nanobind":
            setattr(module, name, _guarded(value, f"{module.__name__}.{name}"))


def _guarded(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    @functools.wraps(function)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        if pretence.current is not None and any(map(is_on_card, tensors_in((*args, *kwargs.values())))):
            raise refusal(f"{name}, a function of a CUDA extension,")
        return function(*args, **kwargs)

    return guarded


def _has_code_for_a_gpu(module: types.ModuleType) -> bool:
    with contextlib.suppress(OSError, struct.error), open(getattr(module, "__file__", None) or "", "rb") as file:
        table, step, index_of_names = struct.unpack("<40xQ10xH2xH", file.read(64))
        file.seek(table + index_of_names * step)
        start, size = struct.unpack("<24xQQ", file.read(40))
        file.seek(start)
        return not _SECTIONS_FOR_A_GPU.isdisjoint(file.read(size).split(b"\0"))
    return False
