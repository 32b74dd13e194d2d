"""The part of a global that a function reads. A program's settings may hold a token beside the block size."""

from __future__ import annotations

import inspect
from typing import Any

from knobs.backends.kernels.sources import Chain
from knobs.backends.workers.values import MAX_DEPTH, Encoder


def encode(encoder: Encoder, value: Any, read: list[Chain], depth: int = 0) -> Any:
    """`value` as a constant, less the items and attributes that no chain leads to."""
    module = encoder.copies_modules and inspect.ismodule(value) and not encoder.reference(value)
    members = _members(value, read, module) if depth < MAX_DEPTH else None
    if members is None:
        return encoder.constant(value, depth)
    kept = {
        name: encode(encoder, member, [chain[1:] for chain in read if chain[0][1] == name], depth + 1)
        for name, member in members.items()
    }
    if type(value) is dict:
        return {"dict": [[encoder.constant(key), member] for key, member in kept.items()]}
    return {"attributes": kept, **({"module": value.__name__} if module else {})}


def _members(value: Any, read: list[Chain], module: bool) -> dict[Any, Any] | None:
    """`None` if the value is needed whole: it is passed on, a method of it is called, or its type means something."""
    if not read or not all(read):
        return None
    kinds, names = {chain[0][0] for chain in read}, [chain[0][1] for chain in read]
    if type(value) is dict:
        return {key: value[key] for key in names if key in value} if kinds == {"item"} else None
    if kinds != {"attribute"} or not (module or _is_settings(value)):
        return None
    members = {name: getattr(value, name) for name in names if hasattr(value, name)}
    return None if any(map(inspect.isroutine, members.values())) else members


def _is_settings(value: Any) -> bool:
    """An object that Triton gives no meaning to, such as a dataclass or what argparse returns."""
    if callable(value) or inspect.ismodule(value) or isinstance(value, tuple) or hasattr(value, "data_ptr"):
        return False
    tritons = any(kind.__module__.partition(".")[0] == "triton" for kind in type(value).__mro__)
    return not tritons and not hasattr(value, "__triton_aggregate__")
