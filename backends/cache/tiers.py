"""What storage asks of a tier, and of a thing that it stores."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

T = TypeVar("T")
Release = Callable[[], None]


class Item(Protocol[T]):
    """The address of one stored value, such as a kernel's entry or a tuning result. It knows the value's formats."""

    key: str
    name: str
    max_size: int
    """The most bytes that it may have when packed."""

    def read(self, root: str) -> T | None:
        """Return the value in the cache folder `root`, which must not be written to. May raise `OSError`."""

    def pack(self, value: T) -> bytes:
        """Return the value as one run of bytes, for a server."""

    def unpack(self, data: bytes) -> T | None:
        """Return the value in a server's bytes. May raise `Damaged` or `NewerFormat`."""


class Tier:
    """A folder or server that keeps values. To the caller, a fault of it is a miss. By default it is read-only."""

    label = "local"
    """What its hits are counted as."""

    def get(self, item: Any) -> Any:
        """Return the item's value, or `None` at a miss."""
        raise NotImplementedError

    def put(self, item: Any, value: Any) -> None:
        """Store the item's value, if this tier can be written."""

    def claim(self, item: Any, deadline: float, arrived: Callable[[], bool]) -> Release | None:
        """Become the one to make the value, and return the function that gives that up.

        Wait for whoever else is making it, until `deadline` or `arrived()`.
        """
        return None
