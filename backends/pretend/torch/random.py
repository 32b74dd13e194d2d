"""The card's random numbers. They come from a generator for the CPU, but not from the host's own."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Any

from knobs.backends.adapters import torch
from knobs.backends.pretend import pretence
from knobs.backends.pretend.torch.places import means_the_card

_torch = torch.package()
_Real: Any = type(_torch.default_generator)
_SALT = 0x5DEECE66D  # or one seed would give the card and the host the same numbers

drawing = threading.RLock()
"""Held by each operator that draws, so that no other thread draws from the host's generator while that is lent."""
os.register_at_fork(after_in_child=drawing._at_fork_reinit)  # type: ignore[attr-defined]


class CardGenerator(_Real):  # type: ignore[misc]
    device = _torch.device("cuda", 0)

    def manual_seed(self, seed: int) -> Any:
        return super().manual_seed(seed ^ _SALT)

    def initial_seed(self) -> int:
        return int(super().initial_seed()) ^ _SALT

    def seed(self) -> int:
        super().seed()
        return self.initial_seed()

    def clone_state(self) -> Any:
        return _with_state(self.get_state())

    def __reduce__(self) -> tuple[Any, ...]:
        return _with_state, (self.get_state(),)


def _with_state(state: Any) -> Any:
    """Return a new generator for the card, in this state."""
    return CardGenerator().set_state(state)


class _AnyGenerator(type(_Real)):  # type: ignore[misc]
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, _Real)


class Generator(_Real, metaclass=_AnyGenerator):  # type: ignore[misc]
    """Stands in for `torch.Generator`, which no mode is shown."""

    def __new__(cls, device: Any = "cpu") -> Any:
        return CardGenerator() if pretence.current and means_the_card(device) else _Real(device)


default = CardGenerator().manual_seed(_torch.initial_seed())


@contextlib.contextmanager
def drawing_from_the_card() -> Iterator[None]:
    """Lend the host's generator the state of the card's. Not every operator takes a generator as an argument."""
    host = _torch.default_generator
    with drawing:
        of_host = host.get_state()
        host.set_state(default.get_state())
        try:
            yield
        finally:
            default.set_state(host.get_state())
            host.set_state(of_host)
