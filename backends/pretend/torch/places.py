"""Where a tensor is said to be: on the card, or on the host. This module does not import torch."""

from __future__ import annotations

import contextlib
import enum
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from knobs.backends.adapters import torch, torch_modes
from knobs.backends.pretend.errors import refusal

_ON_CARD, _PINNED = "_knobs_is_on_card", "_knobs_is_pinned"


class Place(enum.Enum):
    """Where the new tensors of an operator go."""

    OF_INPUTS = enum.auto()
    """To the card if an input is there."""
    HOST = enum.auto()
    CARD = enum.auto()
    BACKWARD = enum.auto()
    """As `OF_INPUTS`, but to the card if there is no input, as for the zeros that stand in for a missing gradient."""


class _Thread(threading.local):
    place = Place.OF_INPUTS


this_thread = _Thread()


def call_in(place: Place, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call `function`, with this place for the tensors that torch makes meanwhile."""
    before, this_thread.place = this_thread.place, place
    try:
        return function(*args, **kwargs)
    finally:
        this_thread.place = before


def is_on_card(tensor: Any) -> bool:
    return is_marked(torch_modes.memory_of(tensor))


def is_marked(storage: Any) -> bool:
    return hasattr(storage, _ON_CARD)


def put_on_card(tensor: Any) -> None:
    """Mark a tensor, and with it all its views. A tensor on the `meta` device stays there."""
    if torch_modes.is_really_on_cpu(tensor):
        mark(torch_modes.memory_of(tensor))


def mark(storage: Any) -> None:
    setattr(storage, _ON_CARD, True)


def pin(tensor: Any) -> None:
    setattr(torch_modes.memory_of(tensor), _PINNED, True)


def is_pinned(tensor: Any) -> bool:
    return hasattr(torch_modes.memory_of(tensor), _PINNED)


def is_reachable(tensor: Any) -> bool:
    """Return whether a kernel on the card could be given this tensor."""
    with as_they_are():
        return is_on_card(tensor) or is_pinned(tensor) or not tensor.data_ptr()


def as_they_are() -> contextlib.AbstractContextManager[Any]:
    """Return a block in which tensors say where they really are."""
    return torch_modes.without_function_modes() if torch.if_imported() else contextlib.nullcontext()


def tensors_in(values: Iterable[Any]) -> Iterator[Any]:
    """Yield the tensors among the values, and in their lists and tuples."""
    tensor = torch.package().Tensor
    for value in values:
        if isinstance(value, tensor):
            yield value
        elif isinstance(value, list | tuple) and value and not isinstance(value[0], int | float):
            yield from tensors_in(value)


def means_the_card(device: Any) -> bool:
    """Return whether an argument that names a device names the card. Raise if it names a second GPU."""
    if isinstance(device, str):
        device = torch.package().device(device)
    if isinstance(device, int):
        index = device
    elif getattr(device, "type", None) == "cuda":
        index = device.index
    else:
        return False
    if index is not None and index > 0:
        raise refusal(f"A second device, cuda:{index},")
    return True
