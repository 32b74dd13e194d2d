"""Encodes only the part of a global or argument that a function reads.

Settings may hold a token beside a block size.
"""

from __future__ import annotations

import enum
import inspect
from typing import Any

from knobs.backends.kernels.reads import is_plain
from knobs.backends.kernels.sources import Chain
from knobs.backends.warm.record.values import MAX_DEPTH, Encoder


def encode(encoder: Encoder, value: Any, read: list[Chain], depth: int = 0) -> Any:
    """Return `value` as a constant in JSON, less the items and attributes that no chain leads to."""
    members = _members(encoder, value, read) if depth < MAX_DEPTH else None
    if members is None:
        return encoder.constant_or_hidden(value, depth)
    kept = {
        name: encode(encoder, member, [chain[1:] for chain in read if chain[0][1] == name], depth + 1)
        for name, member in members.items()
    }
    if type(value) is dict:
        return {"dict": [[encoder.constant(key), member] for key, member in kept.items()]}
    if isinstance(value, tuple):
        return encoder.sequence(value, [kept.get(name) for name in value._fields])  # type: ignore[attr-defined]
    return {"attributes": kept, **({"module": value.__name__} if inspect.ismodule(value) else {})}


def _members(encoder: Encoder, value: Any, read: list[Chain]) -> dict[Any, Any] | None:
    """Return the members that are read, or `None` if the value is needed whole.

    It is if it is passed on, a method of it is called, or its type means something.
    """
    if not all(read) or is_plain(value):
        return None
    kinds, names = {chain[0][0] for chain in read}, [chain[0][1] for chain in read]
    if type(value) is dict:
        return {key: value[key] for key in names if key in value} if kinds <= {"item"} else None
    if not kinds <= {"attribute"} or not all(hasattr(value, name) for name in names):
        return None
    if inspect.ismodule(value):
        return None if encoder.reference(value) else {name: getattr(value, name) for name in names}
    members = {name: getattr(value, name) for name in names}
    if isinstance(value, tuple):
        return members if hasattr(value, "_fields") and members.keys() <= set(value._fields) else None
    return members if _is_settings(value) and not any(map(inspect.isroutine, members.values())) else None


def _is_settings(value: Any) -> bool:
    """Return whether Triton gives this object no meaning, as with a dataclass or what argparse returns."""
    if callable(value) or isinstance(value, enum.Enum | list | int | float | str) or hasattr(value, "data_ptr"):
        return False
    tritons = any(kind.__module__.partition(".")[0] in ("triton", "torch") for kind in type(value).__mro__)
    return not tritons and not hasattr(value, "__triton_aggregate__")
